"""Post-training int8 quantization. Feature maps are uint8 wherever a layer supports it, and float32 elsewhere."""

import functools
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_resnet.exporting import int8_ops
from keras_resnet.exporting.int8_calibration import ActivationCalibration
from keras_resnet.exporting.int8_ops import QuantizationParams, QuantizedTensor, dequantize_tensor
from keras_resnet.graph.executor import ExportExecutor
from keras_resnet.graph.fusion import FusedConv, is_constant_norm, is_standard_relu
from keras_resnet.graph.pure_layers import is_unmodified_layer
from keras_resnet.graph.steps import Graph, GraphStep
from keras_resnet.layers.norm import compute_scale_and_offset
from keras_resnet.layers.normalize import Normalize
from keras_resnet.layers.resize import ResizeLike
from keras_resnet.layers.tf_kernels import merge_narrow_groups
from keras_resnet.layers.zero_channels import ZeroChannels
from keras_resnet.utils import internals
from keras_resnet.utils.types import Tensor

_INT8_GROUP_WIDTH = 64


def _is_aliasing_step(step: GraphStep | FusedConv) -> bool:
    """Returns whether the step's output shares its input's buffer."""
    return isinstance(step, GraphStep) and (
        is_constant_norm(step, False) or is_unmodified_layer(step.op, layers.Dropout)
    )


