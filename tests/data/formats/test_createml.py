"""Tests for the Create ML reader."""

import json

import pytest
from layouts import DEFAULT_OBJECTS, read_labels, write_file, write_images

from keras_resnet import InputError

ANNOTATION = {"label": "cat", "coordinates": {"x": 30, "y": 28, "width": 36, "height": 24}}


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
def test_coordinates_are_the_center_and_size(keys, tmp_path):
    write_images(tmp_path, 2)
    entries = [dict(zip(keys, values, strict=True)) for values in (("0.jpg", [ANNOTATION]), ("1.jpg", []))]
    write_file(tmp_path / "boxes.json", json.dumps(entries))
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS, []]


def test_one_file_per_image_is_one_dataset(tmp_path):
    for path in write_images(tmp_path):
        write_file(path.with_suffix(".json"), json.dumps([{"image": path.name, "annotations": [ANNOTATION]}]))
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS] * 4


def test_incomplete_box_is_rejected(tmp_path):
    write_images(tmp_path, 1)
    annotation = {"label": "cat", "coordinates": {"x": 30}}
    write_file(tmp_path / "boxes.json", json.dumps([{"image": "0.jpg", "annotations": [annotation]}]))
    with pytest.raises(InputError, match="an entry lacks 'y'"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not JSON"),
        (f"// comment\n{json.dumps([{'image': '0.jpg', 'annotations': [ANNOTATION]}])}", "is not JSON"),
        (json.dumps([{"image": "0.jpg", "annotations": [ANNOTATION | {"label": None}]}]), "an empty name"),
    ],
    ids=["empty", "comment", "null_label"],
)
def test_invalid_split_is_rejected(content, message, tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / split, 1)
    write_file(tmp_path / "train/boxes.json", content)
    write_file(tmp_path / "val/boxes.json", json.dumps([{"image": "0.jpg", "annotations": [ANNOTATION]}]))
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path)
