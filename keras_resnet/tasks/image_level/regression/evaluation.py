"""Regression metrics: mean absolute error and R², per target and averaged over the targets."""

import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np

from keras_resnet.tasks.image_level.evaluation import MAX_REPORTED_MISTAKES, ScoredBatch, TTAIterator
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.utils.errors import InputError, format_truncated

_MAX_PLOTTED_TARGETS, _MAX_PLOTTED_IMAGES = 8, 300


def compute_target_std(targets: np.ndarray) -> np.ndarray:
    """Returns the standard deviation of each column of the (images, targets) array, or 1 for a constant column."""
    return np.where(np.ptp(targets, axis=0) > 0, targets.std(0, dtype=np.float64), 1.0)


def compute_r2(predictions: np.ndarray, targets: np.ndarray, target_names: Sequence[str]) -> np.ndarray:
    """Returns the R² of each column of the (images, targets) arrays.

    A constant target scores 1 if it is predicted exactly, and otherwise 0. Any other target scores NaN if a
    prediction is NaN, and -inf if one is infinite.
    """
    from sklearn.metrics import r2_score  # slow to import

    if missing := list(itertools.compress(target_names, np.isnan(targets).any(0))):
        names = format_truncated(missing)
        raise InputError(f"The data lacks some of the model's targets: {names}. Add their columns.")

    def compute_column_r2(actual: np.ndarray, predicted: np.ndarray) -> float:
        # `r2_score` is undefined for one image, and rounding can give a constant target a nonzero variance.
        if np.ptp(actual) == 0:
            return float(np.array_equal(actual, predicted))
        if not np.isfinite(predicted).all():  # `r2_score` would raise
            return np.nan if np.isnan(predicted).any() else -np.inf
        return r2_score(np.float64(actual), np.float64(predicted))

    return np.array(list(map(compute_column_r2, targets.T, predictions.T)))


def _select_plot_points(predictions: np.ndarray, targets: np.ndarray) -> list[list[float]]:
    """Returns (target, prediction) pairs at evenly spaced ranks of one target, in ascending order."""
    ranks = np.linspace(0, len(targets) - 1, min(len(targets), _MAX_PLOTTED_IMAGES)).round().astype(int)
    rows = np.argsort(targets, kind="stable")[ranks]
    return np.column_stack([targets[rows], predictions[rows]]).tolist()


def compute_regression_metrics(batches: Iterable[ScoredBatch], tta: TTAIterator) -> EvaluationResult:
    """Returns the metrics of `batches` of predicted values, whose images come from `tta`."""
    (files, targets, predictions), skipped = tta.collect_batches(batches)
    names = tta.runner.class_names
    r2 = compute_r2(predictions, targets, names)
    errors = np.abs(predictions - targets)
    mae = errors.mean(0)
    # In standard deviations, so that a target's unit does not change its weight.
    relative_errors = errors / compute_target_std(targets)
    worst_rows = np.argsort(-relative_errors.max(1), kind="stable")[:MAX_REPORTED_MISTAKES]
    details = {
        "per_class": [
            {"target": name, "mae": float(mae[column]), "r2": float(r2[column])}
            for column, name in enumerate(names)
        ],
        "mae_of_median": np.abs(targets - np.median(targets, axis=0)).mean(0).tolist(),
        "mae_standard_error": float(errors.mean(1).std() / len(errors) ** 0.5),
        "plotted": {
            names[column]: _select_plot_points(predictions[:, column], targets[:, column])
            for column in np.argsort(r2, kind="stable")[:_MAX_PLOTTED_TARGETS]
        },
        "mistakes": [
            {
                "file": os.fsdecode(files[row]),
                "target": names[column],
                "value": float(targets[row, column]),
                "predicted": float(predictions[row, column]),
            }
            for row, column in zip(worst_rows, relative_errors[worst_rows].argmax(1), strict=True)
        ],
    }
    metrics = {"mae": float(mae.mean()), "r2": float(r2.mean()), "examples": len(targets)}
    return EvaluationResult(metrics, -float(relative_errors.mean()), details, skipped)
