"""Classification metrics: top-1 and top-5 accuracy, per-class results, the confusion matrix and mistakes."""

import collections
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_resnet.graph.introspection import get_display_names
from keras_resnet.tasks.image_level.evaluation import MAX_REPORTED_MISTAKES, ScoredBatch, TTAIterator
from keras_resnet.training.learner import EvaluationResult

_CONFIDENCE_THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


def _rank_labels(files: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """Replaces `scores`, which may not fit in memory, by the predicted class, its score, and the label's rank."""
    label_scores = scores[np.arange(len(labels)), labels, None]
    # Ties go to the lower index, as they do in `predict`; a label whose score is NaN ranks last.
    wins_tie = (scores == label_scores) & (np.arange(scores.shape[1]) < labels[:, None])
    ranks_higher = ~(scores <= label_scores) | wins_tie
    return files, labels, scores.argmax(1), scores.max(1), ranks_higher.sum(1)


def _compute_accuracy_by_confidence(confidence: np.ndarray, is_correct: np.ndarray) -> list[dict[str, float]]:
    """Returns the coverage ("kept") and the accuracy of the predictions that reach each confidence threshold."""
    return [
        {"threshold": threshold, "kept": float(mask.mean()), "top1": float(is_correct[mask].mean())}
        for threshold in _CONFIDENCE_THRESHOLDS
        if (mask := confidence >= threshold).any()
    ]


def compute_classification_metrics(batches: Iterable[ScoredBatch], tta: TTAIterator) -> EvaluationResult:
    """Returns the metrics of `batches` of class probabilities, whose images come from `tta`."""
    columns, skipped = tta.collect_batches(_rank_labels(*batch) for batch in batches)
    files, labels, predictions, confidence, ranks = columns
    class_names, is_correct = get_display_names(tta.runner.class_names), ranks == 0
    label_counts = np.bincount(labels)
    true_positives = np.bincount(labels[is_correct], minlength=len(class_names))
    positives = np.bincount(predictions, minlength=len(class_names))
    per_class: list[dict[str, Any]] = [
        {
            "class": class_names[label],
            "examples": int(label_counts[label]),
            "top1": float(true_positives[label] / label_counts[label]),
            "precision": float(true_positives[label] / positives[label]) if positives[label] else None,
        }
        for label in np.flatnonzero(label_counts).tolist()
    ]
    confusion = collections.Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    incorrect_rows = np.flatnonzero(~is_correct)
    details = {
        "classes": list(class_names),
        "per_class": per_class,
        "confusion": [[*cell, count] for cell, count in sorted(confusion.items())],
        "by_confidence": _compute_accuracy_by_confidence(confidence, is_correct),
        "mistakes": [
            {
                "file": os.fsdecode(files[row]),
                "class": class_names[labels[row]],
                "predicted": class_names[predictions[row]],
                "score": float(confidence[row]),
            }
            for row in incorrect_rows[np.argsort(-confidence[incorrect_rows])[:MAX_REPORTED_MISTAKES]]
        ],
    }
    metrics = {
        "top1": float(np.mean(is_correct)),
        "balanced_top1": float(np.mean([row["top1"] for row in per_class])),
        "top5": float(np.mean(ranks < 5)),
        "examples": len(labels),
    }
    return EvaluationResult(metrics, metrics["top1"], details, skipped)
