"""`GraphExecutor` computes the same outputs, losses and gradients as the Keras model."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODEL_FAMILIES, build_small_model, make_random_pixels
from keras import layers
from model_helpers import (
    IMAGES,
    WIDE_MODEL_OPTIONS,
    add_classifier_head,
    assert_tensors_close,
    call_unfolded,
    compute_weight_gradients,
    make_slow_param,
    mark_slow_except,
)

from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.fusion import find_fork_indices
from keras_resnet.graph.network import ModelMetadata, Network
from keras_resnet.graph.steps import build_graph


class DoubledBatchNorm(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return 2 * super().call(inputs, training=training)


class SubclassedModel(keras.Model):
    """Contains a batch norm, but its `call` has no `training` argument."""

    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization()

    def call(self, inputs):
        return self.norm(inputs)


def build_model_with_custom_layers():
    """Returns a model with subclassed, shared and LoRA layers, which adds five activity losses per call."""
    regularizer = keras.regularizers.L2()
    shared_conv = layers.Conv2D(4, 1, activity_regularizer=regularizer)
    lora_conv = layers.Conv2D(4, 1, lora_rank=2)
    nested_model = keras.Sequential([layers.Conv2D(4, 1)])
    images = keras.Input((16, 16, 3))
    x = DoubledBatchNorm()(layers.Conv2D(4, 3)(images))
    x = layers.ReLU(activity_regularizer=regularizer)(x)
    x = lora_conv(shared_conv(shared_conv(x)))
    x = layers.BatchNormalization(activity_regularizer=regularizer)(x)
    x = nested_model(SubclassedModel()(x))
    model = Network(images, x, card=ModelMetadata())
    nested_model.activity_regularizer = regularizer
    lora_conv.lora_kernel_b.assign(np.ones(lora_conv.lora_kernel_b.shape))
    return model


@pytest.mark.parametrize("family", mark_slow_except(MODEL_FAMILIES, "highway", "preact", "iresnet"))
def test_folded_inference_matches_the_model(family):
    model = build_small_model(family, include_top=False)
    images = tf.constant(make_random_pixels(2, 33, 47, 3))
    expected = model(images).numpy()
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.06)):
        actual = tf.cast(GraphExecutor(build_graph(model), dtype)(images)[0], tf.float32)
        assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max(), dtype


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(
            make_slow_param(name, {})
            for name in ("resnet", "highway", "preact", "resnext", "res2net", "iresnet")
        ),
        make_slow_param("resnet-d-se", {"stochastic_depth": 0}),
        ("resnet", {"norm": "frozen"}),
        ("resnet", {"block": "bottleneck", "depths": (2,), "widths": (128,), "shortcut": "B"}),
    ],
)
def test_traced_gradients_match_the_model_across_weight_updates(family, options):
    model = build_small_model(family, include_top=False, **options)
    images = tf.constant(make_random_pixels(4, 12, 12, 3))
    weights = [weight.value for weight in model.trainable_weights]
    executor = GraphExecutor(build_graph(model), training=True)
    assert find_fork_indices(executor.steps)

    def compute_flat_gradient(forward):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(forward()))
        return tf.concat([tf.reshape(gradient, [-1]) for gradient in tape.gradient(loss, weights)], 0)

    @tf.function(autograph=False)
    def compute_executor_gradient():
        return compute_flat_gradient(lambda: executor(images)[0])

    for _ in range(2):
        expected = compute_flat_gradient(lambda: model(images, training=True))
        assert tf.norm(compute_executor_gradient() - expected) < 0.01 * tf.norm(expected)
        for weight in weights:
            weight.assign(weight[::-1])


def test_tape_outside_a_traced_executor_computes_the_model_gradients():
    model = build_small_model("resnet", include_top=False, **WIDE_MODEL_OPTIONS)
    executor = GraphExecutor(build_graph(model), training=True)
    expected = compute_weight_gradients(model, lambda images: model(images, training=True))
    actual = compute_weight_gradients(model, tf.function(lambda images: executor(images)[0], autograph=False))
    assert_tensors_close(actual, expected, tolerance=1e-2)


@pytest.mark.parametrize("training", [False, True])
def test_custom_layers_keep_their_behavior(training):
    model = build_model_with_custom_layers()
    expected_features = model(IMAGES, training=training)
    expected_losses = sorted(map(float, model.losses))

    features = GraphExecutor(build_graph(model), training=training)(tf.constant(IMAGES))[0]
    losses = sorted(map(float, model.losses))

    assert len(losses) == 5
    assert_tensors_close(losses, expected_losses)
    assert_tensors_close(features, expected_features)


def test_backbone_called_with_training_false_stays_in_inference_mode():
    model = add_classifier_head(build_small_model("resnet-d-se", include_top=False), training=False)
    logits = GraphExecutor(build_graph(model), training=True)(tf.constant(IMAGES))[0]
    assert_tensors_close(logits, call_unfolded(model))


@pytest.mark.parametrize("use_executor", [False, True])
def test_traced_train_step_does_not_leak_memory(use_executor):
    def trace_train_step():
        """Returns weak references to the model, the traced graph and a variable."""
        model = build_small_model("resnet", include_top=False, **WIDE_MODEL_OPTIONS)
        executor = GraphExecutor(build_graph(model), training=True)

        @tf.function(autograph=False)
        def compute_gradients(images):
            with tf.GradientTape() as tape:
                features = executor(images)[0] if use_executor else model(images, training=True)
            return tape.gradient(features, model.trainable_weights)

        graph = compute_gradients.get_concrete_function(tf.constant(IMAGES)).graph
        model(IMAGES)
        return [weakref.ref(target) for target in (model, graph, model.weights[0].value)]

    references = trace_train_step()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
