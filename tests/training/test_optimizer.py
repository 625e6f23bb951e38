"""Tests of SGD, AdamW and Muon."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY_RECIPE

import keras_resnet as kr
from keras_resnet.training.optimizer import RecipeOptimizer, apply_newton_schulz


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "nesterov", "offset_rate"),
    [("sgd", False, 1), ("sgd", True, 1), ("muon", True, 3), ("adamw", False, 1)],
)
def test_updates_match_pytorch(kind, nesterov, offset_rate):
    """Muon applies SGD to all weights but convolution kernels, and this model has none."""
    torch = pytest.importorskip("torch")
    dense = keras.layers.Dense(2, bias_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), dense, keras.layers.BatchNormalization()])
    spec = kr.Optimizer(kind, 0.1, 0.9, nesterov, weight_decay=0.05, clip_norm=1.5, offset_rate=offset_rate)
    optimizer = RecipeOptimizer(spec, "float32")
    optimizer.add_slots(model, ())

    parameters = [torch.tensor(weight.numpy(), requires_grad=True) for weight in model.trainable_weights]
    kernel, bias, gamma, beta = parameters
    groups = [
        {"params": [kernel], "weight_decay": 0.05},
        {"params": [bias, gamma], "weight_decay": 0},
        {"params": [beta], "weight_decay": 0, "lr": 0.1 * offset_rate},
    ]
    if kind == "adamw":
        torch_optimizer = torch.optim.AdamW(groups, 0.1)
    else:
        torch_optimizer = torch.optim.SGD(groups, 0.1, 0.9, nesterov=nesterov)

    rng = np.random.default_rng(0)
    for _ in range(5):
        for parameter in parameters:
            parameter.grad = torch.tensor(rng.normal(size=parameter.shape), dtype=torch.float32)
        gradients = [tf.constant(parameter.grad.numpy().copy()) for parameter in parameters]
        optimizer.update_weights(gradients, tf.constant(1.0))
        torch.nn.utils.clip_grad_norm_(parameters, 1.5)
        torch_optimizer.step()
    for weight, parameter in zip(model.trainable_weights, parameters, strict=True):
        np.testing.assert_allclose(weight, parameter.detach(), atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 72, 16), (2, 16, 72)])
def test_newton_schulz_gives_singular_values_near_one(shape):
    matrices = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    singular_values = np.linalg.svd(apply_newton_schulz(tf.constant(matrices), "float32"), compute_uv=False)
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.3


@pytest.mark.slow
def test_muon_applies_backbone_rate_to_pretrained_kernels(classifier_run, image_directory, tmp_path):
    overrides = {"optimizer.kind": "muon", "optimizer.muon_rate": 0.1, "optimizer.backbone_rate": 0.0}
    kr.train(image_directory, tmp_path, TINY_RECIPE, model=classifier_run, epochs=1, **overrides)
    before, after = (kr.load(run).get_layer("conv1").get_weights()[0] for run in (classifier_run, tmp_path))
    # Muon rescales the kernel even at a learning rate of 0, so only the directions are equal.
    np.testing.assert_allclose(after / np.linalg.norm(after), before / np.linalg.norm(before), atol=1e-6)
