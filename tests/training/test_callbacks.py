"""Tests that Keras callbacks behave under `train` as they do under Keras's `fit`."""

import csv
import signal

import keras
import numpy as np
import pytest
from callback_helpers import (
    TRAIN_DATA,
    VALIDATION_DATA,
    assert_same_weights,
    build_compiled_model,
    run_keras_fit,
    run_train,
)
from helpers import SMALL_DETECTOR_OVERRIDES, SMALL_SEGMENTER_RECIPE, build_small_model, read_run_history
from keras import callbacks
from PIL import Image

import keras_resnet as kr

# `fit` has no such schedule, so the results are equal only if a callback's learning rate overrides it.
COSINE_OVERRIDES = {"schedule.kind": "cosine", "schedule.warmup": 0.4}
MODEL_FILE_NAMES = ("checkpoint.keras", "checkpoint.h5")


def read_csv_column(path, name):
    return [float(row[name]) for row in csv.DictReader(path.read_text().splitlines())]


def make_builtin_callbacks(output_directory):
    return [
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0),
        callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        callbacks.ModelCheckpoint(output_directory / "best.keras", save_best_only=True),
        callbacks.CSVLogger(output_directory / "log.csv"),
    ]


def make_checkpoint_callbacks(output_directory, **options):
    return [callbacks.ModelCheckpoint(output_directory / name, **options) for name in MODEL_FILE_NAMES]


@pytest.mark.parametrize("interrupt_epoch", [pytest.param(None, marks=pytest.mark.slow), 3])
def test_builtin_callbacks_match_fit(interrupt_epoch, tmp_path):
    def raise_sigterm(epoch, logs):
        if epoch == interrupt_epoch:
            signal.raise_signal(signal.SIGTERM)

    def train(*extra_callbacks):
        model, all_callbacks = build_compiled_model(), [*make_builtin_callbacks(tmp_path), *extra_callbacks]
        run_train(model, tmp_path / "run", callbacks=all_callbacks, epochs=30, **COSINE_OVERRIDES)
        return model

    fit_directory = tmp_path / "fit"
    fit_directory.mkdir()
    expected_model = build_compiled_model()
    expected_history = run_keras_fit(expected_model, 30, callbacks=make_builtin_callbacks(fit_directory))
    # `interrupt_epoch` is between the best epoch and the early stop.
    assert np.argmin(expected_history["val_loss"]) == 0
    assert len(expected_history["val_loss"]) == 6

    if interrupt_epoch:
        with pytest.raises(SystemExit):
            train(callbacks.LambdaCallback(on_epoch_end=raise_sigterm))
    assert_same_weights(train(), expected_model)
    best_model = keras.saving.load_model(tmp_path / "best.keras")
    assert_same_weights(best_model, keras.saving.load_model(fit_directory / "best.keras"))
    for name in ("epoch", "loss", "val_loss", "learning_rate"):
        expected_column = read_csv_column(fit_directory / "log.csv", name)
        assert read_csv_column(tmp_path / "log.csv", name) == pytest.approx(expected_column, abs=1e-4)


@pytest.mark.slow
def test_scheduler_that_returns_its_input_keeps_the_learning_rate_constant(tmp_path):
    def make_callbacks():
        return [callbacks.LearningRateScheduler(lambda epoch, lr: lr if epoch < 5 else lr / 2)]

    model, expected_model = build_compiled_model(), build_compiled_model()
    run_train(model, tmp_path, callbacks=make_callbacks(), epochs=7, **COSINE_OVERRIDES)
    expected_history = run_keras_fit(expected_model, 7, callbacks=make_callbacks())
    learning_rates = [row["rate"] for row in read_run_history(tmp_path)]
    assert learning_rates == pytest.approx(expected_history["learning_rate"])
    assert_same_weights(model, expected_model)


@pytest.mark.slow
def test_early_stopping_monitors_a_key_that_an_earlier_callback_adds(tmp_path):
    def make_callbacks():
        cost_logger = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(cost=epoch))
        return [cost_logger, callbacks.EarlyStopping("cost", patience=2, mode="min")]

    run_train(build_compiled_model(), tmp_path, callbacks=make_callbacks(), epochs=9)
    expected_history = run_keras_fit(build_compiled_model(), 9, callbacks=make_callbacks())
    assert len(expected_history["loss"]) == 3
    assert len(read_run_history(tmp_path)) == 3


class HookRecorder(callbacks.Callback):
    """Appends the name of each called hook to `hook_names`."""

    def __init__(self):
        super().__init__()
        self.hook_names = []
        for stage in ("train", "epoch", "train_batch", "test", "test_batch"):
            for name in (f"on_{stage}_begin", f"on_{stage}_end"):
                setattr(self, name, self._make_hook(name))

    def _make_hook(self, name):
        return lambda *args, **kwargs: self.hook_names.append(name)


@pytest.mark.slow
def test_hook_order_matches_fit(tmp_path):
    actual, expected = HookRecorder(), HookRecorder()
    run_train(build_compiled_model(), tmp_path, callbacks=[actual])
    run_keras_fit(build_compiled_model(), callbacks=[expected])
    assert len(set(expected.hook_names)) == 10
    assert actual.hook_names == expected.hook_names


