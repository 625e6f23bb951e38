"""Tests for the directory scan, and for the confinement of annotation paths to the scanned tree."""

import os

import pytest
from layouts import (
    DEFAULT_BOX,
    read_labels_by_split,
    read_problems,
    write_coco_file,
    write_file,
    write_image,
    write_images,
    write_voc_file,
    write_yolo_file,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset


@pytest.fixture
def external_image(tmp_path):
    return write_image(tmp_path / "private" / "a.jpg")


def test_non_regular_files_are_reported(tmp_path):
    for path in write_images(tmp_path):
        write_voc_file(path)
    (tmp_path / "loop").symlink_to("loop")
    for name in ("pipe.jpg", "table.csv"):
        os.mkfifo(tmp_path / name)
    write_voc_file(tmp_path / "pipe.jpg")
    problems = read_problems(tmp_path)
    for name in ("loop", "pipe.jpg", "table.csv"):
        assert f"{name}: a broken link, or not" in problems


def test_coco_paths_outside_the_dataset_are_rejected(external_image, tmp_path):
    rows = [("../private/a.jpg", "cat", DEFAULT_BOX), (str(external_image), "cat", DEFAULT_BOX)]
    write_coco_file(tmp_path / "coco" / "a.json", rows)
    with pytest.raises(InputError, match="its images are not inside"):
        inspect_dataset(tmp_path / "coco")


def test_table_paths_outside_the_dataset_are_rejected(external_image, tmp_path):
    content = f"image,label\n../private/a.jpg,cat\n{external_image},dog\n"
    with pytest.raises(InputError, match="names an image inside"):
        inspect_dataset(write_file(tmp_path / "table" / "a.csv", content))


def test_yolo_split_outside_the_dataset_is_rejected(external_image, tmp_path):
    write_yolo_file(write_image(tmp_path / "yolo" / "b.jpg"))
    write_file(tmp_path / "yolo" / "data.yaml", f"train: .\nval: {external_image.parent}\nnames: [cat]")
    with pytest.raises(InputError, match="validation split, but no images"):
        read_labels_by_split(tmp_path / "yolo")
