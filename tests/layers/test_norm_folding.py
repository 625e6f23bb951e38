"""Folding of batch norms into convolutions when Keras itself traces a model."""

import keras
import pytest
import tensorflow as tf
from helpers import MODEL_FAMILIES, build_small_model
from model_helpers import (
    IMAGES,
    LABELS,
    WIDE_MODEL_OPTIONS,
    add_classifier_head,
    assert_tensors_close,
    call_unfolded,
    compile_classifier,
    compute_weight_gradients,
    make_slow_param,
    mark_slow_except,
    reverse_weights,
    use_dtype_policy,
)
from tensorflow.python.eager import context

from keras_resnet.graph.steps import build_graph


def run_predict(backbone):
    add_classifier_head(backbone).predict(IMAGES, verbose=0)


def run_direct_call(backbone):
    backbone(IMAGES)


def run_frozen_nested_fit(backbone):
    backbone.trainable = False
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(4)  # the batch size is dynamic
    compile_classifier(add_classifier_head(backbone)).fit(dataset, shuffle=False, verbose=0)


def run_frozen_flat_train_step(backbone):
    backbone.trainable = False
    compile_classifier(add_classifier_head(backbone, flat=True)).train_on_batch(IMAGES, LABELS)


def run_pyramid_predict(backbone):
    keras.Model(backbone.input, backbone.pyramid_outputs).predict(IMAGES, verbose=0)


def assert_predictions_close(model, expected):
    assert_tensors_close(model.predict_on_batch(IMAGES), expected)
    assert_tensors_close(model(IMAGES), expected)


@pytest.mark.parametrize("policy_name", mark_slow_except(["float32", "mixed_bfloat16"], "float32"))
@pytest.mark.parametrize(
    "run_model",
    [
        run_predict,
        run_direct_call,
        make_slow_param(run_frozen_nested_fit),
        run_frozen_flat_train_step,
        make_slow_param(run_pyramid_predict),
    ],
)
def test_optimized_graph_has_one_op_per_conv_bn_pair(run_model, policy_name):
    with use_dtype_policy(policy_name):
        backbone = build_small_model("resnet", include_top=False)
        with context.collect_graphs(optimized=True) as graphs:
            run_model(backbone)
    op_types = [node.op for graph in graphs for node in graph.node]
    conv_layers = build_graph(backbone).get_layers(keras.layers.Conv2D)
    assert [op_type for op_type in op_types if "BatchNorm" in op_type] == []
    assert sum("Conv2D" in op_type for op_type in op_types) == len(conv_layers)


@pytest.mark.parametrize("family", mark_slow_except(MODEL_FAMILIES, "pooled"))
def test_folded_model_reads_updated_weights(family):
    model = build_small_model(family, include_top=False)
    assert_predictions_close(model, call_unfolded(model))
    reverse_weights(model)
    assert_predictions_close(model, call_unfolded(model))


@pytest.mark.slow
def test_folded_model_stays_current_throughout_fine_tuning(tmp_path):
    """Trains with a frozen backbone, then with an unfrozen one, and then restores the initial weights."""
    backbone = build_small_model("resnet", include_top=False)
    model = add_classifier_head(backbone)
    model.save_weights(tmp_path / "initial.weights.h5")
    initial_logits = model.predict_on_batch(IMAGES)
    kernel = backbone.get_layer("conv1").kernel

    for trainable in (False, True):
        backbone.trainable = trainable
        previous_kernel = kernel.numpy()
        compile_classifier(model).predict_on_batch(IMAGES)
        model.train_on_batch(IMAGES, LABELS)
        assert (kernel.numpy() != previous_kernel).any() == trainable
        assert_predictions_close(model, call_unfolded(model))

    with pytest.warns(UserWarning, match="optimizer"):
        model.load_weights(tmp_path / "initial.weights.h5")
    assert_predictions_close(model, initial_logits)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("norm", "trainable"), [("batch", True), ("frozen", True), ("batch", False)])
def test_traced_gradients_match_eager_gradients(norm, trainable, jit_compile):
    """Covers the input, the weights, and the output of a convolution whose batch norm can be folded."""
    backbone = build_small_model("resnet", include_top=False, norm=norm)
    backbone.trainable = trainable
    model = keras.Model(backbone.input, [backbone.get_layer("layer1_0_conv1").output, backbone.output])
    weights = [weight.value for weight in model.weights if "moving" not in weight.name]

    def compute_gradients(images):
        with tf.GradientTape() as tape:
            tape.watch([images, weights])
            conv_output, features = model(images)
            loss = tf.reduce_sum(features**2)
        return tape.gradient(loss, [images, conv_output, weights])

    images = tf.constant(IMAGES)
    actual = tf.function(compute_gradients, jit_compile=jit_compile)(images)
    assert_tensors_close(actual, compute_gradients(images), tolerance=1e-3)


def test_tape_outside_a_traced_call_computes_the_eager_gradients():
    model = build_small_model("resnet", include_top=False, **WIDE_MODEL_OPTIONS)
    actual = compute_weight_gradients(model, tf.function(model))
    assert_tensors_close(actual, compute_weight_gradients(model, model), tolerance=1e-3)
