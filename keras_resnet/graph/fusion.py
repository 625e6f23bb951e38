"""Fuses each sequence of padding, convolution, batch norm, addition and ReLU into one convolution step."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from keras import layers

from keras_resnet.graph.pure_layers import is_unmodified_layer
from keras_resnet.graph.steps import Graph, GraphStep
from keras_resnet.layers import norm_folding
from keras_resnet.layers.conv import Conv
from keras_resnet.layers.norm import BatchNorm, compute_scale_and_offset

_NORM_TYPES = (BatchNorm, layers.BatchNormalization)


@dataclass(frozen=True)
class FusedConv:
    """A convolution with the layers that are fused into it.

    Attributes:
        op: The convolution layer.
        inputs: The id of its input value, followed by that of the residual to add, if there is one.
        outputs: The id of the output value.
        padding: The explicit padding ((top, bottom), (left, right)) of the input, or None.
        norm: The batch norm layer to fold into the weights, or None.
        relu: Whether a ReLU is applied last.
    """

    op: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    padding: tuple[tuple[int, int], ...] | None = None
    norm: Any = None
    relu: bool = False

    @property
    def input_channels(self) -> int:
        """The number of input channels over all groups."""
        return self.op.kernel.shape[2] * self.op.groups

    def get_conv_kwargs(self) -> dict[str, Any]:
        """Returns the stride, dilation and padding arguments of TensorFlow's raw convolution ops."""
        pad_widths = [width for pair in self.padding or () for width in pair]
        return {
            "strides": [1, *self.op.strides, 1],
            "dilations": [1, *self.op.dilation_rate, 1],
            "padding": "EXPLICIT" if pad_widths else self.op.padding.upper(),
            "explicit_paddings": [0, 0, *pad_widths, 0, 0] if pad_widths else [],
        }

    def get_folded_weights(self) -> norm_folding.ConvWeights:
        """Returns the kernel and the bias (or None), with the batch norm folded in."""
        weights = norm_folding.read_conv_weights(self.op)
        if self.norm is None:
            return weights
        return norm_folding.fold_conv_weights(weights, *compute_scale_and_offset(self.norm))


def _is_fusable_conv(op: Any) -> bool:
    if not (is_unmodified_layer(op, Conv, layers.Conv2D) and norm_folding.is_linear_conv(op)):
        return False
    is_square = all(height == width for height, width in (op.kernel_size, op.strides, op.dilation_rate))
    return is_square and op.kernel_size[0] % 2 == 1


def _is_zero_padding(op: Any) -> bool:
    return is_unmodified_layer(op, layers.ZeroPadding2D) and op.data_format == "channels_last"


def is_standard_relu(op: Any) -> bool:
    """Returns whether `op` is a ReLU layer that computes `max(x, 0)`."""
    is_relu = is_unmodified_layer(op, layers.ReLU)
    return is_relu and op.max_value is None and op.negative_slope == op.threshold == 0


def is_constant_norm(step: GraphStep, training: bool) -> bool:
    """Returns whether `step` is a batch norm that applies a constant scale and offset to each channel."""
    is_norm = is_unmodified_layer(step.op, *_NORM_TYPES)
    return is_norm and norm_folding.is_affine_norm(step.op, step.is_training(training))


def fuse_convolutions(graph: Graph, training: bool) -> list[GraphStep | FusedConv]:
    """Returns the steps of `graph` in execution order, fused wherever the intermediate value has one consumer."""
    use_counts = Counter([*graph.outputs, *(value_id for step in graph.steps for value_id in step.inputs)])
    call_counts = Counter(id(step.op) for step in graph.steps)
    # Keyed by the id of the first output. A fused step is reinserted at the end, after all its inputs.
    producers: dict[int, GraphStep | FusedConv] = {}

    def find_extensible_conv(value_id: int) -> FusedConv | None:
        conv = producers.get(value_id)
        return conv if isinstance(conv, FusedConv) and use_counts[value_id] == 1 and not conv.relu else None

    def extend_conv(conv: FusedConv, step: GraphStep, **changes: Any) -> FusedConv:
        del producers[conv.outputs[0]]
        return replace(conv, outputs=step.outputs, **changes)

    def fuse_step(step: GraphStep) -> GraphStep | FusedConv:
        op, input_id, is_training = step.op, step.inputs[0], step.is_training(training)
        if training and call_counts[id(op)] > 1:
            return step  # a shared layer is trained unfused
        if _is_fusable_conv(op):
            pad = producers.get(input_id) if use_counts[input_id] == 1 else None
            if pad and _is_zero_padding(pad.op) and call_counts[id(pad.op)] == 1 and op.padding == "valid":
                return FusedConv(op, producers.pop(input_id).inputs, step.outputs, pad.op.padding)
            return FusedConv(op, step.inputs, step.outputs)
        if is_unmodified_layer(op, layers.Add) and len(step.inputs) == 2:
            left, right = step.node.input_tensors
            for branch_id, residual_id in (step.inputs, step.inputs[::-1]):
                conv = find_extensible_conv(branch_id)
                if conv and len(conv.inputs) == 1 and left.shape == right.shape:
                    return extend_conv(conv, step, inputs=(*conv.inputs, residual_id))
        elif conv := find_extensible_conv(input_id):
            if is_standard_relu(op):
                return extend_conv(conv, step, relu=True)
            if is_unmodified_layer(op, layers.Dropout) and not is_training:
                return extend_conv(conv, step)
            is_first_norm = is_unmodified_layer(op, *_NORM_TYPES) and conv.norm is None
            if is_first_norm and len(conv.inputs) == 1 and norm_folding.can_fold(conv.op, op, is_training):
                return extend_conv(conv, step, norm=op)
        return step

    for step in graph.steps:
        producers[step.outputs[0]] = fuse_step(step)
    return list(producers.values())


def _is_same_size_conv(conv: layers.Conv2D) -> bool:
    is_dense = conv.strides[0] == conv.dilation_rate[0] == conv.groups == 1
    return is_dense and (conv.padding == "same" or conv.kernel_size[0] == 1)


def find_fork_indices(steps: list[GraphStep | FusedConv]) -> set[int]:
    """Returns the indices of the trainable, ungrouped, same-size convolutions whose input a later step reads."""
    last_use = {value_id: index for index, step in enumerate(steps) for value_id in step.inputs}
    return {
        index
        for index, step in enumerate(steps)
        if isinstance(step, FusedConv) and len(step.inputs) == 1 and last_use[step.inputs[0]] > index
        if step.op.trainable and not step.padding and _is_same_size_conv(step.op)
    }
