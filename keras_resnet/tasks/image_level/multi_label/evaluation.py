"""Multi-label metrics: average precision and F1, macro-averaged over the labels that have a positive example."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_resnet.tasks.image_level.evaluation import MAX_REPORTED_MISTAKES, ScoredBatch, TTAIterator
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.utils.errors import InputError

LABEL_THRESHOLD = 0.5  # the minimum probability of a predicted label


def compute_per_label_metrics(
    scores: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns a row of metrics for each label that has a positive example.

    Args:
        scores: (images, labels) probabilities. NaN counts as 0.
        labels: (images, labels) booleans.
        class_names: The name of each label.
    """
    from sklearn import metrics  # slow to import

    if not labels.any():
        raise InputError("None of the images to score has a label. Give a validation split in which some do.")
    scores = np.nan_to_num(scores.astype(np.float64))  # scikit-learn computes in the dtype of the scores
    rows = []
    for column in np.flatnonzero(labels.any(0)).tolist():
        targets, label_scores = labels[:, column], scores[:, column]
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            targets, label_scores >= LABEL_THRESHOLD, average="binary", zero_division=np.nan
        )
        rows.append(
            {
                "class": class_names[column],
                "examples": int(targets.sum()),
                "ap": float(metrics.average_precision_score(targets, label_scores)),
                "f1": float(f1),
                "precision": None if np.isnan(precision) else float(precision),
                "recall": float(recall),
            }
        )
    return rows


def compute_macro_average(rows: Sequence[dict[str, Any]], metric_name: str) -> float:
    """Returns the mean of `metric_name` over the rows of `compute_per_label_metrics`."""
    return float(np.mean([row[metric_name] for row in rows]))


def compute_multi_label_metrics(batches: Iterable[ScoredBatch], tta: TTAIterator) -> EvaluationResult:
    """Returns the metrics of `batches` of label probabilities, whose images come from `tta`."""
    (files, labels, scores), skipped = tta.collect_batches(batches)
    class_names = tta.runner.class_names
    per_label = compute_per_label_metrics(scores, labels, class_names)
    errors = np.where((scores >= LABEL_THRESHOLD) != labels, np.abs(scores - labels), 0)
    worst_rows = np.argsort(-errors.max(1), kind="stable")[:MAX_REPORTED_MISTAKES]
    mistakes = [
        {
            "file": os.fsdecode(files[row]),
            "class": class_names[column],
            "present": bool(labels[row, column]),
            "score": float(scores[row, column]),
        }
        for row, column in zip(worst_rows, errors[worst_rows].argmax(1), strict=True)
        if errors[row, column] > 0
    ]
    mean_ap = compute_macro_average(per_label, "ap")
    metrics = {"map": mean_ap, "f1": compute_macro_average(per_label, "f1"), "examples": len(labels)}
    details = {"classes": list(class_names), "per_class": per_label, "mistakes": mistakes}
    return EvaluationResult(metrics, mean_ap, details, skipped)
