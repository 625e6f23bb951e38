"""The linear probe's error, the few-shot check and label error detection on imbalanced classes."""

from types import SimpleNamespace

import numpy as np
import pytest
from task_helpers import make_gaussian_features

from keras_resnet.data import thumbnails
from keras_resnet.tasks.image_level.classification.leave_one_out import LeaveOneOutEvaluator


@pytest.fixture(autouse=True)
def _skip_thumbnails(monkeypatch):
    monkeypatch.setattr(thumbnails, "render_thumbnails", lambda *arguments: {})


def build_evaluator(features, labels):
    """Returns an evaluator whose images have their row index as their file name."""
    names = np.array([str(index).encode() for index in range(len(labels))])
    preprocessing = SimpleNamespace(value_range=None)
    sample = SimpleNamespace(features=features, labels=labels, names=names, preprocessing=preprocessing)
    class_names = [f"class {index}" for index in range(labels.max() + 1)]
    return LeaveOneOutEvaluator(sample, SimpleNamespace(class_names=class_names, get_labels=lambda: labels))


def find_label_errors(features, labels):
    """Returns the row indices of the suspected label errors."""
    suspects = build_evaluator(features, labels).inspect_labels()["suspects"]
    return np.array([int(row["file"]) for row in suspects], int)


@pytest.mark.parametrize("seed", range(3))
def test_probe_error_is_low_for_a_separable_rare_class(seed):
    features, labels = make_gaussian_features([150, 20], distance=4, seed=seed)
    assert build_evaluator(features, labels).compute_probe_error() < 0.2


@pytest.mark.parametrize("distance", [0, 2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_correct_labels_of_a_rare_class_are_not_reported(distance, seed):
    features, labels = make_gaussian_features([160, 20], distance, seed)
    reported_counts = np.bincount(labels[find_label_errors(features, labels)], minlength=2)
    assert np.all(reported_counts <= np.bincount(labels) / 5)


@pytest.mark.parametrize("class_sizes", [(400, 50), (320, 40, 320, 40)])
def test_label_errors_are_detected_under_class_imbalance(class_sizes):
    class_count, corrupted_count, seeds = len(class_sizes), sum(class_sizes) // 20, range(6)
    is_true_positive = []
    for seed in seeds:
        features, labels = make_gaussian_features(class_sizes, distance=4, seed=seed)
        rng = np.random.default_rng(seed)
        corrupted_rows = rng.choice(len(labels), corrupted_count, replace=False)
        label_offsets = rng.integers(1, class_count, corrupted_count)
        labels[corrupted_rows] = (labels[corrupted_rows] + label_offsets) % class_count
        is_true_positive.extend(np.isin(find_label_errors(features, labels), corrupted_rows))

    precision = np.mean(is_true_positive)
    recall = np.sum(is_true_positive) / (len(seeds) * corrupted_count)
    assert precision >= 0.7
    assert recall >= 0.25


def test_few_shot_check_weights_classes_equally():
    features, labels = make_gaussian_features([300, 10, 10], distance=12, seed=0)
    basis = np.eye(128)
    features[labels == 2] += 12 / np.sqrt(2) * (basis[1] - basis[2])  # the two rare classes now coincide
    features = features / 10 + 5 * basis[0] * (labels == 0)[:, None]
    assert not build_evaluator(features, labels).is_few_shot_separable()
