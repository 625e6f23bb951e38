"""Keras's `Model.export` converts the package's models without `keras_resnet.export`."""

import numpy as np
import pytest
from helpers import build_small_model, make_random_pixels

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", ["resnet", "resnext"])]

IMAGES = make_random_pixels(1, 32, 32, 3)


def test_keras_onnx_export_matches_the_model(family, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = build_small_model(family)
    expected = model(IMAGES)
    model.export(tmp_path / "net.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    actual = session.run(None, {session.get_inputs()[0].name: IMAGES})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_keras_litert_export_matches_the_model(family, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model, path = build_small_model(family), str(tmp_path / "net.tflite")
    expected = model(IMAGES)
    model.export(path, format="litert", verbose=False)
    runner = litert.Interpreter(path).get_signature_runner()
    (actual,) = runner(**dict.fromkeys(runner.get_input_details(), IMAGES)).values()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
