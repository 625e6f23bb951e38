"""Tests for format detection on public datasets."""

import json

import pytest
from layouts import open_detection_split, read_labels_by_split

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.inspect import inspect_dataset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "expected_task", "expected_splits"),
    [
        ("chess", "detection", {"train": 202, "validation": 87}),
        ("coco-yolo", "detection", {"validation": 128}),
        ("camvid", "segmentation", {"train": 367, "test": 233}),
    ],
)
def test_dataset_is_detected(name, expected_task, expected_splits, archive_extractor):
    summary = inspect_dataset(archive_extractor(name))
    assert summary["task"] == expected_task
    assert summary["splits"] == expected_splits


def test_scenes_is_detected_as_multi_label(archive_extractor):
    summary = inspect_dataset(archive_extractor("scenes"))
    assert summary["task"] == "multi_label"
    assert summary["classes"] == ["desert", "mountains", "sea", "sunset", "trees"]


def test_scenes_tables_have_equal_labels(archive_extractor):
    directory = archive_extractor("scenes")
    expected = read_labels_by_split(directory)
    assert read_labels_by_split(directory / "columns.csv") == expected
    assert read_labels_by_split(directory / "lists.csv") == expected


def test_bccd_is_read_without_its_empty_boxes(archive_extractor):
    training, validation = open_task_splits(archive_extractor("bccd")).get_train_val_splits()
    assert len(training) == 292
    assert len(validation) == 72
    assert len(training.left_out | validation.left_out) == 2


def test_coco_sample_retains_every_annotation(archive_extractor):
    directory = archive_extractor("coco-sample")
    content = json.loads((directory / "annotations" / "instances_train2017.json").read_text())
    samples = open_detection_split(directory).samples
    annotations = [annotation for sample in samples for annotation in sample.objects]
    assert len(annotations) == len(content["annotations"])
    assert any(annotation.crowd for annotation in annotations)
