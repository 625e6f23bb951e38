"""Quantized uint8 feature maps, and oneDNN's convolutions on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.utils import internals
from keras_resnet.utils.types import Tensor

SpatialPadding = Sequence[Sequence[Any]]  # (before, after) for the rows, then for the columns
_POINTWISE_ATTRS = {"strides": [1] * 4, "dilations": [1] * 4, "padding": "VALID", "explicit_paddings": []}


@dataclass(frozen=True)
class QuantizationParams:
    """The per-channel mapping from a uint8 `q` to the real value `q * scale + offset`."""

    scale: np.ndarray
    offset: np.ndarray

    @property
    def zero_point(self) -> np.ndarray:
        return np.rint(-self.offset / self.scale)

    @property
    def is_valid_uint8(self) -> bool:
        """Whether the scale is positive and the zero point fits in uint8, as padding and max pooling require."""
        return bool((self.scale > 0).all() and 0 <= self.zero_point.min() <= self.zero_point.max() <= 255)

    @property
    def has_uniform_scale(self) -> bool:
        return bool(self.scale[0] > 0 and (self.scale == self.scale[0]).all())

    def apply_affine(self, scale: np.ndarray, offset: np.ndarray) -> "QuantizationParams":
        """Returns the parameters under which the same integers represent `value * scale + offset`."""
        return QuantizationParams(self.scale * scale, self.offset * scale + offset)

    def split_channels(self, count: int) -> list["QuantizationParams"]:
        """Splits the channels into `count` equal groups."""
        return list(map(QuantizationParams, np.split(self.scale, count), np.split(self.offset, count)))


@dataclass(frozen=True)
class QuantizedTensor:
    """A uint8 NHWC tensor and its quantization parameters."""

    integers: Tensor
    qparams: QuantizationParams

    def split_channels(self, count: int) -> list["QuantizedTensor"]:
        """Splits the channels into `count` equal groups."""
        if count == 1:
            return [self]
        qparams = self.qparams.split_channels(count)
        return list(map(QuantizedTensor, tf.split(self.integers, count, -1), qparams))

    def apply_padding(self, padding: SpatialPadding) -> "QuantizedTensor":
        """Returns the tensor padded with its zero point."""
        fill, x = self.qparams.zero_point.astype(np.uint8), self.integers
        if (fill == fill[0]).all():
            return replace(self, integers=tf.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill[0]))
        for axis, amounts in enumerate(padding, 1):
            shapes = [tf.where(np.arange(4) == axis, amount, tf.shape(x)) for amount in amounts]
            before, after = (tf.broadcast_to(fill, shape) for shape in shapes)
            x = tf.concat([before, x, after], axis)
        return replace(self, integers=x)

    def apply_pooling(self, pool: Callable[..., Any], layer: Any) -> "QuantizedTensor":
        """Applies the quantized pooling op `pool`, with the window of the Keras pooling `layer`."""
        pooled = pool(
            input=tf.bitcast(self.integers, tf.quint8),
            min_input=0.0,
            max_input=255.0,
            ksize=[1, *layer.pool_size, 1],
            strides=[1, *layer.strides, 1],
            padding=layer.padding.upper(),
        )
        return replace(self, integers=tf.bitcast(pooled.output, tf.uint8))


def concatenate_quantized(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Concatenates `parts` along the channel axis."""
    if len(parts) == 1:
        return parts[0]
    scales, offsets = zip(*((part.qparams.scale, part.qparams.offset) for part in parts), strict=True)
    qparams = QuantizationParams(np.concatenate(scales), np.concatenate(offsets))
    return QuantizedTensor(tf.concat([part.integers for part in parts], -1), qparams)


def quantize_tensor(x: Tensor, qparams: QuantizationParams) -> QuantizedTensor:
    """Returns the float32 NHWC tensor `x` rounded and clipped to `qparams`."""
    scale, shift = (1 / qparams.scale).astype(np.float32), (qparams.zero_point + 0.5).astype(np.float32)
    return QuantizedTensor(tf.cast(tf.clip_by_value(x * scale + shift, 0, 255), tf.uint8), qparams)


def dequantize_tensor(x: Any) -> Tensor:
    """Returns a `QuantizedTensor` as float32, and any other `x` unchanged."""
    if not isinstance(x, QuantizedTensor):
        return x
    values = tf.cast(x.integers, tf.float32) * x.qparams.scale.astype(np.float32)
    return values + x.qparams.offset.astype(np.float32) if x.qparams.offset.any() else values


