"""Identifies layers without side effects or customization, whose computation may be replaced by an equivalent one."""

from typing import Any

from keras import layers

from keras_resnet.layers.norm import BatchNorm
from keras_resnet.layers.resize import ResizeLike
from keras_resnet.layers.zero_channels import ZeroChannels
from keras_resnet.utils import internals

# Layers that compute in the dtype of their input.
DTYPE_AGNOSTIC_LAYERS = (
    BatchNorm,
    ResizeLike,
    ZeroChannels,
    internals.Split,
    layers.Add,
    layers.AveragePooling2D,
    layers.Concatenate,
    layers.Dropout,
    layers.MaxPooling2D,
    layers.Multiply,
    layers.ReLU,
    layers.Reshape,
    layers.Subtract,
    layers.ZeroPadding2D,
)


def is_unmodified_layer(op: Any, *layer_types: type) -> bool:
    """Returns whether `op` has exactly one of `layer_types`, and no activity regularizer, LoRA or quantization."""
    if type(op) not in layer_types:
        return False
    if not isinstance(op, layers.Layer):
        return True
    has_lora = isinstance(op, layers.Conv2D | layers.Dense) and op.lora_enabled
    return not (has_lora or op.activity_regularizer or op.quantization_mode)
