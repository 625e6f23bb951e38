"""Selection of a stratified validation split for a dataset that has none."""

import math
from pathlib import Path

import numpy as np

from keras_resnet.utils import cache
from keras_resnet.utils.errors import InputError

HOLDOUT_FRACTION = 0.15
HOLDOUT_FRACTION_WITH_TEST = 0.05  # only for model selection, since the test split gives the score
DIGEST_RANGE = 2**56  # image digests are uniform in [0, DIGEST_RANGE)


def _load_assignments(path: Path) -> np.ndarray | None:
    """Returns an array of shape (2, N): the digests, and 1 for each that is held out."""
    assignments = np.load(path)
    return assignments if assignments.ndim == 2 and len(assignments) == 2 else None


def compute_holdout_mask(
    digests: np.ndarray, labels: np.ndarray, key: str, fraction: float = HOLDOUT_FRACTION
) -> np.ndarray:
    """Returns a boolean mask of the examples to hold out, about `fraction` of each class in `labels`.

    The content digest decides, so duplicates stay together and adding files reassigns no existing one. Where
    that leaves a class far from `fraction`, the digests nearest the threshold are reassigned. Assignments are
    cached under `key`, so that those are stable too.
    """
    entry = cache.CacheEntry("holdout", key, ".npy")
    previous = entry.read(_load_assignments)
    if previous is None:
        previous = np.zeros((2, 0), np.int64)
    unique_digests, first_indices, inverse = np.unique(digests, return_index=True, return_inverse=True)
    unique_labels = labels[first_indices]
    is_holdout = np.isin(unique_digests, previous[0][previous[1] == 1])
    is_assigned = np.isin(unique_digests, previous[0])
    class_order = np.argsort(unique_labels, kind="stable")
    for members in np.split(class_order, np.flatnonzero(np.diff(unique_labels[class_order])) + 1):
        unassigned = members[~is_assigned[members]]
        previous_count = int(is_holdout[members].sum())
        min_count = max(1, math.floor(0.8 * fraction * len(members)))
        max_count = min(math.ceil(1.2 * fraction * len(members)), len(members) - 1)
        count = previous_count + int((unique_digests[unassigned] < fraction * DIGEST_RANGE).sum())
        count = min(max(count, min_count), max_count)
        is_holdout[unassigned[: max(0, count - previous_count)]] = True
    if not is_assigned.all():
        new_assignments = np.stack([unique_digests, is_holdout])[:, ~is_assigned]
        entry.write(lambda path: np.save(path, np.concatenate([previous, new_assignments], axis=1)))
    return is_holdout[inverse]


def select_holdout(digests: np.ndarray, labels: np.ndarray, key: str, fraction: float) -> np.ndarray:
    """Returns `compute_holdout_mask`, or raises `InputError` if it is empty. Only class indices stratify."""
    strata = labels if labels.dtype.kind == "i" else np.zeros(len(digests), np.int32)
    is_holdout = compute_holdout_mask(digests, strata, key, fraction)
    if not is_holdout.any():
        raise InputError(f"{key} has too few images to hold out: each class needs two different ones.")
    return is_holdout
