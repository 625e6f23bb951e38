"""Recognition of candidates that repeat another's labels, as a second export of one dataset does."""

import collections
import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_resnet.data.formats.candidates import DatasetCandidate
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError

# Two candidates are duplicates if they agree on at least this fraction of the images.
_MIN_DUPLICATE_FRACTION = 0.9


def _to_hashable_labels(task: str, manifest: Manifest, has_same_format: bool) -> list[Hashable]:
    """Returns a comparable label for each image. Box formats differ in their units, so only classes compare."""
    class_names = np.array(manifest.class_names, object)
    if task == "classification":
        return list(class_names[manifest.labels])
    if task == "multi_label":
        return [frozenset(class_names[row]) for row in manifest.labels]
    if task == "detection" and has_same_format:
        return [frozenset((item.name, item.box) for item in sample.objects) for sample in manifest.labels]
    if task == "detection":
        return [tuple(sorted(item.name for item in sample.objects)) for sample in manifest.labels]
    return [tuple(row) for row in manifest.labels]


def _read_labels_by_image(candidate: DatasetCandidate, has_same_format: bool) -> dict[Hashable, Any]:
    """Returns the labels by (file name, file size), which also matches a copy of an image in another directory."""
    labels: dict[Hashable, Hashable] = {}
    for read_split in candidate.splits.values():
        manifest = read_split()
        hashable_labels = _to_hashable_labels(candidate.task, manifest, has_same_format)
        for path, label in zip(manifest.paths, hashable_labels, strict=True):
            labels[os.path.basename(path), os.path.getsize(path) if os.path.isfile(path) else 0] = label
    return labels


def _has_equal_objects(names: tuple[str, ...], other_names: tuple[str, ...]) -> bool:
    """Returns whether two formats give an image the same objects. One may have indices in place of class names."""
    has_indices = all(map(str.isdecimal, names)) != all(map(str.isdecimal, other_names))
    return len(names) == len(other_names) if has_indices else names == other_names


def _is_duplicate(candidate: DatasetCandidate, other: DatasetCandidate) -> bool:
    """Returns whether `candidate` repeats the labels of `other`."""
    if candidate.task != other.task or candidate.sources == other.sources or candidate.task == "segmentation":
        return False
    has_same_format = candidate.format == other.format
    try:
        labels, other_labels = (_read_labels_by_image(item, has_same_format) for item in (candidate, other))
    except InputError:
        return False
    pairs = collections.Counter((labels[key], other_labels[key]) for key in labels if key in other_labels)
    if pairs.total() < max(1, _MIN_DUPLICATE_FRACTION * len(labels)):
        return False
    if candidate.task == "classification" and {right for _, right in pairs} != set(other_labels.values()):
        return False  # Only `other` has some class, which may be an unrelated directory.
    if candidate.task == "classification" and not has_same_format:
        # One format may use class indices where the other uses class names.
        return len(pairs) == len({left for left, _ in pairs}) == len({right for _, right in pairs})
    if candidate.task == "detection" and not has_same_format:  # Converters drop some invalid boxes.
        match_count = sum(count for pair, count in pairs.items() if _has_equal_objects(*pair))
        return match_count >= _MIN_DUPLICATE_FRACTION * pairs.total()
    return all(left == right for left, right in pairs)


def deduplicate_candidates(candidates: list[DatasetCandidate]) -> list[DatasetCandidate]:
    """Keeps one candidate of each group of duplicates, preferring no caveat and then more splits."""
    unique: list[DatasetCandidate] = []
    for candidate in sorted(candidates, key=lambda item: (bool(item.caveat), -len(item.splits))):
        if not any(_is_duplicate(candidate, other) for other in unique):
            unique.append(candidate)
    return unique
