"""Opens the dataset that `--data` names. Only TFRecord and TFDS data load TensorFlow."""

import functools
import os
from pathlib import Path
from typing import Any

from keras_resnet.data.formats import format_detection
from keras_resnet.data.formats.candidates import DataOptions
from keras_resnet.data.formats.split_validation import load_split
from keras_resnet.data.split_names import TFDS_PREFIX
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError


def resolve_data_path(data: str | os.PathLike[str]) -> str:
    """Returns the real path of `data`, or `data` itself if it is a TFDS name."""
    name = os.fspath(data)
    return name if name.startswith(TFDS_PREFIX) else os.path.realpath(files.to_local_path(name, "--data"))


def open_raw_splits(
    data: str | os.PathLike[str], options: DataOptions, is_for_training: bool = True
) -> DatasetSplits[Any]:
    """Detects the format of `data` and returns its lazily loaded splits. Splits of image files are `Manifest`s.

    `is_for_training` enables the checks of the classes, which evaluation matches to a model's instead.
    """
    name = resolve_data_path(data)
    if name.startswith(TFDS_PREFIX):
        return _open_tfds_datasets(name, options.data_dir)
    if not os.path.isdir(name) and not os.path.isfile(name):
        raise InputError(f"--data {data} does not exist. Pass a directory, a table or tfds:NAME.")
    candidate = format_detection.detect_dataset_format(Path(name), options, is_for_training)
    if candidate.shards:
        from keras_resnet.data.formats import tfrecord

        return tfrecord.open_tfrecords(name, candidate.shards)
    name = candidate.dataset_root or name
    loaders = {split: functools.partial(load_split, candidate, name, split) for split in candidate.splits}
    return DatasetSplits(name, loaders, candidate.task, candidate.format, candidate.notes, options.to_flags())


def _open_tfds_datasets(name: str, data_dir: str | None) -> DatasetSplits[Any]:
    """Opens "tfds:NAME", or the concatenation "tfds:NAME+NAME" of detection datasets."""
    from keras_resnet.data.formats import tfds, tfds_detection

    builders = [tfds.get_tfds_builder(part, data_dir) for part in name.removeprefix(TFDS_PREFIX).split("+")]
    if all(map(tfds_detection.has_tfds_boxes, builders)):
        return tfds_detection.open_tfds_detection(builders)
    if len(builders) > 1:
        raise InputError(f"Only detection datasets can be joined with +, but {name} includes another kind.")
    return tfds.open_tfds(builders[0])
