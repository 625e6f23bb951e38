"""Tests for the COCO JSON reader."""

import itertools
import json

import numpy as np
import pytest
from helpers import make_image
from layouts import (
    DEFAULT_BOX,
    DEFAULT_OBJECTS,
    open_detection_split,
    read_labels,
    read_labels_by_split,
    read_masks,
    read_objects,
    write_coco_file,
    write_image,
    write_images,
)
from pycocotools import mask as coco_masks

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset


def write_annotated_images(annotation_path, image_directory, **overrides):
    rows = [(path.name, "cat", DEFAULT_BOX) for path in write_images(image_directory)]
    write_coco_file(annotation_path, rows, **overrides)


def write_loosely_typed_dataset(root, encoding="utf-8", **overrides):
    """Writes a dataset whose ids and coordinates mix integers, floats and strings, as annotation tools do."""
    content = {
        "images": [
            {"id": 9, "file_name": "sub\\a.jpg", "width": 96, "height": 64},
            {"id": 4, "file_name": "b.jpg"},
        ],
        "categories": [{"id": 17, "name": "cat"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": 1, "image_id": 9.0, "category_id": "17", "bbox": [10, 20.0, "30", 30], **overrides}
        ],
    }
    (root / "images" / "sub").mkdir(parents=True)
    for name in ("sub/a.jpg", "b.jpg"):
        make_image().save(root / "images" / name)
    (root / "result.json").write_text(json.dumps(content), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_loosely_typed_json_is_parsed(encoding, tmp_path):
    write_loosely_typed_dataset(tmp_path, encoding)
    assert read_objects(tmp_path) == [("cat", (10, 20, 40, 50))]
    split = open_detection_split(tmp_path)
    assert split.class_names == ["car", "cat"]
    assert split.category_ids == {"car": 3, "cat": 17}
    assert [sample.id for sample in split.samples] == [9, 4]


@pytest.mark.parametrize("overrides", [{"category_id": 5}, {"bbox": [1, 2, 3]}, {"bbox": [1, 2, None, 4]}])
def test_invalid_annotation_error_has_its_id(overrides, tmp_path):
    write_loosely_typed_dataset(tmp_path, **overrides)
    with pytest.raises(InputError, match=r"result\.json, annotation 1"):
        read_objects(tmp_path)


def test_filenames_resolve_within_their_split(tmp_path):
    for split in ("train", "val"):
        write_annotated_images(tmp_path / f"{split}.json", tmp_path / f"{split}_pics")
    (tmp_path / "val_pics" / "3.jpg").unlink()
    expected = {f"val_pics/{index}.jpg": DEFAULT_OBJECTS for index in range(3)}
    assert read_labels_by_split(tmp_path)["validation"] == expected


def test_ambiguous_filename_is_rejected(tmp_path):
    write_images(tmp_path / "a")
    write_annotated_images(tmp_path / "boxes.json", tmp_path / "b")
    with pytest.raises(InputError, match=r"may be .*a/3.jpg or .*b/3.jpg"):
        inspect_dataset(tmp_path)


def test_foreign_windows_path_resolves_by_filename(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    write_coco_file(tmp_path / "out.json", [("..\\up\\3\\a.jpg", "cat", DEFAULT_BOX)])
    assert read_labels_by_split(tmp_path) == {"all": {"images/a.jpg": DEFAULT_OBJECTS}}


def test_empty_bbox_is_computed_from_the_polygon(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    polygon = [12, 16, 48, 20, 30, 40]
    write_coco_file(tmp_path / "out.json", [("a.jpg", "cat", DEFAULT_BOX)], bbox=[], segmentation=[polygon])
    assert read_labels_by_split(tmp_path) == {"all": {"images/a.jpg": DEFAULT_OBJECTS}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"bbox": [0.1, 0.2, 0.5, 0.5]}, "seem to be fractions"), ({"iscrowd": 1}, "marked as a crowd")],
)
def test_dataset_without_usable_boxes_is_rejected(overrides, message, tmp_path):
    write_annotated_images(tmp_path / "a.json", tmp_path, **overrides)
    with pytest.raises(InputError, match=message):
        inspect_dataset(tmp_path)


def make_rle_variants():
    mask = np.zeros((64, 96), np.uint8, order="F")
    mask[16:40, 12:48] = 1
    counts = [len(list(run)) for _, run in itertools.groupby(mask.ravel("F"))]
    return [
        {"size": [64, 96], "counts": value} for value in (counts, coco_masks.encode(mask)["counts"].decode())
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        *({"bbox": None, "segmentation": rle} for rle in make_rle_variants()),
        {"bbox": None, "category_id": None, "segmentation": [12, 16, 48, 16, 48, 40, 12, 40]},
        {"bbox": [18, 10, 24, 36], "attributes": {"rotation": 90}},
    ],
    ids=["rle", "compressed_rle", "flat_polygon", "rotated_box"],
)
def test_annotation_variant_gives_a_box_and_a_mask(overrides, tmp_path):
    write_annotated_images(tmp_path / "out.json", tmp_path, **overrides)
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS] * 4
    _, masks = read_masks(tmp_path, task="segmentation")
    assert masks[0].sum() == masks[0][16:40, 12:48].sum() == 24 * 36


def test_detection_keeps_all_polygons_of_an_object(tmp_path):
    polygons = [[12, 16, 20, 16, 20, 40], [30, 16, 48, 16, 48, 40.5]]
    write_annotated_images(tmp_path / "out.json", tmp_path, segmentation=polygons)
    [annotation] = open_detection_split(tmp_path).samples[0].objects
    assert list(map(list, annotation.segmentation)) == polygons
    assert "--task segmentation" in "".join(inspect_dataset(tmp_path)["problems"])


def test_keypoints_file_is_read_only_without_an_instances_file(tmp_path):
    write_annotated_images(tmp_path / "person_keypoints.json", tmp_path)
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS] * 4
    write_coco_file(tmp_path / "instances.json", [(f"{index}.jpg", "dog", DEFAULT_BOX) for index in range(4)])
    assert inspect_dataset(tmp_path)["classes"] == ["dog"]


def test_corners_in_bbox_are_rejected(tmp_path):
    write_annotated_images(tmp_path / "out.json", tmp_path, bbox=[50, 30, 90, 60])
    with pytest.raises(InputError, match="width and height are the corner"):
        read_labels(tmp_path)


def test_image_with_two_entries_needs_consistent_objects(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_coco_file(tmp_path / "out.json", [("a.jpg", "cat", DEFAULT_BOX)] * 2)
    content = json.loads(path.read_text())
    content["images"].insert(0, {"id": 7, "file_name": "a.jpg"})
    path.write_text(json.dumps(content))
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS]
    write_coco_file(path, [("a.jpg", "cat", DEFAULT_BOX), ("a.jpg", "dog", DEFAULT_BOX)])
    with pytest.raises(InputError, match="two different annotations"):
        read_labels(tmp_path)
