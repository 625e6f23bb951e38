"""Tests of `train`: its checks of the run directory and data, and the recipes that it accepts."""

import json

import numpy as np
import pytest
from helpers import SMALL_SEGMENTER_RECIPE, TINY_RECIPE, read_run_history, write_classification_dataset
from PIL import Image

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir

RUN_FILE_NAMES = ("model.keras", "metrics.json", "report.html", "history.jsonl", "run.json")


def get_modification_times(run_directory):
    return {name: (run_directory / name).stat().st_mtime_ns for name in RUN_FILE_NAMES}


def test_finished_run_returns_its_metrics_without_writing(classifier_run, image_directory):
    initial_times = get_modification_times(classifier_run)
    metrics = kr.train(image_directory, classifier_run, TINY_RECIPE, epochs=8)
    assert metrics == json.loads((classifier_run / "metrics.json").read_text())
    assert get_modification_times(classifier_run) == initial_times


def test_finished_run_rejects_changed_settings_without_writing(classifier_run, image_directory):
    initial_times = get_modification_times(classifier_run)
    with pytest.raises(kr.InputError, match=r"epochs: 8 -> 9\n  optimizer.rate: 0.05 -> 0.2"):
        kr.train(image_directory, classifier_run, TINY_RECIPE, epochs=9, **{"optimizer.rate": 0.2})
    assert get_modification_times(classifier_run) == initial_times


def test_locked_run_directory_is_rejected(image_directory, tmp_path):
    with RunDir(tmp_path).acquire_lock(), pytest.raises(kr.InputError, match="Another process"):
        kr.train(image_directory, tmp_path, TINY_RECIPE)


def test_directory_with_a_user_model_file_is_rejected(image_directory, tmp_path):
    (tmp_path / "model.keras").write_text("user content")
    with pytest.raises(kr.InputError, match=r"holds model\.keras"):
        kr.train(image_directory, tmp_path, TINY_RECIPE)


def test_single_class_dataset_is_rejected_without_creating_a_run(tmp_path):
    data = write_classification_dataset(tmp_path / "data", class_names=["cat"])
    with pytest.raises(kr.InputError, match="two classes"):
        kr.train(data, tmp_path / "run", TINY_RECIPE)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_mean_image_is_computed_from_the_training_split(image_directory, tmp_path):
    kr.train(image_directory, tmp_path, "cifar10", model="resnet8", epochs=1)
    center_crops = [np.asarray(Image.open(path))[:, 4:36] for path in image_directory.glob("train/*/*")]
    normalize = kr.load(tmp_path).get_layer("normalize")
    assert np.abs(normalize(np.mean(center_crops, axis=0, keepdims=True))).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["imagenet-modern", "imagenet-fast"])
def test_imagenet_recipe_has_a_finite_validation_loss(recipe, image_directory, tmp_path):
    kr.train(image_directory, tmp_path, recipe, model="resnet8", image_size=32, epochs=2, batch_size=16)
    assert np.isfinite([row["val_loss"] for row in read_run_history(tmp_path)]).all()


@pytest.mark.slow
def test_segmenter_trains_with_an_integer_scale(segmentation_directory, tmp_path):
    overrides = {"segmenter.scale": 1, "segmenter.crops": 1, "epochs": 1}
    metrics = kr.train(
        segmentation_directory, tmp_path, SMALL_SEGMENTER_RECIPE, precision="float32", **overrides
    )
    assert "miou" in metrics
