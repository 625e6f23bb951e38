"""The image files and labels of one split, independent of any task's pipeline. Imports no TensorFlow."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from keras_resnet.data import file_index
from keras_resnet.data.holdout import select_holdout
from keras_resnet.image import pillow_io


@dataclass(frozen=True, eq=False)
class Manifest:
    """One split, as a dataset format lists it.

    Attributes:
        paths: The image files.
        labels: One row per path. For classification, an index into `class_names`; for multi_label, a boolean
            per class; for regression, a float per target; for detection, an `AnnotatedImage`; for
            segmentation, a `SegmentationMask`. A large multi_label matrix is a `SparseLabels`.
        class_names: The names of the classes, or of the regression targets.
        missing: The reason, by name, for each file that the labels refer to but that does not exist.
        left_out: The reason, by name, for anything else that is skipped. `validate_images` adds `missing`.
        notes: Messages to log when the split is opened.
        category_ids: The COCO category ID of each class name.
        has_declared_classes: Whether a file or a flag lists the classes, so that some may have no example.
        digests: int64 content digests of shape (N,). Set by `validate_images`, as are the next three.
        image_sizes: int32 (height, width) of shape (N, 2).
        bit_depths: Strings such as "8-bit RGB", of shape (N,).
        band_counts: The int32 `ImageInfo.band_count` of each image, of shape (N,).
    """

    paths: Sequence[str]
    labels: np.ndarray
    class_names: Sequence[str]
    missing: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    category_ids: dict[str, int] = field(default_factory=dict)
    has_declared_classes: bool = False
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    image_sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    bit_depths: np.ndarray = field(default_factory=lambda: np.zeros(0, object))
    band_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.paths)

    def validate_images(self, key: str) -> Self:
        """Returns the usable images, with digests and sizes. `key` identifies the split in the cache."""
        index_by_path = {path: index for index, path in enumerate(self.paths)}
        rows = [(0, 0, 0, 0)] * len(self)
        bit_depths = np.zeros(len(self), object)
        is_valid = np.ones(len(self), bool)
        failures = dict(self.missing)
        for path, info in file_index.iter_image_infos(list(index_by_path), key):
            index = index_by_path[path]
            rows[index] = info.digest, info.height, info.width, info.band_count
            bit_depths[index] = sys.intern(info.depth)  # one string per bit depth, not one per image
            if info.problem:
                is_valid[index] = False
                if info.problem != pillow_io.NOT_AN_IMAGE_MESSAGE:
                    failures[path] = info.problem
        failures = dict(sorted(failures.items()))
        file_index.check_failure_rate(failures, int(is_valid.sum()))
        table = np.array(rows, np.int64).reshape(-1, 4)
        image_sizes, band_counts = table[:, 1:3].astype(np.int32), table[:, 3].astype(np.int32)
        manifest = replace(self, digests=table[:, 0], image_sizes=image_sizes, bit_depths=bit_depths)
        manifest = replace(manifest, band_counts=band_counts)
        return replace(manifest.select_subset(is_valid), missing={}, left_out=failures | self.left_out)

    def select_subset(self, mask: np.ndarray) -> Self:
        """Returns the examples for which the boolean `mask` is true."""
        return replace(
            self,
            paths=list(itertools.compress(self.paths, mask)),
            labels=self.labels[mask],
            digests=self.digests[mask],
            image_sizes=self.image_sizes[mask],
            bit_depths=self.bit_depths[mask],
            band_counts=self.band_counts[mask],
        )

    def with_distinct_digests(self) -> Self:
        """Returns a copy in which only byte-identical files share a digest."""
        return replace(self, digests=pillow_io.resolve_digest_collisions(self.paths, self.digests))

    def find_duplicates(self, train_manifest: "Manifest") -> np.ndarray:
        """Returns a boolean mask of the files that are byte-identical to one in `train_manifest`.

        Both manifests must have their digests from `validate_images`, not from `with_distinct_digests`.
        """
        is_candidate = np.isin(train_manifest.digests, self.digests)
        digests = pillow_io.resolve_digest_collisions(
            [*self.paths, *itertools.compress(train_manifest.paths, is_candidate)],
            np.concatenate([self.digests, train_manifest.digests[is_candidate]]),
        )
        return np.isin(digests[: len(self)], digests[len(self) :])

    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        """Returns training and validation subsets, as `Split.split_train_val` does."""
        is_holdout = select_holdout(self.digests, self.labels, key, fraction)
        return self.select_subset(~is_holdout), self.select_subset(is_holdout)


def to_object_array(values: Iterable[Any]) -> np.ndarray:
    """Returns a 1-D object array of `values`, for labels that are not numbers."""
    return np.fromiter(values, object)
