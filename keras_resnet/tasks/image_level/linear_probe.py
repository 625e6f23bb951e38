"""Linear probing: fits a new head on the frozen backbone's features before fine-tuning.

One pass gives most of the final accuracy, and keeps a random head's gradients from distorting the backbone
(Kumar et al., arXiv:2202.10054).
"""

from collections.abc import Callable, Iterable

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.analysis.features import standardize_features
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.outputs import find_last_dense
from keras_resnet.graph.steps import Graph, GraphStep
from keras_resnet.utils import console
from keras_resnet.utils.types import Tensor

LinearWeights = tuple[np.ndarray, np.ndarray]  # a (channels, outputs) kernel and an (outputs,) bias
# The learning rate is stable for standardized features, whose rows have about unit norm.
_SOLVER_STEPS, _SOLVER_LEARNING_RATE, _SOLVER_MOMENTUM = 200, 4, 0.95
_BIAS_INPUT = 0.5  # the constant feature whose weights are the bias


def get_probe_sample_size(class_count: int) -> int:
    """Returns the maximum number of images to fit a head on."""
    return min(max(2000, 20 * class_count), 20_000)


def is_head_trained(dense: keras.layers.Dense) -> bool:
    """Returns whether the bias of `dense` differs from its initial value of zero."""
    return bool(dense.bias.numpy().any())


def find_untrained_head(graph: Graph) -> GraphStep | None:
    """Returns the step of the graph's last layer if that is a trainable, untrained Dense layer with a bias."""
    step = find_last_dense(graph)
    is_untrained = step and step.op.trainable and step.op.use_bias and not is_head_trained(step.op)
    return step if is_untrained else None


def extract_head_features(
    graph: Graph, head: GraphStep, batches: Iterable[tuple[Tensor, Tensor]], precision: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 (images, channels) inputs of `head`, and the labels, for (images, labels) `batches`."""
    executor = GraphExecutor(graph.slice_to(head.inputs[0]), precision)
    backbone = tf.function(lambda images: tf.cast(executor(images)[0], tf.float32), autograph=False)
    pairs = [(backbone(images).numpy(), labels.numpy()) for images, labels in batches]
    features, labels = map(np.concatenate, zip(*pairs, strict=True))
    return features, labels


def fit_on_standardized(features: np.ndarray, fit: Callable[[np.ndarray], LinearWeights]) -> LinearWeights:
    """Calls `fit` on the standardized `features`, and returns its weights converted for the original ones."""
    standardized, mean, scale = standardize_features(features)
    kernel, bias = fit(standardized)
    kernel /= scale
    return kernel, bias - mean @ kernel


def fit_logistic(
    features: np.ndarray, residual_fn: Callable, output_count: int, weight_decay: float
) -> LinearWeights:
    """Fits logistic regression by a fixed number of full-batch gradient descent steps with momentum.

    scikit-learn's `LogisticRegression` cannot replace this solver. It has no fixed logit offsets (for classes
    added to a trained head), no column for a class without examples, and no joint fit of several labels. It also
    converges to different weights, since this solver stops early and decays the bias, and importing it usually
    takes longer than this fit.

    Args:
        features: (images, channels) float32 features, which are standardized for the fit.
        residual_fn: Maps (images, output_count) logits to the probabilities minus their targets.
        output_count: The number of columns to fit.
        weight_decay: The coefficient of the L2 penalty.
    """

    def fit(standardized: np.ndarray) -> LinearWeights:
        inputs = np.pad(standardized, [(0, 0), (0, 1)], constant_values=_BIAS_INPUT)
        kernel = np.zeros((inputs.shape[1], output_count), np.float32)
        velocity = np.zeros_like(kernel)
        steps = range(_SOLVER_STEPS)
        for _ in console.create_progress_bar("Fitting the linear probe", len(steps), "step", iterable=steps):
            gradient = inputs.T @ residual_fn(inputs @ kernel) / len(inputs) + weight_decay * kernel
            velocity = _SOLVER_MOMENTUM * velocity - _SOLVER_LEARNING_RATE * gradient
            kernel += velocity
        return kernel[:-1], _BIAS_INPUT * kernel[-1]

    return fit_on_standardized(features, fit)
