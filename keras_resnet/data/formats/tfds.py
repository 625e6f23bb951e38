"""Preparation of TensorFlow Datasets (TFDS), and reading of its image classification datasets."""

import contextlib
import functools
import os
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, RecordSplit, SamplerConfig, Split
from keras_resnet.data.split_names import TFDS_PREFIX, parse_split_name
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.utils import console, files, internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")


def _import_tfds() -> Any:
    """Returns the TFDS module, with lookups in its public bucket and its community index disabled."""
    import tensorflow_datasets as tfds

    internals.disable_tfds_gcs()
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def get_tfds_builder(name: str, data_dir: str | None) -> Any:
    """Returns the `tfds.core.DatasetBuilder` for `name`, without preparing the dataset."""
    # Outside Google Cloud the search for credentials only stalls, but a private bucket needs it.
    directories = os.fspath(data_dir or os.environ.get("TFDS_DATA_DIR", "")).split(",")
    if not any(map(files.is_url, directories)):
        os.environ.setdefault("NO_GCE_CHECK", "true")
    tfds = _import_tfds()
    try:
        return tfds.builder(name, data_dir=data_dir)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        message = f"TFDS has no dataset {name!r}. See https://www.tensorflow.org/datasets/catalog."
        raise InputError(message) from error


def prepare_tfds_dataset(builder: Any) -> None:
    """Downloads and prepares the dataset if necessary, and checks that it is stored as TFRecords."""
    if not builder.is_prepared():
        _download_dataset(builder)
    file_format = builder.info.file_format
    if file_format not in (None, _import_tfds().core.FileFormat.TFRECORD):
        raise InputError(
            f"{builder.data_dir} holds {file_format.value} files, and only TFRecords can be read. "
            f"Prepare {builder.name} in another --data_dir with file_format='tfrecord'."
        )


def _download_dataset(builder: Any) -> None:
    manual_directory = os.path.join(builder.data_dir_root, "downloads", "manual")
    archive_paths = [os.path.join(manual_directory, name) for name in _IMAGENET_ARCHIVES]
    if builder.name == "imagenet2012" and not all(map(tf.io.gfile.exists, archive_paths)):
        raise InputError(
            f"ImageNet is not prepared. Register at https://image-net.org, download {_IMAGENET_ARCHIVES[0]} "
            f"(138 GB) and {_IMAGENET_ARCHIVES[1]} (6.3 GB) into {manual_directory}, and run this command "
            "again. Or set --data to a directory of class directories or of TFRecords."
        )
    console.log_info(f"Preparing {builder.name} in {builder.data_dir}.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare()
    except Exception as error:  # a dataset's builder may raise any exception
        raise InputError(
            f"Could not download and prepare {builder.name} in {builder.data_dir}: {str(error)[:600]}\n"
            "Prepare it on a machine that is online and pass --data_dir, or set --data to a directory."
        ) from error


def read_tfds_split(builder: Any, split: str, image_key: str, order: SamplerConfig) -> Dataset:
    """Returns a dataset of feature dictionaries, with "tfds_id" added and `image_key` still encoded."""
    tfds = _import_tfds()
    config = tfds.ReadConfig(
        shuffle_seed=order.seed, try_autocache=False, skip_prefetch=True, add_tfds_id=True
    )
    config.input_context = tf.distribute.InputContext(order.worker_count, order.worker_index)
    config.options = tf.data.Options()
    config.options.deterministic = True
    decoders = {image_key: tfds.decode.SkipDecoding()}
    is_shuffled = order.seed is not None
    return builder.as_dataset(split, shuffle_files=is_shuffled, decoders=decoders, read_config=config)


def _get_supervised_keys(builder: Any) -> tuple[str, str]:
    """Returns the feature keys of the image and the class label, or raises `InputError` if there are none."""
    tfds = _import_tfds()
    features, keys = builder.info.features, builder.info.supervised_keys
    has_keys = keys and all(isinstance(key, str) for key in keys[:2])
    image_key, label_key = keys[:2] if has_keys else ("image", "label")
    expected_types = {image_key: tfds.features.Image, label_key: tfds.features.ClassLabel}
    if not all(key in features and isinstance(features[key], cls) for key, cls in expected_types.items()):
        raise InputError(
            f"{TFDS_PREFIX}{builder.name} is not an image classification dataset: it has {list(features)}."
        )
    return image_key, label_key


def open_tfds(builder: Any) -> DatasetSplits[Split]:
    """Prepares an image classification dataset, and returns its splits."""
    image_key, label_key = _get_supervised_keys(builder)
    prepare_tfds_dataset(builder)
    info = builder.info
    class_names = info.features[label_key].names

    def parse_example(example: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return example.get("file_name", example["tfds_id"]), example[image_key], example[label_key]

    def open_split(split: str) -> Split:
        read_fn = functools.partial(read_tfds_split, builder, split, image_key)
        if next(iter(read_fn(SEQUENTIAL_ORDER)))[label_key] < 0:
            raise InputError(f"The {split} split of {builder.name} has no labels.")
        return RecordSplit(
            class_names=class_names,
            read_fn=read_fn,
            parse_fn=parse_example,
            file_count=info.splits[split].num_shards,
            example_count=info.splits[split].num_examples,
            source_id=f"{info.full_name}:{split}:{info.splits[split].num_bytes}",
            label_map=np.arange(len(class_names), dtype=np.int32),
        )

    splits = {parse_split_name(name) or name: functools.partial(open_split, name) for name in info.splits}
    return DatasetSplits(TFDS_PREFIX + info.full_name, splits, format="tfds")
