"""Training a user's Keras model on multi-label data."""

import numpy as np
import pytest
import tensorflow as tf
from task_helpers import build_user_model, make_color_dataset

import keras_resnet as kr


@pytest.mark.slow
def test_logits_model_trains_with_mixup_on_a_shuffled_dataset(tmp_path):
    images, labels = make_color_dataset("multi_label")
    dataset = tf.data.Dataset.from_tensor_slices((images, np.float32(labels))).shuffle(64).batch(8)
    overrides = {"epochs": 3, "batch_size": 8, "optimizer.rate": 0.1, "augment.mixup": 0.2}

    metrics = kr.train(dataset, tmp_path, model=build_user_model(3), **overrides)

    assert metrics["map"] > 0.9
    assert metrics["f1"] > 0.8
    assert kr.load(tmp_path).resnet_metadata.outputs == "logits"


def test_softmax_model_is_rejected(tmp_path):
    with pytest.raises(kr.InputError, match="End it in a sigmoid"):
        kr.train(make_color_dataset("multi_label", 24), tmp_path, model=build_user_model(3, "softmax"))
