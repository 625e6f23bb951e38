"""Exports of custom models that return probabilities, logits or raw values."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from export_helpers import (
    PIXELS,
    apply_softmax_head,
    build_backbone,
    build_model_with_head,
    run_both_signatures,
)
from helpers import make_random_pixels
from keras import layers

import keras_resnet as kr
from keras_resnet.cli.main import run_cli
from keras_resnet.storage.export_directory import read_export_metadata
from keras_resnet.tasks.image_level.classification.task import ClassificationTask

VALUE_HEADS = {
    "embedding": lambda x: layers.UnitNormalization()(x),
    "regressor": lambda x: layers.Dense(1, bias_initializer=keras.initializers.Constant(34.6))(x),
}
PROBABILITY_HEADS = {
    "sigmoid-then-linear": lambda x: layers.Activation("linear")(layers.Dense(1, "sigmoid")(x)),
    "average": lambda x: layers.Average()([apply_softmax_head(x), apply_softmax_head(x)]),
}


class RawExport(NamedTuple):
    model: keras.Model
    version_directory: Path
    stderr: str


@pytest.fixture(scope="module", params=VALUE_HEADS)
def raw_export(request, tmp_path_factory):
    model = build_model_with_head(VALUE_HEADS[request.param])
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        version_directory = kr.export(model, tmp_path_factory.mktemp("raw-export"))
    return RawExport(model, version_directory, stderr.getvalue())


@pytest.mark.slow
def test_raw_values_are_served_unchanged(raw_export):
    expected = raw_export.model(np.float32(PIXELS)).numpy()
    pixels_response, bytes_response = run_both_signatures(raw_export.version_directory)
    np.testing.assert_allclose(pixels_response["values"], expected, atol=1e-4)
    np.testing.assert_allclose(bytes_response["values"], [expected[0], np.zeros_like(expected[0])], atol=1e-4)
    valid_image_error, invalid_image_error = bytes_response["error"]
    assert valid_image_error == b""
    assert invalid_image_error.startswith(b"refused")


@pytest.mark.slow
def test_raw_export_logs_a_hint_about_logits(raw_export):
    assert "--outputs logits" in raw_export.stderr


@pytest.mark.slow
def test_raw_export_has_format_version_2(raw_export):
    assert read_export_metadata(raw_export.version_directory)["format_version"] == 2


@pytest.mark.slow
def test_predict_rejects_raw_values(raw_export, image_directory):
    for source in (raw_export.model, raw_export.version_directory):
        with pytest.raises(kr.InputError, match="--outputs logits"):
            kr.predict(source, image_directory / "val")


@pytest.mark.slow
def test_evaluate_rejects_raw_values(raw_export, image_directory):
    for source in (raw_export.model, raw_export.version_directory):
        with pytest.raises(kr.InputError, match="--outputs logits"):
            kr.evaluate(source, image_directory)


def test_predict_rejects_a_pooled_backbone(image_directory):
    with pytest.raises(kr.InputError, match="no softmax or sigmoid at its end, and no class names"):
        kr.predict(build_backbone(pooling="avg"), image_directory / "val")


@pytest.mark.slow
@pytest.mark.parametrize("head_name", PROBABILITY_HEADS)
def test_probabilities_get_no_second_activation(head_name, tmp_path):
    model = build_model_with_head(PROBABILITY_HEADS[head_name])
    expected = model(np.float32(PIXELS)).numpy()
    pixels_response, _ = run_both_signatures(kr.export(model, tmp_path))
    # A single sigmoid unit is served as the second of two classes.
    actual = pixels_response["probabilities"][:, -expected.shape[1] :]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_export_check_detects_a_second_softmax(tmp_path, monkeypatch):
    always_softmax = staticmethod(lambda output, output_kind: tf.nn.softmax(output))
    monkeypatch.setattr(ClassificationTask, "score_activation", always_softmax)
    with pytest.raises(kr.InputError, match="a probability differs"):
        kr.export(build_model_with_head(apply_softmax_head), tmp_path)


@pytest.fixture
def ambiguous_model():
    """Returns a model with negative outputs, whose kind cannot be inferred from its last layer."""
    return build_model_with_head(lambda x: layers.Rescaling(-5.0)(layers.Dense(3, "softplus")(x)))


def test_ambiguous_classifier_requires_the_outputs_argument(ambiguous_model, tmp_path):
    with pytest.raises(kr.InputError, match='outputs="logits"'):
        kr.export(ambiguous_model, tmp_path, class_names=["a", "b", "c"])


@pytest.mark.slow
def test_negative_outputs_are_rejected_as_probabilities(ambiguous_model, tmp_path):
    with pytest.raises(kr.InputError, match="probabilities lie in 0 to 1"):
        kr.export(ambiguous_model, tmp_path, outputs="probabilities")


def test_softmax_outputs_are_rejected_as_logits(tmp_path):
    with pytest.raises(kr.InputError, match="already ends in a softmax"):
        kr.export(build_model_with_head(apply_softmax_head), tmp_path, outputs="logits")


@pytest.mark.slow
def test_outputs_logits_flag_adds_a_softmax(ambiguous_model, tmp_path):
    model_path, output_directory = tmp_path / "custom.keras", tmp_path / "export"
    ambiguous_model.save(model_path)
    assert run_cli(["export", str(model_path), f"--to={output_directory}", "--outputs=logits"]) == 0
    pixels_response, _ = run_both_signatures(output_directory / "1")
    expected = tf.nn.softmax(ambiguous_model(np.float32(PIXELS)))
    np.testing.assert_allclose(pixels_response["probabilities"], expected, atol=1e-5)


def test_grad_cam_accepts_a_model_that_returns_logits():
    model = build_model_with_head(layers.Dense(3))
    assert kr.grad_cam(model, make_random_pixels(1, 16, 16, 3)).shape == (1, 16, 16)
