"""Arrays of images with masks or boxes.

The images are written to temporary files, so that they share the input pipelines of detection and segmentation.
"""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from keras_resnet.data.formats import box_labels
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.label_arrays import resolve_class_names
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.formats.mask_labels import SegmentationMask
from keras_resnet.data.manifest import Manifest, to_object_array
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.image import in_memory
from keras_resnet.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class ArrayMask(SegmentationMask):
    """A mask of uint8 class indices in memory."""

    indices: np.ndarray
    class_count: int

    def load_class_indices(self) -> np.ndarray:
        return self.indices

    def count_pixels_by_class(self) -> np.ndarray:
        return np.bincount(self.indices.ravel(), minlength=self.class_count)[: self.class_count]

    def count_unscored_pixels(self) -> int:
        return int(np.count_nonzero(self.indices == IGNORE_INDEX))

    def compute_fingerprint(self) -> str:
        return _hash_array(self.indices)


def _hash_array(array: np.ndarray) -> str:
    digest = hashlib.blake2b(f"{array.dtype}{array.shape}".encode(), digest_size=16)
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def infer_dense_task(data: object, task: str | None) -> str | None:
    """Returns "detection" or "segmentation" if `data` is images with boxes or masks and `task` allows it."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return None
    try:
        image, label = data[0][0], data[1][0]
        has_masks = np.ndim(label) > 1 and np.shape(label)[:2] == np.shape(image)[:2]
    except (LookupError, TypeError, ValueError):
        return None
    if task in ("detection", "segmentation"):
        return task
    if task is None and isinstance(label, Mapping):
        return "detection"
    return "segmentation" if task is None and has_masks else None


@functools.cache
def _create_image_directory() -> str:
    directory = tempfile.mkdtemp(prefix="keras_resnet-arrays-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _write_image(image: np.ndarray, index: int) -> str:
    """Returns the path of a lossless file with the values of `image`, named by its index and its content."""
    is_gray_or_rgb = image.shape[2] in (1, 3)
    path = os.path.join(_create_image_directory(), f"{index}-{_hash_array(image)}")
    if is_gray_or_rgb and image.dtype not in (np.uint16, np.int16):
        Image.fromarray(in_memory.to_rgb_array(image, None)).save(f"{path}.png", compress_level=1)
        return f"{path}.png"
    photometric = "rgb" if image.shape[2] == 3 else "minisblack"
    values = image.astype(np.float32) if image.itemsize == 8 else image
    tifffile.imwrite(
        f"{path}.tif",
        values.squeeze(2) if values.shape[2] == 1 else values,
        photometric=photometric,
        planarconfig="contig",
    )
    return f"{path}.tif"


def _parse_image(image: Any, index: int) -> np.ndarray:
    array = np.asarray(image)
    if array.dtype.kind not in "uif" or array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"Image {index} must be numbers of shape (height, width, channels), not {array.shape}."
        )
    return np.atleast_3d(array)


def _parse_indices(values: Any, location: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "buif" or not np.all((array >= 0) & (array % 1 == 0) & (array < 2**16)):
        raise InputError(f"{location} must hold class indices from 0.")
    return array.astype(np.uint16)


def _parse_mask(mask: Any, image: np.ndarray, index: int) -> np.ndarray:
    indices = _parse_indices(mask, f"Mask {index}")
    if indices.shape not in (image.shape[:2], (*image.shape[:2], 1)) or indices.max() > IGNORE_INDEX:
        raise InputError(
            f"Mask {index} must have its image's shape {image.shape[:2]}, and values up to {IGNORE_INDEX}. "
            f"It has shape {indices.shape}, and values up to {indices.max()}."
        )
    return indices.reshape(image.shape[:2]).astype(np.uint8)


def _parse_boxes(label: Any, index: int) -> list[tuple[int, box_labels.Box]]:
    """Returns the class index and the corners of each box of one image."""
    message = (
        f'Label {index} must be a dict of "boxes", rows of x0, y0, x1, y1 in pixels, and their "labels".'
    )
    try:
        boxes, classes = np.asarray(label["boxes"], float), np.ravel(label["labels"])
    except (LookupError, TypeError, ValueError):
        raise InputError(message) from None
    if boxes.size and (boxes.shape != (len(classes), 4) or not np.all(boxes[:, :2] <= boxes[:, 2:])):
        raise InputError(message)
    class_indices = _parse_indices(classes, f'The "labels" of image {index}').tolist()
    return [
        (class_index, tuple(box)) for class_index, box in zip(class_indices, boxes.tolist(), strict=False)
    ]


def _build_mask_labels(
    images: list[np.ndarray], masks: Sequence[Any], class_names: Sequence[str] | None
) -> tuple[list[Any], list[str]]:
    arrays = [_parse_mask(mask, images[index], index) for index, mask in enumerate(masks)]
    max_index = max(int(array.max(initial=0, where=array != IGNORE_INDEX)) for array in arrays)
    if not max_index and any(IGNORE_INDEX in array for array in arrays):
        raise InputError(f"The masks hold only 0 and {IGNORE_INDEX}, which is not scored. Pass masks > 0.")
    names = resolve_class_names(class_names, max(2, max_index + 1))
    return [ArrayMask(array, len(names)) for array in arrays], names


def _build_box_labels(
    paths: list[str], labels: Sequence[Any], class_names: Sequence[str] | None
) -> tuple[list[Any], list[str]]:
    rows = [_parse_boxes(label, index) for index, label in enumerate(labels)]
    names = resolve_class_names(class_names, 1 + max((item[0] for row in rows for item in row), default=0))
    samples = []
    for index, row in enumerate(rows):
        objects = [
            GroundTruthBox(names[class_index], box, f"image {index}, box {box}") for class_index, box in row
        ]
        samples.append(AnnotatedImage(paths[index], objects, (0, 0)))
    return samples, names


def _build_manifest(data: Any, task: str, class_names: Sequence[str] | None) -> Manifest:
    """Returns the validated manifest of `data`, a pair of images and their labels."""
    if not infer_dense_task(data, task) or len(data[0]) != len(data[1]):
        raise InputError(f"For {task}, pass a pair of N images and N labels, as arrays or lists.")
    images = [_parse_image(image, index) for index, image in enumerate(data[0])]
    paths = [_write_image(image, index) for index, image in enumerate(images)]
    if task == "detection":
        labels, names = _build_box_labels(paths, data[1], class_names)
    else:
        labels, names = _build_mask_labels(images, data[1], class_names)
    manifest = Manifest(paths, to_object_array(labels), names).validate_images("arrays")
    return box_labels.clip_manifest_boxes(manifest) if task == "detection" else manifest


def open_dense_arrays(
    data: Any, validation_data: Any, task: str, class_names: Sequence[str] | None
) -> DatasetSplits[Any]:
    """Returns the splits of `data` and `validation_data`, which is None or also a pair of images and labels."""
    manifest = _build_manifest(data, task, class_names)
    name = f"The data in memory ({_hash_array(manifest.digests)[-8:]})"
    if validation_data is None:
        return DatasetSplits(name, {ALL_SPLIT: lambda: manifest}, task)
    validation_manifest = _build_manifest(validation_data, task, manifest.class_names)
    return DatasetSplits(name, {"train": lambda: manifest, "validation": lambda: validation_manifest}, task)
