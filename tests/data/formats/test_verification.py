"""Tests for the checks that a dataset must pass after its format has read it."""

import json
import zlib

import pytest
from helpers import encode_image, make_image
from layouts import (
    read_labels_by_split,
    read_problems,
    read_suggested_flags,
    run_suggested_commands,
    write_class_directories,
    write_coco_file,
    write_file,
    write_images,
    write_mask,
    write_voc_file,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.loading import DataOptions, open_raw_splits


def write_noise_images(directory, image_count=4, name_template="{}.jpg"):
    paths = [directory / name_template.format(index) for index in range(image_count)]
    return [
        write_file(
            path, encode_image(make_image(seed=zlib.crc32(path.name.encode() + directory.name.encode())))
        )
        for path in paths
    ]


def test_unread_sidecars_reject_class_directories(tmp_path):
    write_class_directories(tmp_path)
    for path in list(tmp_path.glob("*/*")):
        write_file(path.with_suffix(".pts"), "12 30")
    with pytest.raises(
        InputError, match=r"8 \.pts files are named after the images and are not read: cat/0\.pts"
    ):
        inspect_dataset(tmp_path)
    assert [summary["classes"] for summary in run_suggested_commands(tmp_path)] == [["cat", "dog"]]


def test_unread_file_that_names_the_images_rejects_class_directories(tmp_path):
    names = [
        path.name for site in ("north", "south") for path in write_images(tmp_path / site, 4, site + "{}.jpg")
    ]
    write_file(tmp_path / "regions.json", json.dumps({"frames": {name: {"shapes2d": [1]} for name in names}}))
    with pytest.raises(InputError, match=r"regions\.json names the images and is not read"):
        inspect_dataset(tmp_path)


def test_model_outputs_and_name_lists_do_not_reject_class_directories(tmp_path):
    names = [
        path.name for name in ("cat", "dog") for path in write_images(tmp_path / name, 4, name + "{}.jpg")
    ]
    write_file(tmp_path / "predictions.json", json.dumps(dict.fromkeys(names, 0.5)))
    write_file(tmp_path / "blurry.txt", "\n".join(names[:3]))
    assert inspect_dataset(tmp_path)["classes"] == ["cat", "dog"]


def test_unread_sidecars_beside_boxes_are_reported(tmp_path):
    for path in write_images(tmp_path):
        write_voc_file(path)
        write_file(path.with_suffix(".mat"), "")
    assert "4 .mat files are named after the images" in read_problems(tmp_path)


def test_masks_are_not_offered_as_images_of_a_class(tmp_path):
    for name in ("benign", "malignant"):
        for path in write_noise_images(tmp_path / name, 6):
            write_mask(path.with_name(f"{path.stem}-drawn.png"))
    with pytest.raises(InputError, match="Some of its images are the masks of others"):
        inspect_dataset(tmp_path)
    assert {summary["task"] for summary in run_suggested_commands(tmp_path)} == {"segmentation"}


def test_unread_masks_reject_class_directories(tmp_path):
    for name in ("cat", "dog"):
        for path in write_noise_images(tmp_path / "data" / name, 6, name + "{}.jpg"):
            write_mask(tmp_path / "data" / "images" / f"{path.stem}-cutout.png")
    tasks = [summary["task"] for summary in run_suggested_commands(tmp_path)]
    assert sorted(tasks) == ["classification", "segmentation"]


def test_directory_for_each_image_is_rejected_for_training_only(tmp_path):
    write_class_directories(tmp_path, [f"case{index}" for index in range(12)], 1)
    with pytest.raises(InputError, match="12 classes for 12 training images"):
        inspect_dataset(tmp_path)
    assert not read_suggested_flags(tmp_path)
    assert len(open_raw_splits(tmp_path, DataOptions(), is_for_training=False).get_split("all")) == 12
    assert "12 classes for 12 training images" in read_problems(tmp_path, labels="folders")


def test_pattern_whose_classes_are_splits_is_rejected(tmp_path):
    write_class_directories(tmp_path, ("train", "valid"))
    with pytest.raises(
        InputError, match="Its classes are named like splits or other parts of a dataset: train, valid"
    ):
        inspect_dataset(tmp_path, image_pattern="{class}/*.jpg")
    assert not read_suggested_flags(tmp_path)


def test_training_split_of_one_class_names_the_cause(tmp_path):
    write_class_directories(tmp_path / "train", ["good"])
    write_class_directories(tmp_path / "test", ["good", "dent"])
    with pytest.raises(InputError, match="only the class good, and dent occur only in evaluation"):
        inspect_dataset(tmp_path)


def test_archives_are_named_as_the_cause(tmp_path):
    for name in ("cat", "dog"):
        write_file(tmp_path / f"{name}.zip", b"PK\x05\x06" + bytes(18))
    with pytest.raises(InputError, match=r"Archives are not read, so extract cat\.zip, dog\.zip"):
        inspect_dataset(tmp_path)


def test_second_annotation_file_with_other_classes_is_ambiguous(tmp_path):
    names = [path.name for path in write_images(tmp_path / "images", 12)]
    rows = [(name, "cat", (1, 2, 30, 40)) for name in names]
    write_coco_file(tmp_path / "first.json", rows)
    write_coco_file(tmp_path / "second.json", [(names[0], "dog", (1, 2, 30, 40)), *rows[1:]])
    assert [summary["classes"] for summary in run_suggested_commands(tmp_path)] == [["cat"], ["cat", "dog"]]


def test_dataset_whose_images_do_not_fit_is_not_suggested(tmp_path):
    names = [path.name for path in write_images(tmp_path / "images")]
    write_coco_file(tmp_path / "pixels.json", [(name, "cat", (1, 2, 30, 40)) for name in names])
    write_coco_file(tmp_path / "fractions.json", [(name, "cat", (0.1, 0.1, 0.5, 0.5)) for name in names])
    assert [flags["labels"] for flags in read_suggested_flags(tmp_path)] == ["pixels.json"]


@pytest.fixture
def mask_directory(tmp_path):
    for path in write_noise_images(tmp_path / "images", 6):
        write_mask(tmp_path / "masks" / f"{path.stem}.png")
    return tmp_path


def read_stems_by_split(data):
    return {split: [path[7:-4] for path in labels] for split, labels in read_labels_by_split(data).items()}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train.txt": "0\n1\n2", "val.txt": "3\n4"}, {"train": list("012"), "validation": list("34")}),
        (
            {"sets/trainval.txt": "0\n1\n2\n3", "sets/test.txt": "3\n5"},
            {"train": list("0123"), "test": ["5"]},
        ),
        ({"train.txt": "0\n1", "val.txt": "2"}, {"train": list("01"), "validation": ["2"]}),
        ({"test.txt": "2\n3\n4\n5"}, {"train": list("01"), "test": list("2345")}),
        ({"train.txt": "0\n7\n8", "val.txt": "1\n9"}, {"all": list("012345")}),
        ({"trainval.txt": "0\n1\n2", "val.txt": "2"}, {"train": list("01"), "validation": ["2"]}),
        ({"val_ids.txt": "images/4.jpg\nimages/5.jpg"}, {"train": list("0123"), "validation": list("45")}),
    ],
)
def test_name_lists_define_the_splits_of_masks(lists, expected, mask_directory):
    for name, content in lists.items():
        write_file(mask_directory / name, content)
    assert read_stems_by_split(mask_directory) == expected


