"""Tests that compiled metrics and class weights give the same logs under `train` as under Keras's `fit`."""

import keras
import numpy as np
import pytest
from callback_helpers import (
    IMAGE_COUNT,
    TRAIN_DATA,
    VALIDATION_DATA,
    assert_same_weights,
    build_compiled_model,
    run_keras_fit,
    run_train,
)
from helpers import read_run_history

import keras_resnet as kr


def assert_same_history(run_directory, expected_history):
    rows = read_run_history(run_directory)
    for name, expected in expected_history.items():
        np.testing.assert_allclose([row[name] for row in rows], expected, atol=1e-4, err_msg=name)


def test_metrics_match_fit_with_replicas_and_accumulation(tmp_path):
    def build_model():
        top2 = keras.metrics.SparseTopKCategoricalAccuracy(2, name="top2")
        return build_compiled_model(["sparse_categorical_crossentropy"], metrics=["accuracy", top2])

    early_stopping = keras.callbacks.EarlyStopping("val_accuracy", patience=5)  # Keras must infer `mode`
    run_train(build_model(), tmp_path, callbacks=[early_stopping], cpu_replicas=2, accumulate=2)
    expected_history = run_keras_fit(build_model())
    assert {"accuracy", "val_top2"} < expected_history.keys()
    assert_same_history(tmp_path, expected_history)


@pytest.mark.slow
def test_metrics_receive_one_hot_labels_if_the_loss_does(tmp_path):
    model = build_compiled_model({"scores": "categorical_crossentropy"}, metrics=[keras.metrics.F1Score()])
    run_train(model, tmp_path)

    expected_model = build_compiled_model("categorical_crossentropy", metrics=[keras.metrics.F1Score()])
    train_data, validation_data = (
        (images, np.eye(3)[labels]) for images, labels in (TRAIN_DATA, VALIDATION_DATA)
    )
    result = expected_model.fit(
        *train_data, IMAGE_COUNT, epochs=3, verbose=0, validation_data=validation_data
    )
    assert_same_history(tmp_path, result.history)


@pytest.fixture(scope="module", params=[None, "sparse_categorical_crossentropy"])
def class_weighted_run(request, tmp_path_factory):
    """Returns the directory, the trained model and the compiled loss of a run with `class_weight`."""
    run_directory, loss = tmp_path_factory.mktemp("class_weighted"), request.param
    model = build_compiled_model(loss, weighted_metrics=["accuracy"])
    run_train(model, run_directory, class_weight={0: 3.0, "red": 0.5})
    return run_directory, model, loss


@pytest.mark.slow
def test_class_weight_matches_fit(class_weighted_run):
    run_directory, model, _ = class_weighted_run
    expected_model = build_compiled_model(weighted_metrics=["accuracy"])
    expected_history = run_keras_fit(expected_model, class_weight={0: 3.0, 1: 1.0, 2: 0.5})
    assert_same_history(run_directory, expected_history)
    assert_same_weights(model, expected_model)


@pytest.mark.slow
def test_changed_class_weight_is_rejected(class_weighted_run):
    run_directory, _, loss = class_weighted_run
    with pytest.raises(kr.InputError, match="class_weight: "):
        run_train(build_compiled_model(loss), run_directory, class_weight={0: 2.0})
