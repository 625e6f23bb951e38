"""Batch norm folding: replaces a convolution and the batch norm after it by one convolution.

`can_fold` is the condition and `fold_conv_weights` the arithmetic. They have two users:

- `graph.fusion` applies them to the steps of a functional model, for `GraphExecutor`.
- The `Conv` and `BatchNorm` layers apply them while TensorFlow traces any model that contains the layers.
  `Conv` attaches a `ConvRecord` to its output, and a `BatchNorm` that finds it repeats the convolution with
  folded weights. TensorFlow prunes the first convolution unless another op reads it, and fuses the second with
  the addition and ReLU that follow. Nothing is cached: the graph folds the current weights each time it runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_resnet.utils import internals
from keras_resnet.utils.types import Tensor

type ConvWeights = tuple[Tensor, Tensor | None]  # the kernel and the bias
_CONV_RECORD_ATTRIBUTE = "keras_resnet_convolution"


def is_linear_conv(conv: keras.layers.Conv2D) -> bool:
    """Returns whether `conv` is channels-last and has no activation."""
    return conv.data_format == "channels_last" and conv.activation is keras.activations.linear


def is_affine_norm(norm: keras.layers.BatchNormalization, training: bool) -> bool:
    """Returns whether `norm` applies a scale and an offset to the last axis that do not depend on the batch."""
    return not (training and norm.trainable) and norm.center and norm.scale and norm.axis in (-1, 3)


def can_fold(conv: keras.layers.Conv2D, norm: keras.layers.BatchNormalization, training: bool) -> bool:
    """Returns whether `norm(conv(x), training=training)` equals one convolution of `x`."""
    return is_linear_conv(conv) and is_affine_norm(norm, training)


def read_conv_weights(conv: keras.layers.Conv2D) -> ConvWeights:
    """Returns the kernel and the bias of `conv` as tensors. The bias is None if it has none."""
    kernel = keras.ops.convert_to_tensor(conv.kernel)
    return kernel, keras.ops.convert_to_tensor(conv.bias) if conv.use_bias else None


def fold_conv_weights(weights: ConvWeights, scale: Tensor, offset: Tensor) -> ConvWeights:
    """Returns the weights that compute `conv(x) * scale + offset`, in the dtype of `scale`."""
    kernel, bias = weights
    kernel = tf.cast(kernel, scale.dtype) * scale
    return kernel, offset if bias is None else offset + tf.cast(bias, scale.dtype) * scale


class ConvRecord(NamedTuple):
    """The origin of a tensor: `layer` computed it as `convolve(*weights)`."""

    layer: keras.layers.Conv2D
    convolve: Callable[[Tensor, Tensor | None], Tensor]
    weights: ConvWeights


def attach_conv_record(y: Tensor, record: ConvRecord) -> None:
    """Attaches `record` to a symbolic `y`. An eager tensor is already computed, so folding would save nothing."""
    if tf.is_symbolic_tensor(y):
        setattr(y, _CONV_RECORD_ATTRIBUTE, record)


def find_foldable_conv(y: Tensor, norm: keras.layers.BatchNormalization, training: bool) -> ConvRecord | None:
    """Returns the record of the convolution that computed `y`, or None if `norm` cannot be folded into it."""
    record = getattr(y, _CONV_RECORD_ATTRIBUTE, None)
    if record is None or not can_fold(record.layer, norm, training):
        return None
    # The weight gradients of a trainable layer need the unfolded convolution.
    is_training_weights = internals.is_tape_recording() and (norm.trainable or record.layer.trainable)
    return None if is_training_weights else record


def apply_folded_conv(record: ConvRecord, y: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """Returns `y * scale + offset`, computed as one convolution of the input that `record` holds.

    A gradient tape records the unfolded expression, so gradients with respect to `y` exist, as Grad-CAM needs.
    """

    def compute_outputs() -> list[Tensor]:
        return [record.convolve(*fold_conv_weights(record.weights, scale, offset))]

    def compute_gradients(dy: Tensor) -> list[Tensor]:
        upcast_dy = tf.cast(dy, scale.dtype)
        d_scale = tf.reduce_sum(upcast_dy * tf.cast(y, scale.dtype), (0, 1, 2))
        return [dy * tf.cast(scale, dy.dtype), d_scale, tf.reduce_sum(upcast_dy, (0, 1, 2))]

    return internals.call_with_custom_gradient(compute_outputs, [y, scale, offset], compute_gradients)[0]
