"""Training a user's Keras regressor with SGD, on targets in the millions."""

import json
import signal

import keras
import numpy as np
import pytest
from helpers import read_run_history
from sklearn import metrics
from task_helpers import build_user_model, make_color_dataset

import keras_resnet as kr

RECIPE = kr.Recipe(
    epochs=4, reference_batch=8, optimizer=kr.Optimizer(rate=0.03, momentum=0.3), augment=kr.Augment("centre")
)
IMAGES, TARGETS = make_color_dataset("regression")
PRICES = TARGETS[:, 0]


def predict_prices(model):
    return model(np.float32(IMAGES)).numpy()[:, 0]


def train_regressor(model, run_directory, *callbacks):
    """Trains `model` in place, and returns its predictions."""
    options = {"model": model, "loss": "mse", "callbacks": callbacks, "precision": "float32"}
    kr.train((IMAGES, PRICES), run_directory, RECIPE, **options)
    return predict_prices(model)


@pytest.fixture(scope="module")
def reference_directory(directory_copy_factory):
    """A directory with an uninterrupted run, its model's in-memory predictions, and its Keras history."""

    def train(directory):
        history = keras.callbacks.History()
        np.save(
            directory / "predictions.npy", train_regressor(build_user_model(1), directory / "run", history)
        )
        (directory / "history.json").write_text(json.dumps(history.history, default=float))

    return directory_copy_factory("user_regressor", train)


@pytest.fixture
def reference_predictions(reference_directory):
    return np.load(reference_directory / "predictions.npy")


@pytest.mark.slow
def test_regressor_predicts_in_target_units(reference_predictions):
    assert metrics.r2_score(PRICES, reference_predictions) > 0.9


@pytest.mark.slow
def test_callbacks_receive_logs_in_target_units(reference_directory):
    history = json.loads((reference_directory / "history.json").read_text())
    squared_mae = history["val_mae"][-1] ** 2
    assert squared_mae > 1e4
    assert history["val_loss"][-1] >= squared_mae


@pytest.mark.slow
def test_saved_regressor_matches_the_in_memory_model(reference_directory, reference_predictions):
    np.testing.assert_allclose(
        predict_prices(kr.load(reference_directory / "run")), reference_predictions, rtol=1e-5
    )


@pytest.mark.slow
def test_resumed_run_matches_an_uninterrupted_run(reference_predictions, tmp_path):
    model = build_user_model(1)
    send_sigterm = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit):
        train_regressor(model, tmp_path, send_sigterm)

    np.testing.assert_allclose(train_regressor(model, tmp_path), reference_predictions, rtol=1e-5)
    # The run is now finished, so this call only restores its weights into a new model.
    np.testing.assert_allclose(
        train_regressor(build_user_model(1), tmp_path), reference_predictions, rtol=1e-5
    )


@pytest.mark.slow
def test_trained_regressor_is_not_rescaled_by_a_new_run(reference_directory, tmp_path):
    model = build_user_model(1)
    train_regressor(model, reference_directory / "run")  # restores the weights of the finished run
    early_stopping = keras.callbacks.EarlyStopping("val_mae", patience=9, restore_best_weights=True)

    predictions = train_regressor(model, tmp_path, early_stopping)

    assert metrics.r2_score(PRICES, predictions) > 0.9
    val_errors = [row["val_mae"] for row in read_run_history(tmp_path)]
    assert val_errors[0] < PRICES.std() / 2
    assert early_stopping.best == min(val_errors)


def test_regression_loss_with_class_indices_is_rejected(tmp_path):
    images, _ = make_color_dataset("multi_label", 24)
    with pytest.raises(kr.InputError, match='task="regression"'):
        kr.train((images, np.arange(24) % 4), tmp_path, model=build_user_model(1), loss="mse")
