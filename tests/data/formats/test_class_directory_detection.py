"""Tests for classification datasets with one directory per class."""

import pytest
from helpers import encode_image, make_image
from layouts import read_labels_by_split, write_class_directories, write_file, write_image, write_images

from keras_resnet import InputError
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.utils import imagenet


@pytest.mark.parametrize(
    ("train_template", "test_template"),
    [
        ("pets_train/pets_train/{}", "pets_test/pets_test/{}"),
        ("Data/Training Set/images/{}", "Data/Testing Set/images/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_directories_are_not_classes(train_template, test_template, tmp_path):
    for class_name in ("cat", "dog"):
        write_images(tmp_path / train_template.format(class_name), 5)
        write_images(tmp_path / test_template.format(class_name), 2)
    summary = inspect_dataset(tmp_path)
    assert summary["task"] == "classification"
    assert summary["classes"] == ["cat", "dog"]
    assert summary["splits"] == {"train": 10, "test": 4}


def test_class_subdirectories_are_listed_in_sorted_order(tmp_path):
    paths = ["cat/a.jpg", "cat/b/1.jpg", "cat/b.jpg", "cat/c", "dog/pug/1.jpg", "dog/spitz/1.jpg"]
    for path in reversed(paths):
        write_image(tmp_path / path)
    expected = [(path, path.partition("/")[0]) for path in paths]
    assert list(read_labels_by_split(tmp_path)["all"].items()) == expected


@pytest.mark.parametrize("names", [("train", "test"), ("train_images", "test_images"), ("images", "docs")])
def test_reserved_directory_names_are_classes_only_with_labels_flag(names, tmp_path):
    write_class_directories(tmp_path, names)
    with pytest.raises(InputError, match="Found no class directories"):
        inspect_dataset(tmp_path)
    assert inspect_dataset(tmp_path, labels="folders")["classes"] == sorted(names)


@pytest.mark.parametrize(
    "class_names", [["burnt", "cooked", "raw"], ["fake", "original"], ["figure", "invoice", "letter"]]
)
def test_reserved_name_beside_other_classes_is_a_class(class_names, tmp_path):
    for seed, class_name in enumerate(class_names * 4):
        write_file(tmp_path / class_name / f"{seed}.jpg", encode_image(make_image(seed=seed)))
    summary = inspect_dataset(tmp_path)
    assert summary["task"] == "classification"
    assert summary["classes"] == class_names


def test_class_name_variants_are_merged_except_single_letters(tmp_path):
    write_class_directories(tmp_path, ("oak", "Oak", "oak ", "a", "A"))
    assert inspect_dataset(tmp_path)["classes"] == ["A", "a", "oak"]


def test_numeric_directory_names_are_imagenet_indices(tmp_path):
    write_class_directories(tmp_path, ("0", "4", "100"), 1)
    split = open_task_splits(tmp_path).get_evaluation_split()
    assert split.remap_labels(imagenet.get_imagenet_class_names()).labels.tolist() == [0, 100, 4]
