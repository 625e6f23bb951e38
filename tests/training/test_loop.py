"""Tests of the training loop's length, precision, logs and divergence check."""

import keras
import pytest
import tensorflow as tf
from helpers import TINY_RECIPE, read_run_history

import keras_resnet as kr


def test_tensorboard_has_a_scalar_per_epoch(classifier_run):
    tags = [
        value.tag
        for event_file in (classifier_run / "tensorboard").iterdir()
        for event in tf.compat.v1.train.summary_iterator(str(event_file))
        for value in event.summary.value
    ]
    assert len(read_run_history(classifier_run)) == 8
    assert tags.count("val_top1") == 8


@pytest.mark.slow
def test_mixed_precision_leaves_dtype_policies_float32(image_directory, tmp_path):
    kr.train(image_directory, tmp_path, TINY_RECIPE, precision="bfloat16", epochs=1)
    assert keras.config.dtype_policy().name == "float32"
    assert {layer.dtype_policy.name for layer in kr.load(tmp_path).layers} == {"float32"}


@pytest.mark.slow
def test_nan_loss_stops_training(image_directory, tmp_path):
    with pytest.raises(kr.InputError, match="NaN or infinite"):
        kr.train(image_directory, tmp_path, TINY_RECIPE, **{"optimizer.rate": 1e30})
    assert not (tmp_path / "model.keras").exists()


@pytest.mark.slow
def test_batch_size_is_clamped_to_the_dataset_size(image_directory, tmp_path):
    kr.train(image_directory, tmp_path, TINY_RECIPE, batch_size=4096)
    assert read_run_history(tmp_path)[-1]["step"] == 2


@pytest.mark.slow
def test_iterations_override_the_recipe_epochs(image_directory, tmp_path):
    kr.train(image_directory, tmp_path, TINY_RECIPE, iterations=8)
    assert [row["step"] for row in read_run_history(tmp_path)] == [6, 8]
