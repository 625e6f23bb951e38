"""Tests for the rasterization of COCO, YOLO and labelme polygons to semantic masks."""

import json

import numpy as np
import pytest
from helpers import make_image
from layouts import read_masks

from keras_resnet.api.inspect import inspect_dataset

IMAGE_COUNT = 3
VERTICES = [(10, 8), (60, 8), (60, 40), (10, 40)]
EXPECTED_MASK = np.zeros((64, 96), np.uint8)
EXPECTED_MASK[8:40, 10:60] = 1


def write_coco_instances(root, segmentation):
    annotation = {"category_id": 7, "bbox": [10, 8, 50, 32], "segmentation": segmentation}
    content = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(IMAGE_COUNT)],
        "annotations": [{"image_id": index, **annotation} for index in range(IMAGE_COUNT)],
        "categories": [{"id": 7, "name": "pond"}],
    }
    (root / "instances.json").write_text(json.dumps(content))


def write_coco_polygons(root):
    write_coco_instances(root, [np.ravel(VERTICES).tolist()])


def write_coco_rle(root):
    from pycocotools import mask as coco_mask

    counts = coco_mask.encode(np.asfortranarray(EXPECTED_MASK))["counts"].decode()
    write_coco_instances(root, {"size": [64, 96], "counts": counts})


def write_yolo_polygons(root):
    (root / "classes.txt").write_text("pond")
    for index in range(IMAGE_COUNT):
        (root / f"{index}.txt").write_text("0 " + " ".join(f"{x / 96} {y / 64}" for x, y in VERTICES))


def write_labelme_polygons(root):
    shapes = [{"label": "pond", "points": VERTICES, "shape_type": "polygon"}]
    for index in range(IMAGE_COUNT):
        (root / f"{index}.json").write_text(json.dumps({"shapes": shapes, "imagePath": f"{index}.jpg"}))


@pytest.fixture(params=[write_coco_polygons, write_coco_rle, write_yolo_polygons, write_labelme_polygons])
def polygon_dataset(request, tmp_path):
    for index in range(IMAGE_COUNT):
        make_image(seed=index).save(tmp_path / f"{index}.jpg")
    request.param(tmp_path)
    return tmp_path


def test_default_task_is_detection(polygon_dataset):
    assert inspect_dataset(polygon_dataset)["task"] == "detection"


def test_polygons_are_rasterized_for_segmentation(polygon_dataset):
    class_names, masks = read_masks(polygon_dataset, task="segmentation")
    assert class_names == ["background", "pond"]
    np.testing.assert_array_equal(masks, [EXPECTED_MASK] * IMAGE_COUNT)
