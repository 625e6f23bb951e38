"""The int8 executor. Tracing its graph works on any CPU, but running it needs VNNI or AMX."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model, make_image, require_precision
from keras import layers
from tensorflow.python.framework import op_def_registry

from keras_resnet.exporting.int8_calibration import calibrate_activations
from keras_resnet.exporting.int8_executor import Int8Executor
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.steps import build_graph

QUANTIZED_CONV_OP = "_FusedQuantizedConv2D"
IMAGES = np.stack([make_image((36, 36), seed) for seed in range(8)])
# The family and options of models whose feature maps are all uint8.
INTEGER_MODELS = {
    "resnet": ("resnet", {}),
    "no-shortcut": ("resnet", {"shortcut": None}),
    "shortcut-c": ("resnet", {"shortcut": "C"}),
    "wide-groups": ("resnext", {"stem": "imagenet", "base_width": 128}),
    "dilated": (
        "resnext",
        {"stem": "imagenet", "depths": (1, 1, 2), "widths": (8, 8, 8), "output_stride": 8},
    ),
    "resnet-d": ("resnet-d-se", {"se_ratio": 0.0}),
    "preact": ("preact", {}),
    "iresnet": ("iresnet", {}),
    "pooled": ("pooled", {}),
}
# These have float32 layers between their convolutions.
MIXED_MODELS = {family: (family, {}) for family in ("densenet", "res2net", "highway", "resnet-d-se")}
MODELS = INTEGER_MODELS | MIXED_MODELS

pytestmark = pytest.mark.skipif(
    not op_def_registry.get(QUANTIZED_CONV_OP), reason="this build of TensorFlow has no oneDNN ops"
)


def make_model_params(model_names):
    """Returns parameters of which only the plain ResNet and the Res2Net are in the fast suite."""
    return [
        pytest.param(name, marks=() if name in ("resnet", "res2net") else pytest.mark.slow)
        for name in model_names
    ]


def trace_int8_function(model):
    """Returns the graph of `model` and a concrete int8 function, which is calibrated on `IMAGES` but not run."""
    graph = build_graph(model)
    executor = Int8Executor(graph, calibrate_activations(graph, [IMAGES]))
    function = tf.function(executor.compute_outputs, autograph=False)
    return graph, function.get_concrete_function(tf.constant(IMAGES))


def get_op_types(function):
    return {operation.type for operation in function.graph.get_operations()}


def assert_close_to_float32(graph, int8_function):
    images = tf.constant(IMAGES)
    for actual, expected in zip(int8_function(images), GraphExecutor(graph)(images), strict=True):
        assert np.linalg.norm(actual - expected) < 0.06 * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def trace_factory():
    """Returns a function that caches `trace_int8_function` for each name in `MODELS`."""

    @functools.cache
    def trace_model(model_name):
        family, options = MODELS[model_name]
        model = build_small_model(family, include_top=False, input_shape=(36, 36, 3), **options)
        return trace_int8_function(model)

    return trace_model


@pytest.mark.parametrize("model_name", make_model_params(MODELS))
def test_traced_graph_has_quantized_convolutions(model_name, trace_factory):
    _, function = trace_factory(model_name)
    assert QUANTIZED_CONV_OP in get_op_types(function)


@pytest.mark.parametrize("model_name", make_model_params(INTEGER_MODELS))
def test_traced_graph_has_no_float_feature_maps(model_name, trace_factory):
    _, function = trace_factory(model_name)
    op_types = get_op_types(function)
    assert "Conv2D" not in op_types
    assert "Minimum" not in op_types  # `quantize_tensor` clips a float feature map with it


@pytest.mark.slow
@pytest.mark.parametrize("model_name", MODELS)
def test_int8_outputs_are_close_to_float32(model_name, trace_factory):
    require_precision("int8")
    assert_close_to_float32(*trace_factory(model_name))


@pytest.mark.slow
def test_model_with_signed_shared_residuals_is_close_to_float32():
    """Signed feature maps need zero-point padding, and a residual with later consumers must not be overwritten."""
    require_precision("int8")

    def apply_conv(x, kernel_size=3, stride=1):
        return layers.Conv2D(8, kernel_size, stride, "same", bias_initializer="random_normal")(x)

    inputs = keras.Input((36, 36, 3))
    stem = apply_conv(layers.Rescaling(1 / 64, -2)(inputs), 5, 2)
    negating_norm = layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(-2))
    stem_alias = layers.Dropout(0.5)(stem)
    first_sum = layers.Add()([apply_conv(apply_conv(stem)), stem_alias])
    pooled = layers.MaxPooling2D(3, 1, "same")(negating_norm(first_sum))
    second_sum = layers.Add()([apply_conv(pooled), stem])
    downsampled = apply_conv(layers.Concatenate()([stem, second_sum]), 3, 2)
    assert_close_to_float32(*trace_int8_function(keras.Model(inputs, [first_sum, second_sum, downsampled])))
