"""Tests for `--image_pattern` and `--label_pattern`, and for the patterns that an error message proposes."""

import random
import re

import numpy as np
import pytest
from helpers import encode_image, make_image
from layouts import (
    DEFAULT_OBJECTS,
    make_class_mask,
    read_labels,
    read_labels_by_split,
    read_masks,
    read_problems,
    read_suggested_flags,
    write_coco_file,
    write_file,
    write_image,
    write_images,
    write_labelme_file,
    write_mask,
    write_voc_file,
    write_yolo_file,
)
from PIL import Image

from keras_resnet import InputError
from keras_resnet.data.formats.path_patterns import PathPattern


def write_noise_image(path, seed):
    return write_file(path, encode_image(make_image(seed=seed), "PNG" if path.suffix == ".png" else "JPEG"))


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("{class}_*.jpg", "great_dane_12.jpg", {"class": "great_dane"}),
        ("*_{class}.jpg", "12_great_dane.JPG", {"class": "great_dane"}),
        ("{class}*.jpg", "cat12.jpg", {"class": "cat"}),
        ("{class} (*).jpg", "cat (1).jpg", {"class": "cat"}),
        ("{id}/images/{id}.png", "a1/images/a1.png", {"id": "a1"}),
        ("{id}/images/{id}.png", "a1/images/a2.png", None),
        ("*/{id}.png", "a/b/1.png", None),
        ("**/{id}.png", "a/b/1.png", {"id": "1"}),
        ("**/{id}.png", "1.png", {"id": "1"}),
        (".\\[raw]\\{id}.png", "[raw]/1.png", {"id": "1"}),
        ("cafe\u0301/{id}.png", "caf\u00e9/1.png", {"id": "1"}),
    ],
)
def test_pattern_matches_fields(pattern, path, expected):
    assert PathPattern(pattern).match_paths([path]).get(path) == expected


def test_classes_and_splits_come_from_the_paths(tmp_path):
    for path in (
        "Training/train.1.jpg",
        "Training/bus.2.jpg",
        "Training/Bus.3.jpg",
        "Training/bus.4.jpg",
        "val/bus.1.jpg",
    ):
        write_image(tmp_path / path)
    labels = read_labels_by_split(tmp_path, image_pattern="{split}/{class}.*.jpg")
    assert list(labels["train"].values()) == ["bus", "bus", "bus", "train"]
    assert labels["validation"] == {"val/bus.1.jpg": "bus"}


def test_class_directory_named_like_a_split_is_not_a_split(tmp_path):
    for name in ("bus", "train"):
        write_images(tmp_path / name, 2)
    assert read_labels(tmp_path, image_pattern="{class}/*") == ["bus", "bus", "train", "train"]


def test_numeric_class_field_is_a_regression_target(tmp_path):
    for name in ("25_a.jpg", "31.5_b.jpg"):
        write_image(tmp_path / name)
    assert read_labels(tmp_path, image_pattern="{class}_*", task="regression") == [[25], [31.5]]
    with pytest.raises(InputError, match=r"must be a number, but in .*25_a.jpg it is 'a'"):
        read_labels(tmp_path, image_pattern="*_{class}.jpg", task="regression")


@pytest.mark.parametrize(
    ("suffix", "write_labels"),
    [("xml", write_voc_file), ("json", write_labelme_file), ("txt", write_yolo_file)],
)
def test_annotation_files_pair_by_id(suffix, write_labels, tmp_path):
    write_file(tmp_path / "classes.txt", "cat")
    for index in range(3):
        write_image(tmp_path / "camera" / f"frame-{index}.jpg")
        write_labels(tmp_path / "review" / f"{index}-final.jpg")
    labels = read_labels(
        tmp_path, image_pattern="camera/frame-{id}.jpg", label_pattern=f"review/{{id}}-final.{suffix}"
    )
    assert labels == [DEFAULT_OBJECTS] * 3


def test_class_field_of_masks_names_their_foreground(tmp_path):
    expected = make_class_mask(0)
    for index in range(3):
        write_noise_image(tmp_path / f"{index}.jpg", index)
        for class_index, name in enumerate(("kidney", "liver"), 1):
            mask = Image.fromarray(np.uint8(expected == class_index) * 255)
            write_file(tmp_path / name / f"{index}.png", encode_image(mask, "PNG"))
    class_names, masks = read_masks(tmp_path, image_pattern="{id}.jpg", label_pattern="{class}/{id}.png")
    assert class_names == ["background", "kidney", "liver"]
    np.testing.assert_array_equal(masks, [expected] * 3)


def test_file_matching_both_patterns_belongs_to_the_more_specific(tmp_path):
    for index in range(2):
        write_noise_image(tmp_path / f"{index}.png", index)
        write_mask(tmp_path / f"{index}-roi.png")
    write_mask(tmp_path / "7-roi.png")
    flags = {"image_pattern": "{id}.png", "label_pattern": "{id}-roi.png"}
    assert read_labels_by_split(tmp_path, **flags) == {"all": {"0.png": "0-roi.png", "1.png": "1-roi.png"}}
    assert "1 files match --label_pattern and have no image: 7-roi.png" in read_problems(tmp_path, **flags)


