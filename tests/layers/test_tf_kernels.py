"""The optimized convolutions and their gradients, compared with TensorFlow's built-in ones."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_random_pixels
from model_helpers import make_slow_param

from keras_resnet.layers import tf_kernels


def run_forward_backward(convolve, x, kernel):
    """Returns `convolve(x, kernel)` and the gradients of `x` and `kernel`, as float32 arrays."""
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = convolve(x, kernel)
    output_gradient = tf.cast(tf.round(make_random_pixels(*y.shape) / 64 - 2), y.dtype)
    gradients = tape.gradient(y, [x, kernel], output_gradient)
    return [tf.cast(tensor, tf.float32).numpy() for tensor in (y, *gradients)]


def make_conv_function(stride, padding, dilation=1, training=True):
    return partial(
        tf_kernels.compute_conv2d, stride=stride, padding=padding, dilation=dilation, training=training
    )


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "group_width"),
    [
        (1, 1, "SAME", 256),
        (1, 2, "VALID", 256),
        (3, 1, "SAME", 256),
        (3, 2, "VALID", 256),
        make_slow_param(3, 1, "SAME", 4),
        make_slow_param(3, 2, "VALID", 2),
    ],
)
def test_wide_convolution_matches_keras(kernel_size, stride, padding, group_width):
    x = tf.constant(make_random_pixels(2, 7, 8, 256) / 255)
    kernel = tf.constant(make_random_pixels(kernel_size, kernel_size, group_width, 256) / 255 - 0.5)
    results = run_forward_backward(make_conv_function(stride, padding), x, kernel)
    reference_conv = partial(keras.ops.conv, strides=stride, padding=padding.lower())
    for actual, expected in zip(results, run_forward_backward(reference_conv, x, kernel), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.skipif(not tf_kernels.is_onednn_enabled(), reason="the Conv3D kernel gradient requires oneDNN")
@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding"), [(3, 1, "SAME"), (3, 2, "VALID"), (7, 2, "VALID")]
)
@pytest.mark.parametrize("channels", [3, 20])
def test_bfloat16_convolution_of_small_feature_maps_matches_float32(kernel_size, stride, padding, channels):
    x = tf.cast(make_random_pixels(64, 10, 8, channels) / 255 - 0.5, tf.bfloat16)
    kernel = tf.cast(make_random_pixels(kernel_size, kernel_size, channels, 24) / 255 - 0.5, tf.bfloat16)
    assert tf_kernels._has_short_rows(x, kernel_size, stride)
    results = run_forward_backward(make_conv_function(stride, padding), x, kernel)
    reference_conv = partial(tf.nn.conv2d, strides=stride, padding=padding)
    expected_results = run_forward_backward(
        reference_conv, tf.cast(x, tf.float32), tf.cast(kernel, tf.float32)
    )
    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("group_width", [64, 4])
def test_dilated_convolution_has_gradients_without_onednn(training, group_width, monkeypatch):
    monkeypatch.setattr(tf_kernels, "is_onednn_enabled", lambda: False)
    x = tf.constant(make_random_pixels(2, 7, 8, 64) / 255)
    kernel = tf.constant(make_random_pixels(3, 3, group_width, 64) / 255 - 0.5)
    dilated_kernel = np.zeros((5, 5, group_width, 64), np.float32)
    dilated_kernel[::2, ::2] = kernel
    reference_conv = partial(keras.ops.conv, strides=1, padding="same")
    y, input_gradient, kernel_gradient = run_forward_backward(reference_conv, x, tf.constant(dilated_kernel))

    results = run_forward_backward(make_conv_function(1, "SAME", dilation=2, training=training), x, kernel)

    for actual, expected in zip(results, (y, input_gradient, kernel_gradient[::2, ::2]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
