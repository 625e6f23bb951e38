"""Tests for the splits that data.yaml and obj.data state."""

import pytest
from layouts import read_labels_by_split, write_file, write_image, write_yolo_file

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.formats import file_tree, image_lookup


def write_labeled_images(root, *names):
    for name in names:
        write_image(root / name)
        write_yolo_file(root / name.replace("images/", "labels/"))


def read_splits(data, **options):
    return {split: list(labels) for split, labels in read_labels_by_split(data, **options).items()}


def test_lists_override_directory_names_and_exclude_unlisted_images(tmp_path):
    write_labeled_images(
        tmp_path, "images/train/a.jpg", "images/train/b.jpg", "images/val/c.jpg", "images/val/d.jpg"
    )
    write_file(tmp_path / "lists/one.txt", "images/train/a.jpg\n/mnt/old/images/val/c.jpg\n")
    write_file(tmp_path / "lists/two.txt", "./../images/train/b.jpg\n")
    write_file(tmp_path / "data.yaml", "train: lists/one.txt\nval: lists/two.txt\nnames: [cat]")
    expected = {"train": ["images/train/a.jpg", "images/val/c.jpg"], "validation": ["images/train/b.jpg"]}
    assert read_splits(tmp_path) == expected


@pytest.mark.parametrize("root", ["sets", "/mnt/old/sets", "../datasets/sets"])
def test_listed_directories_are_one_dataset_with_negatives(root, tmp_path):
    write_labeled_images(tmp_path / "sets", "north/images/0.jpg", "south/images/0.jpg")
    write_image(tmp_path / "sets/empty/1.jpg")
    write_file(
        tmp_path / "data.yaml", f"path: {root}\ntrain: [north/images, empty]\nval: south\nnames: [cat]"
    )
    labels = read_labels_by_split(tmp_path, task="detection")
    assert list(labels["train"]) == ["sets/empty/1.jpg", "sets/north/images/0.jpg"]
    assert labels["train"]["sets/empty/1.jpg"] == []
    assert list(labels["validation"]) == ["sets/south/images/0.jpg"]


def test_validation_directory_inside_the_training_directory_is_not_trained_on(tmp_path):
    write_labeled_images(tmp_path, "images/a.jpg", "images/b.jpg", "images/held/c.jpg")
    write_file(tmp_path / "data.yaml", "train: images\nval: images/held\nnames: [cat]")
    assert read_splits(tmp_path) == {
        "train": ["images/a.jpg", "images/b.jpg"],
        "validation": ["images/held/c.jpg"],
    }


@pytest.mark.parametrize("path", ["val.txt", "val/images", "/mnt/held_out"])
def test_unresolved_split_is_rejected(path, tmp_path):
    write_labeled_images(tmp_path, "train/images/a.jpg")
    write_file(tmp_path / "data.yaml", f"train: train/images\nval: {path}\nnames: [cat]")
    with pytest.raises(InputError, match=f"has {path} as its validation split"):
        inspect_dataset(tmp_path)


def test_missing_test_split_is_reported_and_class_count_is_applied(tmp_path):
    write_labeled_images(tmp_path, "a/images/0.jpg", "b/images/1.jpg")
    write_file(tmp_path / "data.yaml", "train: ../a/images\nval: ../b/images\ntest: ../c/images\nnc: 3")
    summary = inspect_dataset(tmp_path, task="detection")
    assert (summary["classes"], summary["splits"]) == (["0", "1", "2"], {"train": 1, "validation": 1})
    assert "../c/images as its test split" in "".join(summary["problems"])


def test_configs_with_different_splits_need_a_selection(tmp_path):
    write_labeled_images(tmp_path, "images/a/0.jpg", "images/b/1.jpg")
    write_file(tmp_path / "fold1.yaml", "train: images/a\nval: images/b\nnames: [cat]")
    write_file(tmp_path / "fold2.yaml", "train: images/b\nval: images/a\nnames: [cat]")
    with pytest.raises(InputError, match="different splits"):
        inspect_dataset(tmp_path)
    assert read_splits(tmp_path, labels="fold2.yaml")["train"] == ["images/b/1.jpg"]


def test_darknet_config_is_applied(tmp_path):
    write_labeled_images(tmp_path, "obj/a.jpg", "obj/b.jpg")
    write_file(
        tmp_path / "obj.data", "classes = 1\ntrain = data/one.txt\nvalid = data/two.txt\nnames = data/x.list"
    )
    for name, content in {"one.txt": "data/obj/a.jpg", "two.txt": "data/obj/b.jpg", "x.list": "cat"}.items():
        write_file(tmp_path / name, content)
    assert read_splits(tmp_path) == {"train": ["obj/a.jpg"], "validation": ["obj/b.jpg"]}
    assert inspect_dataset(tmp_path)["classes"] == ["cat"]


def test_sibling_images_are_matched_without_ranking_other_directories(tmp_path, monkeypatch):
    write_labeled_images(tmp_path, "north/images/0.jpg", "south/images/0.jpg")
    resolver = image_lookup.ImageResolver(file_tree.DirectoryTree(str(tmp_path)))
    monkeypatch.delattr(image_lookup, "_count_common_prefix")
    expected = [str(tmp_path / "south/images/0.jpg")]
    assert resolver.resolve_paths(["0"], ("south", "labels")) == (expected, "")
