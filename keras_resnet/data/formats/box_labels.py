"""Format-independent bounding box annotations, and their conversion to clipped pixel coordinates."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from keras_resnet.data.manifest import Manifest, to_object_array
from keras_resnet.image import pillow_io
from keras_resnet.utils.errors import InputError, format_truncated

Box = tuple[float, ...]  # (x0, y0, x1, y1)


class GroundTruthBox(NamedTuple):
    """The annotation of one object.

    Attributes:
        name: The class name.
        box: The corners (x0, y0, x1, y1).
        location: Identifies the annotation in messages, by file and position.
        difficult: VOC's `difficult` flag.
        crowd: COCO's `iscrowd` flag.
        area: COCO's `area`, which is that of the object's mask.
        segmentation: The outline: a list of flat [x, y, x, y, ...] polygons, a COCO run-length encoding or
            `outlines.PixelRuns`. It is None for a plain box.
    """

    name: str
    box: Box
    location: str = ""
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    segmentation: Any = None

    @property
    def is_scored(self) -> bool:
        return not (self.crowd or self.difficult)


@dataclass(frozen=True)
class AnnotatedImage:
    """An image with its object annotations.

    Attributes:
        path: The image file.
        objects: The annotations.
        size: (height, width). Before `clip_manifest_boxes`, it is what the annotation declares, or 0 if unknown.
        id: COCO's image id.
        is_normalized: Whether the coordinates are fractions of the image size instead of pixels.
        regions: Outlines that are not objects, but mark pixels of the mask as background or as unscored.
    """

    path: str
    objects: Sequence[GroundTruthBox]
    size: tuple[int, int]
    id: int | str | None = None
    is_normalized: bool = False
    regions: Sequence[GroundTruthBox] = ()


def compute_bounding_box(points: Sequence[float]) -> Box:
    """Returns the (x0, y0, x1, y1) box around `points`, a flat [x, y, x, y, ...] sequence."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def convert_center_box(x: float, y: float, width: float, height: float) -> Box:
    """Returns the (x0, y0, x1, y1) box whose center is (x, y)."""
    return compute_bounding_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def convert_coco_box(x: float, y: float, width: float, height: float) -> Box:
    """Returns the (x0, y0, x1, y1) box whose top left corner is (x, y)."""
    return compute_bounding_box((x, y, x + width, y + height))


def _select_sample(first: AnnotatedImage, second: AnnotatedImage) -> AnnotatedImage:
    """Returns the one of two samples of an image that has objects. Raises `InputError` if their objects differ."""
    if not first.objects and second.objects:
        return second
    first_boxes, second_boxes = (
        sorted((item.name, item.box) for item in sample.objects) for sample in (first, second)
    )
    if second_boxes and first_boxes != second_boxes:
        raise InputError(
            f"{first.path} has two different annotations: {first.objects[0].location} and "
            f"{second.objects[0].location}. Merge them, or remove one."
        )
    return first


def build_detection_manifest(
    samples: Sequence[AnnotatedImage], missing: dict[str, str], class_names: Sequence[str] | None = None
) -> Manifest:
    """Returns a manifest with one sample for each image. `class_names` defaults to those in use, sorted."""
    by_path: dict[str, AnnotatedImage] = {}
    skipped, notes = {}, []
    for sample in samples:
        if (first := by_path.setdefault(sample.path, sample)) is not sample:
            by_path[sample.path] = _select_sample(first, sample)
            skipped[f"a second annotation of {sample.path}"] = "it is empty or repeats the other"
        if unnamed := next((annotation for annotation in sample.objects if not annotation.name), None):
            raise InputError(f"{unnamed.location} has a class with an empty name. Give it one.")
    if class_names is None:
        class_names = sorted({annotation.name for sample in samples for annotation in sample.objects})
    if len({unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in class_names}) < len(
        class_names
    ):
        listing = format_truncated(class_names, 20)
        notes.append(
            f"Some classes differ only in letter case, width or a period, and are not merged: {listing}."
        )
    return Manifest(list(by_path), to_object_array(by_path.values()), class_names, missing, skipped, notes)


def find_transpose_orientation(path: str, label_size: Sequence[int], size: Sequence[int]) -> int | None:
    """Returns the image's EXIF orientation if it explains why the label's height and width are swapped.

    Such a label was drawn on the stored pixels. `size` is the image's (height, width) after applying the orientation.
    """
    if tuple(label_size) != tuple(size[::-1]):
        return None
    orientation = pillow_io.read_size_and_orientation(path)[1]
    return orientation if orientation >= 5 else None


def describe_size_mismatch(sample: AnnotatedImage, height: int, width: int) -> str:
    """Returns a clause that contrasts the image's actual size with the size that `sample` declares."""
    return f"{sample.path} is {width}x{height}, but its annotation says {sample.size[1]}x{sample.size[0]}"


