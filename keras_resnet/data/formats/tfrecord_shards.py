"""Detection of TFRecord shards by file name. Reading them requires TensorFlow, and is in `tfrecord`."""

import collections
import re

from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext
from keras_resnet.data.formats.file_tree import get_stem
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, parse_split_name, split_words

_SHARD_PATTERN = re.compile(r"-\d+-of-\d+(\.tfrecords?)?$|\.(tfrecords?|tfrec|record)$", re.IGNORECASE)


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns at most one candidate, for the shards in the root directory and in its split subdirectories.

    A shard in the root belongs to the first split that its file name mentions.
    """
    root, shards = scan.tree.root, collections.defaultdict(list)
    for directory in [root, *(child for child in root.children if find_split_in_name(child.name))]:
        for file in filter(_SHARD_PATTERN.search, directory.other_files):
            file_split = next(filter(None, map(parse_split_name, split_words(get_stem(file)))), ALL_SPLIT)
            shards[file_split if directory is root else str(find_split_in_name(directory.name))].append(file)
    sources = [file for files in shards.values() for file in files]
    candidate = DatasetCandidate("tfrecords", "classification", [], sources, {}, shards=dict(shards))
    return [candidate] if shards else []
