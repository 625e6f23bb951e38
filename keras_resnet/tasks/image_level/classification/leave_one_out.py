"""Leave-one-out evaluation of a linear probe, which estimates a data set's difficulty and finds label errors."""

import functools
import os
from typing import Any, ClassVar

import numpy as np

from keras_resnet.analysis.features import standardize_features
from keras_resnet.analysis.label_noise import estimate_error_probabilities, select_label_errors
from keras_resnet.analysis.ridge import RidgeProbe
from keras_resnet.graph.introspection import get_display_names
from keras_resnet.tasks.image_level.auto_config import ProbeEvaluator
from keras_resnet.tasks.image_level.evaluation import add_thumbnails

_MAX_LABEL_ERRORS, _CANDIDATE_COUNT = 50, 8
_SHOT_COUNT, _FEW_SHOT_EPISODES, _MAX_FEW_SHOT_IMAGES, _MAX_FEW_SHOT_ERROR = 5, 9, 2000, 0.12


def compute_candidate_scores(
    features: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the leave-one-out scores of a class-balanced linear probe, and the class index of each score.

    Both are (images, candidates). Column 0 is the image's label, and the best other classes follow in order.
    """
    ridge = RidgeProbe(standardize_features(features)[0], labels, class_count, balanced=True)
    # The probe overfits a small class, whose held-out scores are then too low. Centering each column corrects that.
    weights = 1 / (ridge.class_counts[labels] * np.count_nonzero(ridge.class_counts))
    offsets = sum(weights[rows] @ ridge.compute_leave_one_out_scores(rows) for rows in ridge.split_rows())
    chunks = []
    for rows in ridge.split_rows():
        scores = ridge.compute_leave_one_out_scores(rows) - np.float32(offsets)
        sort_keys = -scores
        sort_keys[np.arange(len(rows)), labels[rows]] = -np.inf
        classes = np.argsort(sort_keys, 1)[:, :_CANDIDATE_COUNT].copy()
        chunks.append((np.take_along_axis(scores, classes, 1), classes))
    scores, classes = map(np.concatenate, zip(*chunks, strict=True))
    return scores, classes


def _average_over_classes(values: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean over the classes of each class's mean value."""
    return float(np.average(values, weights=1 / np.bincount(labels)[labels]))


class LeaveOneOutEvaluator(ProbeEvaluator):
    """Evaluates each training image with a linear probe that is fitted on all the others."""

    fine_tuning_values: ClassVar = {
        "head_scale": 0.2,
        "label_smoothing": 0.1,
        "balance": 0.5,
        "calibrate": True,
    }

    @functools.cached_property
    def _candidates(self) -> tuple[np.ndarray, np.ndarray]:
        sample = self.sample
        return compute_candidate_scores(sample.features, sample.labels, len(self.train_split.class_names))

    def compute_probe_error(self) -> float:
        """Returns the balanced error. The only image of a class cannot be left out, and counts as incorrect."""
        scores, labels = self._candidates[0], self.sample.labels
        if scores.shape[1] == 1:  # a single class, which the learner rejects
            return 0.0
        is_singleton = np.bincount(labels)[labels] == 1
        return _average_over_classes((scores[:, 0] <= scores[:, 1]) | is_singleton, labels)

    def is_few_shot_separable(self) -> bool:
        """Returns whether a nearest-centroid classifier on `_SHOT_COUNT` images per class has a low error."""
        features = standardize_features(self.sample.features[:_MAX_FEW_SHOT_IMAGES])[0]
        labels = self.sample.labels[:_MAX_FEW_SHOT_IMAGES]
        classes, rng = np.unique(labels), np.random.default_rng(0)
        errors = []
        for _ in range(_FEW_SHOT_EPISODES):
            shots = [rng.choice(np.flatnonzero(labels == label), _SHOT_COUNT) for label in classes]
            centroids = np.array([features[rows].mean(0) for rows in shots])
            predictions = classes[np.argmax(features @ centroids.T - np.square(centroids).sum(1) / 2, axis=1)]
            errors.append(_average_over_classes(predictions != labels, labels))
        return bool(np.median(errors) < _MAX_FEW_SHOT_ERROR)

    def inspect_labels(self) -> dict[str, Any]:
        """Returns the likely label errors ("suspects") and each class's image count ("class_sizes")."""
        sample, class_names = self.sample, get_display_names(self.train_split.class_names)
        scores, classes = self._candidates
        label_errors = [
            {
                "file": os.fsdecode(sample.names[row]),
                "class": class_names[sample.labels[row]],
                "predicted": class_names[classes[row, 1]],
            }
            for row in select_label_errors(estimate_error_probabilities(scores, classes))[:_MAX_LABEL_ERRORS]
        ]
        add_thumbnails(label_errors, self.train_split, sample.preprocessing)
        counts = np.bincount(self.train_split.get_labels(), minlength=len(class_names)).tolist()
        return {"suspects": label_errors, "class_sizes": dict(zip(class_names, counts, strict=True))}
