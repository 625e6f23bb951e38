"""Estimates which labels are wrong, from a classifier's cross-validated scores.

The model: the true class follows a softmax of the scaled scores plus a bias for each class, and with probability
`noise_rate` the label is then replaced by another class at random. The biases hold the class priors, so a hard
image of a large class is not reported merely because a class-balanced classifier misses it.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

_NOISE_PRIOR = (1.0, 30.0)  # pseudo-counts of wrong and of correct labels
_BIAS_PENALTY, _SCALE_PENALTY = 10.0, 0.5
_INITIAL_SCORE_SCALE = 3.0
# A noise rate above about 5% could explain a whole small class as wrong labels of a similar large one.
_MAX_NOISE_LOGIT = -3.0
_MIN_PRECISION, _MIN_PROBABILITY = 0.75, 0.2


def estimate_error_probabilities(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns the posterior probability that each example's label is wrong.

    Args:
        scores: (examples, candidates) cross-validated scores. Column 0 is the score of the example's label.
        classes: The class index of each entry of `scores`.
    """
    counts = np.bincount(classes[:, 0], minlength=classes.max() + 1)
    log_priors, other_count = np.log(counts + 0.5), max(1, np.count_nonzero(counts) - 1)
    scores = scores - scores.mean(1, np.float64, keepdims=True)
    scores /= scores.std() + 1e-12

    def compute_posterior(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the true class's distribution before and after the label is observed, and the label's likelihood."""
        scale, noise_rate = _INITIAL_SCORE_SCALE * np.exp(parameters[0]), expit(parameters[1])
        prior = softmax(scale * scores + (log_priors + parameters[2:])[classes], 1)
        joint = prior * noise_rate / other_count
        joint[:, 0] = prior[:, 0] * (1 - noise_rate)
        likelihood = joint.sum(1)
        return prior, joint / likelihood[:, None], likelihood

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        prior, posterior, likelihood = compute_posterior(parameters)
        log_scale, noise_rate, biases = parameters[0], expit(parameters[1]), parameters[2:]
        loss = -np.log(likelihood).sum() - np.dot(_NOISE_PRIOR, np.log([noise_rate, 1 - noise_rate]))
        loss += (_SCALE_PENALTY * log_scale**2 + _BIAS_PENALTY * biases @ biases) / 2
        residuals = prior - posterior
        scale = _INITIAL_SCORE_SCALE * np.exp(log_scale)
        scale_gradient = scale * np.sum(residuals * scores) + _SCALE_PENALTY * log_scale
        noisy_count = posterior[:, 1:].sum()
        noise_gradient = noise_rate * (len(scores) + sum(_NOISE_PRIOR)) - noisy_count - _NOISE_PRIOR[0]
        bias_gradient = np.bincount(classes.ravel(), residuals.ravel(), len(counts)) + _BIAS_PENALTY * biases
        return loss, np.concatenate([[scale_gradient, noise_gradient], bias_gradient])

    x0 = np.concatenate([[0.0, _MAX_NOISE_LOGIT], np.zeros(len(counts))])
    bounds = [(-5, 5), (-15, _MAX_NOISE_LOGIT), *[(None, None)] * len(counts)]
    solution = minimize(compute_loss_and_gradient, x0, jac=True, method="L-BFGS-B", bounds=bounds)
    return 1 - compute_posterior(solution.x)[1][:, 0]


def select_label_errors(error_probabilities: np.ndarray) -> np.ndarray:
    """Returns the indices of the likeliest label errors, in order, while their expected precision stays high."""
    order = np.argsort(-error_probabilities, kind="stable")
    probabilities = error_probabilities[order]
    expected_precision = np.cumsum(probabilities) / np.arange(1, len(order) + 1)
    return order[(expected_precision >= _MIN_PRECISION) & (probabilities >= _MIN_PROBABILITY)]
