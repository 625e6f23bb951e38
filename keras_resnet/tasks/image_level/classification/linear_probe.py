"""Fits softmax heads on frozen (images, channels) features, and calibrates logits by temperature scaling."""

import numpy as np
from scipy.special import softmax

from keras_resnet.analysis.ridge import RidgeProbe
from keras_resnet.tasks.image_level.linear_probe import LinearWeights, fit_logistic, fit_on_standardized

_SOFTMAX_WEIGHT_DECAY, _ADDED_CLASS_WEIGHT_DECAY = 1e-3, 1e-5
# Logistic regression is more accurate than ridge regression, but each step costs images x classes x channels.
_MAX_LOGISTIC_CLASSES = 100
_RIDGE_CALIBRATION_EXAMPLES = 500


def fit_temperature(logits: np.ndarray, labels: np.ndarray, smoothing: float) -> float:
    """Returns the divisor of the (images, classes) `logits` that minimizes log loss (Guo et al., arXiv:1706.04599).

    It bisects for the temperature at which the expected logit under the softmax equals that under the targets.
    Label `smoothing` keeps the result above zero when every prediction is correct.
    """
    target = (1 - smoothing) * logits[np.arange(len(labels)), labels].mean() + smoothing * logits.mean()
    low, high = 1e-6, 1e2
    for _ in range(14):
        middle = (low * high) ** 0.5
        is_overconfident = (softmax(logits / middle, 1) * logits).sum(1).mean() > target
        low, high = (middle, high) if is_overconfident else (low, middle)
    return high


def fit_classification_head(
    features: np.ndarray, labels: np.ndarray, output_count: int, weights: np.ndarray | None = None
) -> LinearWeights:
    """Returns `fit_linear_classifier` for a Dense layer with `output_count` units, which may be 1 for two classes."""
    kernel, bias = fit_linear_classifier(features, labels, max(2, output_count), weights)
    if output_count == 1:  # the second class's logit minus the first's
        return np.diff(kernel), np.diff(bias)
    return kernel, bias


def fit_linear_classifier(
    features: np.ndarray, labels: np.ndarray, class_count: int, weights: np.ndarray | None = None
) -> LinearWeights:
    """Returns a head that outputs logits. `weights` are class weights. A class may have one example, or none."""
    weights = np.ones(class_count, np.float32) if weights is None else weights

    def compute_residuals(logits: np.ndarray) -> np.ndarray:
        residuals = softmax(logits, 1)
        residuals[np.arange(len(labels)), labels] -= 1
        return residuals * weights[labels, None]

    if class_count > _MAX_LOGISTIC_CLASSES:
        return fit_on_standardized(features, lambda inputs: _fit_ridge_classifier(inputs, labels, weights))
    return fit_logistic(features, compute_residuals, class_count, _SOFTMAX_WEIGHT_DECAY / class_count)


def _fit_ridge_classifier(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> LinearWeights:
    """Fits ridge regression, and scales it to logits by a temperature fitted on leave-one-out scores."""
    ridge = RidgeProbe(features, labels, len(weights))
    # The only example of a class cannot be left out, so such rows sort last.
    rows = np.argsort(ridge.class_counts[labels] == 1, kind="stable")[:_RIDGE_CALIBRATION_EXAMPLES]
    temperature = fit_temperature(ridge.compute_leave_one_out_scores(rows), labels[rows], smoothing=0.01)
    return ridge.kernel / temperature, ridge.bias / temperature + np.log(weights)


def fit_added_classes(
    head: LinearWeights, is_added: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> LinearWeights:
    """Returns `head` with the cross-entropy minimized over its `is_added` columns, from their current values.

    The other columns stay fixed, so the existing classes keep their logits.
    """
    kernel, bias = (values.copy() for values in head)
    initial_logits = features @ kernel + bias
    targets = labels[:, None] == np.flatnonzero(is_added)

    def compute_residuals(logit_changes: np.ndarray) -> np.ndarray:
        logits = initial_logits.copy()
        logits[:, is_added] += logit_changes
        return softmax(logits, axis=1)[:, is_added] - targets

    changes = fit_logistic(features, compute_residuals, targets.shape[1], _ADDED_CLASS_WEIGHT_DECAY)
    kernel[:, is_added] += changes[0]
    bias[is_added] += changes[1]
    return kernel, bias
