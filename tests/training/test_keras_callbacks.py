"""Keras's built-in callbacks on a user's model, under a distribution strategy and across a resume."""

import csv
import signal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASS_COLORS, TINY_RECIPE, read_run_history
from user_model_helpers import (
    PLAIN_SGD_RECIPE,
    SHORT_RUN_OVERRIDES,
    build_resnet_with_custom_head,
    build_small_cnn,
    compute_squared_error,
    make_labeled_arrays,
)

import keras_resnet as kr

pytestmark = pytest.mark.slow


class BatchRecorder(keras.callbacks.Callback):
    """Records the arguments and the state that a callback gets after each training batch."""

    def __init__(self):
        super().__init__()
        self.models, self.batch_indices, self.log_keys, self.learning_rates = [], [], [], []

    def on_train_batch_end(self, batch, logs):
        self.models.append(self.model)
        self.batch_indices.append(batch)
        self.log_keys.append(set(logs))
        self.learning_rates.append(float(self.model.optimizer.learning_rate))


@pytest.fixture(scope="module")
def mirrored_run(image_directory, tmp_path_factory):
    """Trains on two replicas for 9 epochs of 6 steps. Early stopping ends the run, with epoch 1 as the best."""
    output_directory = tmp_path_factory.mktemp("callbacks")
    model, recorder = build_resnet_with_custom_head(), BatchRecorder()
    callbacks = [
        recorder,
        keras.callbacks.EarlyStopping("val_top1", min_delta=1, patience=2, restore_best_weights=True),
        keras.callbacks.CSVLogger(output_directory / "log.csv"),
        keras.callbacks.TensorBoard(output_directory / "tensorboard", histogram_freq=1),
        keras.callbacks.ModelCheckpoint(output_directory / "{epoch}.keras"),
    ]
    directory = output_directory / "run"
    metrics = kr.train(
        image_directory,
        directory,
        TINY_RECIPE,
        model=model,
        callbacks=callbacks,
        epochs=9,
        strategy="mirrored",
        cpu_replicas=2,
    )
    return SimpleNamespace(
        model=model,
        recorder=recorder,
        metrics=metrics,
        directory=directory,
        output_directory=output_directory,
    )


def test_csv_logger_matches_run_history(mirrored_run):
    with (mirrored_run.output_directory / "log.csv").open() as file:
        val_losses = [float(row["val_loss"]) for row in csv.DictReader(file)]
    assert val_losses == [row["val_loss"] for row in read_run_history(mirrored_run.directory)]


def test_early_stopping_ends_run(mirrored_run):
    assert len(read_run_history(mirrored_run.directory)) == 3


def test_callback_model_is_user_model(mirrored_run):
    assert [model is mirrored_run.model for model in mirrored_run.recorder.models] == [True] * 18


def test_batch_index_restarts_each_epoch(mirrored_run):
    assert mirrored_run.recorder.batch_indices == list(range(6)) * 3


def test_batch_logs_contain_loss(mirrored_run):
    assert ["loss" in keys for keys in mirrored_run.recorder.log_keys] == [True] * 18


def test_optimizer_learning_rate_follows_schedule(mirrored_run):
    expected = 0.025 * (1 + np.cos(np.pi * np.arange(1, 19) / 54))
    assert mirrored_run.recorder.learning_rates == pytest.approx(expected)


