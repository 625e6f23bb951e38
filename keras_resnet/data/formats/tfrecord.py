"""ImageNet-style TFRecords: image/encoded, image/class/label and, optionally, the class name."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_resnet.data import file_index
from keras_resnet.data.image_dataset import RecordSplit, SamplerConfig, Split
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.data.tf_options import with_pipeline_options
from keras_resnet.utils import cache, console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

_OPTIONAL_STRING_FEATURE = tf.io.FixedLenFeature([], tf.string, "")
_FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    "image/class/synset": _OPTIONAL_STRING_FEATURE,
    "image/class/text": _OPTIONAL_STRING_FEATURE,
    "image/filename": _OPTIONAL_STRING_FEATURE,
}


class _ShardInfo(NamedTuple):
    """A summary of one TFRecord file."""

    record_count: int
    class_names: dict[str, str]  # by stored label; "" if the records have no class name
    digest: str


def _scan_shard(path: str) -> _ShardInfo:
    record_count = 0
    class_names = {}
    digest = hashlib.sha1()
    try:
        for batch in with_pipeline_options(tf.data.TFRecordDataset(path).batch(256)):
            features = tf.io.parse_example(batch, _FEATURES)
            columns = (features[f"image/class/{key}"].numpy() for key in ("label", "synset", "text"))
            for label, synset, text in zip(*columns, strict=True):
                # For datasets other than ImageNet, converters fill the synset with the label number.
                is_wordnet_id = re.fullmatch(rb"n\d{8}", synset)
                class_names[str(label)] = (synset if is_wordnet_id or not text else text).decode()
            record_count += len(batch)
            digest.update(tf.fingerprint(batch).numpy().tobytes())
    except tf.errors.DataLossError as error:
        raise InputError(f"{path} is damaged or compressed. Write it again, uncompressed.") from error
    except tf.errors.InvalidArgumentError as error:
        raise InputError(f"Each record in {path} needs image/encoded and one image/class/label.") from error
    return _ShardInfo(record_count, class_names, digest.hexdigest())


def _load_shard_info(path: str) -> _ShardInfo:
    entry = cache.CacheEntry("records", str(Path(path).resolve(strict=True)), ".json")
    infos = file_index.map_files_with_cache([path], entry, _ShardInfo, lambda paths: map(_scan_shard, paths))
    return infos[path]


def _parse_record(record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    features = tf.io.parse_single_example(record, _FEATURES)
    return features["image/filename"], features["image/encoded"], features["image/class/label"]


def _read_records(paths: list[str], order: SamplerConfig) -> Dataset:
    if order.seed is not None:
        paths = [paths[index] for index in np.random.default_rng(order.seed).permutation(len(paths))]
    worker_paths = paths[order.worker_index :: order.worker_count]
    return tf.data.TFRecordDataset(worker_paths, num_parallel_reads=min(16, len(worker_paths)))


def _open_split(paths: list[str]) -> RecordSplit:
    progress_bar = console.create_progress_bar("Indexing", len(paths), "file", iterable=paths)
    shards = [_load_shard_info(path) for path in progress_bar]
    cache.trim_cache()
    stored_names = {int(label): name for shard in shards for label, name in shard.class_names.items()}
    if not stored_names or min(stored_names) < 0:
        raise InputError(f"{paths[0]} and the other shards of its split hold no labeled images.")
    index_by_name: dict[str, int] = {}
    label_map = np.zeros(max(stored_names) + 1, np.int32)
    for label, name in sorted(stored_names.items()):
        label_map[label] = index_by_name.setdefault(name or str(label), len(index_by_name))
    return RecordSplit(
        class_names=list(index_by_name),
        label_offset=None if any(stored_names.values()) else min(1, *stored_names),
        read_fn=functools.partial(_read_records, paths),
        parse_fn=_parse_record,
        file_count=len(paths),
        example_count=sum(shard.record_count for shard in shards),
        source_id=str([shard.digest for shard in shards]),
        label_map=label_map,
    )


def open_tfrecords(name: str, shards: Mapping[str, list[str]]) -> DatasetSplits[Split]:
    """Returns the dataset `name`, given the paths of its TFRecord files by split name."""
    splits = {split: functools.partial(_open_split, paths) for split, paths in shards.items()}
    return DatasetSplits(name, splits, format="tfrecords")
