"""LiteRT export, with TensorFlow's converter and quantizer."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.exporting.runtimes.base import INPUT_NAME, SOURCE_INPUT_NAME, InferenceFn, Runtime
from keras_resnet.exporting.signatures import build_trackable_module

_OMITTED_TENSOR_INDEX = -1  # marks an optional input that an operator omits


def _merge_flatbuffer_tables(model: Any, stage: Any) -> None:
    """Appends the stage's buffers, operator codes and control-flow subgraphs to `model`, and reindexes them."""
    for graph in stage.subgraphs:
        for tensor in graph.tensors:
            tensor.buffer += len(model.buffers)
        for operator in graph.operators or []:
            operator.opcodeIndex += len(model.operatorCodes)
            for name in dir(operator.builtinOptions):
                if name.endswith("SubgraphIndex"):
                    index = getattr(operator.builtinOptions, name)
                    setattr(operator.builtinOptions, name, index + len(model.subgraphs) - 1)
    model.buffers += stage.buffers
    model.operatorCodes += stage.operatorCodes
    model.subgraphs += stage.subgraphs[1:]


def _append_stage(model: Any, stage: Any) -> None:
    """Appends `stage` to `model`, both unpacked flatbuffers, as `Runtime.link_stages` specifies."""
    _merge_flatbuffer_tables(model, stage)
    graph, stage_graph = model.subgraphs[0], stage.subgraphs[0]
    sources = {INPUT_NAME: graph.outputs[0], SOURCE_INPUT_NAME: graph.inputs[0]}
    new_indices = {entry.tensorIndex: sources[entry.name.decode()] for entry in stage.signatureDefs[0].inputs}
    new_indices[_OMITTED_TENSOR_INDEX] = _OMITTED_TENSOR_INDEX
    for index, tensor in enumerate(stage_graph.tensors):
        if index not in new_indices:
            new_indices[index] = len(graph.tensors)
            graph.tensors.append(tensor)
    for operator in stage_graph.operators:
        for field in ("inputs", "outputs", "intermediates"):
            if (indices := getattr(operator, field)) is not None:
                setattr(operator, field, [new_indices[index] for index in indices])
    graph.operators += stage_graph.operators
    graph.outputs = [new_indices[stage_graph.outputs[0]]]
    model.signatureDefs[0].outputs[0].tensorIndex = graph.outputs[0]


class LiteRtRuntime(Runtime):
    """Writes .tflite files."""

    name = "litert"
    suffix = ".tflite"
    modules = ("ai_edge_litert",)

    def convert_function(self, function: Any, samples: list[np.ndarray], temp_directory: Path) -> Any:
        # Only a conversion from a SavedModel keeps the signature's names.
        saved_model_directory = tempfile.mkdtemp(dir=temp_directory)
        tf.saved_model.save(build_trackable_module([function]), saved_model_directory, function)
        converter = tf.lite.TFLiteConverter.from_saved_model(saved_model_directory)
        if samples:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: ([sample] for sample in samples)
        return converter.convert()

    def link_stages(self, stages: Sequence[Any], output_name: str, default_shape: Sequence[int]) -> Any:
        from ai_edge_litert.tools import flatbuffer_utils

        models: list[Any] = [flatbuffer_utils.read_model_from_bytearray(bytearray(stage)) for stage in stages]
        model = models[0]
        for stage in models[1:]:
            _append_stage(model, stage)
        graph = model.subgraphs[0]
        graph.tensors[graph.inputs[0]].shape = list(default_shape)
        model.signatureDefs[0].outputs[0].name = output_name
        return model

    def save_model(self, model: Any, path: Path, properties: dict[str, str]) -> None:
        from ai_edge_litert import schema_py_generated as schema
        from ai_edge_litert.tools import flatbuffer_utils

        for name, text in properties.items():
            model.metadata.append(schema.MetadataT(name, len(model.buffers)))
            model.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))
        path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))

    def load_model(self, path: Path, precision: str) -> InferenceFn:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=os.cpu_count())
        runner = interpreter.get_signature_runner()
        return lambda images: next(iter(runner(**{INPUT_NAME: images}).values()))
