"""OpenVINO export, with OpenVINO's converter and the NNCF quantizer."""

import functools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.exporting.runtimes import resampling
from keras_resnet.exporting.runtimes.base import INPUT_NAME, SOURCE_INPUT_NAME, InferenceFn, Runtime
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_PLACEHOLDER_PREFIX = "keras_resnet_resample_"
# Without a hint, OpenVINO computes in bfloat16 on any processor that supports it.
_PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


def import_openvino() -> Any:
    """Returns the openvino module without its telemetry, which would report each import and conversion."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino.tools.ovc import convert_impl, telemetry_stub, telemetry_utils, utils

    # If the process imported openvino earlier, these modules hold the real client.
    for module in (convert_impl, telemetry_utils, utils):
        module.tm = telemetry_stub
    return openvino


@functools.cache
def _get_openvino_core() -> Any:
    """Returns the process's one `openvino.Core`.

    Each Core gives its thread an alternate signal stack, and restores the previous one when it is freed.
    If two are freed in the order of their creation, that stack is unmapped, and Ctrl-C crashes the process.
    """
    return import_openvino().Core()


def _resample_with_placeholder(
    images: Tensor, scaled_size: Tensor, window_size: Tensor, interpolation: str
) -> Tensor:
    """Computes `resample_images`, once `_replace_placeholders` has run on the converted model.

    `resample_images` has a branch, and in OpenVINO 2026.5 the first inference through an If of dynamic shape
    can be wrong.
    """
    scaled_size = tf.where(resampling.has_spatial_size(images, window_size), window_size, scaled_size)
    shape, channel_count = tf.shape(images), images.shape[-1]
    planes = tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [shape[0] * channel_count, shape[1], shape[2], 1])
    name = _PLACEHOLDER_PREFIX + interpolation
    scaled = tf.raw_ops.ResizeBilinear(images=tf.cast(planes, tf.float32), size=scaled_size, name=name)
    top, left = tf.unstack(resampling.compute_window_offset(scaled_size, window_size))
    window = scaled[:, top : top + window_size[0], left : left + window_size[1]]
    window = tf.reshape(window, [shape[0], channel_count, window_size[0], window_size[1]])
    return resampling.cast_pixels(tf.transpose(window, [0, 2, 3, 1]), images.dtype)


def _replace_placeholders(model: Any) -> None:
    """Replaces each placeholder by OpenVINO's own antialiased Interpolate, which no TensorFlow op converts to."""
    openvino = import_openvino()
    ops = openvino.opset13
    for node in model.get_ordered_ops():
        _, prefix, interpolation = node.get_friendly_name().partition(_PLACEHOLDER_PREFIX)
        if prefix:  # the name is on the op that restores NHWC after an NCHW Interpolate
            placeholder = node.input_value(0).get_node()
            images, size, _ = placeholder.input_values()
            # At rank 4, OpenVINO would compile a kernel for each new image size, which takes seconds.
            planes = ops.squeeze(images, 1)
            mode = f"{interpolation}_pillow"
            scaled = ops.interpolate(planes, size, mode, "sizes", cube_coeff=-0.5, axes=[1, 2])
            openvino.utils.replace_node(placeholder, ops.unsqueeze(scaled, 1))


def _vectorize_scalar_divisions(model: Any) -> None:
    """Makes the dividend of each scalar `constant / x` a vector.

    In shape computations, OpenVINO 2026.5 evaluates the scalar form as `x / constant`.
    """
    openvino = import_openvino()
    ops = openvino.opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Divide" and node.get_output_partial_shape(0).rank == 0:
            dividend, divisor = node.input_values()
            if dividend.get_node().get_type_name() == "Constant":
                quotient = ops.divide(ops.constant(dividend.get_node().get_data().reshape(1)), divisor)
                openvino.utils.replace_node(node, ops.reduce_max(quotient, 0))


class OpenVinoRuntime(Runtime):
    """Writes an .xml file with the graph and a .bin file with the weights."""

    name = "openvino"
    suffix = ".xml"
    modules = ("openvino", "nncf")
    precisions = ("float32", "bfloat16", "int8")
    resample = staticmethod(_resample_with_placeholder)

    def list_model_files(self, path: Path) -> list[Path]:
        return [path.with_suffix(".bin"), path]

    def check_precision(self, precision: str) -> None:
        super().check_precision(precision)
        if precision == "bfloat16":
            self.check_installed()
            if "BF16" not in _get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
                raise InputError(
                    "To check an OpenVINO file in bfloat16, this machine needs a CPU with AVX512-BF16 or AMX. "
                    "Use --precision float32: that file has the same weights, and OpenVINO runs it in "
                    "bfloat16 on such a CPU."
                )

    def convert_function(self, function: Any, samples: list[np.ndarray], temp_directory: Path) -> Any:
        openvino = import_openvino()
        graph = function.get_concrete_function()
        model = openvino.convert_model(graph, share_weights=False)
        # The converter makes an output of each unused op too.
        model = openvino.Model([model.output(graph.outputs[0].name).get_node()], model.get_parameters())
        _replace_placeholders(model)
        _vectorize_scalar_divisions(model)
        for parameter, spec in zip(model.get_parameters(), function.input_signature, strict=True):
            parameter.output(0).set_names({spec.name})
        if not samples:
            return model
        import nncf

        # 8-bit weights saturate on a processor without VNNI, and by default only the first layer has 7 bits.
        parameters = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        options = {"subset_size": len(samples), "advanced_parameters": parameters}
        # NNCF creates several Cores, whose signal stacks must not outlive it; see `_get_openvino_core`.
        with ThreadPoolExecutor(1, "nncf") as executor:
            return executor.submit(nncf.quantize, model, nncf.Dataset(samples), **options).result()

    def link_stages(self, stages: Sequence[Any], output_name: str, default_shape: Sequence[int]) -> Any:
        openvino = import_openvino()
        first_stage, *later_stages = (stage.clone() for stage in stages)
        (images,) = first_stage.get_parameters()
        output = first_stage.get_result().input_value(0)
        for stage in later_stages:
            sources = {INPUT_NAME: output, SOURCE_INPUT_NAME: images.output(0)}
            for parameter in stage.get_parameters():
                source = sources[parameter.output(0).get_any_name()]
                for consumer in parameter.output(0).get_target_inputs():
                    consumer.replace_source_output(source)
            output = stage.get_result().input_value(0)
        images.set_layout(openvino.Layout("NHWC"))
        model = openvino.Model([output], [images], "keras_resnet")
        model.validate_nodes_and_infer_types()
        model.output().get_tensor().set_names({output_name})
        return model

    def save_model(self, model: Any, path: Path, properties: dict[str, str]) -> None:
        for name, text in properties.items():
            model.set_rt_info(text, name)
        import_openvino().save_model(model, path, compress_to_fp16=False)

    def load_model(self, path: Path, precision: str) -> InferenceFn:
        config = {"INFERENCE_PRECISION_HINT": _PRECISION_HINTS[precision]} if precision != "int8" else {}
        compiled_model = _get_openvino_core().compile_model(path, "CPU", config | {"ENABLE_MMAP": False})
        return lambda images: compiled_model(images)[0]