def test_early_stopping_restores_best_weights(mirrored_run):
    best_weights = keras.saving.load_model(mirrored_run.output_directory / "1.keras").get_weights()
    for model in (mirrored_run.model, kr.load(mirrored_run.directory)):
        for actual, expected in zip(model.get_weights(), best_weights, strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_returned_metrics_match_restored_weights(mirrored_run, image_directory):
    assert mirrored_run.metrics == kr.evaluate(mirrored_run.directory, image_directory)


def test_uncompiled_model_has_no_optimizer_after_training(mirrored_run):
    assert getattr(mirrored_run.model, "optimizer", None) is None


def test_tensorboard_logs_epoch_scalars(mirrored_run):
    tags = set()
    for path in mirrored_run.output_directory.glob("tensorboard/*/events*"):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            tags.update(value.tag for value in event.summary.value)
    assert {"epoch_learning_rate", "epoch_top1"} <= tags


def test_early_stopped_run_can_be_exported(mirrored_run, image_directory, tmp_path):
    saved_model = kr.export(mirrored_run.directory, tmp_path / "export")
    (prediction,) = kr.predict(saved_model, image_directory / "val/red/000.jpg")
    assert prediction["classes"][0] in CLASS_COLORS


def train_with_scheduler(run_directory, *callbacks):
    """Trains a new model at a learning rate of 0.1 / (epoch + 2), and returns its weights."""
    model = build_small_cnn()
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 2)), *callbacks]
    kr.train(make_labeled_arrays(), run_directory, model=model, callbacks=callbacks, **SHORT_RUN_OVERRIDES)
    return model.get_weights()


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    return SimpleNamespace(directory=directory, weights=train_with_scheduler(directory))


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    """Interrupts a run with SIGTERM from a batch callback, and resumes it with a new model object."""

    def raise_sigterm(batch, logs):
        signal.raise_signal(signal.SIGTERM)

    directory = tmp_path_factory.mktemp("resumed")
    with pytest.raises(SystemExit):
        train_with_scheduler(directory, keras.callbacks.LambdaCallback(on_train_batch_end=raise_sigterm))
    return SimpleNamespace(directory=directory, weights=train_with_scheduler(directory))


def test_scheduler_sets_learning_rate(uninterrupted_run):
    learning_rates = [row["rate"] for row in read_run_history(uninterrupted_run.directory)]
    assert learning_rates == pytest.approx([0.05, 0.1 / 3])


def test_resumed_run_matches_uninterrupted_run(resumed_run, uninterrupted_run):
    for actual, expected in zip(resumed_run.weights, uninterrupted_run.weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_finished_run_loads_its_weights_into_user_model(resumed_run, uninterrupted_run):
    weights = train_with_scheduler(resumed_run.directory)
    for actual, expected in zip(weights, uninterrupted_run.weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_resume_rejects_changed_model_structure(resumed_run):
    model = build_small_cnn(use_bias=False)
    with pytest.raises(kr.InputError, match="model structure: "):
        kr.train(make_labeled_arrays(), resumed_run.directory, model=model, **SHORT_RUN_OVERRIDES)


def test_resume_rejects_changed_loss(resumed_run):
    options = {"model": build_small_cnn(), "loss": compute_squared_error, **SHORT_RUN_OVERRIDES}
    with pytest.raises(kr.InputError, match="loss: None -> 'compute_squared_error'"):
        kr.train(make_labeled_arrays(), resumed_run.directory, **options)


@pytest.fixture(scope="module")
def warmup_run(tmp_path_factory):
    """Trains on two replicas, with a scheduler that halves the learning rate and a callback that predicts."""
    model = build_small_cnn()
    images = np.float32(make_labeled_arrays(2)[0])
    model.predict(images, verbose=0)  # traces and caches `predict_function` with the initial variables
    callback_predictions = []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, learning_rate: learning_rate / 2),
        keras.callbacks.LambdaCallback(
            on_train_end=lambda logs: callback_predictions.append(model.predict(images, verbose=0))
        ),
    ]
    directory = tmp_path_factory.mktemp("warmup")
    kr.train(
        make_labeled_arrays(),
        directory,
        PLAIN_SGD_RECIPE,
        model=model,
        callbacks=callbacks,
        cpu_replicas=2,
        reference_batch=8,
        **{"schedule.warmup": 0.9},
    )
    return SimpleNamespace(
        model=model, images=images, callback_predictions=callback_predictions, directory=directory
    )


def test_scheduler_scales_base_learning_rate_during_warmup(warmup_run):
    assert read_run_history(warmup_run.directory)[0]["rate"] == pytest.approx(0.05)


def test_predict_in_callback_uses_current_weights(warmup_run):
    expected = warmup_run.model(warmup_run.images)
    np.testing.assert_allclose(warmup_run.callback_predictions[0], expected, atol=1e-5)


def test_predict_after_training_uses_current_weights(warmup_run):
    model, images = warmup_run.model, warmup_run.images
    np.testing.assert_allclose(model.predict(images, verbose=0), model(images), atol=1e-5)
