"""Region sampling and crowd masking in the Faster R-CNN losses."""

import numpy as np
import pytest
import tensorflow as tf

from keras_resnet.data.rng import StatelessRng
from keras_resnet.models.detectors.box_ops import BACKGROUND_MATCH, IGNORED_MATCH
from keras_resnet.tasks.detection import losses


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_positive_count", "expected_negative_count"),
    [(50, 50, 4, 12), (2, 50, 2, 14), (9, 3, 4, 3), (0, 0, 0, 0)],
)
def test_balanced_sampling_respects_the_positive_fraction(
    positive_count, negative_count, expected_positive_count, expected_negative_count
):
    matches = np.int32([0] * positive_count + [BACKGROUND_MATCH] * negative_count + [IGNORED_MATCH] * 5)
    rng = StatelessRng(tf.constant([0, 0], tf.int64))

    indices, is_valid = losses.sample_balanced_matches(matches, 16, 0.25, rng)

    sampled_matches = matches[np.unique(indices[is_valid])]
    assert np.sum(sampled_matches == 0) == expected_positive_count
    assert np.sum(sampled_matches == BACKGROUND_MATCH) == expected_negative_count
    assert len(sampled_matches) == expected_positive_count + expected_negative_count


def test_crowd_masks_only_the_logit_of_its_class():
    crowd_box, object_box, padding_box = [0.0, 0, 50, 50], [10.0, 10, 20, 20], [0.0, 0, 0, 0]
    labels = [-2, 1, 0]  # -2 is a crowd of class 2
    batch = {"boxes": tf.constant([[crowd_box, object_box, padding_box]]), "labels": tf.constant([labels])}
    inside_box, outside_box = [30.0, 30, 40, 40], [45.0, 45, 70, 70]
    regions = {
        "boxes": tf.constant([[inside_box, outside_box, object_box]]),
        "labels": tf.constant([[0, 0, 1]]),
    }

    logits = losses.mask_crowd_logits(tf.zeros((1, 3, 4)), regions, batch)

    is_unmasked = tf.nn.softmax(logits)[0].numpy() > 0
    assert is_unmasked.tolist() == [[True, True, False, True], [True] * 4, [True] * 4]