@pytest.fixture(scope="module")
def checkpointed_classifier(tmp_path_factory):
    """Returns a trained model, and the directory of its run and its `ModelCheckpoint` files."""
    directory, model = tmp_path_factory.mktemp("checkpointed_classifier"), build_compiled_model()
    weights_callback = callbacks.ModelCheckpoint(directory / "checkpoint.weights.h5", save_weights_only=True)
    all_callbacks = [*make_checkpoint_callbacks(directory), weights_callback]
    run_train(model, directory / "run", callbacks=all_callbacks, epochs=1)
    return model, directory


@pytest.mark.slow
@pytest.mark.parametrize("file_name", MODEL_FILE_NAMES)
def test_classifier_checkpoint_loads_as_the_user_model(file_name, checkpointed_classifier):
    model, directory = checkpointed_classifier
    restored_model = keras.saving.load_model(directory / file_name)
    assert isinstance(restored_model, keras.Sequential)
    assert_same_weights(restored_model, model)


@pytest.mark.slow
def test_classifier_checkpoints_predict_like_the_run(checkpointed_classifier):
    _, directory = checkpointed_classifier
    images = VALIDATION_DATA[0][:2]
    expected_rows = kr.predict(directory / "run", images)
    for file_name in MODEL_FILE_NAMES:
        assert kr.predict(directory / file_name, images) == expected_rows, file_name


@pytest.mark.slow
@pytest.mark.parametrize("file_name", MODEL_FILE_NAMES)
def test_classifier_checkpoint_detects_data_leakage(file_name, checkpointed_classifier):
    _, directory = checkpointed_classifier
    with pytest.raises(kr.InputError, match="was trained on all"):
        kr.evaluate(directory / file_name, TRAIN_DATA)


@pytest.mark.slow
def test_weights_only_checkpoint_loads_into_the_user_model(checkpointed_classifier):
    model, directory = checkpointed_classifier
    restored_model = build_compiled_model()
    restored_model.load_weights(directory / "checkpoint.weights.h5")
    assert_same_weights(restored_model, model)


@pytest.fixture(scope="module")
def checkpointed_segmenter(segmentation_directory, tmp_path_factory):
    """Returns a trained U-Net, and the directory of its run and its `ModelCheckpoint` files."""
    directory = tmp_path_factory.mktemp("checkpointed_segmenter")
    model = kr.UNet(build_small_model("resnet", include_top=False), 3)
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    options = {
        "model": model,
        "callbacks": make_checkpoint_callbacks(directory),
        "iterations": 2,
        "balance": 0,
    }
    kr.train(segmentation_directory, directory / "run", SMALL_SEGMENTER_RECIPE, **options)
    return model, directory


@pytest.mark.slow
def test_segmenter_validation_loss_is_the_compiled_loss(checkpointed_segmenter, segmentation_directory):
    model, directory = checkpointed_segmenter
    image_losses = []
    for path in segmentation_directory.glob("val/images/*.png"):
        mask = np.array(Image.open(segmentation_directory / "val/masks" / path.name))
        is_labeled = mask != 255
        probabilities = model(np.float32(Image.open(path))[None])[0].numpy()
        pixel_losses = keras.losses.sparse_categorical_crossentropy(
            mask[is_labeled], probabilities[is_labeled]
        )
        image_losses.append(np.mean(pixel_losses))
    (row,) = read_run_history(directory / "run")
    assert row["val_loss"] == pytest.approx(np.mean(image_losses), abs=0.02)


@pytest.mark.slow
def test_segmenter_compiled_accuracy_matches_pixel_accuracy(checkpointed_segmenter):
    _, directory = checkpointed_segmenter
    (row,) = read_run_history(directory / "run")
    assert row["val_accuracy"] == pytest.approx(row["val_pixel_accuracy"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("file_name", MODEL_FILE_NAMES)
def test_segmenter_checkpoint_has_class_names(file_name, checkpointed_segmenter):
    _, directory = checkpointed_segmenter
    assert kr.load(directory / file_name).class_names == ["field", "<b>pond", "road"]


@pytest.fixture(scope="module")
def checkpointed_detector_directory(detection_directory, cached_directory_factory):
    """Returns the directory of a one-step run, and of `ModelCheckpoint` files that monitor `val_loss`."""

    def train(directory):
        options = {"callbacks": make_checkpoint_callbacks(directory, save_best_only=True), "iterations": 1}
        kr.train(detection_directory, directory / "run", **options, **SMALL_DETECTOR_OVERRIDES)

    return cached_directory_factory("checkpointed_detector", train)


@pytest.mark.slow
def test_detector_validation_loss_decreases_with_training(
    checkpointed_detector_directory, detector_run, detection_directory, tmp_path
):
    options = {"model": detector_run, "callbacks": [callbacks.EarlyStopping()], "iterations": 1}
    kr.train(detection_directory, tmp_path, **options)
    trained_loss = read_run_history(tmp_path)[0]["val_loss"]
    untrained_loss = read_run_history(checkpointed_detector_directory / "run")[0]["val_loss"]
    assert 0 < trained_loss < untrained_loss / 2


@pytest.mark.slow
@pytest.mark.parametrize("file_name", MODEL_FILE_NAMES)
def test_detector_checkpoint_has_the_run_metadata(file_name, checkpointed_detector_directory):
    restored_model = kr.load(checkpointed_detector_directory / file_name)
    expected_hashes = kr.load(checkpointed_detector_directory / "run").backbone.train_image_hashes
    assert restored_model.class_names == ["blue", "red"]
    assert len(expected_hashes) > 0
    assert len(restored_model.backbone.train_image_hashes) == len(expected_hashes)
