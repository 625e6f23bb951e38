"""Mixed precision and TF32 are disabled during an export, and restored afterwards."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from export_helpers import (
    PIXELS,
    apply_softmax_head,
    build_backbone,
    build_detector,
    build_model_with_head,
    run_both_signatures,
)
from helpers import CLASS_COLORS, build_small_model
from keras import layers

import keras_resnet as kr
from keras_resnet.storage.export_directory import read_export_metadata

is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture(autouse=True)
def _dtype_policy_reset():
    yield
    keras.config.set_dtype_policy("float32")


def export_backbone(output_directory, data_directory=None):
    return kr.export(build_backbone(), output_directory, backbone=True)


def export_detector(output_directory, data_directory=None):
    return kr.export(build_detector(), output_directory)


def export_int8_classifier(output_directory, data_directory):
    model = build_small_model("resnet", class_names=list(CLASS_COLORS))
    return kr.export(model, output_directory, "int8", data_directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_dtype", "activation", "output_name"),
    [("bfloat16", "softmax", "probabilities"), ("float16", None, "values")],
)
def test_mixed_precision_is_disabled_only_for_the_export(compute_dtype, activation, output_name, tmp_path):
    float32_model = build_model_with_head(layers.Dense(3, activation))
    keras.config.set_dtype_policy(f"mixed_{compute_dtype}")
    mixed_model = build_model_with_head(layers.Dense(3, activation))
    mixed_model.set_weights(float32_model.get_weights())

    pixels_response, _ = run_both_signatures(kr.export(mixed_model, tmp_path))

    np.testing.assert_allclose(pixels_response[output_name], float32_model(np.float32(PIXELS)), atol=1e-5)
    assert keras.config.dtype_policy().name == f"mixed_{compute_dtype}"
    assert mixed_model(np.float32(PIXELS)).dtype.name == compute_dtype


@pytest.mark.parametrize(
    "export_model", [export_backbone, pytest.param(export_detector, marks=pytest.mark.slow)]
)
def test_mixed_precision_model_is_verified_in_float32(export_model, tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    metadata = read_export_metadata(export_model(tmp_path))
    assert metadata["agreement"]["largest_difference"] < 1e-4


@pytest.mark.slow
def test_tf32_is_disabled_only_for_the_export(tmp_path):
    tf32_states = []

    class Tf32Recorder(layers.Layer):
        def call(self, x):
            tf32_states.append(is_tf32_enabled())
            return x

    model = build_model_with_head(lambda x: apply_softmax_head(Tf32Recorder()(x)))
    tf32_states.clear()
    kr.export(model, tmp_path)
    assert set(tf32_states) == {False}
    assert is_tf32_enabled()


@pytest.mark.parametrize(
    "export_model",
    [export_backbone, pytest.param(export_detector, marks=pytest.mark.slow), export_int8_classifier],
)
def test_tf32_is_restored_after_a_failed_export(export_model, image_directory, tmp_path, monkeypatch):
    def raise_tf32_state(*_):
        raise InterruptedError(f"TF32 is {is_tf32_enabled()}")

    monkeypatch.setattr("keras_resnet.exporting.publishing.publish_saved_model", raise_tf32_state)
    monkeypatch.setattr("keras_resnet.exporting.saved_model.calibrate_activations", raise_tf32_state)
    monkeypatch.setattr("keras_resnet.exporting.requirements.check_precision_support", lambda _: None)
    with pytest.raises(InterruptedError, match="TF32 is False"):
        export_model(tmp_path, image_directory)
    assert is_tf32_enabled()
