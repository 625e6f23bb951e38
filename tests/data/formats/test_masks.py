"""Tests for the pairing of segmentation masks with images."""

import numpy as np
import pytest
from helpers import encode_with_orientation, make_image
from layouts import (
    make_class_mask,
    read_labels_by_split,
    read_masks,
    to_palette_image,
    write_class_directories,
    write_file,
    write_image,
    write_mask,
    write_mask_dataset,
)
from PIL import Image

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.formats.candidates import DataOptions, ImageLabelPair, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.masks import build_paired_candidate, find_candidates


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("train/{}.jpg", "trainannot/{}.png"),
        ("frames/train/{}.jpg", "ground_truth/train/{}_gt.png"),
        ("tiles/{}.jpg", "tiles/{}_mask.png"),
        ("{}.jpg", "{}.png"),
    ],
)
def test_masks_are_paired_with_images(image_template, mask_template, tmp_path):
    expected = {image_template.format(index): mask_template.format(index) for index in range(3)}
    for image_path, mask_path in expected.items():
        write_image(tmp_path / image_path)
        write_mask(tmp_path / mask_path)
    assert list(read_labels_by_split(tmp_path).values()) == [expected]


def test_case_directories_with_fixed_file_names_are_paired(tmp_path):
    expected = {f"case{index}/image.jpg": f"case{index}/mask.png" for index in range(3)}
    for image_path, mask_path in expected.items():
        write_image(tmp_path / image_path)
        write_mask(tmp_path / mask_path)
    assert read_labels_by_split(tmp_path, task="segmentation") == {"all": expected}


def test_class_named_mask_is_not_segmentation(tmp_path):
    write_class_directories(tmp_path, ("mask", "no_mask"))
    summary = inspect_dataset(tmp_path)
    assert summary["task"] == "classification"
    assert summary["classes"] == ["mask", "no_mask"]


def test_mask_size_mismatch_is_rejected(tmp_path):
    masks = [Image.fromarray(make_class_mask(seed)) for seed in range(4)]
    masks[2] = masks[2].resize((48, 48), Image.NEAREST)
    with pytest.raises(InputError, match=r"2\.png is 48x48, but its image .*2\.jpg is 96x64"):
        read_masks(write_mask_dataset(tmp_path, masks))


def test_mask_with_the_same_aspect_ratio_is_resized(tmp_path):
    expected = [make_class_mask(seed) for seed in range(4)]
    _, masks = read_masks(
        write_mask_dataset(tmp_path, [Image.fromarray(mask.repeat(2, 0).repeat(2, 1)) for mask in expected])
    )
    np.testing.assert_array_equal(masks, expected)


def test_mask_of_stored_pixels_follows_the_exif_orientation(tmp_path):
    expected = [make_class_mask(seed) for seed in range(3)]
    write_mask_dataset(tmp_path, [Image.fromarray(np.rot90(mask)) for mask in expected])
    for index in range(3):
        write_file(tmp_path / "images" / f"{index}.jpg", encode_with_orientation(make_image(seed=index), 6))
    _, masks = read_masks(tmp_path)
    np.testing.assert_array_equal(masks, expected)


def test_voc_image_sets_define_the_splits(tmp_path):
    """The instance masks in SegmentationObject must not make the dataset ambiguous."""
    masks = [to_palette_image(make_class_mask(seed)) for seed in range(5)]
    for directory in ("SegmentationClass", "SegmentationObject"):
        write_mask_dataset(tmp_path, masks, image_directory="JPEGImages", mask_directory=directory)
    for split, stems in {"train": "0\n1\n2", "val": "3\n4", "trainval": "0\n1\n2\n3\n4"}.items():
        write_file(tmp_path / "ImageSets" / "Segmentation" / f"{split}.txt", stems)
    assert inspect_dataset(tmp_path)["splits"] == {"train": 3, "validation": 2}


def scan_directory(root):
    return ScanContext(DirectoryTree(root), DataOptions())


def write_binary_mask(path, is_foreground):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(is_foreground).save(path)
    return str(path)


