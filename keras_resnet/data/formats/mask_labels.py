"""Segmentation labels: the mask interface, masks stored in image files, and their alignment with the images."""

import abc
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from keras_resnet.data import file_index
from keras_resnet.data.formats import box_labels
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX, MaskEncoding
from keras_resnet.data.manifest import Manifest, to_object_array
from keras_resnet.image import file_metadata, mask_io
from keras_resnet.image.mask_io import MaskHistogram
from keras_resnet.utils import cache, console
from keras_resnet.utils.errors import InputError


class SegmentationMask(abc.ABC):
    """The lazily decoded segmentation label of one image."""

    @abc.abstractmethod
    def load_class_indices(self) -> np.ndarray:
        """Returns uint8 class indices or `IGNORE_INDEX`, with the (height, width) of the oriented image."""

    @abc.abstractmethod
    def count_pixels_by_class(self) -> np.ndarray:
        """Returns the int64 pixel count of each class, without decoding the mask."""

    @abc.abstractmethod
    def compute_fingerprint(self) -> str:
        """Returns a string that changes when the mask changes."""

    @abc.abstractmethod
    def count_unscored_pixels(self) -> int:
        """Returns the number of pixels that are read as `IGNORE_INDEX`."""

    def list_files(self) -> list[str]:
        """Returns the image files that hold the mask."""
        return []


@dataclass(frozen=True)
class MaskFile(SegmentationMask):
    """A mask in an image file.

    `orientation` is the image's EXIF orientation, and `resized_size` its (height, width), if the mask needs them.
    """

    path: str
    histogram: MaskHistogram
    encoding: MaskEncoding
    orientation: int = 1
    resized_size: tuple[int, int] | None = None

    def __fspath__(self) -> str:
        return self.path

    def load_class_indices(self) -> np.ndarray:
        indices = apply_mask_orientation(self.encoding.decode_mask(self.path), self.orientation)
        if self.resized_size is None:
            return indices
        return np.asarray(Image.fromarray(indices).resize(self.resized_size[::-1], Image.Resampling.NEAREST))

    def count_pixels_by_class(self) -> np.ndarray:
        """Returns the counts at the mask's own size."""
        return self.encoding.count_pixels_by_class(self.histogram)

    def compute_fingerprint(self) -> str:
        return repr((self.count_pixels_by_class().tolist(), self.histogram.flat_pixel_count))

    def count_unscored_pixels(self) -> int:
        return sum(self.histogram.pixels) - int(self.count_pixels_by_class().sum())

    def list_files(self) -> list[str]:
        return [self.path]


@dataclass(frozen=True)
class MergedMask(SegmentationMask):
    """The union of one image's mask files, with class 0 as the background. Small regions cover large ones."""

    parts: Sequence[MaskFile]

    def load_class_indices(self) -> np.ndarray:
        largest, *others = sorted(self.parts, key=lambda part: -part.count_pixels_by_class()[1:].sum())
        merged = largest.load_class_indices().copy()
        for part in others:
            indices = part.load_class_indices()
            is_drawn = np.where(indices == IGNORE_INDEX, merged == 0, indices > 0)
            merged[is_drawn] = indices[is_drawn]
        return merged

    def count_pixels_by_class(self) -> np.ndarray:
        """Returns approximate pixel counts: a pixel in several files counts toward each."""
        counts = np.sum([part.count_pixels_by_class() for part in self.parts], axis=0)
        pixel_count = sum(self.parts[0].histogram.pixels)
        counts[0] = max(0, pixel_count - counts[1:].sum() - self.count_unscored_pixels())
        return counts

    def compute_fingerprint(self) -> str:
        return repr([part.compute_fingerprint() for part in self.parts])

    def count_unscored_pixels(self) -> int:
        return max(part.count_unscored_pixels() for part in self.parts)

    def list_files(self) -> list[str]:
        return [part.path for part in self.parts]


def apply_mask_orientation(mask: np.ndarray, orientation: int) -> np.ndarray:
    """Returns the uint8 (height, width) `mask` with an EXIF orientation applied."""
    return np.asarray(file_metadata.apply_pil_orientation(Image.fromarray(mask), orientation))


def _compute_histograms(paths: list[str]) -> Iterator[MaskHistogram]:
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        histograms = pool.map(mask_io.compute_mask_histogram, paths)
        yield from console.create_progress_bar("Reading masks", len(paths), iterable=histograms)


def load_mask_histograms(paths: Sequence[str]) -> dict[str, MaskHistogram]:
    """Returns the cached histogram of each mask. All are read, because a class may occur in only one."""
    entry = cache.CacheEntry("index", f"masks:{paths[0]}:{MaskHistogram._fields}", ".json")
    return file_index.map_files_with_cache(paths, entry, MaskHistogram, _compute_histograms)


def has_same_aspect_ratio(size: Sequence[int], other_size: Sequence[int]) -> bool:
    """Returns whether one (height, width) is the other scaled, to within a pixel of the smaller."""
    (height, width), (other_height, other_width) = size, other_size
    return abs(height * other_width - width * other_height) <= max(height, width, other_height, other_width)


def _align_mask_file(image_path: str, mask: MaskFile, image_size: list[int]) -> MaskFile:
    mask_size = [mask.histogram.height, mask.histogram.width]
    if mask_size == image_size:
        return mask
    if orientation := box_labels.find_transpose_orientation(image_path, mask_size, image_size):
        return replace(mask, orientation=orientation)
    if has_same_aspect_ratio(mask_size, image_size):
        return replace(mask, resized_size=(image_size[0], image_size[1]))
    raise InputError(
        f"The mask {mask.path} is {mask_size[1]}x{mask_size[0]}, but its image {image_path} is "
        f"{image_size[1]}x{image_size[0]}. Both must have the same aspect ratio."
    )


def _align_mask(image_path: str, mask: MaskFile | MergedMask, image_size: list[int]) -> MaskFile | MergedMask:
    if isinstance(mask, MergedMask):
        return MergedMask([_align_mask_file(image_path, part, image_size) for part in mask.parts])
    return _align_mask_file(image_path, mask, image_size)


def align_manifest_masks(manifest: Manifest) -> Manifest:
    """Returns a validated `manifest` whose masks match their oriented images. Raises `InputError` otherwise."""
    masks = list(map(_align_mask, manifest.paths, manifest.labels, manifest.image_sizes.tolist()))
    files = [file for mask in masks for file in (mask.parts if isinstance(mask, MergedMask) else [mask])]
    notes = list(manifest.notes)
    if resized := [file.path for file in files if file.resized_size]:
        notes.append(f"{len(resized)} masks, such as {resized[0]}, are resized to the size of their images.")
    return replace(manifest, labels=to_object_array(masks), notes=notes)
