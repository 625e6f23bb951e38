"""Tests for JSON Lines tables."""

import json

import pytest
from layouts import DEFAULT_OBJECTS, read_labels, read_labels_by_split, write_file, write_images

from keras_resnet import InputError


def write_metadata(directory, key, values):
    paths = write_images(directory, len(values))
    lines = [
        json.dumps({"file_name": path.name, key: value}) for path, value in zip(paths, values, strict=True)
    ]
    return write_file(directory / "metadata.jsonl", "\n".join(lines))


def test_each_split_has_its_own_metadata_file(tmp_path):
    write_metadata(tmp_path / "train", "label", ["a", "b", "a", "b"])
    write_metadata(tmp_path / "test", "label", ["b", "a"])
    assert read_labels_by_split(tmp_path)["test"] == {"test/0.jpg": "b", "test/1.jpg": "a"}


def test_lists_are_multi_label(tmp_path):
    write_metadata(tmp_path, "animals", [["red fox"], ["red fox", "owl, barn"], [], None])
    assert read_labels(tmp_path) == [{"red fox"}, {"red fox", "owl, barn"}, set()]


def test_objects_are_boxes_with_a_width_and_a_height(tmp_path):
    objects = {"id": [7], "area": [864], "bbox": [[12, 16, 36, 24]], "categories": ["cat"]}
    write_metadata(tmp_path, "objects", [objects, {"bbox": [], "categories": []}])
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS, []]


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"objects": {"bbox": [[1, 2]]}}', '{"objects": {"bbox": [], "categories": [1]}}']
)
def test_invalid_line_is_rejected(line, tmp_path):
    path = write_metadata(tmp_path, "label", ["a", "b"])
    write_file(path, f"{path.read_text()}\n{line}")
    with pytest.raises(InputError, match=r"metadata\.jsonl, line 3"):
        read_labels(tmp_path)
