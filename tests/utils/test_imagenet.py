"""The ImageNet class index."""

import numpy as np

import keras_resnet


def test_decode_predictions_returns_the_keras_applications_format():
    one_hot_scores = np.eye(1000)[1:2]
    assert keras_resnet.decode_predictions(one_hot_scores, 1) == [[("n01443537", "goldfish", 1.0)]]
