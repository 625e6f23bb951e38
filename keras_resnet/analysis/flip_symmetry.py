"""Tests whether a horizontal flip preserves the labels of a dataset.

If the flipped images of a class follow the same distribution as its real images, the change that flipping makes
to the features has no consistent direction. If the direction is consistent, the class has a fixed orientation.
"""

import collections
from collections.abc import Sequence

import numpy as np

from keras_resnet.analysis.features import normalize_l2, standardize_features
from keras_resnet.analysis.ridge import RidgeProbe

_MIN_ORIENTATION_Z = 4.0  # standard deviations above chance
_MIN_MEAN_COSINE = 0.12  # between the feature changes of two images
_MAX_OPPOSITE_COSINE = -0.4  # between the mean feature changes of two classes
_MIN_SWAP_COUNT = 4
_MIN_SWAP_Z = 2.8  # of McNemar's test; _MIN_SWAP_COUNT swaps in each direction just reach it


def _is_aligned(cosine_sum: float, squared_sum: float, pair_count: float) -> bool:
    is_significant = cosine_sum > _MIN_ORIENTATION_Z * np.sqrt(2 * squared_sum)
    return is_significant and cosine_sum > _MIN_MEAN_COSINE * pair_count


def is_orientation_sensitive(changes: np.ndarray, groups: Sequence[np.ndarray], features: np.ndarray) -> bool:
    """Returns whether most classes have a fixed orientation (letters), or two similar ones have opposite ones (arrows).

    A few oriented classes with no mirror-image class, such as branded cartons, lose nothing by being flipped.

    Args:
        changes: (images, dimensions) features of the flipped images minus those of the originals.
        groups: The image indices of each class.
        features: (images, dimensions) features by which similar classes are found.
    """
    if len(groups) < 2:
        return False
    directions, statistics = normalize_l2(changes), []
    for rows in groups:
        cosines = directions[rows] @ directions[rows].T
        np.fill_diagonal(cosines, 0)
        statistics.append((cosines.sum(), np.square(cosines).sum(), len(rows) * (len(rows) - 1)))
    class_directions = normalize_l2(np.array([directions[rows].mean(0) for rows in groups]))
    class_means = np.array([features[rows].mean(0) for rows in groups])
    is_oriented = np.array([_is_aligned(*sums) for sums in statistics])
    for index in np.flatnonzero(is_oriented):
        neighbors = np.argsort(np.square(class_means - class_means[index]).sum(1))[1:3]
        is_opposite = class_directions[neighbors] @ class_directions[index] < _MAX_OPPOSITE_COSINE
        if np.any(is_oriented[neighbors] & is_opposite):
            return True
    return _is_aligned(*np.sum(statistics, axis=0))


def has_swapped_classes(features: np.ndarray, flipped_features: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether flipping makes a linear probe predict two classes as each other.

    Detection and segmentation use only this test. Many scenes, such as roads, have a fixed orientation although
    flipping them changes no object's class.

    Args:
        features: (examples, dimensions) features of images or objects.
        flipped_features: The features of the same examples after the flip.
        labels: (examples,) class labels.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    standardized, mean, scale = standardize_features(features)
    probe = RidgeProbe(standardized, labels, len(classes), balanced=True)
    # Keyed by the label, the prediction before the flip and the prediction after it.
    counts: collections.Counter[tuple[int, int, int]] = collections.Counter()
    correct_counts = np.zeros(len(classes), int)
    for rows in probe.split_rows():
        before = probe.compute_leave_one_out_scores(rows).argmax(1)
        after = ((flipped_features[rows] - mean) / scale @ probe.kernel + probe.bias).argmax(1)
        counts.update(zip(labels[rows].tolist(), before.tolist(), after.tolist(), strict=True))
        correct_counts += np.bincount(before[before == labels[rows]], minlength=len(classes))

    def is_swapped_pair(first: int, second: int) -> bool:
        directions = ((first, second), (second, first))
        if any(counts[a, a, b] < max(_MIN_SWAP_COUNT, correct_counts[a] / 2) for a, b in directions):
            return False
        # Between classes that the probe cannot separate, the flip corrects as many predictions as it breaks.
        broken_count = sum(counts[a, a, b] for a, b in directions)
        corrected_count = sum(counts[a, b, a] for a, b in directions)
        z_score = (broken_count - corrected_count) / np.sqrt(broken_count + corrected_count)
        return bool(z_score >= _MIN_SWAP_Z and broken_count >= 2 * corrected_count)

    return any(is_swapped_pair(label, after) for label, _, after in counts if label < after)
