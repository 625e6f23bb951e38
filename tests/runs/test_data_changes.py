"""Detection of changed data when a run is repeated."""

import json
import shutil

import pytest
from helpers import TINY_RECIPE, write_classification_dataset

import keras_resnet
from keras_resnet.api.datasets import open_task_splits

pytestmark = pytest.mark.slow


def train_one_epoch(directory):
    return keras_resnet.train(directory / "data", directory / "run", TINY_RECIPE, epochs=1)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The parent directory and the metrics of a run whose validation split duplicates one training image."""
    directory = tmp_path_factory.mktemp("finished_run")
    data = write_classification_dataset(directory / "data")
    shutil.copy(data / "train/red/000.jpg", data / "val/red/copy.jpg")
    return directory, train_one_epoch(directory)


@pytest.fixture
def renamed_class_directory(finished_run, tmp_path):
    """A copy of the run and its data, with the class "red" renamed to "rose"."""
    directory = shutil.copytree(finished_run[0], tmp_path / "copy")
    for split in ("train", "val"):
        (directory / "data" / split / "red").rename(directory / "data" / split / "rose")
    return directory


def test_duplicate_of_a_training_image_is_not_evaluated(finished_run):
    directory, metrics = finished_run
    assert metrics["examples"] == 15
    assert keras_resnet.evaluate(directory / "run", directory / "data")["examples"] == 15


def test_renamed_class_is_a_data_change(renamed_class_directory):
    with pytest.raises(keras_resnet.InputError, match="classes: 'red' -> 'rose'"):
        train_one_epoch(renamed_class_directory)


def test_format_1_fingerprint_with_duplicates_is_not_a_data_change(finished_run, renamed_class_directory):
    """Format 1 stored no class names, and its validation fingerprint included the duplicates."""
    _, expected_metrics = finished_run
    metadata_path = renamed_class_directory / "run" / "run.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["classes"]
    full_split = open_task_splits(renamed_class_directory / "data" / "val").get_evaluation_split("all")
    fingerprint = metadata["data"].replace("+ 15", "+ 16")[:-4] + full_split.compute_fingerprint()[:4]
    metadata_path.write_text(json.dumps(metadata | {"format_version": 1, "data": fingerprint}))
    assert train_one_epoch(renamed_class_directory) == expected_metrics
