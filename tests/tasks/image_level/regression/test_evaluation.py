"""R² for each target, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

import keras_resnet as kr
from keras_resnet.tasks.image_level.regression.evaluation import compute_r2

TARGET_NAMES = ["a", "b", "c", "d"]


def make_predictions_and_targets():
    """Returns two (60, 4) arrays. The second target is constant, and the last prediction has the wrong scale."""
    rng = np.random.default_rng(0)
    predictions = rng.random((60, 4)).round(1) * [1, 1, 1, 5]
    return predictions, np.float64(rng.random((60, 4)) < [0.5, 0, 0.1, 0.9])


def test_r2_matches_scikit_learn():
    predictions, targets = make_predictions_and_targets()
    expected = metrics.r2_score(targets, predictions, multioutput="raw_values")
    assert compute_r2(predictions, targets, TARGET_NAMES) == pytest.approx(expected)


def test_missing_target_column_is_rejected():
    predictions, targets = make_predictions_and_targets()
    targets[:, 2] = np.nan
    with pytest.raises(kr.InputError, match="lacks some of the model's targets"):
        compute_r2(predictions, targets, TARGET_NAMES)
