"""Building blocks and shortcuts, with the padding and initialization of the reference implementations.

Each function applies new layers to a symbolic, channels-last tensor. `name` is the prefix of their names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from keras_resnet.layers.conv import Conv
from keras_resnet.layers.norm import BatchNorm
from keras_resnet.layers.zero_channels import ZeroChannels
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

CHANNELS_LAST = "channels_last"


@dataclass(frozen=True)
class BlockSpec:
    """The position and dimensions of a block. `width` is its stage's base width, and `filters` its output channels."""

    name: str
    stage_index: int
    block_index: int
    width: int
    filters: int
    stride: int
    dilation: int
    first_dilation: int  # of the convolution that has the stride, or would have it without dilation


NormFn = Callable[[Tensor, str], Tensor]  # takes a projection's output and a layer name
ShortcutFn = Callable[[Tensor, BlockSpec, NormFn], Tensor]


def apply_zero_padding(x: Tensor, name: str, padding: int) -> Tensor:
    """Pads each border of `x` with `padding` zeros."""
    return layers.ZeroPadding2D(padding, data_format=CHANNELS_LAST, name=f"{name}_pad")(x)


def apply_conv(
    x: Tensor, name: str, filters: int, kernel_size: int, stride: int = 1, dilation: int = 1, **options: Any
) -> Tensor:
    """Applies a `Conv` with symmetric padding. By default it has no bias and He initialization.

    With a stride, Keras's "same" padding would be asymmetric, so the padding is a separate layer.
    """
    if stride > 1 and kernel_size > 1:
        x = apply_zero_padding(x, name, dilation * (kernel_size // 2))
    he_normal = keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    options = {"use_bias": False, "kernel_initializer": he_normal, **options}
    padding = "valid" if stride > 1 else "same"
    return Conv(filters, kernel_size, stride, padding, CHANNELS_LAST, dilation, name=name, **options)(x)


def apply_batch_norm(x: Tensor, name: str, **options: Any) -> Tensor:
    """Applies a `BatchNorm` with PyTorch's momentum and epsilon."""
    return BatchNorm(momentum=0.9, epsilon=1e-5, name=name, **options)(x)


def apply_relu(x: Tensor, name: str) -> Tensor:
    """Applies a ReLU layer."""
    return layers.ReLU(name=f"{name}_relu")(x)


def add_tensors(x: Tensor, y: Tensor, name: str) -> Tensor:
    """Returns `x + y`, computed by an `Add` layer."""
    return layers.Add(name=f"{name}_add")([x, y])


def apply_max_pool(x: Tensor, name: str) -> Tensor:
    """Applies 3x3 max pooling with stride 2. `x` must be non-negative, so that zero padding changes no maximum."""
    return layers.MaxPooling2D(3, 2, data_format=CHANNELS_LAST, name=name)(apply_zero_padding(x, name, 1))


def apply_average_pool(x: Tensor, name: str, pool_size: Any, stride: int, padding: str = "valid") -> Tensor:
    """Applies average pooling."""
    return layers.AveragePooling2D(pool_size, stride, padding, data_format=CHANNELS_LAST, name=name)(x)


def apply_squeeze_excite(x: Tensor, name: str, ratio: float) -> Tensor:
    """Applies squeeze-and-excitation. Its hidden width is `ratio` of the channels, rounded to a multiple of 8."""
    channels = x.shape[-1]
    reduced_channels = max(8, int(channels * ratio + 4) // 8 * 8)
    gate = layers.GlobalAveragePooling2D(CHANNELS_LAST, keepdims=True, name=f"{name}_pool")(x)
    gate = apply_relu(apply_conv(gate, f"{name}_fc1", reduced_channels, 1, use_bias=True), name)
    gate = apply_conv(gate, f"{name}_fc2", channels, 1, use_bias=True)
    gate = layers.Activation("sigmoid", name=f"{name}_sigmoid")(gate)
    return layers.Multiply(name=f"{name}_scale")([x, gate])


def apply_highway_gate(branch: Tensor, shortcut: Tensor, x: Tensor, spec: BlockSpec) -> Tensor:
    """Returns `(branch - shortcut) * gate(x)`. Adding `shortcut` to it gives a highway layer (arXiv:1505.00387)."""
    name = spec.name
    bias = keras.initializers.Constant(-2.0)  # the gate initially favors the shortcut
    gate = apply_conv(x, f"{name}_gate", spec.filters, 1, spec.stride, use_bias=True, bias_initializer=bias)
    gate = layers.Activation("sigmoid", name=f"{name}_gate_sigmoid")(gate)
    difference = layers.Subtract(name=f"{name}_sub")([branch, shortcut])
    return layers.Multiply(name=f"{name}_gated")([difference, gate])


def apply_identity_shortcut(x: Tensor, spec: BlockSpec, norm: NormFn) -> Tensor:
    """Returns `x` unchanged."""
    return x


def apply_zero_pad_shortcut(x: Tensor, spec: BlockSpec, norm: NormFn) -> Tensor:
    """Applies shortcut A: subsampling, then zero padding of the channels."""
    if x.shape[-1] > spec.filters:
        raise InputError(
            f"A zero-padding shortcut cannot reduce {x.shape[-1]} channels to {spec.filters}. "
            'Pass shortcut="B", or widths that do not decrease.'
        )
    if spec.stride > 1:
        # A strided 1x1 pooling subsamples ten times faster than slicing.
        x = apply_average_pool(x, f"{spec.name}_subsample", 1, spec.stride)
    return x if x.shape[-1] == spec.filters else ZeroChannels(spec.filters, name=f"{spec.name}_fill")(x)


def apply_projection_shortcut(x: Tensor, spec: BlockSpec, norm: NormFn) -> Tensor:
    """Applies a strided 1x1 convolution and `norm`."""
    name = f"{spec.name}_downsample"
    return norm(apply_conv(x, f"{name}_0", spec.filters, 1, spec.stride), f"{name}_1")


def apply_avg_pool_shortcut(x: Tensor, spec: BlockSpec, norm: NormFn) -> Tensor:
    """Applies ResNet-D's shortcut: average pooling, a 1x1 convolution and `norm`."""
    name = f"{spec.name}_downsample"
    if spec.stride > 1 or spec.dilation > 1:
        x = apply_average_pool(x, f"{name}_0", 2, spec.stride, "same")
    return norm(apply_conv(x, f"{name}_1", spec.filters, 1), f"{name}_2")


# For each `shortcut` option: the shortcut of a block that preserves the shape, and of one that changes it.
SHORTCUTS: dict[str, tuple[ShortcutFn, ShortcutFn]] = {
    "A": (apply_identity_shortcut, apply_zero_pad_shortcut),
    "B": (apply_identity_shortcut, apply_projection_shortcut),
    "C": (apply_projection_shortcut, apply_projection_shortcut),
    "D": (apply_identity_shortcut, apply_avg_pool_shortcut),
    "highway": (apply_identity_shortcut, apply_zero_pad_shortcut),
}


def select_shortcut(option: str, x: Tensor, spec: BlockSpec) -> ShortcutFn:
    """Returns the shortcut function that `option` specifies for the block `spec` with the input `x`."""
    same_shape_fn, new_shape_fn = SHORTCUTS[option]
    return same_shape_fn if spec.stride == 1 and x.shape[-1] == spec.filters else new_shape_fn
