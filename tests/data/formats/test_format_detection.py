"""Tests for the selection of one dataset among the candidates in a directory tree."""

import pytest
from layouts import (
    read_labels_by_split,
    read_problems,
    run_suggested_commands,
    write_class_directories,
    write_file,
    write_images,
    write_voc_file,
    write_yolo_file,
)

from keras_resnet.api.inspect import inspect_dataset


@pytest.fixture
def repository_directory(tmp_path):
    """Returns a directory with a dataset and 5 unrelated images."""
    write_class_directories(tmp_path / "dataset")
    write_images(tmp_path / "Samples", 3)
    write_images(tmp_path / "docs" / "img", 2)
    return tmp_path


@pytest.fixture
def voc_and_yolo_directory(tmp_path):
    """Returns a dataset with the same boxes in both formats."""
    for path in write_images(tmp_path / "images"):
        write_voc_file(tmp_path / "annots" / path.name)
        write_yolo_file(tmp_path / "labels" / path.name)
    return tmp_path


def test_dataset_is_detected_inside_a_repository(repository_directory):
    assert inspect_dataset(repository_directory)["classes"] == ["cat", "dog"]


def test_unused_images_are_reported(repository_directory):
    assert "5 images, in Samples, docs/img" in read_problems(repository_directory)


def test_small_directories_beside_the_dataset_are_not_classes(repository_directory):
    write_class_directories(repository_directory, ("from_video", "from_webcam"), 1)
    assert inspect_dataset(repository_directory)["classes"] == ["cat", "dog"]


def test_nested_class_directories_suggest_a_command_per_candidate(tmp_path):
    for variant in ("color", "gray"):
        write_class_directories(tmp_path / variant)
    class_names = [summary["classes"] for summary in run_suggested_commands(tmp_path)]
    assert class_names == [["color", "gray"], *[["cat", "dog"]] * 3]  # both variants together, then each


def test_boxes_in_class_directories_suggest_a_command_per_task(tmp_path):
    write_class_directories(tmp_path)
    for path in list(tmp_path.glob("*/*")):
        write_voc_file(path)
    tasks = [summary["task"] for summary in run_suggested_commands(tmp_path)]
    assert sorted(tasks) == ["classification", "detection"]


def test_mostly_unlabeled_dataset_suggests_a_command_for_its_classes(tmp_path):
    write_class_directories(tmp_path, images_per_class=10)
    write_images(tmp_path / "images", 50)
    assert [summary["classes"] for summary in run_suggested_commands(tmp_path)] == [["cat", "dog"]]


def test_unavailable_task_suggests_a_command_for_the_available_task(tmp_path):
    write_class_directories(tmp_path)
    summaries = run_suggested_commands(tmp_path, task="detection")
    assert [summary["task"] for summary in summaries] == ["classification"]


def test_equal_boxes_in_two_formats_are_deduplicated(voc_and_yolo_directory):
    assert inspect_dataset(voc_and_yolo_directory)["format"] == "voc"


def test_different_boxes_in_two_formats_are_ambiguous(voc_and_yolo_directory):
    for path in (voc_and_yolo_directory / "labels").iterdir():
        path.write_text(path.read_text() * 2)
    summaries = run_suggested_commands(voc_and_yolo_directory)
    assert [summary["format"] for summary in summaries] == ["voc", "yolo"]


def test_duplicate_dataset_with_splits_is_preferred(tmp_path):
    write_class_directories(tmp_path / "data")
    for path in (tmp_path / "data").glob("*/*"):
        split = "val" if path.stem == "0" else "train"
        write_file(tmp_path / "ready" / split / path.parent.name / path.name, path.read_bytes())
    assert inspect_dataset(tmp_path)["splits"] == {"train": 6, "validation": 2}


def test_training_log_is_not_a_label_table(tmp_path):
    write_class_directories(tmp_path)
    write_file(tmp_path / "history.csv", "epoch,loss\n0,0.9\n1,0.5\n2,0.4\n3,0.3")
    assert inspect_dataset(tmp_path)["format"] == "folders"


def test_image_lists_define_the_splits_of_class_directories(tmp_path):
    write_class_directories(tmp_path)
    write_file(tmp_path / "history.csv", "epoch,loss\n0,0.9\n1,0.5\n2,0.4\n3,0.3")
    write_file(tmp_path / "train.txt", "cat/0\ncat/1\ncat/2\ndog/0\ndog/1\ndog/2")
    write_file(tmp_path / "test.txt", "cat/3\ndog/3")
    assert read_labels_by_split(tmp_path)["test"] == {"cat/3.jpg": "cat", "dog/3.jpg": "dog"}
