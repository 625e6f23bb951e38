"""Matches detections to the ground truth, for the score threshold, the AP50 interval and the error breakdown.

The error types are those of TIDE (Bolya et al., arXiv:2008.08115).
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_resnet.analysis import bootstrap
from keras_resnet.data.detection_dataset import AnnotatedImage
from keras_resnet.tasks.detection import average_precision
from keras_resnet.tasks.detection.average_precision import Detections

# The outcome types, as a run's details store them.
TRUE_POSITIVE, IGNORED_DETECTION = "found", "ignored"
CLASSIFICATION_ERROR, LOCALIZATION_ERROR = "wrong class", "poor box"
DUPLICATE_ERROR, BACKGROUND_ERROR, MISSED_ERROR = "duplicate", "background", "missed"
ERROR_TYPES = (CLASSIFICATION_ERROR, LOCALIZATION_ERROR, DUPLICATE_ERROR, BACKGROUND_ERROR, MISSED_ERROR)

_FOREGROUND_IOU, _BACKGROUND_IOU = 0.5, 0.1
_CANDIDATE_THRESHOLDS = np.arange(10, 91) / 100
_F1_TOLERANCE = 0.02


class DetectionOutcomes(NamedTuple):
    """One image's detections, matched to its ground-truth objects."""

    sample: AnnotatedImage
    detections: Detections
    outcome_types: np.ndarray  # for each detection
    object_indices: np.ndarray  # each detection's index into `sample.objects`, or -1

    def get_scored_indices(self) -> list[int]:
        """Returns the indices of the objects that count toward recall."""
        return [index for index, annotation in enumerate(self.sample.objects) if annotation.is_scored]

    def get_missed_indices(self, threshold: float) -> list[int]:
        """Returns the scored objects with no match. One with a localization or classification error is not missed."""
        matched = self.object_indices[self.detections.scores >= threshold]
        return [index for index in self.get_scored_indices() if index not in matched]

    def count_outcomes(self, threshold: float) -> collections.Counter[str]:
        """Returns the count of each outcome type, for the detections with a score of at least `threshold`."""
        counts = collections.Counter(self.outcome_types[self.detections.scores >= threshold].tolist())
        return counts + collections.Counter({MISSED_ERROR: len(self.get_missed_indices(threshold))})

    def to_report_entry(self, threshold: float, class_names: Sequence[str]) -> dict[str, Any]:
        """Returns the true positives, false negatives and false positives at `threshold`, as JSON values."""
        outcomes = zip(self.detections.iter_rows(), self.outcome_types, strict=True)
        rows = [
            {"box": box, "class": class_names[index], "score": score, "kind": outcome}
            for (box, score, index), outcome in outcomes
            if score >= threshold and outcome != IGNORED_DETECTION
        ]
        missed = [self.sample.objects[index] for index in self.get_missed_indices(threshold)]
        return {
            "file": self.sample.path,
            "size": self.sample.size,
            "found": [row for row in rows if row["kind"] == TRUE_POSITIVE],
            "missed": [{"box": annotation.box, "class": annotation.name} for annotation in missed],
            "false": [row for row in rows if row["kind"] != TRUE_POSITIVE],
        }