def test_mask_belongs_to_the_image_with_the_longest_name(tmp_path):
    expected = {
        f"s{index}{side}.jpg": f"s{index}{side}_mask.png" for index in range(3) for side in ("", "_L")
    }
    for image_path, mask_path in expected.items():
        write_image(tmp_path / image_path)
        write_mask(tmp_path / mask_path)
    assert read_labels_by_split(tmp_path) == {"all": expected}


@pytest.mark.parametrize(
    ("image_template", "mask_templates"),
    [
        ("{:02}.jpg", ["{:02}_mask.png", "{:02}_mask_1.png"]),
        ("case{:02}/images/scan.jpg", ["case{:02}/masks/0.png", "case{:02}/masks/1.png"]),
    ],
)
def test_masks_of_one_image_are_merged(image_template, mask_templates, tmp_path):
    expected = np.array([make_class_mask(seed) for seed in range(10)])
    for index, mask in enumerate(expected):
        write_image(tmp_path / image_template.format(index))
        for value, template in enumerate(mask_templates, 1):
            write_binary_mask(tmp_path / template.format(index), mask == value)
    [candidate] = find_candidates(scan_directory(tmp_path))
    manifest = candidate.splits["all"]()
    assert manifest.class_names == ["background", "foreground"]
    np.testing.assert_array_equal([mask.load_class_indices() for mask in manifest.labels], expected > 0)
    assert (
        manifest.labels[0].count_pixels_by_class().tolist() == np.bincount(expected[0].ravel() > 0).tolist()
    )


def test_masks_named_after_classes_are_not_merged(tmp_path):
    for index in range(10):
        write_image(tmp_path / f"case{index}/images/scan.jpg")
        for name in ("liver", "kidney"):
            write_mask(tmp_path / f"case{index}/masks/{name}.png")
    assert find_candidates(scan_directory(tmp_path)) == []


def test_path_class_is_the_class_of_the_foreground(tmp_path):
    expected = make_class_mask(0, 2)
    expected[expected.any(1).argmax() + 1, expected.any(0)] = 2
    label_files = {
        write_binary_mask(tmp_path / "vein.png", expected == 2): "vein",
        write_binary_mask(tmp_path / "liver.png", expected > 0): "liver",
    }
    pairs = [ImageLabelPair("a.jpg", label_files, "all"), ImageLabelPair("b.jpg", {}, "all")]
    manifest = build_paired_candidate(scan_directory(tmp_path), pairs).splits["all"]()
    assert manifest.class_names == ["background", "liver", "vein"]
    assert manifest.left_out == {"b.jpg": "it has no mask"}
    np.testing.assert_array_equal(manifest.labels[0].load_class_indices(), expected)


@pytest.mark.parametrize("template", ["masks/{}_gt.png", "masks/{}.bmp", "labels/{}.png"])
def test_second_set_of_masks_is_a_second_candidate(template, tmp_path):
    write_mask_dataset(tmp_path, [Image.fromarray(make_class_mask(seed)) for seed in range(3)])
    for index in range(3):
        write_binary_mask(tmp_path / template.format(index), make_class_mask(index) == 1)
    assert [len(candidate.label_files) for candidate in find_candidates(scan_directory(tmp_path))] == [3, 3]


def test_mask_without_image_is_reported(tmp_path):
    write_mask_dataset(tmp_path, [Image.fromarray(make_class_mask(seed)) for seed in range(5)])
    (tmp_path / "images" / "2.jpg").unlink()
    assert "masks/2.png" in "".join(inspect_dataset(tmp_path)["problems"])


def test_data_yaml_defines_the_splits(tmp_path):
    for directory, mask_count in {"day": 3, "night": 2}.items():
        for index in range(mask_count):
            write_image(tmp_path / f"images/{directory}/{index}.jpg")
            write_mask(tmp_path / f"masks/{directory}/{index}.png")
    write_file(tmp_path / "data.yaml", "train: images/day\nval: images/night\nnames: [field, road, pond]")
    labels = read_labels_by_split(tmp_path, task="segmentation")
    assert {split: len(images) for split, images in labels.items()} == {"train": 3, "validation": 2}
