"""Fits a decision threshold for each label.

Validation may hold few or no positives of a rare label, and a model memorizes those of the training split. So each
label also gets a prior: the validation positives of all labels, rescaled to that label's logits.
"""

import numpy as np
from scipy.special import expit

_PRIOR_POSITIVES = 10  # the weight of the prior, in validation positives
_TRAINING_PRIOR_WEIGHT = 3  # within the prior, of a label's training positives; in validation positives
# A label with fewer positives generalizes worse: its gap grows as their count to minus this power. Empirical.
_RARITY_EXPONENT = 2 / 3
_MIN_SHRINKAGE = 0.3  # below this, the prior's logits would lie among the negatives
_MAX_PRIOR_SIZE = 1000
_SMOOTHING_BANDWIDTH = 0.2  # as a fraction of the logits' within-class standard deviation
_THRESHOLD_BIN_COUNT = 200


def fit_thresholds(logits: np.ndarray, labels: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Returns the logit threshold that maximizes each label's F1, or 0 for a label with nothing to fit.

    Adding a constant to a column of `logits` adds it to that threshold, so an earlier calibration has no effect.

    Args:
        logits: (images, labels) logits of training and validation images.
        labels: (images, labels) booleans.
        is_training: Whether each image is a training image.
    """
    anchors = {}  # by label index: the mean logit of the negatives, and the training positives' distance from it
    margins = [np.zeros(0)]  # of validation positives, as fractions of that distance
    label_indices = [
        index
        for index, is_positive in enumerate(labels.T)
        if 0 < is_positive.sum() < len(labels) and np.ptp(logits[:, index]) > 0
    ]
    for index in label_indices:
        column, is_positive = logits[:, index], labels[:, index]
        origin, training_positives = column[~is_positive].mean(), column[is_positive & is_training]
        if len(training_positives) and (distance := training_positives.mean() - origin) > 0:
            anchors[index] = origin, distance
            margins.append((column[is_positive & ~is_training] - origin) / distance)
    pooled_margins = np.random.default_rng(0).permutation(np.concatenate(margins))[:_MAX_PRIOR_SIZE]
    positive_counts = labels.sum(0)
    # The mean, over all positives, of their label's count.
    typical_count = np.square(positive_counts).sum() / max(1, positive_counts.sum())
    thresholds = np.zeros(labels.shape[1], np.float32)
    for index in label_indices:
        prior = pooled_margins[:0]
        if index in anchors and len(pooled_margins):
            origin, distance = anchors[index]
            rarity = max(1.0, typical_count / positive_counts[index])
            shrinkage = np.clip(pooled_margins.mean(), 0, 1) ** (rarity**_RARITY_EXPONENT - 1)
            prior = origin + distance * max(_MIN_SHRINKAGE, shrinkage) * pooled_margins
        column = logits[:, index].astype(np.float64)
        thresholds[index] = _fit_label_threshold(column, labels[:, index], is_training, prior)
    return thresholds


def _fit_label_threshold(
    logits: np.ndarray, labels: np.ndarray, is_training: np.ndarray, prior: np.ndarray
) -> float:
    """Returns one label's threshold. `prior` has the logits that are expected of held-out positives."""
    training_count = max(1, int(np.sum(labels & is_training)))
    training_weight = min(1.0, _PRIOR_POSITIVES / training_count)
    weights = np.where(is_training, training_weight, 1.0)
    # The prior's logits take over weight from the training positives, which preserves the label's prevalence.
    prior_weight = training_weight * training_count / (len(prior) + _TRAINING_PRIOR_WEIGHT)
    weights[labels & is_training] *= _TRAINING_PRIOR_WEIGHT / (len(prior) + _TRAINING_PRIOR_WEIGHT)
    residuals = logits - np.where(labels, logits[labels].mean(), logits[~labels].mean())
    return _find_max_f1_threshold(
        np.concatenate([logits, prior.clip(logits.min(), logits.max())]),
        np.concatenate([labels, np.ones(len(prior), bool)]),
        np.concatenate([weights, np.full(len(prior), prior_weight)]),
        _SMOOTHING_BANDWIDTH * residuals.std(),
    )


def _find_max_f1_threshold(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, bandwidth: float
) -> float:
    """Returns the threshold that maximizes the weighted F1, smoothed by a sigmoid of width `bandwidth`.

    Smoothing keeps the threshold from overfitting single images, and centers it in a gap between the classes.
    """
    positives, edges = np.histogram(logits, _THRESHOLD_BIN_COUNT, weights=weights * labels)
    totals = np.histogram(logits, edges, weights=weights)[0]
    centers = (edges[:-1] + edges[1:]) / 2
    bandwidth = max(bandwidth, 4 * (edges[1] - edges[0]))
    predicted = expit((centers - centers[:, None]) / bandwidth)  # (thresholds, bins)
    f1 = 2 * (predicted @ positives) / (predicted @ totals + positives.sum())
    return float(centers[f1.argmax()])
