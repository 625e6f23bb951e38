"""The blocks and shortcuts of ResNet and ResNeXt, compared with their definitions in the papers."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model, make_random_pixels

import keras_resnet


def test_resnext_grouped_convolution_equals_its_multi_branch_forms():
    """Compares the three forms in figure 3 of arXiv:1611.05431."""
    model = build_small_model("resnext", include_top=False)
    conv1, conv2, conv3 = (model.get_layer(f"layer1_1_conv{number}") for number in (1, 2, 3))
    bn1, bn2 = (model.get_layer(f"layer1_1_bn{number}") for number in (1, 2))
    feature_extractor = keras.Model(model.input, [conv1.input, conv3.output])
    block_input, grouped_output = feature_extractor(make_random_pixels(1, 8, 8, 3))

    def apply_conv_bn_relu(x, conv, norm, channels):
        gamma, beta, mean, variance = (weight[channels] for weight in norm.get_weights())
        x = tf.nn.conv2d(x, conv.kernel.numpy()[..., channels], 1, "SAME")
        return tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-5))

    kernel = conv3.kernel.numpy()
    branches, projected_branches = [], []
    for start in range(0, 16, 4):
        channels = slice(start, start + 4)
        branch = apply_conv_bn_relu(block_input, conv1, bn1, channels)
        branch = apply_conv_bn_relu(branch, conv2, bn2, channels)
        branches.append(branch)
        projected_branches.append(tf.nn.conv2d(branch, kernel[:, :, channels], 1, "SAME"))

    concatenated_output = tf.nn.conv2d(tf.concat(branches, -1), kernel, 1, "SAME")
    np.testing.assert_allclose(sum(projected_branches), grouped_output, atol=1e-4)
    np.testing.assert_allclose(concatenated_output, grouped_output, atol=1e-4)


def test_shortcut_a_zero_pads_the_subsampled_input():
    model = build_small_model("resnet", include_top=False)
    outputs = [model.get_layer("layer1_1_relu").output, model.get_layer("layer2_0_fill").output]
    block_input, shortcut = keras.Model(model.input, outputs)(make_random_pixels(1, 9, 8, 3))
    expected = np.pad(block_input[:, ::2, ::2], [(0, 0), (0, 0), (0, 0), (0, 8)])
    np.testing.assert_allclose(shortcut, expected)


def test_zero_init_residual_makes_blocks_the_identity():
    model = keras_resnet.ResNet20(include_top=False, zero_init_residual=True)
    outputs = [model.get_layer("bn1_relu").output, model.pyramid_outputs["P0"]]
    stage_input, stage_output = keras.Model(model.input, outputs)(make_random_pixels(1, 8, 8, 3))
    np.testing.assert_allclose(stage_input, stage_output)


@pytest.mark.slow
def test_resnet1202_works_at_the_default_recursion_limit(tmp_path):
    """Building, differentiating, saving and loading each traverse the entire graph."""
    recursion_limit = sys.getrecursionlimit()
    model = keras_resnet.ResNet1202()
    kernel = model.get_layer("conv1").kernel
    initial_kernel = kernel.numpy()

    with tf.GradientTape() as tape:
        probabilities = model(make_random_pixels(2, 32, 32, 3), training=True)
        loss = keras.losses.sparse_categorical_crossentropy(np.arange(2), probabilities)
    kernel.assign_sub(1e-4 * tape.gradient(loss, kernel))
    assert np.isfinite(kernel.numpy()).all()
    assert (kernel.numpy() != initial_kernel).any()

    model.save(tmp_path / "model.keras")
    reloaded_model = keras.saving.load_model(tmp_path / "model.keras")
    for actual, expected in zip(reloaded_model.get_weights(), model.get_weights(), strict=True):
        assert np.array_equal(actual, expected)
    assert sys.getrecursionlimit() == recursion_limit