def _apply_box_orientation(box: Box, orientation: int, height: int, width: int) -> Box:
    """Maps a box from the stored pixels to the oriented image, for EXIF orientations 5 to 8."""
    y0, x0, y1, x1 = box
    if orientation in (6, 7):
        x0, x1 = width - x1, width - x0
    if orientation in (7, 8):
        y0, y1 = height - y1, height - y0
    return x0, y0, x1, y1


def _to_pixel_boxes(sample: AnnotatedImage, height: int, width: int, notes: list[str]) -> list[Box]:
    """Returns the boxes in pixels of the oriented image, and appends any size mismatch to `notes`."""
    boxes = [annotation.box for annotation in sample.objects]
    if sample.is_normalized:
        return [(x0 * width, y0 * height, x1 * width, y1 * height) for x0, y0, x1, y1 in boxes]
    if not boxes or min(sample.size) <= 0 or sample.size == (height, width):
        return boxes
    if orientation := find_transpose_orientation(sample.path, sample.size, (height, width)):
        return [_apply_box_orientation(box, orientation, height, width) for box in boxes]
    mismatch = describe_size_mismatch(sample, height, width)
    if any(x1 > 1.1 * width or y1 > 1.1 * height for _, _, x1, y1 in boxes):
        raise InputError(f"{mismatch}, and the boxes do not fit. Scale the boxes with the image.")
    notes.append(f"{mismatch}. The boxes are read as pixel coordinates of the actual image.")
    return boxes


def _check_annotations(annotations: list[GroundTruthBox]) -> None:
    if annotations and all(max(annotation.box) <= 1.5 for annotation in annotations):
        raise InputError(
            f"No box extends past the first pixel, as in {annotations[0].location}, so they seem to be fractions "
            "of the image size. This format needs pixels: multiply them by the width and the height."
        )
    if annotations and all(annotation.crowd for annotation in annotations):
        raise InputError(
            f"Every box is marked as a crowd, as in {annotations[0].location}, and crowds are ignored in "
            'training and evaluation. Set "iscrowd" to 0 for single objects.'
        )


def _has_outlines(annotations: list[GroundTruthBox]) -> bool:
    """Returns whether all `annotations` have a segmentation, and some are more than one quadrilateral."""
    segmentations = [annotation.segmentation for annotation in annotations]
    if not all(segmentations):
        return False
    return any(not isinstance(item, list) or list(map(len, item)) != [8] for item in segmentations)


def _check_box_convention(manifest: Manifest) -> None:
    """Raises `InputError` if many boxes overflow their images, and all fit if width and height are x1 and y1."""
    overflows, box_count = [], 0
    for sample, (height, width) in zip(manifest.labels, manifest.image_sizes.tolist(), strict=True):
        for annotation in sample.objects:
            x0, y0, x1, y1 = annotation.box
            if not (x0 <= x1 - x0 <= width + 1 and y0 <= y1 - y0 <= height + 1):
                return
            box_count += 1
            if x1 > 1.1 * width or y1 > 1.1 * height:
                overflows.append(annotation.location)
    if len(overflows) > max(2, box_count / 5):
        raise InputError(
            f"{len(overflows)} of {box_count} boxes extend far past their images, as in {overflows[0]}, and all "
            "fit if their width and height are the corner x1, y1. Write them as x, y, width and height."
        )


def clip_manifest_boxes(manifest: Manifest) -> Manifest:
    """Returns a validated `manifest` with its boxes in pixels of the oriented images, and clipped to them."""
    skipped, notes, samples = dict(manifest.left_out), list(manifest.notes), []
    for sample, (height, width) in zip(manifest.labels, manifest.image_sizes.tolist(), strict=True):
        boxes = _to_pixel_boxes(sample, height, width, notes)
        objects, limits = [], (width, height, width, height)
        for annotation, box in zip(sample.objects, boxes, strict=True):
            x0, y0, x1, y1 = (min(max(0.0, value), limit) for value, limit in zip(box, limits, strict=True))
            if x1 > x0 and y1 > y0:
                objects.append(annotation._replace(box=(x0, y0, x1, y1)))
            else:
                skipped[annotation.location] = "the box has no area inside the image"
        samples.append(replace(sample, objects=objects, size=(height, width), is_normalized=False))
    annotations = [annotation for sample in samples for annotation in sample.objects]
    _check_annotations(annotations)
    _check_box_convention(manifest)
    if _has_outlines(annotations):
        notes.append("The objects have outlines, and are read as boxes. For masks, pass --task segmentation.")
    return replace(manifest, labels=to_object_array(samples), left_out=skipped, notes=notes)
