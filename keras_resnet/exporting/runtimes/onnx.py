"""ONNX export, with tf2onnx and ONNX Runtime's quantizer."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from keras_resnet.exporting.runtimes.base import INPUT_NAME, SOURCE_INPUT_NAME, InferenceFn, Runtime

_ONNX_OPSET = 17
# 7-bit weights cannot saturate an int8 convolution on any x86 processor. Without VNNI, two products of a
# uint8 and an int8 are summed in an int16, and 2 * 255 * 64 < 2**15.
_MAX_QUANTIZED_WEIGHT = 64


def round_to_7_bits(kernel: np.ndarray) -> np.ndarray:
    """Returns the OIHW `kernel` with each output channel rounded to a multiple of its largest magnitude / 64.

    Neighboring activations are similar, so rounding errors that share a sign add up to a bias. As in SQuant, the
    weights nearest to a tie are rounded the other way until the errors cancel: within each spatial window, or
    for a 1x1 kernel within each output channel.
    """
    scales = np.abs(kernel).max((1, 2, 3), keepdims=True) / np.float64(_MAX_QUANTIZED_WEIGHT)
    window_area = kernel.shape[2] * kernel.shape[3]
    group_size = window_area if window_area > 1 else kernel.shape[1]
    exact_levels = (kernel / np.where(scales > 0, scales, 1)).reshape(-1, group_size)
    levels = np.round(exact_levels)
    errors = exact_levels - levels
    error_sums = np.round(errors.sum(1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(error_sums), 1), 1)
    levels += np.sign(error_sums) * (ranks < np.abs(error_sums))
    return (levels.reshape(kernel.shape) * scales).astype(kernel.dtype)


def _import_onnxruntime() -> Any:
    """Returns onnxruntime with telemetry off, even if it was imported before ORT_DISABLE_TELEMETRY was set."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _rewrite_resize_modes(model: Any) -> None:
    """Replaces tf2onnx's nearest-neighbor resize mode, which ONNX has removed, by its equivalent."""
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        mode = attributes.get("coordinate_transformation_mode")
        if mode and mode.s == b"tf_half_pixel_for_nn":
            mode.s, attributes["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"


def _round_onnx_kernels(path: Path) -> None:
    """Rounds the kernels to the levels of `reduce_range`, more accurately than the quantizer does."""
    import onnx

    model = onnx.load(path)
    kernel_names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for initializer in model.graph.initializer:
        if initializer.name in kernel_names and len(initializer.dims) == 4:
            kernel = round_to_7_bits(onnx.numpy_helper.to_array(initializer))
            initializer.CopyFrom(onnx.numpy_helper.from_array(kernel, initializer.name))
    onnx.save(model, path)


def _quantize_onnx_model(path: Path, samples: list[np.ndarray]) -> None:
    _import_onnxruntime()
    from onnxruntime import quantization

    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    _round_onnx_kernels(path)
    feeds = ({INPUT_NAME: sample} for sample in samples)
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool", "AveragePool", "Concat"],
        per_channel=True,
        reduce_range=True,  # 8-bit weights saturate on a processor without VNNI
        activation_type=quantization.QuantType.QUInt8,
    )


class OnnxRuntime(Runtime):
    """Writes .onnx files."""

    name = "onnx"
    suffix = ".onnx"
    modules = ("tf2onnx", "onnxruntime")

    def convert_function(self, function: Any, samples: list[np.ndarray], temp_directory: Path) -> Any:
        import onnx
        import tf2onnx

        model, _ = tf2onnx.convert.from_function(function, function.input_signature, _ONNX_OPSET)
        _rewrite_resize_modes(model)
        if not samples:
            return model
        path = temp_directory / "quantized.onnx"
        onnx.save(model, path)
        _quantize_onnx_model(path, samples)
        return onnx.load(path)

    def link_stages(self, stages: Sequence[Any], output_name: str, default_shape: Sequence[int]) -> Any:
        from onnx import compose, helper

        graph = helper.make_graph([], "keras_resnet", stages[0].graph.input, [])
        previous_output = INPUT_NAME
        for index, stage in enumerate(stages):
            prefix = f"stage{index}/"
            stage_graph = compose.add_prefix_graph(stage.graph, prefix)
            sources = {prefix + INPUT_NAME: previous_output, prefix + SOURCE_INPUT_NAME: INPUT_NAME}
            for stage_input in stage_graph.input:
                source = sources[stage_input.name]
                graph.node.append(helper.make_node("Identity", [source], [stage_input.name]))
            graph.node.extend(stage_graph.node)
            graph.initializer.extend(stage_graph.initializer)
            graph.value_info.extend(stage_graph.value_info)
            previous_output = stage_graph.output[0].name
        graph.node.append(helper.make_node("Identity", [previous_output], [output_name]))
        graph.output.append(helper.make_value_info(output_name, stage_graph.output[0].type))
        versions = {opset.domain: opset.version for stage in stages for opset in stage.opset_import}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        ir_version = max(stage.ir_version for stage in stages)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)

    def save_model(self, model: Any, path: Path, properties: dict[str, str]) -> None:
        import onnx

        onnx.helper.set_model_props(model, properties)
        onnx.save(model, path)

    def load_model(self, path: Path, precision: str) -> InferenceFn:
        session = _import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda images: session.run(None, {INPUT_NAME: images})[0]
