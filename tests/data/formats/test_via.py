"""Tests for the VGG Image Annotator reader."""

import json
import math

import pytest
from layouts import DEFAULT_BOX, DEFAULT_OBJECTS, read_labels, read_masks, write_file, write_image

from keras_resnet import InputError
from keras_resnet.data.formats import via
from keras_resnet.data.formats.candidates import DataOptions, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryTree

RECTANGLE = {"name": "rect", "x": 12, "y": 16, "width": 36, "height": 24}


def write_region(root, shape=RECTANGLE, attributes=None, layout="list"):
    write_image(root / "a.jpg")
    region = {
        "shape_attributes": shape,
        "region_attributes": {"kind": "cat"} if attributes is None else attributes,
    }
    regions = {"0": region} if layout == "mapping" else [region]
    content = {"a.jpg123": {"filename": "a.jpg", "size": 123, "regions": regions, "file_attributes": {}}}
    if layout == "project":
        content = {"_via_settings": {}, "_via_img_metadata": content}
    write_file(root / "regions.json", json.dumps(content))


@pytest.mark.parametrize("layout", ["mapping", "list", "project"])
def test_versions_are_parsed(layout, tmp_path):
    write_region(tmp_path, layout=layout)
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS]
    assert read_masks(tmp_path, task="segmentation")[1][0].sum() == 36 * 24


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"name": "polygon", "all_points_x": [12, 48, 20], "all_points_y": [16, 20, 40]}, DEFAULT_BOX),
        ({"name": "circle", "cx": 30, "cy": 20, "r": 10}, (20, 10, 40, 30)),
        ({"name": "ellipse", "cx": 30, "cy": 20, "rx": 10, "ry": 5, "theta": math.pi / 2}, (25, 10, 35, 30)),
    ],
)
def test_shape_gives_its_box(shape, expected, tmp_path):
    write_region(tmp_path, shape)
    assert read_labels(tmp_path) == [[("cat", expected)]]


@pytest.mark.parametrize(
    ("attributes", "expected"), [({}, "object"), ({"kind": {"dog": False, "cat": True}, "remark": ""}, "cat")]
)
def test_class_is_the_only_attribute_that_is_set(attributes, expected, tmp_path):
    write_region(tmp_path, attributes=attributes)
    assert read_labels(tmp_path) == [[(expected, DEFAULT_BOX)]]


def test_several_attributes_need_a_label_column(tmp_path):
    write_region(tmp_path, attributes={"quality": "good", "kind": "cat"})
    with pytest.raises(InputError, match="attributes quality, kind"):
        read_labels(tmp_path)
    [candidate] = via.find_candidates(ScanContext(DirectoryTree(tmp_path), DataOptions(label_column="kind")))
    assert [annotation.name for annotation in candidate.splits["all"]().labels[0].objects] == ["cat"]
    assert candidate.list_alternatives() == [{"label_column": "quality"}, {"label_column": "kind"}]
