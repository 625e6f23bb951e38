"""Tests for the size and nesting limits on annotation files."""

import os

import pytest
from layouts import write_file, write_images, write_yolo_file

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.formats import annotation_io


def test_yaml_aliases_are_rejected(tmp_path):
    path = write_file(tmp_path / "file", "a: &a [1]\nnames: [*a, *a]")
    with pytest.raises(InputError, match="uses YAML aliases"):
        annotation_io.read_yaml(str(path))


@pytest.mark.parametrize(
    ("read_file", "text", "message"),
    [
        (annotation_io.read_yaml, "names: " + "[" * 5000, "nested"),
        (annotation_io.read_xml, "<a>" * 5000 + "</a>" * 5000, "depth"),
        (annotation_io.read_json, "[" * 100_000, "nested"),
    ],
    ids=["yaml", "xml", "json"],
)
def test_excessive_nesting_is_rejected(read_file, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_file(str(write_file(tmp_path / "file", text)))


@pytest.mark.parametrize("filename", ["instances.json", "labels.csv", "0.xml", "data.yaml"])
def test_oversized_file_is_rejected(filename, tmp_path):
    [image_path] = write_images(tmp_path, 1)
    if filename == "data.yaml":
        write_yolo_file(image_path)
    os.truncate(write_file(tmp_path / filename, "<annotation>\nnames: []"), 2 * 10**9)
    with pytest.raises(InputError, match=f"{filename} is over the limit"):
        inspect_dataset(tmp_path)
