"""Training segmenters: replicas, user models, calibration and warm starts."""

import signal

import keras
import pytest
from helpers import (
    SMALL_SEGMENTER_RECIPE,
    compute_max_weight_difference,
    interrupt_after_steps,
    read_run_history,
)
from keras import layers

import keras_resnet as kr

pytestmark = pytest.mark.slow


def test_resumed_run_on_two_replicas_matches_one_device(segmentation_directory, tmp_path, monkeypatch):
    recipe = SMALL_SEGMENTER_RECIPE.changed(
        {"epochs": 2, "segmenter.crops": 1, "model_options.norm": "sync", "model_options.depths": (1, 1)}
    )
    recipe = recipe.changed({"optimizer": kr.Optimizer(rate=0.02)})
    single_device_run, replicated_run = tmp_path / "single_device", tmp_path / "replicated"
    kr.train(segmentation_directory, single_device_run, recipe, precision="float32")

    interrupt_after_steps(monkeypatch, {4: signal.SIGINT})
    with pytest.raises(KeyboardInterrupt):
        kr.train(segmentation_directory, replicated_run, recipe, precision="float32", cpu_replicas=2)
    kr.train(segmentation_directory, replicated_run, recipe, precision="float32", cpu_replicas=2)

    assert compute_max_weight_difference(single_device_run, replicated_run) < 1e-3


def test_user_model_with_a_user_loss_trains_in_place(segmentation_directory, tmp_path):
    encoder = [layers.Rescaling(1 / 64, -2), layers.Conv2D(8, 3, 2, "same", activation="relu")]
    model = keras.Sequential(
        [keras.Input((None, None, 3)), *encoder, layers.UpSampling2D(), layers.Conv2D(3, 1)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    recipe = SMALL_SEGMENTER_RECIPE.changed({"model_options": {}, "balance": 0.0, "optimizer.rate": 0.03})

    metrics = kr.train(segmentation_directory, tmp_path, recipe, model=model, loss=loss, precision="float32")

    assert metrics["pixel_accuracy"] > 0.85
    assert kr.evaluate(model, segmentation_directory) == metrics


def test_calibration_corrects_the_bias_from_class_weights(segmentation_directory, tmp_path):
    recipe = SMALL_SEGMENTER_RECIPE.changed({"balance": 1.0, "epochs": 1, "calibrate": True})
    metrics = kr.train(segmentation_directory, tmp_path, recipe, precision="float32")
    assert metrics["miou"] > read_run_history(tmp_path)[-1]["val_miou"]
    assert kr.evaluate(tmp_path, segmentation_directory) == metrics


def test_warm_start_keeps_the_decoder_weights(segmenter_run, segmentation_directory, tmp_path):
    overrides = {"model": segmenter_run, "optimizer.rate": 1e-6, "iterations": 1}
    metrics = kr.train(
        segmentation_directory, tmp_path, SMALL_SEGMENTER_RECIPE, precision="float32", **overrides
    )
    assert metrics["miou"] > 0.75
