"""`BatchNorm` in training mode, compared with PyTorch's `BatchNorm2d`."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import start_python, wait_for_process

from keras_resnet.layers.norm import BatchNorm

pytestmark = pytest.mark.slow  # importing PyTorch takes seconds

# Arguments: the .npy file of the inputs, and the .npz file for the results.
BACKEND_SCRIPT = """
import sys, keras, numpy as np
from keras_resnet.layers.norm import BatchNorm

norm = BatchNorm(momentum=0.9, epsilon=1e-5)
outputs = norm(np.load(sys.argv[1]), training=True)
results = {"outputs": outputs, "moving_mean": norm.moving_mean, "moving_variance": norm.moving_variance}
np.savez(sys.argv[2], **{name: keras.ops.convert_to_numpy(value) for name, value in results.items()})
"""


def run_torch_batch_norm(x, output_gradient):
    """Returns the outputs, moving statistics and gradients of one training step on channels-last `x`."""
    torch = pytest.importorskip("torch")
    norm = torch.nn.BatchNorm2d(x.shape[-1])
    inputs = torch.tensor(x, requires_grad=True)
    outputs = norm(inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    outputs.backward(torch.tensor(output_gradient))
    return {
        "outputs": outputs.detach(),
        "moving_mean": norm.running_mean,
        "moving_variance": norm.running_var,
        "input_gradient": inputs.grad,
        "gamma_gradient": norm.weight.grad,
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("channels", [5, 16, 26])  # 5 and 26 are padded to oneDNN's block size
def test_training_step_matches_pytorch(channels, dtype, tolerance):
    samples = tf.cast(np.random.default_rng(channels).normal(1, 2, (2, 4, 3, 3, channels)), dtype)
    x, output_gradient = samples
    norm = BatchNorm(momentum=0.9, epsilon=1e-5)
    norm.build(x.shape)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = norm.call(x, training=True)
    input_gradient, gamma_gradient = tape.gradient(outputs, [x, norm.gamma.value], output_gradient)
    results = {
        "outputs": outputs,
        "moving_mean": norm.moving_mean.value,
        "moving_variance": norm.moving_variance.value,
        "input_gradient": input_gradient,
        "gamma_gradient": gamma_gradient,
    }
    for name, expected in run_torch_batch_norm(*tf.cast(samples, "float32").numpy()).items():
        actual = tf.cast(results[name], "float32")
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_training_call_on_other_backends_matches_pytorch(backend, tmp_path):
    pytest.importorskip(backend)
    x = np.random.default_rng(0).normal(5, 2, (4, 3, 3, 5)).astype("float32")
    input_path, output_path = tmp_path / "inputs.npy", tmp_path / "results.npz"
    np.save(input_path, x)
    wait_for_process(start_python("-c", BACKEND_SCRIPT, input_path, output_path, KERAS_BACKEND=backend))
    actual, expected = np.load(output_path), run_torch_batch_norm(x, x)
    for name in ("outputs", "moving_mean", "moving_variance"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)
