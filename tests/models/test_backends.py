"""Loading and training in a new process, on each Keras backend."""

import numpy as np
import pytest
from helpers import MODEL_FAMILIES, build_small_model, make_random_pixels, start_python, wait_for_process

import keras_resnet

pytestmark = pytest.mark.slow

IMAGES = make_random_pixels(2, 33, 47, 3)
# Arguments: the directory of the saved models and of images.npy, and the output directory.
BACKEND_SCRIPT = """
import os, sys
from pathlib import Path

is_tensorflow = os.environ["KERAS_BACKEND"] == "tensorflow"
if not is_tensorflow:
    sys.modules["tensorflow"] = None  # the other backends must work without TensorFlow

import keras_resnet
import keras
import numpy as np

model_directory, output_directory = map(Path, sys.argv[1:])
images = np.load(model_directory / "images.npy")
for path in model_directory.glob("*.keras"):
    model = keras.saving.load_model(path)
    pyramid = keras.Model(model.input, model.pyramid_outputs)(images)
    features = pyramid[list(model.pyramid_level_inputs)[-1]]
    np.save(output_directory / f"{path.stem}.npy", keras.ops.convert_to_numpy(features))
if not is_tensorflow:
    model, images = keras_resnet.ResNet8(), images[:, :32, :32]
    model.compile("sgd", "sparse_categorical_crossentropy")
    losses = model.fit(images, np.arange(2), epochs=5, verbose=0).history["loss"]
    model.save(output_directory / "trained.keras")
    scores = model.predict(images, verbose=0)
    np.savez(output_directory / "training.npz", losses=losses, images=images, scores=scores)
"""


@pytest.fixture(scope="module")
def model_directory(cached_directory_factory):
    """Returns a directory with a saved backbone of each family, and its features for `IMAGES`."""

    def save_models(directory):
        np.save(directory / "images.npy", IMAGES)
        for family in MODEL_FAMILIES:
            model = build_small_model(family, include_top=False)
            model.save(directory / f"{family}.keras")
            np.save(directory / f"{family}.npy", model(IMAGES))

    return cached_directory_factory("family_backbones", save_models)


@pytest.fixture
def output_directory(backend, model_directory, cached_directory_factory):
    """Returns the directory of the outputs of `BACKEND_SCRIPT`, which runs once per backend."""
    pytest.importorskip(backend)

    def run_script(directory):
        # JAX compiles each op separately, so its optimizations cost more time than they save.
        environment = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        wait_for_process(start_python("-c", BACKEND_SCRIPT, model_directory, directory, **environment))

    return cached_directory_factory(f"{backend}_backend_outputs", run_script)


@pytest.mark.parametrize("family", MODEL_FAMILIES)
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_reloaded_model_computes_the_same_features(family, model_directory, output_directory):
    expected = np.load(model_directory / f"{family}.npy")
    actual = np.load(output_directory / f"{family}.npy")
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_reduces_the_loss(output_directory):
    losses = np.load(output_directory / "training.npz")["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_trained_model_computes_the_same_scores_on_tensorflow(output_directory):
    model = keras_resnet.load(output_directory / "trained.keras")
    results = np.load(output_directory / "training.npz")
    np.testing.assert_allclose(model(results["images"]), results["scores"], atol=1e-4)
