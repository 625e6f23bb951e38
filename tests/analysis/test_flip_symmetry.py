"""The statistical tests for whether horizontal flips preserve labels, on synthetic features."""

import numpy as np
import pytest

from keras_resnet.analysis.flip_symmetry import has_swapped_classes, is_orientation_sensitive


@pytest.mark.parametrize(
    ("class_orientations", "expected"),
    [
        pytest.param([0] * 12, False, id="no-oriented-class"),
        pytest.param([1] + [0] * 11, False, id="one-oriented-class"),
        pytest.param([1, -1] + [0] * 10, True, id="mirrored-pair"),
        pytest.param([1] * 12, True, id="all-classes-oriented"),
    ],
)
@pytest.mark.parametrize("seed", range(20))
def test_orientation_sensitivity_requires_a_mirrored_pair_or_a_majority(seed, class_orientations, expected):
    rng = np.random.default_rng(seed)
    labels = np.arange(240) % 12
    noise = rng.normal(size=(240, 8)) @ rng.normal(size=(8, 64))
    direction = 2.5 * rng.normal(size=64)
    flip_differences = noise + np.take(class_orientations, labels)[:, None] * direction
    class_rows = [np.flatnonzero(labels == label) for label in range(12)]
    features = labels[:, None] * np.ones(3)
    assert is_orientation_sensitive(flip_differences, class_rows, features) == expected


def test_inseparable_classes_are_not_reported_as_swapped():
    for features in np.random.default_rng(0).normal(size=(20, 200, 8)):
        assert not has_swapped_classes(features, -features, np.arange(200) % 2)


def test_swap_of_rare_classes_is_detected_beside_a_large_class():
    labels = np.repeat([0, 1, 2], [400, 12, 12])
    features = np.random.default_rng(0).normal(size=(len(labels), 64))
    features[:, 0] += np.take([0, 5, -5], labels)
    flipped_features = features * np.where(np.arange(64) == 0, -1, 1)
    assert has_swapped_classes(features, flipped_features, labels)
