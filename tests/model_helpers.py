"""Helpers for the tests of models, layers and graph execution."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_random_pixels
from keras import layers

IMAGES = make_random_pixels(4, 16, 16, 3)
LABELS = np.arange(4) % 2
# Options of `build_small_model` with enough channels to select the custom kernel gradients.
WIDE_MODEL_OPTIONS = {"depths": (1,), "widths": (256,), "stem_width": 256}


def mark_slow_except(values, *fast_values):
    """Returns `values` as pytest parameters, of which all but `fast_values` are marked slow."""
    return [pytest.param(value, marks=() if value in fast_values else pytest.mark.slow) for value in values]


def make_slow_param(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def skip_weight_initialization():
    """Builds models without allocating their weights."""
    with keras.StatelessScope(initialize_variables=False):
        yield
    keras.backend.clear_session(free_memory=False)  # otherwise the next scope initializes these weights


@contextlib.contextmanager
def use_dtype_policy(policy_name):
    keras.config.set_dtype_policy(policy_name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def call_unfolded(model, images=IMAGES):
    """Calls `model` under an eager gradient tape, which disables tracing and batch norm folding."""
    with tf.GradientTape():
        return model(images)


def assert_tensors_close(actual, expected, tolerance=1e-4):
    """Compares nested tensors. `tolerance` is relative to the largest magnitude in each expected tensor."""
    pairs = zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)
    for actual_tensor, expected_tensor in pairs:
        expected_array = np.asarray(expected_tensor, "float32")
        absolute_tolerance = tolerance * np.abs(expected_array).max()
        np.testing.assert_allclose(
            np.asarray(actual_tensor, "float32"), expected_array, atol=absolute_tolerance
        )


def reverse_weights(model):
    """Changes the weights of `model` by reversing the first axis of each."""
    model.set_weights([weight[::-1] for weight in model.get_weights()])


def add_classifier_head(backbone, flat=False, **call_kwargs):
    """Returns a two-class model that nests `backbone`, or with `flat=True` shares its layers."""
    images = backbone.input if flat else keras.Input(IMAGES.shape[1:])
    features = backbone.output if flat else backbone(images, **call_kwargs)
    return keras.Model(images, layers.Dense(2)(layers.GlobalAveragePooling2D()(features)))


def compile_classifier(model):
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def compute_weight_gradients(model, forward):
    """Returns the gradients of `model`'s weights through `forward(images)`, recorded by an eager tape."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(forward(tf.constant(IMAGES[:, :4, :4]))))
    return tape.gradient(loss, model.trainable_weights)


def assert_weights_copied(model, source_model):
    """Asserts that each layer of `model` has the weights of the layer with its name in `source_model`."""
    for layer in model.layers:
        for index, weight in enumerate(layer.weights):
            np.testing.assert_array_equal(weight, source_model.get_layer(layer.name).weights[index])
