"""Tests for the labelme reader."""

import base64
import json

import numpy as np
from helpers import encode_image
from layouts import read_labels, read_masks, write_file, write_image
from PIL import Image, ImageDraw

from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.loading import DataOptions, open_raw_splits


def make_shape(label, shape_type, points, **fields):
    return {"label": label, "shape_type": shape_type, "points": points, **fields}


def write_shapes(image_path, *shapes, **fields):
    write_image(image_path)
    content = {"shapes": shapes, "imagePath": image_path.name, "imageHeight": 64, "imageWidth": 96, **fields}
    write_file(image_path.with_suffix(".json"), json.dumps(content))


def test_shapes_with_one_label_and_group_id_are_one_object(tmp_path):
    write_shapes(
        tmp_path / "a.jpg",
        make_shape("cat", "rectangle", [[2, 2], [10, 10]], group_id=0),
        make_shape("dog", "rectangle", [[40, 2], [50, 10]], group_id=0),
        make_shape("cat", "rectangle", [[20, 2], [30, 12]], group_id=0),
        make_shape("cat", "rectangle", [[2, 40], [10, 50]], group_id=None),
    )
    assert read_labels(tmp_path) == [
        [("cat", (2, 2, 30, 12)), ("dog", (40, 2, 50, 10)), ("cat", (2, 40, 10, 50))]
    ]
    _, [mask] = read_masks(tmp_path, task="segmentation")
    assert mask[5, [5, 15, 25, 45]].tolist() == [1, 0, 1, 2]


def test_ignore_and_background_regions_are_not_objects(tmp_path):
    write_shapes(
        tmp_path / "a.jpg",
        make_shape("cat", "rectangle", [[0, 0], [40, 40]]),
        make_shape("_background_", "rectangle", [[10, 0], [20, 10]]),
        make_shape("__ignore__", "rectangle", [[30, 0], [50, 10]]),
    )
    assert read_labels(tmp_path) == [[("cat", (0, 0, 40, 40))]]
    class_names, [mask] = read_masks(tmp_path, task="segmentation")
    assert class_names == ["background", "cat"]
    assert mask[5, [5, 15, 35, 45, 55]].tolist() == [1, 0, IGNORE_INDEX, IGNORE_INDEX, 0]


def test_lines_and_points_match_pillow(tmp_path):
    points = [(10, 10), (50, 20), (60, 50)]
    write_shapes(
        tmp_path / "a.jpg", make_shape("wire", "linestrip", points), make_shape("wire", "point", [(80, 20)])
    )
    expected = Image.new("1", (96, 64))
    ImageDraw.Draw(expected).line(points, fill=1, width=10)
    ImageDraw.Draw(expected).ellipse((75, 15, 85, 25), fill=1)
    _, [mask] = read_masks(tmp_path, task="segmentation")
    # Pillow centers pixels on integer coordinates, which shifts its shapes by half a pixel.
    assert np.logical_and(mask, expected).sum() > 0.8 * np.logical_or(mask, expected).sum()
    assert read_labels(tmp_path)[0][1] == ("wire", (75, 15, 85, 25))


def test_mask_shape_is_pasted_at_its_corner(tmp_path):
    bitmap = np.tri(8, 12, dtype=np.uint8)
    data = base64.b64encode(encode_image(Image.fromarray(bitmap), "PNG")).decode()
    write_shapes(tmp_path / "a.jpg", make_shape("cat", "mask", [[20, 30], [31, 37]], mask=data))
    _, [mask] = read_masks(tmp_path, task="segmentation")
    np.testing.assert_array_equal(mask, np.pad(bitmap, [(30, 26), (20, 64)]))


def test_embedded_image_is_extracted_outside_the_dataset(tmp_path):
    root, shape = tmp_path / "dataset", make_shape("cat", "rectangle", [[2, 2], [10, 10]])
    image_bytes = write_image(tmp_path / "embedded.jpg").read_bytes()
    write_shapes(root / "train/a.jpg", shape, imageData=base64.b64encode(image_bytes).decode())
    write_shapes(root / "val/a.jpg", shape)
    (root / "train/a.jpg").unlink()
    files = sorted(root.rglob("*"))
    [path] = open_raw_splits(root, DataOptions()).get_split("train").paths
    with open(path, "rb") as file:
        assert file.read() == image_bytes
    assert sorted(root.rglob("*")) == files
