"""Data sets with a directory per class."""

import shutil
import unicodedata

import pytest
from data_helpers import open_train_val_splits
from helpers import make_image, write_classification_dataset
from layouts import run_suggested_commands

from keras_resnet import InputError


def test_hidden_and_non_image_files_are_ignored(tmp_path):
    class_names = ("café [1]", unicodedata.normalize("NFD", "thé vert"), "train")
    data = write_classification_dataset(tmp_path / "data", (("Train", 3), ("valid", 2)), class_names)
    for directory in ("__MACOSX", "Train/.ipynb_checkpoints", "Train/__MACOSX", "Train/train/.thumbnails"):
        (data / directory).mkdir()
        make_image().save(data / directory / "copy.jpg")
    for name in (".DS_Store", "._000.jpg", "Thumbs.db", "notes.txt"):
        (data / "Train" / "train" / name).write_text("not an image")
    (data / "Train" / "notes").mkdir()
    (data / "Train" / "train" / "LINK.JPG").symlink_to(data / "valid" / "train" / "000.jpg")
    (data / "Train" / "train" / "loop").symlink_to(data / "Train")
    train_split, validation_split = open_train_val_splits(data)
    assert train_split.class_names == ["café [1]", "thé vert", "train"]
    assert len(train_split) == 10
    assert len(validation_split) == 5  # excludes the target of LINK.JPG
    assert train_split.left_out == {}


def test_class_named_train_is_not_a_split(tmp_path):
    data = write_classification_dataset(tmp_path, (("", 4),), ("bus", "train", "tram"))
    train_split, _ = open_train_val_splits(data)
    assert train_split.class_names == ["bus", "train", "tram"]


def test_classes_mostly_named_like_splits_need_a_flag(tmp_path):
    data = write_classification_dataset(tmp_path, (("", 4),), ("bus", "train", "test"))
    assert [summary["classes"] for summary in run_suggested_commands(data)] == [["bus", "test", "train"]]


def test_ambiguous_train_directory_is_rejected(tmp_path):
    data = write_classification_dataset(tmp_path, (("", 4),), ("bus", "train"))
    shutil.copytree(data / "bus", data / "train" / "steam")
    with pytest.raises(InputError, match="a split or a class"):
        open_train_val_splits(data)
