"""The calibrated confidence of a classifier, and the statistics that its run reports, on noisy labels."""

import json
import re

import numpy as np
import pytest
from helpers import TINY_RECIPE
from sklearn.metrics import balanced_accuracy_score

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def splits():
    """The (images, labels) of each split. A quarter of the labels are random, so calibrated scores are below 1."""
    rng = np.random.default_rng(0)
    true_classes = rng.choice(3, 700, p=[0.5, 0.3, 0.2])
    images = np.uint8(rng.integers(0, 100, (700, 16, 16, 3)) + 150 * np.eye(3)[true_classes, None, None])
    labels = np.where(rng.random(700) < 0.25, rng.integers(0, 3, 700), true_classes)
    return {"train": (images[:400], labels[:400]), "val": (images[400:], labels[400:])}


@pytest.fixture(scope="module")
def run(splits, directory_copy_factory):
    """A run whose label smoothing makes the model underconfident before calibration."""
    recipe = TINY_RECIPE.changed(
        {"calibrate": True, "label_smoothing": 0.5, "reference_batch": 32, "epochs": 4}
    )

    def train(run_directory):
        metrics = kr.train(splits["train"], run_directory, recipe, validation_data=splits["val"])
        assert metrics == RunDir(run_directory).read_metrics()

    return RunDir(directory_copy_factory("noisy_label_run", train))


@pytest.fixture(scope="module")
def val_probabilities(run, splits):
    images, _ = splits["val"]
    return kr.load(run.path).predict(images, verbose=0)


def test_mean_confidence_matches_accuracy(run, val_probabilities):
    assert val_probabilities.max(1).mean() == pytest.approx(run.read_metrics()["top1"], abs=0.05)


def test_balanced_accuracy_matches_scikit_learn(run, splits, val_probabilities):
    _, labels = splits["val"]
    expected = balanced_accuracy_score(labels, val_probabilities.argmax(1))
    assert run.read_metrics()["balanced_top1"] == pytest.approx(expected)


def test_coverage_is_the_fraction_above_each_threshold(run, val_probabilities):
    rows = json.loads((run.path / "evaluation.json").read_text())["by_confidence"]
    assert rows
    for row in rows:
        assert row["kept"] == pytest.approx(np.mean(val_probabilities.max(1) >= row["threshold"]), abs=0.01)


def test_reported_confidence_interval_contains_the_accuracy(run):
    match = re.search(r"confidence interval: ([\d.]+)% to ([\d.]+)%", run.report_file.read_text())
    low, high = map(float, match.groups())
    assert low < 100 * run.read_metrics()["top1"] < high
    assert high - low < 10


def test_report_shows_the_majority_class_baseline(run, splits):
    _, labels = splits["val"]
    assert f"{np.bincount(labels).max() / len(labels):.1%}" in run.report_file.read_text()
