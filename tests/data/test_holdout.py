"""Selection of a validation split from the training images."""

import numpy as np
import pytest

from keras_resnet.data.holdout import compute_holdout_mask

pytestmark = pytest.mark.parametrize("seed", range(5))

CLASS_SIZES = [4, 20, 100, 1000]
HOLDOUT_COUNT_RANGES = [(1, 1), (2, 4), (12, 18), (120, 180)]
INITIAL_COUNT, DUPLICATE_COUNT = 600, 50


def compute_masks(seed):
    """Returns the labels, the mask of the first examples, and the mask of all examples followed by duplicates."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(4), CLASS_SIZES))
    digests = rng.integers(0, 2**56, len(labels))
    key = f"set {seed}"
    initial_mask = compute_holdout_mask(digests[:INITIAL_COUNT], labels[:INITIAL_COUNT], key)
    indices = np.r_[: len(labels), :DUPLICATE_COUNT]
    return labels, initial_mask, compute_holdout_mask(digests[indices], labels[indices], key)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    """Isolates the tests, since earlier assignments are read from the cache."""
    monkeypatch.setenv("KERAS_RESNET_CACHE", str(tmp_path))


def test_holdout_is_stratified(seed):
    labels, _, mask = compute_masks(seed)
    for label, (min_count, max_count) in enumerate(HOLDOUT_COUNT_RANGES):
        assert min_count <= mask[: len(labels)][labels == label].sum() <= max_count


def test_holdout_is_stable_when_examples_are_added(seed):
    _, initial_mask, mask = compute_masks(seed)
    np.testing.assert_array_equal(mask[:INITIAL_COUNT], initial_mask)


def test_duplicates_are_in_the_same_split(seed):
    _, _, mask = compute_masks(seed)
    np.testing.assert_array_equal(mask[-DUPLICATE_COUNT:], mask[:DUPLICATE_COUNT])
