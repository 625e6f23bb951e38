"""Semantic masks from object polygons and run-length encodings. Uncovered pixels are background."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from keras_resnet.data.formats import box_labels, class_lists, mask_labels, outlines
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.manifest import Manifest, to_object_array
from keras_resnet.utils.errors import InputError

POLYGON_FORMATS = ("coco", "yolo", "labelme", "via", "voc")
_BACKGROUND_NAMES = ("background", "_background_", "__background__")


@dataclass(frozen=True)
class RLEMask(mask_labels.SegmentationMask):
    """A mask stored as run-length encodings (RLE).

    Attributes:
        segments: (class index, RLE) pairs by decreasing area, so that small objects are drawn over large ones.
            Those of `IGNORE_INDEX` are last.
        image_size: The (height, width) of the encodings.
        orientation: The EXIF orientation to apply after decoding.
        class_count: The number of classes, including the background.
    """

    segments: Sequence[tuple[int, Any]]
    image_size: tuple[int, int]
    orientation: int
    class_count: int

    def load_class_indices(self) -> np.ndarray:
        mask = np.zeros(self.image_size, np.uint8, order="F")
        for class_index, rle in self.segments:
            mask[coco_masks.decode(rle).view(bool)] = class_index
        return mask_labels.apply_mask_orientation(np.ascontiguousarray(mask), self.orientation)

    def count_pixels_by_class(self) -> np.ndarray:
        """Returns approximate pixel counts: a pixel in several segments counts toward each."""
        counts = np.zeros(IGNORE_INDEX + 1, np.int64)
        for class_index, rle in self.segments:
            counts[class_index] += int(coco_masks.area(rle))
        counts[0] = max(0, self.image_size[0] * self.image_size[1] - int(counts[1:].sum()))
        return counts[: self.class_count]

    def count_unscored_pixels(self) -> int:
        return sum(int(coco_masks.area(rle)) for index, rle in self.segments if index == IGNORE_INDEX)

    def compute_fingerprint(self) -> str:
        return repr(self.segments)


def _encode_rle(annotation: GroundTruthBox, height: int, width: int, is_normalized: bool) -> Any:
    """Returns the annotation's compressed COCO RLE, or None if it has no polygon with at least three points."""
    segmentation = annotation.segmentation
    if segmentation is None:
        raise InputError(f"{annotation.location} is a box with no polygon, so it has no mask. Omit --task.")
    if isinstance(segmentation, outlines.PixelRuns):
        return outlines.encode_pixel_runs(segmentation, height, width, annotation.location)
    if isinstance(segmentation, dict):
        rle = outlines.compress_rle(segmentation, annotation.location)
        if rle["size"] != [height, width]:
            raise InputError(f"{annotation.location} has a run-length mask that is not of its image's size.")
        return rle
    return outlines.encode_polygons(segmentation, height, width, is_normalized)


def _build_rle_mask(
    sample: AnnotatedImage, image_size: list[int], class_indices: dict[str, int], class_count: int
) -> RLEMask:
    height, width = image_size
    orientation = None
    if min(sample.size) > 0 and sample.size != (height, width):
        if not (orientation := box_labels.find_transpose_orientation(sample.path, sample.size, image_size)):
            mismatch = box_labels.describe_size_mismatch(sample, height, width)
            raise InputError(f"{mismatch}. Scale the polygons with the image.")
        height, width = sample.size
    segments = []
    for annotation in (*sample.objects, *sample.regions):
        if rle := _encode_rle(annotation, height, width, sample.is_normalized):
            segments.append((class_indices[annotation.name], rle))
    segments.sort(key=lambda segment: (segment[0] == IGNORE_INDEX, -int(coco_masks.area(segment[1]))))
    return RLEMask(segments, (height, width), orientation or 1, class_count)


def rasterize_manifest_polygons(manifest: Manifest) -> Manifest:
    """Returns a validated `manifest` with an `RLEMask` for each image, and with the background as class 0."""
    names = ["background", *(name for name in manifest.class_names if name.lower() not in _BACKGROUND_NAMES)]
    if len(names) > IGNORE_INDEX:
        raise InputError(f"The data has {len(names)} classes, and masks can have {IGNORE_INDEX} at most.")
    indices = dict.fromkeys((*_BACKGROUND_NAMES, *manifest.class_names), 0)
    indices |= {class_lists.IGNORE_NAME: IGNORE_INDEX} | {name: index for index, name in enumerate(names)}
    pairs = zip(manifest.labels, manifest.image_sizes.tolist(), strict=True)
    masks = to_object_array(_build_rle_mask(sample, size, indices, len(names)) for sample, size in pairs)
    return replace(manifest, labels=masks, class_names=names, category_ids={})