def _compute_same_padding(conv: Any, x: Tensor) -> list[tuple[Any, Any]]:
    extent = (conv.kernel_size[0] - 1) * conv.dilation_rate[0]
    pad_sizes = [tf.maximum(0, extent - (tf.shape(x)[axis] - 1) % conv.strides[0]) for axis in (1, 2)]
    return [(size // 2, size - size // 2) for size in pad_sizes]


class Int8Executor(ExportExecutor):
    """Runs a graph with oneDNN's int8 convolutions, on `QuantizedTensor` values. The outputs are float32."""

    def __init__(self, graph: Graph, calibration: ActivationCalibration) -> None:
        self.qparams, self.channel_means = calibration.qparams, calibration.channel_means
        self._kernel_cache: dict[tuple[int, ...], Tensor] = {}
        consumers = [step for step in graph.steps if isinstance(step.op, layers.Conv2D | layers.Add)]
        consumed_ids = [value_id for step in consumers for value_id in step.inputs]
        self._body_value_ids = graph.slice_to(*consumed_ids).get_value_ids()
        norms = [step.op for step in graph.steps if is_constant_norm(step, False)]
        self._norm_params = {
            id(norm): list(map(np.asarray, compute_scale_and_offset(norm))) for norm in norms
        }
        super().__init__(graph)

    def compute_outputs(self, images: Tensor) -> list[Tensor]:
        return [dequantize_tensor(value) for value in super().compute_outputs(images)]

    def prepare_input(self, images: Tensor) -> Any:
        if images.dtype != tf.uint8:
            return images
        channel_count = images.shape[-1]
        return QuantizedTensor(images, QuantizationParams(np.ones(channel_count), np.zeros(channel_count)))

    def _needs_float(self, step: FusedConv) -> bool:
        """Returns whether `step` ends a head. That layer is cheap, and its logits or offsets need over 256 levels."""
        return not step.relu and len(step.inputs) == 1 and step.outputs[0] not in self._body_value_ids

    def fold_weights(self, step: FusedConv) -> list[Tensor]:
        if self._needs_float(step):
            return super().fold_weights(step)
        kernel, bias = step.get_folded_weights()
        kernel = merge_narrow_groups(kernel, step.input_channels, _INT8_GROUP_WIDTH).numpy()
        return [kernel, np.zeros(step.op.filters) if bias is None else bias.numpy()]

    def _ensure_valid_qparams(self, x: Any, value_id: int) -> QuantizedTensor:
        if not isinstance(x, QuantizedTensor):
            return int8_ops.quantize_tensor(x, self.qparams[value_id])
        return x if x.qparams.is_valid_uint8 else int8_ops.requantize_tensor(x, self.qparams[value_id])

    def run_conv(self, step: FusedConv, x: Any, residual: Any = None) -> Any:
        if self._needs_float(step):
            return super().run_conv(step, dequantize_tensor(x))
        x, attrs = self._ensure_valid_qparams(x, step.inputs[0]), step.get_conv_kwargs()
        if x.qparams.offset.any() and attrs["padding"] != "VALID" and step.op.kernel_size[0] > 1:
            # The op would pad with the integer 0, which is not the zero point.
            x = x.apply_padding(step.padding or _compute_same_padding(step.op, x.integers))
            attrs |= {"padding": "VALID", "explicit_paddings": []}
        kernel, bias = self.folded_weights[step.outputs]
        # oneDNN's per-channel scales do not work with groups, so each wide group is a separate convolution.
        groups = step.input_channels // kernel.shape[2]
        if residual is not None:
            residual = self._prepare_residual(step, residual)
        group_args = zip(
            x.split_channels(groups),
            np.split(kernel, groups, -1),
            np.split(bias, groups),
            np.split(self.channel_means[step.inputs[0]], groups),
            [None] * groups if residual is None else residual.split_channels(groups),
            self.qparams[step.outputs[0]].split_channels(groups),
            strict=True,
        )
        convolve = functools.partial(
            int8_ops.convolve_quantized, attrs=attrs, store_kernel=self._get_kernel_variable
        )
        y = int8_ops.concatenate_quantized([convolve(*args) for args in group_args])
        output_shape = [None, *self.graph.get_shape(step.outputs[0])[1:]]
        return replace(y, integers=tf.ensure_shape(y.integers, output_shape))

    def _get_kernel_variable(self, kernel: np.ndarray) -> Tensor:
        """Returns the variable that holds `kernel`, which all traces share."""
        key = (*kernel.shape, hash(kernel.tobytes()))
        if key not in self._kernel_cache:
            with tf.init_scope():
                self._kernel_cache[key] = self.store_weight(kernel)
        return self._kernel_cache[key]

    def _can_overwrite_residual(self, step: FusedConv) -> bool:
        """Returns whether every other consumer of the residual's buffer runs before the step's input is computed."""
        alias_ids = {step.inputs[1]}
        for node in (*reversed(self.steps), *self.steps):
            if _is_aliasing_step(node) and alias_ids.intersection(node.inputs + node.outputs):
                alias_ids.update(node.inputs + node.outputs)
        if alias_ids.intersection([step.inputs[0], self.graph.input, *self.graph.outputs]):
            return False
        upstream_ids = self.graph.slice_to(step.inputs[0]).get_value_ids()
        consumers = [node for node in self.steps if alias_ids.intersection(node.inputs) and node is not step]
        return all(upstream_ids.issuperset(consumer.outputs) for consumer in consumers)

    def _prepare_residual(self, step: FusedConv, residual: Any) -> QuantizedTensor:
        """Returns `residual` with one scale for all channels, in a buffer that the convolution may overwrite."""
        calibrated = self.qparams[step.inputs[1]]
        if not isinstance(residual, QuantizedTensor):
            residual = int8_ops.quantize_tensor(residual, calibrated)
        if residual.qparams.has_uniform_scale and self._can_overwrite_residual(step):
            return residual
        qparams = residual.qparams if residual.qparams.has_uniform_scale else calibrated
        # TensorFlow would merge two identical copies, so each gets a different negligible offset.
        eps = qparams.scale * 1e-6 * step.outputs[0]
        return int8_ops.requantize_tensor(residual, QuantizationParams(qparams.scale, qparams.offset + eps))

    def call_layer(self, step: GraphStep, inputs: list[Any]) -> Any:
        output = self._call_quantized(step, inputs) if isinstance(inputs[0], QuantizedTensor) else None
        if output is not None:
            return output
        if is_unmodified_layer(step.op, ResizeLike):  # it uses only the shape of its second input
            x, reference = inputs
            return super().call_layer(step, [dequantize_tensor(x), getattr(reference, "integers", reference)])
        return super().call_layer(step, [dequantize_tensor(value) for value in inputs])

    def _call_quantized(self, step: GraphStep, inputs: list[Any]) -> Any:
        """Returns the layer's output for quantized `inputs`, or None if the layer needs floats."""
        op, x, value_id = step.op, inputs[0], step.inputs[0]
        if getattr(op, "data_format", "channels_last") != "channels_last":
            return None
        if is_unmodified_layer(op, layers.Dropout):
            return x
        if is_unmodified_layer(op, Normalize) and not op.preprocessing.mean_image:
            mean, std = np.array(op.preprocessing.mean), np.array(op.preprocessing.std)
            return replace(x, qparams=x.qparams.apply_affine(1 / std, -mean / std))
        if is_constant_norm(step, False):
            return replace(x, qparams=x.qparams.apply_affine(*self._norm_params[id(op)]))
        if is_standard_relu(op):
            return int8_ops.requantize_tensor(x, self.qparams[step.outputs[0]])
        if is_unmodified_layer(op, layers.ZeroPadding2D):
            return self._ensure_valid_qparams(x, value_id).apply_padding(op.padding)
        if is_unmodified_layer(op, layers.MaxPooling2D):
            return self._ensure_valid_qparams(x, value_id).apply_pooling(tf.raw_ops.QuantizedMaxPool, op)
        if is_unmodified_layer(op, layers.AveragePooling2D):
            return x.apply_pooling(tf.raw_ops.QuantizedAvgPool, op)
        if is_unmodified_layer(op, ZeroChannels):
            pad = (0, op.filters - len(x.qparams.scale))
            qparams = QuantizationParams(np.pad(x.qparams.scale, pad, "edge"), np.pad(x.qparams.offset, pad))
            return QuantizedTensor(op.call(x.integers), qparams)
        if is_unmodified_layer(op, layers.Concatenate) and op.axis in (-1, 3):
            parts = zip(inputs, step.inputs, strict=True)
            return int8_ops.concatenate_quantized([self._ensure_valid_qparams(*part) for part in parts])
        is_channel_split = is_unmodified_layer(op, internals.Split) and op.axis in (-1, 3)
        if is_channel_split and isinstance(op.indices_or_sections, int):
            return x.split_channels(op.indices_or_sections)
        if is_unmodified_layer(op, ResizeLike, layers.UpSampling2D) and op.interpolation == "nearest":
            args, _ = step.bind_arguments([getattr(value, "integers", value) for value in inputs])
            return replace(x, integers=keras.ops.cast(op.call(*args), "uint8"))
        return None
