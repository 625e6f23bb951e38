"""Tests of the workarounds for Keras's faults in a mirrored training step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model, make_random_pixels

import keras_resnet as kr
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.steps import build_graph
from keras_resnet.training.optimizer import RecipeOptimizer
from keras_resnet.training.strategy import Cluster
from keras_resnet.training.trainer import Trainer


def run_mirrored_step(images, precision="float32", use_xla=False):
    """Returns a `Trainer` after one step on two replicas."""
    cluster, optimizer = Cluster("mirrored", 2), RecipeOptimizer(kr.Optimizer(), precision)
    with cluster.strategy.scope():
        model = build_small_model("resnet", include_top=False)
        optimizer.add_slots(model, ())
        executor = GraphExecutor(build_graph(model), precision, training=True)

        def compute_objective(batch):
            return {"loss": tf.reduce_mean(tf.cast(executor(batch["image"])[0], tf.float32))}

        trainer = Trainer(model, compute_objective, optimizer, cluster, len(images), use_xla=use_xla)
    dataset = cluster.strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensors({"image": images})
    )
    trainer.take_step(iter(dataset), 1.0)
    return trainer


def test_overflow_on_one_replica_skips_the_step_on_all_replicas():
    images = make_random_pixels(4, 8, 8, 3)
    images[2:] = 1e9
    trainer = run_mirrored_step(images, "float16")
    initial_model = build_small_model("resnet", include_top=False)
    for weight, initial_weight in zip(trainer.model.weights, initial_model.weights, strict=True):
        for replica_value in weight.value.values:
            if weight.trainable:
                assert np.array_equal(replica_value, initial_weight), weight.path
            else:
                assert np.isfinite(replica_value).all(), weight.path
    assert [float(scale) for scale in trainer.optimizer.loss_scale.values] == [2**14] * 2


@pytest.mark.slow
def test_xla_step_matches_an_uncompiled_step():
    images = make_random_pixels(4, 8, 8, 3)
    expected_weights = run_mirrored_step(images).model.get_weights()
    xla_weights = run_mirrored_step(images, use_xla=True).model.get_weights()
    for expected, actual in zip(expected_weights, xla_weights, strict=True):
        np.testing.assert_allclose(expected, actual, atol=1e-4)


@pytest.mark.slow
def test_batch_norm_statistics_are_averaged_over_replicas():
    trainer = run_mirrored_step(make_random_pixels(4, 8, 8, 3))
    moving_mean = trainer.model.get_layer("bn1").moving_mean.value
    before = [replica_value.numpy() for replica_value in moving_mean.values]
    trainer.cluster.average_variables([moving_mean])
    after = [replica_value.numpy() for replica_value in moving_mean.values]
    assert not np.allclose(*before)
    np.testing.assert_allclose(after, [np.mean(before, axis=0)] * 2, atol=1e-7)


def test_keras_fit_calls_the_private_method_that_trainer_overrides():
    assert "_maybe_symbolic_build" in keras.Model.fit.__wrapped__.__code__.co_names
