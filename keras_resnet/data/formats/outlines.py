"""Object outlines: geometric shapes as polygons, and their conversion to COCO's run-length encoding (RLE)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from keras_resnet.utils.errors import InputError

type Polygon = Sequence[float]  # [x, y, x, y, ...]

_ELLIPSE_VERTEX_COUNT = 64


class PixelRuns(NamedTuple):
    """Kaggle's run-length encoding: `values` alternate a run's first pixel, counted from 1, and its length."""

    values: Sequence[int]
    is_row_major: bool = False


def _transform_vertices(
    offsets: Sequence[tuple[float, float]], x: float, y: float, radians: float
) -> list[float]:
    """Returns the polygon whose vertices are `offsets` from (x, y), rotated clockwise in the image."""
    cos, sin = math.cos(radians), math.sin(radians)
    return [value for dx, dy in offsets for value in (x + dx * cos - dy * sin, y + dx * sin + dy * cos)]


def make_rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """Returns the polygon of the axis-aligned rectangle with two opposite corners."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def make_rotated_rectangle(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Returns the polygon of a rectangle that is rotated clockwise about its center (x, y)."""
    dx, dy = width / 2, height / 2
    return _transform_vertices([(-dx, -dy), (dx, -dy), (dx, dy), (-dx, dy)], x, y, radians)


def rotate_box(box: Sequence[float], degrees: float) -> list[float]:
    """Returns the polygon of the (x0, y0, x1, y1) `box` after a clockwise rotation about its center."""
    x0, y0, x1, y1 = box
    return make_rotated_rectangle((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees))


def make_ellipse(x: float, y: float, x_radius: float, y_radius: float, radians: float = 0) -> list[float]:
    """Returns the polygon of an ellipse that is rotated clockwise about its center (x, y)."""
    angles = [math.tau * step / _ELLIPSE_VERTEX_COUNT for step in range(_ELLIPSE_VERTEX_COUNT)]
    offsets = [(x_radius * math.cos(angle), y_radius * math.sin(angle)) for angle in angles]
    return _transform_vertices(offsets, x, y, radians)


def make_stroke(points: Sequence[tuple[float, float]], width: float) -> list[list[float]]:
    """Returns one rectangle of the given `width` for each segment of the line through `points`."""
    rectangles = []
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        length, radians = math.hypot(x1 - x0, y1 - y0), math.atan2(y1 - y0, x1 - x0)
        rectangles.append(make_rotated_rectangle((x0 + x1) / 2, (y0 + y1) / 2, length, width, radians))
    return rectangles


def encode_polygons(polygons: Sequence[Polygon], height: int, width: int, is_normalized: bool = False) -> Any:
    """Returns the compressed RLE of the union of `polygons`, or None if none has at least three points."""
    size = np.array([width, height])
    arrays = [np.reshape(flat, (-1, 2)) * (size if is_normalized else 1) for flat in polygons]
    # Rasterization time grows with the perimeter, so points far outside the image are clipped.
    clipped = [points.clip(-size, 2 * size).ravel().tolist() for points in arrays if len(points) > 2]
    return coco_masks.merge(coco_masks.frPyObjects(clipped, height, width)) if clipped else None


def encode_pixel_runs(runs: PixelRuns, height: int, width: int, location: str) -> Any:
    """Returns the compressed RLE of `runs`. `location` identifies the annotation in the error message."""
    if len(runs.values) % 2:
        raise InputError(f"{location} has a run with a start and no length.")
    pixels = np.zeros(height * width, np.uint8)
    for start, length in itertools.batched(runs.values, 2, strict=True):
        if start < 1 or length < 0 or start - 1 + length > pixels.size:
            raise InputError(
                f"{location} has the run {start} {length}, outside the pixels 1 to {pixels.size}."
            )
        pixels[start - 1 : start - 1 + length] = 1
    mask = pixels.reshape((height, width), order="C" if runs.is_row_major else "F")
    return coco_masks.encode(np.asfortranarray(mask))


def compress_rle(rle: dict[str, Any], location: str) -> Any:
    """Returns a COCO RLE in its compressed form. `location` identifies the annotation in the error message."""
    try:
        counts = rle["counts"]
        height, width = map(int, rle["size"])
        if height > 0 and width > 0 and height * width < 2**32:
            if isinstance(counts, str | bytes):
                return rle | {"size": [height, width]}
            if sum(counts) == height * width and min(counts) >= 0:
                return coco_masks.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{location} has a run-length mask that is not of its image's size.")


def compute_rle_box(rle: Any) -> tuple[float, ...]:
    """Returns the (x0, y0, x1, y1) box around a compressed RLE."""
    x, y, width, height = coco_masks.toBbox(rle).tolist()
    return x, y, x + width, y + height
