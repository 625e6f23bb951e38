"""Tests for the removal of duplicates of training files from the validation and test splits."""

import shutil

import pytest
from helpers import encode_image, make_image
from layouts import read_labels_by_split, write_class_directories, write_file, write_voc_file
from PIL import ImageOps

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.loading import DataOptions


@pytest.fixture(params=[None, "detection"])
def task(request):
    return request.param


@pytest.fixture
def leaky_dataset(task, tmp_path):
    """Returns a dataset of 8 images per split, where 2 validation images and 1 test image are duplicates."""
    for split in ("train", "val", "test"):
        write_class_directories(tmp_path / split)
    for name in ("val/cat/0.jpg", "val/dog/0.jpg", "test/cat/0.jpg"):
        shutil.copy(tmp_path / "train/cat/1.jpg", tmp_path / name)
    if task == "detection":
        for path in list(tmp_path.glob("*/*/*")):
            write_voc_file(path)
    return tmp_path


def test_inspect_counts_duplicates(leaky_dataset, task):
    summary = inspect_dataset(leaky_dataset, task=task)
    assert summary["splits"] == {"train": 8, "validation": 6, "test": 7}
    assert summary["copies"] == {"validation": 2, "test": 1}


def test_duplicates_are_excluded_from_evaluation(leaky_dataset, task, capsys):
    dataset = open_task_splits(leaky_dataset, DataOptions(task=task))
    _, validation = dataset.get_train_val_splits()
    assert len(validation) == 6
    assert len(dataset.get_evaluation_split("test")) == 7
    assert "2 of 8 validation images are copies" in capsys.readouterr().err


def test_files_with_equal_head_and_tail_are_not_duplicates(tmp_path):
    seed_by_name = {"train/a/0.bmp": 0, "train/b/0.bmp": 1, "val/a/0.bmp": 2, "val/b/0.bmp": 1}
    for name, seed in seed_by_name.items():
        write_file(tmp_path / name, encode_image(ImageOps.expand(make_image(seed=seed), 32), "BMP"))
    assert list(read_labels_by_split(tmp_path)["validation"]) == ["val/a/0.bmp"]
