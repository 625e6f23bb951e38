"""Loss utilities that the tasks share: class weights, binary outputs, and adapters for the user's Keras loss."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.utils.errors import InputError, format_truncated
from keras_resnet.utils.types import Tensor

MeanLoss = Callable[[Tensor, Tensor], Tensor]  # maps a batch's labels and model output to a scalar
# The errors that a loss raises for labels of the wrong shape or dtype.
_LABEL_FORMAT_ERRORS = (ValueError, TypeError, IndexError, tf.errors.OpError)


def expand_binary_output(output: Tensor, from_logits: bool) -> Tensor:
    """Expands a last axis of size 1, which scores the second of two classes, to size 2.

    A logit z becomes (0, z), and a probability p becomes (1 - p, p). A wider `output` is returned unchanged.
    """
    if output.shape[-1] != 1:
        return output
    return tf.concat([tf.zeros_like(output) if from_logits else 1 - output, output], -1)


def encode_class_targets(labels: Tensor, output_count: int) -> Tensor:
    """Returns (batch, output_count) float32 one-hot targets. A single output scores the second of two classes."""
    return tf.cast(labels, tf.float32)[:, None] if output_count == 1 else tf.one_hot(labels, output_count)


def get_from_logits(loss: Any) -> bool | None:
    """Returns the `from_logits` setting of a Keras loss object, or None if `loss` has none."""
    return loss.get_config().get("from_logits") if isinstance(loss, keras.losses.Loss) else None


def build_mean_loss(loss: Any) -> MeanLoss:
    """Returns a function that computes the batch mean of `loss`, with the labels cast to float32."""
    if isinstance(loss, keras.losses.Loss):
        if loss.reduction == "sum":
            raise InputError(
                'The learning rates assume a mean loss, and loss has reduction="sum". Use its default reduction.'
            )
        loss = loss.call  # `__call__` would divide by the number of replicas
    return lambda labels, output: tf.reduce_mean(loss(tf.cast(labels, tf.float32), output))


def wrap_vector_loss(loss: Any, output_count: int) -> MeanLoss:
    """Returns `build_mean_loss(loss)`, after checking that it accepts (batch, output_count) labels."""
    mean_loss = build_mean_loss(loss)
    try:
        mean_loss(tf.ones([2, output_count]), tf.fill([2, output_count], 0.5))
    except _LABEL_FORMAT_ERRORS as error:
        raise InputError(f"loss does not accept labels of shape (batch, {output_count}): {error}") from error
    return mean_loss


def select_label_encoder(loss: Any, output_count: int) -> Callable[[Tensor], Tensor]:
    """Returns the function from class indices to the labels that `loss` accepts: indices, or else one-hot rows.

    If `loss` is None, the indices are kept. With one output, the labels are always a (batch, 1) column.
    """
    encoders: list[Callable[[Tensor], Tensor]] = [lambda labels: encode_class_targets(labels, output_count)]
    if output_count > 1:
        encoders.insert(0, lambda labels: tf.cast(labels, tf.float32))
    if loss is None:
        return encoders[0]
    # The row count differs from the class count, so that labels in the wrong format cannot broadcast.
    row_count = 3 if output_count == 2 else 2
    labels, output = tf.zeros(row_count, tf.int32), tf.fill([row_count, output_count], 0.5)
    mean_loss = build_mean_loss(loss)
    for encode in encoders:
        try:
            mean_loss(encode(labels), output)
        except _LABEL_FORMAT_ERRORS as error:
            last_error = error
        else:
            return encode
    raise InputError(f"loss accepts neither class indices nor one-hot rows: {last_error}") from last_error


def wrap_class_index_loss(loss: Any, output_count: int, weights: np.ndarray | None = None) -> MeanLoss:
    """Returns the mean of `loss` as a function of class indices. `weights` has one factor for each class."""
    encode = select_label_encoder(loss, output_count)
    example_loss = loss.call if isinstance(loss, keras.losses.Loss) else loss

    def compute_mean(labels: Tensor, output: Tensor) -> Tensor:
        losses = example_loss(encode(labels), output)
        if weights is not None:  # the transpose puts the examples on the axis that broadcasts
            losses = tf.transpose(losses) * tf.gather(weights, labels)
        return tf.reduce_mean(losses)

    return compute_mean


def compute_class_weights(counts: np.ndarray, power: float) -> np.ndarray:
    """Returns float32 class weights proportional to `counts ** -power`, with a mean of 1 over the examples."""
    weights = np.maximum(counts, 1.0) ** -power
    return (weights * counts.sum() / (weights @ counts)).astype(np.float32)


def parse_class_weight(class_weight: Mapping[Any, float], class_names: Sequence[str]) -> np.ndarray:
    """Returns one weight for each class, from a mapping whose keys are class names or indices. The default is 1."""
    indices: dict[Any, int] = {name: index for index, name in enumerate(class_names)}
    indices |= {index: index for index in range(len(class_names))}
    weights = np.ones(len(class_names), np.float32)
    for key, weight in class_weight.items():
        if key not in indices:
            raise InputError(
                f"class_weight has the key {key!r}. It takes an index below {len(class_names)}, "
                f"or a class name: {format_truncated(class_names)}."
            )
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < np.inf):
            raise InputError(f"class_weight[{key!r}] must be a finite number of 0 or more, not {weight!r}.")
        weights[indices[key]] = weight
    return weights
