"""Activation statistics over many images: layer responses and batch norm recalibration."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.steps import Graph, GraphStep, build_graph
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_BATCH_SIZE = 64


class _BatchStatisticsExecutor(GraphExecutor):
    """Runs every batch norm layer, even a frozen one, on batch statistics, without updating any variable."""

    def call_layer(self, step: GraphStep, inputs: list[Tensor]) -> Any:
        if not isinstance(layer := step.op, keras.layers.BatchNormalization):
            return super().call_layer(step, inputs)
        mean, variance = tf.nn.moments(inputs[0], list(range(inputs[0].shape.rank - 1)))
        return tf.nn.batch_normalization(inputs[0], mean, variance, layer.beta, layer.gamma, layer.epsilon)


def _iter_batches(images: Any) -> Iterator[Tensor]:
    """Yields float32 batches from one array, or from an iterable of batches or of (images, labels) pairs."""
    batches = images
    if hasattr(images, "shape"):
        batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
    for batch in batches:
        yield tf.cast(batch[0] if isinstance(batch, tuple) else batch, tf.float32)


def _compute_channel_moments(executor: GraphExecutor, images: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the per-channel mean and variance of each output of `executor`, with all images weighted equally."""

    @tf.function(autograph=False, reduce_retracing=True)
    def compute_batch_moments(batch: Tensor) -> list[Tensor]:
        return [tf.stack(tf.nn.moments(tf.reshape(x, [-1, x.shape[-1]]), [0])) for x in executor(batch)]

    totals: dict[int, np.ndarray] = {}  # by output index: the sums of the first and second raw moments
    image_count = 0
    for batch in _iter_batches(images):
        for index, moments in enumerate(compute_batch_moments(batch)):
            mean, variance = np.asarray(moments, np.float64)
            totals[index] = totals.get(index, 0) + len(batch) * np.stack([mean, variance + mean**2])
        image_count += len(batch)
    if not image_count:
        raise InputError("images must contain at least one image.")
    raw_moments = [total / image_count for total in totals.values()]
    return [(mean, np.maximum(mean_square - mean**2, 0)) for mean, mean_square in raw_moments]


def _find_steps(graph: Graph, layer_type: type) -> list[GraphStep]:
    return [step for step in graph.steps if isinstance(step.op, layer_type)]


def layer_responses(model: keras.Model, images: Any) -> dict[str, float]:
    """Computes the standard deviation of each 3x3 convolution's output, as in Figure 7 of the ResNet paper.

    Each output is measured in inference mode, over all its elements, and after its batch norm if one follows.

    Args:
        model: A Keras model.
        images: An array of shape `(count, height, width, channels)`, or an iterable of batches or of
            `(images, labels)` pairs.

    Returns:
        A dict from layer name to standard deviation, in network order.

    Example:

    ```python
    model = keras_resnet.build("resnet20", weights=None)
    images = np.random.default_rng(0).uniform(0, 255, (8, 32, 32, 3))
    responses = keras_resnet.layer_responses(model, images)
    ```
    """
    graph = build_graph(model)
    norms = _find_steps(graph, keras.layers.BatchNormalization)
    norm_outputs = {step.inputs[0]: step.outputs[0] for step in norms}
    convs = [step for step in _find_steps(graph, keras.layers.Conv2D) if step.op.kernel_size == (3, 3)]
    outputs = [norm_outputs.get(step.outputs[0], step.outputs[0]) for step in convs]
    moments = _compute_channel_moments(GraphExecutor(graph.slice_to(*outputs)), images)
    deviations = [float(np.sqrt(variance.mean() + mean.var())) for mean, variance in moments]
    return {step.op.name: deviation for step, deviation in zip(convs, deviations, strict=True)}


def recompute_batch_norm(model: keras.Model, images: Any) -> None:
    """Sets the moving statistics of every batch norm layer to exact averages over `images` (precise BN).

    The model is updated in place, frozen layers included. Its other weights do not change.

    Args:
        model: A Keras model.
        images: An array of shape `(count, height, width, channels)`, or an iterable of shuffled batches or of
            `(images, labels)` pairs.

    Example:

    ```python
    model = keras_resnet.build("resnet20", weights=None)
    images = np.random.default_rng(0).uniform(0, 255, (8, 32, 32, 3))
    keras_resnet.recompute_batch_norm(model, images)
    ```
    """
    graph = build_graph(model)
    norms = _find_steps(graph, keras.layers.BatchNormalization)
    # Making the layers' inputs graph outputs also prevents batch norm folding from removing them.
    executor = _BatchStatisticsExecutor(Graph(graph.steps, tuple(step.inputs[0] for step in norms)))
    for step, (mean, variance) in zip(norms, _compute_channel_moments(executor, images), strict=True):
        step.op.moving_mean.assign(mean)
        step.op.moving_variance.assign(variance)
