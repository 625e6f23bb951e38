"""Linear probing before fine-tuning, for multi-label classification and regression."""

import keras
import pytest
from task_helpers import build_pretrained_norm, make_color_dataset

import keras_resnet as kr


@pytest.mark.slow
@pytest.mark.parametrize(("task_name", "metric_name"), [("multi_label", "map"), ("regression", "r2")])
def test_head_is_fitted_on_frozen_features_before_training(task_name, metric_name, tmp_path):
    backbone = keras.Sequential(
        [keras.Input((16, 16, 3)), keras.layers.Conv2D(8, 3), build_pretrained_norm()]
    )
    # At this learning rate, only the linear probe changes the weights.
    overrides = {"epochs": 1, "optimizer.rate": 1e-9, "precision": "float32"}
    metrics = kr.train(make_color_dataset(task_name, 120), tmp_path, model=backbone, **overrides)
    assert metrics[metric_name] > 0.95