def match_detections(
    sample: AnnotatedImage, detections: Detections, class_names: Sequence[str]
) -> DetectionOutcomes:
    """Matches greedily by descending score, so that no outcome depends on the score threshold."""
    true_boxes = np.array([annotation.box for annotation in sample.objects]).reshape(-1, 4)
    true_names = np.array([annotation.name for annotation in sample.objects], object)
    is_crowd = np.array([annotation.crowd for annotation in sample.objects], bool)
    is_scored = np.array([annotation.is_scored for annotation in sample.objects], bool)
    is_matched = np.zeros(len(true_boxes), bool)
    outcome_types = np.empty(len(detections.boxes), object)
    object_indices = np.full(len(detections.boxes), -1)
    for row, (box, class_index) in enumerate(zip(detections.boxes, detections.indices, strict=True)):
        ious = average_precision.compute_coco_iou(box, true_boxes, is_crowd)
        is_same_class = true_names == class_names[class_index]
        is_foreground = ious >= _FOREGROUND_IOU
        candidates = {  # in order of precedence
            TRUE_POSITIVE: is_scored & is_same_class & is_foreground & ~is_matched,
            IGNORED_DETECTION: ~is_scored & is_same_class & is_foreground,
            DUPLICATE_ERROR: is_scored & is_same_class & is_foreground,
            CLASSIFICATION_ERROR: is_scored & is_foreground,
            LOCALIZATION_ERROR: is_scored & is_same_class & (ious >= _BACKGROUND_IOU),
        }
        outcome = next((name for name, mask in candidates.items() if mask.any()), BACKGROUND_ERROR)
        outcome_types[row] = outcome
        if outcome != BACKGROUND_ERROR:
            object_indices[row] = np.argmax(ious * candidates[outcome])
        if outcome == TRUE_POSITIVE:
            is_matched[object_indices[row]] = True
    return DetectionOutcomes(sample, detections, outcome_types, object_indices)


def _concatenate_outcomes(outcomes: Sequence[DetectionOutcomes]) -> tuple[np.ndarray, ...]:
    """Returns the score, correctness, class index and image index of all but ignored detections, best first."""
    rows = [(image.detections.scores, image.outcome_types, image.detections.indices) for image in outcomes]
    scores, outcome_types, class_indices = map(np.concatenate, zip(*rows, strict=True))
    image_indices = np.repeat(np.arange(len(outcomes)), [len(image.outcome_types) for image in outcomes])
    order = np.argsort(-scores, kind="stable")
    order = order[outcome_types[order] != IGNORED_DETECTION]
    return scores[order], outcome_types[order] == TRUE_POSITIVE, class_indices[order], image_indices[order]


def select_score_threshold(outcomes: Sequence[DetectionOutcomes]) -> float | None:
    """Returns the median of the thresholds with a near-maximal F1, or None if none gives a true positive.

    On few images, this is more stable than the threshold with the maximal F1.
    """
    scores, is_correct, *_ = _concatenate_outcomes(outcomes)
    detection_counts = np.searchsorted(-scores, -_CANDIDATE_THRESHOLDS, side="right")
    true_positives = np.append(0, np.cumsum(is_correct))[detection_counts]
    if not true_positives.any():
        return None
    f1 = 2 * true_positives / (detection_counts + sum(len(image.get_scored_indices()) for image in outcomes))
    thresholds = _CANDIDATE_THRESHOLDS[f1 >= f1.max() - _F1_TOLERANCE]
    return float(thresholds[len(thresholds) // 2])


def compute_ap50_interval(outcomes: Sequence[DetectionOutcomes], class_names: Sequence[str]) -> list[float]:
    """Returns the 95% confidence interval of AP50, from a bootstrap over the images."""
    _, is_correct, class_indices, image_indices = _concatenate_outcomes(outcomes)
    columns = {name: index for index, name in enumerate(class_names)}
    object_counts = np.zeros((len(outcomes), len(class_names)))
    for row, image in enumerate(outcomes):
        for index in image.get_scored_indices():
            object_counts[row, columns[image.sample.objects[index].name]] += 1
    class_rows = [np.flatnonzero(class_indices == index) for index in range(len(class_names))]

    def compute_ap50(image_weights: np.ndarray) -> float:
        totals = image_weights @ object_counts
        class_aps = []
        for index in np.flatnonzero(totals):
            weights = image_weights[image_indices[class_rows[index]]]
            true_positives = np.cumsum(weights * is_correct[class_rows[index]])
            precision = true_positives / np.maximum(np.cumsum(weights), 1)
            envelope = average_precision.compute_precision_envelope(precision)
            recall_indices = np.searchsorted(true_positives / totals[index], np.linspace(0, 1, 101))
            class_aps.append(np.append(envelope, 0)[recall_indices].mean())
        return float(np.mean(class_aps)) if class_aps else np.nan

    return bootstrap.compute_bootstrap_interval(compute_ap50, len(outcomes))
