"""Exports of a backbone's feature pyramid."""

import keras
import numpy as np
import pytest
from helpers import (
    build_small_model,
    make_image,
    make_random_pixels,
    require_precision,
    start_python,
    wait_for_process,
)
from server_loader import RUNTIMES, read_warmup_requests, run_in_c_loader

import keras_resnet as kr
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.models.loading import extract_backbone

pytestmark = pytest.mark.slow

IMAGES = make_random_pixels(2, 37, 50, 3)
FINE_TUNING_SCRIPT = """
import sys

sys.modules["keras_resnet"] = None  # importing the package now raises an error

import keras
import numpy as np
import tensorflow as tf

version_directory, arrays = sys.argv[1], np.load(sys.argv[2])
images = arrays["images"]

module = tf.saved_model.load(version_directory)
np.testing.assert_allclose(module.signatures["features"](images=images)["P3"], arrays["P3"], atol=1e-3)
with tf.GradientTape() as tape:
    loss = tf.reduce_mean(module(images)["P3"])
assert all(gradient is not None for gradient in tape.gradient(loss, module.trainable_variables))

layer = keras.layers.TFSMLayer(version_directory, call_endpoint="features")
inputs = keras.Input((None, None, 3))
model = keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(layer(inputs)["P3"]))
model.compile(keras.optimizers.Adam(1e-3), "mse")
losses = model.fit(images, np.zeros((2, 64)), epochs=4, verbose=0).history["loss"]
assert losses[-1] < 0.9 * losses[0]
"""


@pytest.fixture(scope="module")
def float32_export(cached_directory_factory):
    """Returns a version directory, and the source model's P3 features for `IMAGES`."""
    model = build_small_model("resnext", stem="imagenet", input_shape=(None, None, 3))
    directory = cached_directory_factory(
        "float32-backbone-export", lambda directory: kr.export(model, directory, backbone=True)
    )
    return directory / "1", keras.Model(model.input, model.pyramid_outputs["P3"])(IMAGES)


@pytest.fixture(scope="module")
def int8_export(classifier_run, image_directory, cached_directory_factory):
    require_precision("int8")

    def export_backbone(directory):
        kr.export(classifier_run, directory, "int8", image_directory, backbone=True)

    return cached_directory_factory("int8-backbone-export", export_backbone) / "1"


def test_float32_backbone_loads_as_a_keras_model(float32_export):
    version_directory, expected_features = float32_export
    np.testing.assert_allclose(kr.load(version_directory.parent)(IMAGES), expected_features, atol=1e-5)


def test_float32_backbone_fine_tunes_without_the_package(float32_export, tmp_path):
    version_directory, expected_features = float32_export
    arrays_path = tmp_path / "arrays.npz"
    np.savez(arrays_path, images=IMAGES, P3=expected_features)
    arguments = ["-c", FINE_TUNING_SCRIPT, version_directory, arrays_path]
    wait_for_process(start_python(*arguments, TF_ENABLE_ONEDNN_OPTS="1"))


def test_float32_backbone_runs_in_every_server_runtime(float32_export):
    version_directory, _ = float32_export
    for runtime in RUNTIMES:
        responses = run_in_c_loader(version_directory, read_warmup_requests(version_directory), *runtime)
        assert set(responses[0]) == {"P2", "P3"}, runtime


def test_int8_backbone_is_close_to_float32(int8_export, classifier_run):
    images = np.float32([make_image((40, 24))])
    with open_serving_session(int8_export) as run_signature:
        actual = run_signature(SignatureRequest("features", "images", images))
    backbone = extract_backbone(kr.load(classifier_run))
    for level, expected in keras.Model(backbone.input, backbone.pyramid_outputs)(images).items():
        assert np.linalg.norm(actual[level] - expected) < 0.25 * np.linalg.norm(expected)


def test_int8_backbone_cannot_be_loaded_for_training(int8_export):
    with pytest.raises(kr.InputError, match="frozen for serving"):
        kr.load(int8_export)
