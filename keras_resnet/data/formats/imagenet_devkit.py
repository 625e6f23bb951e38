"""The validation labels of the ImageNet devkit: one label per line, in the order of the image numbers."""

import io
import os
import re

from keras_resnet.data.formats import annotation_io, table_labels
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext, make_lazy_reader
from keras_resnet.data.formats.file_tree import DirectoryNode
from keras_resnet.data.split_names import find_split_in_name
from keras_resnet.utils.errors import InputError

_LABEL_FILE_PATTERN = re.compile(r"(ground_truth|synset_labels)\.txt$")
_IMAGE_NUMBER_PATTERN = re.compile(r"_val_(\d{8})\.\w+$")
_WORDNET_ID_PATTERN = re.compile(r"n\d{8}")


def _read_wordnet_ids(directory: DirectoryNode, label_file: str) -> dict[str, str]:
    """Returns the WordNet id for each devkit class number, from the mapping file beside `label_file`."""
    if text_files := directory.find_files("map_clsloc.txt"):
        rows = (line.split() for line in annotation_io.read_lines(text_files[0]))
        return {row[1]: row[0] for row in rows if len(row) > 1}
    if not (mat_files := directory.find_files("meta.mat")):
        raise InputError(f"{label_file} uses devkit class numbers. Put the devkit's meta.mat beside it.")
    import scipy.io  # Slow to import, and needed only here.

    try:
        stream = io.BytesIO(annotation_io.read_bytes(mat_files[0], "label"))
        synsets = scipy.io.loadmat(stream, squeeze_me=True)["synsets"]
        return {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # `loadmat` raises many exception types.
        raise InputError(f"{mat_files[0]} is not the devkit's table of classes: {error}") from error


def _read_labels(directory: DirectoryNode, file: str, images: list[str]) -> dict[str, str]:
    """Returns the WordNet id of each of `images` whose number has a line in `file`."""
    labels = annotation_io.read_lines(file)
    if not all(map(_WORDNET_ID_PATTERN.fullmatch, labels)):
        wordnet_ids = _read_wordnet_ids(directory, file)
        if unknown_label := next((label for label in labels if label not in wordnet_ids), None):
            raise InputError(f"{file} has the class {unknown_label!r}, which the devkit does not list.")
        labels = [wordnet_ids[label] for label in labels]
    numbers = {path: int(match[1]) for path in images if (match := _IMAGE_NUMBER_PATTERN.search(path))}
    return {path: labels[number - 1] for path, number in numbers.items() if 1 <= number <= len(labels)}


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns a candidate for each devkit validation label file in the tree."""
    candidates = []
    for directory in scan.tree.directories:
        for file in filter(_LABEL_FILE_PATTERN.search, directory.other_files):
            if find_split_in_name(os.path.basename(file)) != "validation":
                continue
            try:
                labels = _read_labels(directory, file, scan.tree.root.list_all_images())
            except InputError as error:
                scan.tree.problems.append(str(error))
                continue
            splits = {"validation": make_lazy_reader(table_labels.build_classification_manifest, labels)}
            candidates.append(DatasetCandidate("imagenet", "classification", list(labels), [file], splits))
    return candidates
