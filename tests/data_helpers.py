"""Splits, TFRecord files and image hashes for the tests of data loading and data leakage."""

import numpy as np
import tensorflow as tf

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.data import hashing
from keras_resnet.data.image_dataset import FileSplit
from keras_resnet.image import perceptual_hash


def open_train_val_splits(data):
    return open_task_splits(data).get_train_val_splits()


def write_tfrecord(path, rows):
    """Writes an ImageNet-style example for each `(encoded_image, label, synset)`. An empty synset is omitted."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for encoded_image, label, synset in rows:
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(encoded_image)
            example.features.feature["image/class/label"].int64_list.value.append(label)
            if synset:
                example.features.feature["image/class/synset"].bytes_list.value.append(synset.encode())
            writer.write(example.SerializeToString())


def build_file_split(paths):
    indices = np.arange(len(paths), dtype=np.int32)
    return FileSplit(class_names=(), paths=list(map(str, paths)), labels=indices, digests=indices)


def write_file_split(directory, images, suffix="png", **save_options):
    """Saves the PIL `images` in `directory`, and returns them as a split."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}.{suffix}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, **save_options)
    return build_file_split(paths)


def compute_image_hashes(split):
    """Returns the hashes that a model would store after training on `split`."""
    with hashing.hash_in_background(split) as wait_for_hashes:
        return perceptual_hash.merge_hashes([wait_for_hashes()])
