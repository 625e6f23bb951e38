"""A split of images with segmentation masks, independent of the annotation format."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from keras_resnet.data import class_matching
from keras_resnet.data.band_counts import resolve_channel_count
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.image_dataset import FileSplit, build_indexed_split, hash_files, hash_values
from keras_resnet.data.manifest import Manifest


@dataclass(frozen=True, eq=False)
class SegmentationDataset:
    """A `LabeledSplit` with masks. `label_map` maps the manifest's class indices into `class_names`."""

    manifest: Manifest
    class_names: Sequence[str]
    label_map: np.ndarray = field(default_factory=lambda: np.arange(IGNORE_INDEX + 1, dtype=np.uint8))

    def __len__(self) -> int:
        return len(self.manifest)

    @property
    def left_out(self) -> dict[str, str]:
        return self.manifest.left_out

    @functools.cached_property
    def images(self) -> FileSplit:
        channel_count = resolve_channel_count([self.manifest])
        return build_indexed_split(self.manifest.paths, self.manifest.digests, channel_count)

    def read_mask(self, index: int) -> np.ndarray:
        """Returns uint8 class indices of shape (height, width), with `IGNORE_INDEX` for unlabeled pixels."""
        return self.label_map[self.manifest.labels[index].load_class_indices()]

    @functools.cached_property
    def _source_pixel_counts(self) -> np.ndarray:
        return np.array([mask.count_pixels_by_class() for mask in self.manifest.labels], float)

    @functools.cached_property
    def pixel_counts(self) -> np.ndarray:
        """The pixel count of each class in each image, as floats of shape (images, classes)."""
        class_indices = self.label_map[: self._source_pixel_counts.shape[1]]
        return self._source_pixel_counts @ (class_indices[:, None] == np.arange(len(self.class_names)))

    def count_pixels_by_class(self) -> np.ndarray:
        """Returns the pixel count of each class over all images."""
        return self.pixel_counts.sum(0)

    def compute_fingerprint(self) -> str:
        mask_fingerprints = [mask.compute_fingerprint() for mask in self.manifest.labels]
        return hash_values(self.manifest.digests, *mask_fingerprints)

    def compute_content_digest(self) -> str:
        # A mask file's fingerprint covers only its pixel counts, which a flip or a shift preserves.
        mask_paths = [path for mask in self.manifest.labels for path in mask.list_files()]
        mask_digest = hash_values(hash_files(mask_paths))
        return f"{self.compute_fingerprint()}:{self.images.compute_content_digest()}:{mask_digest}"

    def remap_labels(self, class_names: Sequence[str]) -> Self:
        used_indices = np.flatnonzero(self._source_pixel_counts.sum(0)).tolist()
        used_names = [self.manifest.class_names[index] for index in used_indices]
        label_map = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
        label_map[used_indices] = class_matching.match_class_names(used_names, class_names)
        return replace(self, class_names=class_names, label_map=label_map)

    def select_subset(self, mask: np.ndarray) -> Self:
        return replace(self, manifest=self.manifest.select_subset(mask))
