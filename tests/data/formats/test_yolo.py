"""Tests for the YOLO label and config readers."""

import pytest
from layouts import (
    DEFAULT_BOX,
    DEFAULT_OBJECTS,
    read_labels_by_split,
    write_file,
    write_image,
    write_images,
    write_yolo_file,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

BOX_LINE = "0 0.3125 0.4375 0.375 0.375"  # DEFAULT_BOX
FOREIGN_CONFIG = "  train: C:\\sets\\train\\images\n  val: ../test/images\n  names: {0: no, 1: cat}"


@pytest.fixture
def yolo_directory(tmp_path):
    """Returns a dataset without a config. It has a box, a polygon and a background image."""
    for name in ("train/images/1.jpg", "train/images/2.jpg", "test/images/1.jpg"):
        write_image(tmp_path / name)
    write_yolo_file(tmp_path / "train/labels/1.txt", 1)
    write_file(tmp_path / "test/labels/1.txt", "\ufeff0 0.125 0.25 0.5 0.3 0.2 0.625\r\n\r\n")
    return tmp_path


def test_class_names_default_to_indices(yolo_directory):
    assert inspect_dataset(yolo_directory)["classes"] == ["1"]


@pytest.mark.parametrize("data", [".", "data.yaml"])
def test_config_with_foreign_paths_is_applied(data, yolo_directory):
    write_file(yolo_directory / "data.yaml", FOREIGN_CONFIG)
    assert read_labels_by_split(yolo_directory / data) == {
        "train": {"train/images/1.jpg": DEFAULT_OBJECTS, "train/images/2.jpg": []},
        "validation": {"test/images/1.jpg": [("no", DEFAULT_BOX)]},
    }


@pytest.mark.parametrize("labels", [None, "yolo", "labels"])
@pytest.mark.parametrize(
    ("config", "message"),
    [("names: [cat", r"data\.yaml is not valid YAML"), ("names: cat", r"data\.yaml needs `names` as a list")],
    ids=["syntax_error", "scalar_names"],
)
def test_invalid_config_is_reported(config, message, labels, tmp_path):
    """`--labels` is absent, the format's name or the label directory."""
    for path in write_images(tmp_path / "images"):
        write_yolo_file(tmp_path / "labels" / path.name)
    write_file(tmp_path / "data.yaml", config)
    with pytest.raises(InputError, match=message):
        inspect_dataset(tmp_path, labels=labels)


@pytest.mark.parametrize(
    ("line", "message"),
    [("7 0.5 0.5 0.1 0.1", "class 7"), ("0 12 16 36 24", "fractions"), ("0 0.5 0.5 0.1", "needs a class")],
)
def test_invalid_label_error_has_its_line_number(line, message, tmp_path):
    label_path = write_yolo_file(write_image(tmp_path / "a.jpg"))
    write_file(label_path, label_path.read_text() + line)
    write_file(tmp_path / "classes.txt", "cat\n")
    with pytest.raises(InputError, match=f"a.txt, line 2 .*{message}"):
        inspect_dataset(tmp_path)


def read_line(root, line, config="names: [cat]"):
    """Returns the objects of a dataset whose only label is `line`."""
    write_file(write_image(root / "a.jpg").with_suffix(".txt"), line)
    write_file(root / "data.yaml", config)
    return read_labels_by_split(root)["all"]["a.jpg"]


@pytest.mark.parametrize(
    ("line", "config"),
    [
        (f"{BOX_LINE} 0.87", ""),
        (f"{BOX_LINE} 0.2 0.3 2 0 0 0", ""),
        (f"{BOX_LINE} 0.2 0.3 1", ""),
        (f"{BOX_LINE} 0.2 0.3 0.4 0.5", "kpt_shape: [2, 2]"),
        ("0 0.125 0.5 0.375 0.25 0.5 0.375 0.25 0.625", ""),
    ],
    ids=["confidence", "two_keypoints", "one_keypoint", "declared_keypoints", "oriented_box"],
)
def test_line_variant_gives_its_box(line, config, tmp_path):
    assert read_line(tmp_path, line, f"names: [cat]\n{config}") == DEFAULT_OBJECTS


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        (f"{BOX_LINE} 30", "", "not a confidence score"),
        (f"{BOX_LINE} -0.5", "", "not a confidence score"),
        (f"{BOX_LINE} 0.2 0.3 0.2 0.5 0.4 0.3", "", r"kpt_shape: \[3, 2\]"),
        (f"{BOX_LINE} 0.2 0.3", "kpt_shape: [2, 2]", "a pose has 8"),
        (BOX_LINE, "nc: 2", "`nc: 2`, but 1 `names`"),
    ],
)
def test_ambiguous_line_is_rejected(line, config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_line(tmp_path, line, f"names: [cat]\n{config}")


def test_declared_polygon_is_not_a_pose(tmp_path):
    objects = read_line(tmp_path, f"{BOX_LINE} 0.25 0.25 0.25 0.5 0.5 0.25", "names: [cat]\ntask: segment")
    assert objects == [("cat", (24, 16, 48, 32))]


def test_class_list_indices_are_applied(tmp_path):
    write_yolo_file(write_image(tmp_path / "a.jpg"), 1)
    write_file(tmp_path / "classes.txt", "2 dog\n1 cat\n")
    assert read_labels_by_split(tmp_path) == {"all": {"a.jpg": DEFAULT_OBJECTS}}
    write_file(tmp_path / "classes.txt", "__ignore__\ndog\ncat\n")
    with pytest.raises(InputError, match="starts with __ignore__"):
        inspect_dataset(tmp_path)


@pytest.mark.parametrize("config", ["", "train: .\nval: ."])
def test_config_without_classes_is_rejected(config, tmp_path):
    with pytest.raises(InputError, match="needs the key `names` or `nc`"):
        read_line(tmp_path, BOX_LINE, config)
