"""The closed-form leave-one-out scores of ridge regression, compared with refitting in scikit-learn."""

import numpy as np
import pytest
from sklearn import linear_model
from task_helpers import make_gaussian_features

from keras_resnet.analysis.features import standardize_features
from keras_resnet.analysis.ridge import RidgeProbe


def test_leave_one_out_scores_match_scikit_learn():
    features = standardize_features(np.float32(np.random.default_rng(0).normal(size=(30, 12))))[0]
    labels = np.arange(30) % 3
    scores = RidgeProbe(features, labels, 3).compute_leave_one_out_scores(np.arange(30))
    for row in range(5):
        is_training = np.arange(30) != row
        reference = linear_model.Ridge().fit(features[is_training], np.eye(3)[labels[is_training]])
        expected = reference.predict(features[[row]])[0]
        assert scores[row, labels[row]] == pytest.approx(expected[labels[row]], abs=1e-4)


def test_class_balanced_leave_one_out_scores_match_scikit_learn():
    features, labels = make_gaussian_features([20, 6, 3], distance=3, seed=0)
    features = features / 10
    rows, targets = np.arange(len(labels)), np.eye(3)[labels]
    sample_weights = len(labels) / (3 * np.bincount(labels)[labels])
    scores = RidgeProbe(features, labels, 3, balanced=True).compute_leave_one_out_scores(rows)
    for row in (0, 22, 28):  # one of each class
        is_training = rows != row
        reference = linear_model.Ridge()
        reference.fit(features[is_training], targets[is_training], sample_weights[is_training])
        np.testing.assert_allclose(scores[row], reference.predict(features[[row]])[0], atol=1e-4)
