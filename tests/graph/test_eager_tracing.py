"""A direct call of a model, which runs as a cached `tf.function` where that gives the same result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model
from model_helpers import IMAGES, LABELS, assert_tensors_close, call_unfolded, reverse_weights


@pytest.fixture
def traced_model():
    """Returns a classifier that has cached a trace, and whose probabilities are small enough to be clipped."""
    model = build_small_model("resnet", input_shape=(16, 16, 3))
    model.get_layer("fc").bias.assign(np.arange(10) * 20.0)
    model(IMAGES)
    return model


def test_stateless_call_uses_only_its_weight_arguments():
    model = build_small_model("resnet", include_top=False)
    initial_features = model(IMAGES)
    trainable_values = [variable.value[::-1] for variable in model.trainable_variables]
    non_trainable_values = [variable.value[::-1] for variable in model.non_trainable_variables]

    eager_features, _ = model.stateless_call(trainable_values, non_trainable_values, IMAGES)
    traced_features, _ = tf.function(model.stateless_call)(trainable_values, non_trainable_values, IMAGES)

    assert_tensors_close(model(IMAGES), initial_features)
    reverse_weights(model)
    expected = call_unfolded(model)
    assert_tensors_close(eager_features, expected)
    assert_tensors_close(traced_features, expected)


def test_traced_call_keeps_the_logits_for_losses(traced_model):
    loss = keras.losses.SparseCategoricalCrossentropy()
    assert_tensors_close(loss(LABELS, traced_model(IMAGES)), loss(LABELS, call_unfolded(traced_model)))


def test_changed_activation_invalidates_the_trace(traced_model):
    traced_model.get_layer("predictions").activation = keras.activations.linear
    assert_tensors_close(traced_model(IMAGES), call_unfolded(traced_model))


def test_enabling_lora_invalidates_the_trace(traced_model):
    traced_model.get_layer("predictions").activation = keras.activations.linear  # softmax would saturate
    traced_model(IMAGES)
    conv = traced_model.get_layer("conv1")
    conv.enable_lora(2)
    conv.lora_kernel_b.assign(np.ones(conv.lora_kernel_b.shape))
    expected = call_unfolded(traced_model)
    assert_tensors_close(traced_model(IMAGES), expected)
    assert_tensors_close(traced_model.predict_on_batch(IMAGES), expected)


def test_activity_regularizer_added_after_tracing_adds_a_loss(traced_model):
    traced_model.get_layer("conv1").activity_regularizer = keras.regularizers.L2()
    traced_model(IMAGES)
    assert float(traced_model.losses[0]) > 0
