"""`train` with a user's loss, including parity with `keras.Model.fit`."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import read_run_history
from user_model_helpers import PLAIN_SGD_RECIPE, build_small_cnn, compute_squared_error, make_labeled_arrays

import keras_resnet as kr

pytestmark = pytest.mark.slow

# The loss, the activation of the head, and whether Keras needs one-hot labels for that loss.
LOSS_CASES = {
    "object": (keras.losses.SparseCategoricalCrossentropy(from_logits=True), None, False),
    "name": ("categorical_focal_crossentropy", "softmax", True),
    "function": (compute_squared_error, "softmax", True),
}


@pytest.fixture(scope="module", params=LOSS_CASES)
def parity_run(request, tmp_path_factory):
    """Trains a model with a regularizer and a constraint on two replicas, and a reference copy with `fit`."""
    loss, activation, is_one_hot = LOSS_CASES[request.param]
    options = {"kernel_regularizer": keras.regularizers.L2(0.05), "kernel_constraint": "unit_norm"}
    model = build_small_cnn(3, activation, **options)
    reference_model = build_small_cnn(3, activation, **options)
    images, labels = make_labeled_arrays()
    val_images, val_labels = make_labeled_arrays(9, seed=1)
    run_directory = tmp_path_factory.mktemp("parity")
    kr.train(
        (images, labels),
        run_directory,
        PLAIN_SGD_RECIPE,
        model=model,
        loss=loss,
        validation_data=(val_images, val_labels),
        cpu_replicas=2,
        epochs=3,
        precision="float32",
    )

    if is_one_hot:
        labels, val_labels = np.eye(3)[labels], np.eye(3)[val_labels]
    reference_model.compile(keras.optimizers.SGD(0.1, 0.9), loss)
    reference_history = reference_model.fit(images, labels, batch_size=48, epochs=3, verbose=0).history
    return SimpleNamespace(
        model=model,
        history=read_run_history(run_directory),
        expected_weights=reference_model.get_weights(),
        expected_losses=reference_history["loss"],
        expected_val_loss=reference_model.evaluate(val_images, val_labels, verbose=0),
    )


def test_mirrored_weights_match_keras_fit(parity_run):
    for actual, expected in zip(parity_run.model.get_weights(), parity_run.expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mirrored_training_loss_matches_keras_fit(parity_run):
    losses = [row["loss"] for row in parity_run.history]
    assert losses == pytest.approx(parity_run.expected_losses, abs=1e-5)


def test_mirrored_validation_loss_matches_keras_evaluate(parity_run):
    assert parity_run.history[-1]["val_loss"] == pytest.approx(parity_run.expected_val_loss, abs=1e-4)


def test_model_has_no_distributed_variables_after_training(parity_run):
    for weight in parity_run.model.weights:
        assert not isinstance(weight.value, tf.distribute.DistributedValues)


@pytest.fixture(scope="module")
def binary_run(tmp_path_factory):
    """Trains a model with one logit, compiled with Adam and binary cross-entropy, on two classes."""
    model = build_small_cnn(1, None)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    images, labels = make_labeled_arrays()
    is_red = labels == 2
    directory = tmp_path_factory.mktemp("binary")
    metrics = kr.train(
        (images, is_red), directory, PLAIN_SGD_RECIPE, model=model, class_names=["other", "red"], epochs=20
    )
    return SimpleNamespace(model=model, images=images, is_red=is_red, directory=directory, metrics=metrics)


def test_single_logit_separates_two_classes(binary_run):
    assert binary_run.metrics["top1"] == 1
    logits = binary_run.model.predict(binary_run.images, verbose=0)[:, 0]
    np.testing.assert_array_equal(logits > 0, binary_run.is_red)


def test_compiled_loss_is_used(binary_run):
    assert "BinaryCrossentropy" in (binary_run.directory / "report.html").read_text()


def test_compiled_optimizer_is_restored_after_training(binary_run):
    assert isinstance(binary_run.model.optimizer, keras.optimizers.Adam)
