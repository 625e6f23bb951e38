"""Per-label metrics, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from keras_resnet.tasks.image_level.multi_label.evaluation import compute_per_label_metrics


def test_per_label_metrics_match_scikit_learn_for_labels_with_positives():
    rng = np.random.default_rng(0)
    scores = rng.random((60, 4)).round(1)  # rounding creates ties
    labels = rng.random((60, 4)) < [0.5, 0, 0.1, 0.9]

    rows = compute_per_label_metrics(scores, labels, "abcd")

    scores, labels = scores[:, [0, 2, 3]], labels[:, [0, 2, 3]]
    assert [row["ap"] for row in rows] == pytest.approx(
        metrics.average_precision_score(labels, scores, average=None)
    )
    assert [row["f1"] for row in rows] == pytest.approx(metrics.f1_score(labels, scores >= 0.5, average=None))
