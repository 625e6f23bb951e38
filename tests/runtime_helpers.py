"""Models to convert to ONNX, LiteRT and OpenVINO, and functions that run the files with each runtime's API."""

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, build_small_model

import keras_resnet as kr
from keras_resnet.exporting.target import RUNTIMES

_PREPROCESSINGS = {
    "crop": kr.Preprocessing(resize=19, crop=16, interpolation="bicubic"),
    "stretch": kr.Preprocessing(resize=16, crop=16, stretch=True),
}
_SIZINGS = {"scale": {"scale": 0.4}, "shorter_side": {"shorter_side": 24}}


def require_runtime(runtime_name):
    try:
        RUNTIMES[runtime_name].check_installed()
    except kr.InputError as error:
        pytest.skip(str(error))


def build_resizing_model(resizing_name):
    """Returns a classifier for "crop" or "stretch", and a segmenter for "scale" or "shorter_side"."""
    if resizing_name in _PREPROCESSINGS:
        options = {"input_shape": (16, 16, 3), "preprocessing": _PREPROCESSINGS[resizing_name]}
        return build_small_model("resnet", depths=(1, 1), class_names=["a", "b", "c"], **options)
    backbone = build_small_model("resnet", depths=(1, 1), include_top=False, input_shape=(None, None, 3))
    model = kr.UNet(backbone, 3, widths=(8, 8, 8, 8))
    model.resnet_metadata = replace(model.resnet_metadata, sizing=_SIZINGS[resizing_name])
    return model


def _run_onnx_file(path, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(["probabilities"], {"images": images})[0], session.get_modelmeta().custom_metadata_map


def _run_litert_file(path, images):
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_litert.tools.flatbuffer_utils import read_model

    model = read_model(str(path))
    properties = {entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    return Interpreter(str(path)).get_signature_runner()(images=images)["probabilities"], properties


def _run_openvino_file(path, images):
    import openvino

    model = openvino.Core().read_model(path)
    compiled_model = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    properties = {name: model.get_rt_info(name).astype(str) for name in ("classes", "preprocessing")}
    return compiled_model({"images": images})["probabilities"], properties


def run_model_file(path, images):
    """Returns the probabilities for uint8 `images`, and the file's embedded properties."""
    runners = {".onnx": _run_onnx_file, ".tflite": _run_litert_file, ".xml": _run_openvino_file}
    return runners[path.suffix](path, images)


def make_noise_images(*shape):
    """Returns uint8 noise of shape `(*shape, 3)`."""
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def predict_probabilities(model, images):
    """Returns the scores of `predict` in the order of the class indices."""
    return [np.array(row["scores"])[np.argsort(row["indices"])] for row in kr.predict(model, images)]


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_onnx_example_code():
    """Returns the only Python example in docs/other-runtimes.md."""
    page = (REPOSITORY_ROOT / "docs" / "other-runtimes.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    return code
