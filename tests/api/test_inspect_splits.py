"""Tests for the split and image statistics of `inspect_dataset`."""

import numpy as np
from layouts import write_class_directories

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.inspect import inspect_dataset


def test_holdout_split_matches_training(tmp_path):
    write_class_directories(tmp_path, images_per_class=20)
    training, validation = open_task_splits(tmp_path).get_train_val_splits()
    summary = inspect_dataset(tmp_path)
    assert summary["splits"] == {"train": len(training), "validation": len(validation)}
    assert list(summary["by_class"]["validation"].values()) == np.bincount(validation.labels).tolist()


def test_image_statistics_are_reported(tmp_path):
    write_class_directories(tmp_path, images_per_class=20)
    summary = inspect_dataset(tmp_path)
    assert summary["sizes"]["median"] == {"width": 96, "height": 64}
    assert summary["depths"] == {"8-bit RGB": 40}