def _quantize_kernel(kernel: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the HWIO `kernel` rounded to -127..127, and the weight that 127 represents in each filter."""
    # A dead filter still needs a scale at which its bias fits the accumulator.
    limits = np.maximum(np.abs(kernel).max((0, 1, 2)), np.abs(bias) * 127 / 2**22 + 1e-12)
    return np.rint(kernel * (127 / limits)), limits


def _apply_quantized_op(
    op: str, tensors: list[Tensor], limits: np.ndarray, summand_scale: float | None, attrs: dict[str, Any]
) -> Tensor:
    """Runs `op` with input and output scales of 1. Its ReLU clips at integer 0, which may be a negative value."""
    limits, has_summand = limits.astype(np.float32), summand_scale is not None
    bounds = [0.0, 255.0, -limits, limits, *([] if summand_scale is None else [0.0, 255 * summand_scale])]
    operation = internals.apply_raw_op(
        op,
        name="int8",
        device_inputs=[],
        host_inputs=[*tensors, *(tf.constant(bound, tf.float32) for bound in (*bounds, 0.0, 255.0))],
        fused_ops=["BiasAdd", *["Sum"] * has_summand, "Relu", "Requantize"],
        Tinput=tf.quint8,
        Tfilter=tf.qint8,
        Tbias=tf.float32,
        Tsummand=tf.quint8,
        out_type=tf.quint8,
        Tdevice_outputs=[],
        Thost_outputs=[tf.quint8, tf.float32, tf.float32],
        data_format="NHWC",
        is_filter_const=True,
        is_bias_const=True,
        alpha=0.0,
        **attrs,
    )
    return tf.bitcast(operation.outputs[0], tf.uint8)


def requantize_tensor(x: QuantizedTensor, qparams: QuantizationParams) -> QuantizedTensor:
    """Returns a copy of `x` quantized with `qparams`. If their offset is zero, this also applies a ReLU."""
    bias = (x.qparams.offset - qparams.offset) / qparams.scale
    levels, limits = _quantize_kernel((x.qparams.scale / qparams.scale).reshape(1, 1, 1, -1), bias)
    kernel = tf.constant(levels.reshape(1, 1, -1, 1).astype(np.int8), tf.qint8)
    tensors = [tf.bitcast(x.integers, tf.quint8), kernel, tf.constant(bias, tf.float32)]
    integers = _apply_quantized_op("_FusedQuantizedDepthwiseConv2D", tensors, limits, None, _POINTWISE_ATTRS)
    return QuantizedTensor(tf.ensure_shape(integers, x.integers.shape), qparams)


def convolve_quantized(
    x: QuantizedTensor,
    kernel: np.ndarray,
    bias: np.ndarray,
    means: np.ndarray,
    residual: QuantizedTensor | None,
    qparams: QuantizationParams,
    attrs: dict[str, Any],
    store_kernel: Callable[[np.ndarray], Tensor],
) -> QuantizedTensor:
    """Returns `conv(x, kernel) + bias + residual`, rounded and clipped to `qparams`.

    Args:
        x: The input.
        kernel: The float HWIO kernel.
        bias: The float bias of each filter.
        means: The mean of each input channel, for bias correction.
        residual: An optional summand with a uniform scale. Its buffer is overwritten.
        qparams: The parameters of the output.
        attrs: The convolution's strides, dilations and padding.
        store_kernel: Returns a variable that holds the int8 kernel.
    """
    bias = bias + x.qparams.offset @ kernel.sum((0, 1)) + (residual.qparams.offset if residual else 0)
    kernel, bias = kernel * x.qparams.scale[:, None] / qparams.scale, (bias - qparams.offset) / qparams.scale
    levels, limits = _quantize_kernel(kernel, bias)
    # Bias correction: subtract the error that rounding the kernel adds to the mean output.
    quantized_means = (means - x.qparams.offset) / x.qparams.scale
    bias -= quantized_means @ (levels * (limits / 127) - kernel).sum((0, 1))
    tensors = [
        tf.bitcast(x.integers, tf.quint8),
        tf.bitcast(store_kernel(levels.astype(np.int8)), tf.qint8),
        tf.constant(bias, tf.float32),
        *([tf.bitcast(residual.integers, tf.quint8)] if residual else []),
    ]
    summand_scale = float(residual.qparams.scale[0] / qparams.scale[0]) if residual else None
    integers = _apply_quantized_op("_FusedQuantizedConv2D", tensors, limits, summand_scale, attrs)
    return QuantizedTensor(tf.ensure_shape(integers, [x.integers.shape[0], None, None, len(bias)]), qparams)