def test_lists_of_several_folds_are_reported_and_unused(mask_directory):
    for fold, (train, validation) in enumerate([("0123", "45"), ("2345", "01")]):
        write_file(mask_directory / f"fold{fold}" / "train.txt", "\n".join(train))
        write_file(mask_directory / f"fold{fold}" / "val.txt", "\n".join(validation))
    assert read_stems_by_split(mask_directory) == {"all": list("012345")}
    assert "divide the images in several ways" in read_problems(mask_directory)


def test_table_named_like_a_log_is_suggested(tmp_path):
    rows = [f"{path.name},{index / 8}" for index, path in enumerate(write_images(tmp_path / "frames", 6))]
    write_file(tmp_path / "steering_log.csv", "\n".join(["image,angle", *rows]))
    assert [summary["classes"] for summary in run_suggested_commands(tmp_path)] == [["angle"]]


def test_table_without_image_names_is_named_as_the_cause(tmp_path):
    write_images(tmp_path, 3, "part{}.jpg")
    write_file(tmp_path / "counts.csv", "7\n9\n4")
    with pytest.raises(InputError, match=r"column of image names .* not found in counts\.csv"):
        inspect_dataset(tmp_path)


def test_table_that_omits_a_class_directory_is_not_its_duplicate(tmp_path):
    write_class_directories(tmp_path, images_per_class=10)
    write_images(tmp_path / "blurred", 2)
    rows = [f"{name}/{index}.jpg,{name}" for name in ("cat", "dog") for index in range(10)]
    write_file(tmp_path / "labels.csv", "\n".join(["image,label", *rows]))
    assert run_suggested_commands(tmp_path)[0]["classes"] == ["cat", "dog"]


def test_annotation_files_in_an_unknown_format_are_named_as_the_cause(tmp_path):
    for path in write_images(tmp_path / "images"):
        write_file(tmp_path / "truth" / f"{path.stem}.mat", "")
    with pytest.raises(InputError, match=r"4 \.mat files are named after the images"):
        inspect_dataset(tmp_path)


def test_images_with_undeclared_pages_are_rejected(tmp_path):
    for seed, name in enumerate(["cat", "dog"] * 3):
        (tmp_path / name).mkdir(exist_ok=True)
        pages = [make_image(seed=2 * seed + offset).convert("L") for offset in range(2)]
        pages[0].save(tmp_path / name / f"{seed}.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(InputError, match="have several pages that are not declared as channels"):
        inspect_dataset(tmp_path)


def test_table_in_each_directory_rejects_class_directories(tmp_path):
    for index in range(12):
        write_images(tmp_path / f"visit{index}", 2)
        write_file(tmp_path / f"visit{index}" / "labels.csv", "image,label\n0.jpg,cat\n1.jpg,dog")
    with pytest.raises(InputError, match="and 10 more each label a few of the images"):
        inspect_dataset(tmp_path)


def test_directory_of_unpaired_masks_rejects_class_directories(tmp_path):
    write_noise_images(tmp_path / "scans")
    for name in "abcd":
        write_mask(tmp_path / "truth" / f"{name}.png")
    with pytest.raises(InputError, match="Some of its images look like masks"):
        inspect_dataset(tmp_path)