def test_image_pattern_alone_selects_among_images_with_one_name(tmp_path):
    for directory in ("left", "right"):
        write_images(tmp_path / directory, 2)
    write_coco_file(tmp_path / "boxes.json", [(f"{index}.jpg", *DEFAULT_OBJECTS[0]) for index in range(2)])
    labels = read_labels_by_split(tmp_path, image_pattern="right/*")
    assert list(labels["all"]) == ["right/0.jpg", "right/1.jpg"]


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern", "message"),
    [
        ("{name}.jpg", None, "unknown field {name}"),
        ("photos/{class}.jpg", None, "matches no file"),
        (None, "m/{id}.png", "needs --image_pattern"),
        ("a/*.jpg", "m/{id}.png", "need a common field"),
        ("*/{id}.jpg", "m/{id}.png", "m/0.png pairs with both a/0.jpg and b/0.jpg"),
        ("a/{id}.jpg", "{id}/0.png", "No image pairs with a label file"),
        ("a/{id}.jpg", "m/{id}.*", "It must match one kind"),
        ("*_*_*_*_*_*_*_*_*", None, "over 8 wildcards"),
    ],
)
def test_invalid_pattern_is_rejected(image_pattern, label_pattern, message, tmp_path):
    for directory in "ab":
        write_images(tmp_path / directory, 2)
    write_mask(tmp_path / "m" / "0.png")
    write_voc_file(tmp_path / "m" / "1.xml")
    with pytest.raises(InputError, match=re.escape(message)):
        read_labels(tmp_path, image_pattern=image_pattern, label_pattern=label_pattern)


@pytest.mark.parametrize(
    "template",
    ["{name}.{index}.jpg", "photos/{index:03}_{name}.jpg", "{name}{index}.jpg", "p{index}/{name}/1.jpg"],
)
def test_first_suggestion_reads_the_classes_in_the_paths(template, tmp_path):
    expected = {
        template.format(name=name, index=index): name for name in ("oak", "red_elm") for index in range(12)
    }
    for path in expected:
        write_image(tmp_path / path)
    flags = read_suggested_flags(tmp_path)
    assert {"all": expected} in [read_labels_by_split(**item) for item in flags[:2]]


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        (
            "rgb/{split}/{site}/{site}_{index:04}_left.png",
            "fine/{split}/{site}/{site}_{index:04}_fine_ids.png",
        ),
        ("{split}/scans/{index:02}_{split}.jpg", "{split}/expert/{index:02}_manual1.png"),
        ("{split}/{uid}/scan.png", "{split}/{uid}/outline.png"),
        ("{split}/{uid}/picture/{uid}.png", "{split}/{uid}/objects/{other_uid}.png"),
        ("{split}/{site}/photos/part{repeated}.jpg", "{split}/{site}/painted/drawn{repeated}.png"),
        ("{split}/{{v1}}/scans/{index}.jpg", "{split}/{{v1}}/painted/{index}-a.png"),
        ("{split}_x/volume{index}.png", "{split}_y/lesion{index}.png"),
    ],
)
def test_first_suggestion_pairs_the_masks(image_template, mask_template, tmp_path):
    rng, expected = random.Random(0), {"train": {}, "validation": {}}
    for index in range(12):
        split = "train" if index < 9 else "val"
        fields = {"index": index, "repeated": index % 3, "site": ("ash", "bay", "cove", "dale")[index // 3]}
        fields |= {"split": split, "uid": rng.randbytes(8).hex(), "other_uid": rng.randbytes(8).hex()}
        image, mask = image_template.format(**fields), mask_template.format(**fields)
        write_noise_image(tmp_path / image, index)
        write_mask(tmp_path / mask)
        expected["train" if index < 9 else "validation"][image] = mask
    assert read_labels_by_split(**read_suggested_flags(tmp_path)[0]) == expected


@pytest.mark.parametrize("line", ["cat 12 16 48 40", "12,16,48,40,cat"])
def test_pixel_corners_in_text_files_are_suggested(line, tmp_path):
    for index in range(3):
        write_image(tmp_path / "boards" / f"{index}_test.jpg")
        write_file(tmp_path / "notes" / f"{index}.txt", line)
    assert read_labels(**read_suggested_flags(tmp_path)[0]) == [DEFAULT_OBJECTS] * 3


@pytest.mark.parametrize(
    "line", ["1 12 16 48 40\n1 60 16 20 10", "1 2 3 4 5"], ids=["sizes", "either_class_position"]
)
def test_pixel_values_that_are_not_clearly_corners_are_rejected(line, tmp_path):
    write_file(write_image(tmp_path / "0.jpg").with_suffix(".txt"), line)
    with pytest.raises(InputError, match="not in fractions"):
        read_labels(tmp_path, image_pattern="{id}.jpg", label_pattern="{id}.txt")


def test_classes_in_names_without_an_image_suffix_are_suggested(tmp_path):
    for path in (f"person{index}.{name}" for index in range(4) for name in ("glad", "sad")):
        write_image(tmp_path / path)
    assert read_labels(**read_suggested_flags(tmp_path)[0]) == ["glad", "sad"] * 4
