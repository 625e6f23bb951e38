"""Inferring from a model's last layers whether it returns probabilities, logits or raw values."""

import keras
import pytest
from keras import layers, ops

from keras_resnet.graph.outputs import infer_output_kind


def apply_softmax_head(x):
    return layers.Dense(3, "softmax")(x)


def build_model(head):
    inputs = keras.Input((4,))
    return keras.Model(inputs, head(inputs))


PROBABILITY_HEADS = {
    "softmax-identity-dropout": lambda x: layers.Dropout(0.5)(layers.Identity()(layers.Softmax()(x))),
    "softmax-cast": lambda x: ops.cast(ops.softmax(x), "float32"),
    "sigmoid-op": ops.sigmoid,
    "sigmoid-activation": keras.activations.sigmoid,
    "softmax-activation": keras.activations.softmax,
    "softmax-reshape": lambda x: layers.Flatten()(layers.Reshape((1, 3))(apply_softmax_head(x))),
    "mean-of-softmaxes": lambda x: ops.mean(ops.stack([apply_softmax_head(x), apply_softmax_head(x)], 1), 1),
}
VALUE_HEADS = {
    "mean-of-softmax-and-linear": lambda x: layers.Average()([apply_softmax_head(x), layers.Dense(3)(x)]),
    "rescaled-sigmoid": lambda x: layers.Rescaling(100)(ops.sigmoid(x)),
    "softmax-over-batch": lambda x: ops.softmax(x, axis=0),
    "linear": lambda x: layers.Dense(2)(x),
}


@pytest.mark.parametrize("head_name", PROBABILITY_HEADS)
def test_head_is_inferred_to_return_probabilities(head_name):
    assert infer_output_kind(build_model(PROBABILITY_HEADS[head_name])) == "probabilities"


@pytest.mark.parametrize("head_name", VALUE_HEADS)
def test_head_is_inferred_to_return_values(head_name):
    assert infer_output_kind(build_model(VALUE_HEADS[head_name])) == "values"


def test_linear_head_with_class_names_is_inferred_to_return_logits():
    model = build_model(lambda x: layers.Activation(None)(layers.Dense(2)(x)))
    assert infer_output_kind(model, class_names=["a", "b"]) == "logits"
