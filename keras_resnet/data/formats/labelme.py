"""labelme: one JSON file of shapes for each image."""

import base64
import io
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from keras_resnet.data.formats import annotation_io, box_labels, class_lists, outlines, sidecars
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ImageLabelPair, ScanContext
from keras_resnet.data.formats.file_tree import get_stem
from keras_resnet.data.formats.sidecars import Sidecar, SidecarSplit
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.utils import cache
from keras_resnet.utils.errors import InputError

# The sizes in pixels with which labelme rasterizes lines and points.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_REGION_NAMES = (class_lists.IGNORE_NAME, "_background_")
_MAX_MASK_PIXELS = 2**30


def _is_labelme_file(file: str) -> bool:
    return annotation_io.has_prefix_match(file, rb'"(shapes|imageData)"\s*:')


def _parse_polygons(shape: dict[str, Any], location: str) -> list[list[float]]:
    """Returns the polygons that cover a shape. That of a "mask" is the rectangle around its bitmap."""
    xs = annotation_io.parse_coordinates((point[0] for point in shape["points"]), location)
    ys = annotation_io.parse_coordinates((point[1] for point in shape["points"]), location)
    points = list(zip(xs, ys, strict=True))
    match shape.get("shape_type"):
        case "circle":  # The points are the center and a point on the circumference.
            radius = math.dist(points[0], points[1])
            return [outlines.make_ellipse(*points[0], radius, radius)]
        case "line" | "linestrip" if len(points) > 1:
            return outlines.make_stroke(points, _LINE_WIDTH)
        case "point" | "points":
            return [outlines.make_ellipse(x, y, _POINT_RADIUS, _POINT_RADIUS) for x, y in points]
    if len(points) == 2:
        return [outlines.make_rectangle(*points[0], *points[1])]
    return [[value for point in points for value in point]]


def _encode_shape(shape: dict[str, Any], size: tuple[int, int], location: str) -> Any:
    """Returns the run-length encoding of a shape in an image of (height, width) `size`, or None if it is empty."""
    polygons = _parse_polygons(shape, location)
    if shape.get("shape_type") != "mask":
        return outlines.encode_polygons(polygons, *size)
    x0, y0, _, _ = box_labels.compute_bounding_box(polygons[0])
    canvas = Image.new("L", size[::-1])
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as bitmap:
            canvas.paste(bitmap.convert("L"), (int(x0), int(y0)))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{location} has a `mask` that is not a PNG image: {error}.") from error
    return coco_masks.encode(np.asfortranarray(np.asarray(canvas) > 0, np.uint8))


def _parse_object(shapes: dict[str, Any], name: str, size: tuple[int, int]) -> GroundTruthBox:
    """Returns the object that consists of `shapes`, whose keys are their locations."""
    polygons = [polygon for location, shape in shapes.items() for polygon in _parse_polygons(shape, location)]
    box = box_labels.compute_bounding_box([value for polygon in polygons for value in polygon])
    first_location = next(iter(shapes))
    if all(shape.get("shape_type") != "mask" for shape in shapes.values()):
        return GroundTruthBox(name, box, first_location, segmentation=polygons)
    if min(size) <= 0 or math.prod(size) > _MAX_MASK_PIXELS:
        raise InputError(f"{first_location} is a mask, so its file needs a valid imageHeight and imageWidth.")
    rles = (_encode_shape(shape, size, location) for location, shape in shapes.items())
    return GroundTruthBox(name, box, first_location, segmentation=coco_masks.merge(list(filter(None, rles))))


def _group_shapes(shapes: list[dict[str, Any]], path: str) -> dict[tuple[str, object], dict[str, Any]]:
    """Returns the shapes by location, for each object. Shapes with one label and one `group_id` are one object."""
    groups: dict[tuple[str, object], dict[str, Any]] = {}
    for number, shape in enumerate(shapes, 1):
        location, name = f"{path}, shape {number}", annotation_io.parse_class_name(shape["label"])
        group_id = location if shape.get("group_id") in (None, "") else shape["group_id"]
        groups.setdefault((name, group_id), {})[location] = shape
    return groups


def _parse_file(path: str) -> AnnotatedImage:
    content = annotation_io.read_json(path)
    try:
        groups = _group_shapes(content["shapes"], path)
        size = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
        annotations = [_parse_object(shapes, name, size) for (name, _), shapes in groups.items()]
    except InputError:
        raise
    except (LookupError, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path} is not labelme's JSON: each shape needs a label and points.") from error
    objects = [annotation for annotation in annotations if annotation.name not in _REGION_NAMES]
    regions = [annotation for annotation in annotations if annotation.name in _REGION_NAMES]
    return AnnotatedImage(str(content.get("imagePath") or ""), objects, size, regions=regions)


def _extract_image(file: str) -> str | None:
    """Writes the `imageData` of `file` to the cache and returns its path, or returns None if there is none."""
    try:
        data = base64.b64decode(annotation_io.read_json(file)["imageData"])
    except (InputError, LookupError, TypeError, ValueError):
        return None
    suffix = ".jpg" if data.startswith(b"\xff\xd8") else ".png"
    entry = cache.CacheEntry("embedded", file, f"-{get_stem(file)[:40]}{suffix}")
    if data and not (entry.path.is_file() and entry.path.read_bytes() == data):
        entry.write(lambda path: path.write_bytes(data))
    return os.fspath(entry.path) if data else None


def _assign_splits(scan: ScanContext, all_sidecars: list[Sidecar]) -> dict[str, SidecarSplit]:
    """Returns the splits that the directories name. `imageData` replaces an image that its split lacks."""
    completed = []
    for sidecar in all_sidecars:
        splits = {scan.tree.infer_file_split(path) for path in (sidecar.file, sidecar.image or sidecar.file)}
        if not sidecar.image or len(splits - {ALL_SPLIT}) > 1:
            completed.append(sidecar._replace(image=_extract_image(sidecar.file) or sidecar.image))
        else:
            completed.append(sidecar)
    return sidecars.split_by_directory(scan, completed)


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the labelme datasets in the tree."""
    files = {}
    for directory in scan.tree.directories:
        paths = directory.find_files(".json")
        if any(map(_is_labelme_file, paths[:5])):
            # A file named after an image is always included, so that a corrupt one is reported.
            has_image = scan.resolver.has_image
            files[directory] = [path for path in paths if has_image(path[:-5]) or _is_labelme_file(path)]
    return sidecars.build_detection_candidates(scan, "labelme", files, _parse_file, _assign_splits)


def build_paired_candidate(scan: ScanContext, pairs: Sequence[ImageLabelPair]) -> DatasetCandidate:
    """Returns the dataset of `pairs`, whose label files are labelme's. An image without one is not used."""
    return sidecars.build_paired_candidate("labelme", pairs, _parse_file)
