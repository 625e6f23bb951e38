"""COCO JSON: one file of images, categories and annotations for each split."""

import array
import collections
import math
import os
import re
from dataclasses import replace
from typing import Any

from keras_resnet.data.formats import annotation_io, box_labels, outlines, split_files
from keras_resnet.data.formats.annotation_io import parse_class_name, parse_coordinate, parse_coordinates
from keras_resnet.data.formats.box_labels import AnnotatedImage, Box, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryNode
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError

# The official downloads have these files beside the instances files.
_OTHER_TASK_PREFIXES = ("captions", "person_keypoints", "image_info", "stuff", "panoptic")


def _is_instances_file(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith(_OTHER_TASK_PREFIXES):
        return False
    if name.startswith("instances"):
        return True
    prefix = annotation_io.read_file_prefix(path, 2**20)
    key_patterns = (rb'"(file_name|bbox|segmentation)"\s*:', rb'"(images|annotations)"\s*:')
    return all(re.search(pattern, prefix) for pattern in key_patterns)


def _parse_id(value: Any) -> Any:
    """Returns an integral float as an int, because tables exported as JSON write the id 7 as 7.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_polygon(values: Any, location: str) -> outlines.Polygon:
    """Returns a polygon as an array, which takes a quarter of the memory of a list. Polygons are most of a file."""
    if not isinstance(values, list) or len(values) % 2:
        raise InputError(f"{location} needs each polygon as a list of x, y, x, y and so on.")
    try:
        if math.isfinite(sum(values)):
            return array.array("d", values)
    except TypeError:
        pass
    return array.array("d", parse_coordinates(values, location))


def _parse_segmentation(segmentation: Any, location: str) -> Any:
    """Returns a compressed RLE, a list of polygons, or None. A flat list of coordinates is one polygon."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return outlines.compress_rle(segmentation, location)
    is_nested = isinstance(segmentation, list) and isinstance(segmentation[0], list)
    return [_parse_polygon(values, location) for values in (segmentation if is_nested else [segmentation])]


def _parse_box(bbox: Any, segmentation: Any, location: str) -> Box:
    if not bbox and isinstance(segmentation, dict):
        return outlines.compute_rle_box(segmentation)
    if not bbox and segmentation and any(segmentation):
        return box_labels.compute_bounding_box([value for polygon in segmentation for value in polygon])
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(f"{location} needs a bbox of [x, y, width, height], or a segmentation.")
    return box_labels.convert_coco_box(*parse_coordinates(bbox, location))


def _parse_geometry(entry: dict[str, Any], location: str, task: str | None) -> tuple[Box, Any]:
    """Returns an annotation's box and its segmentation."""
    try:
        segmentation = _parse_segmentation(entry.get("segmentation"), location)
    except InputError:
        if task == "segmentation" or not entry.get("bbox"):
            raise
        segmentation = None  # Detection needs only the box.
    box = _parse_box(entry.get("bbox"), segmentation, location)
    attributes = entry.get("attributes")
    # CVAT writes a rotated box as the box before the rotation, and an angle.
    if not segmentation and isinstance(attributes, dict) and attributes.get("rotation"):
        polygon = outlines.rotate_box(box, parse_coordinate(attributes["rotation"], location))
        return box_labels.compute_bounding_box(polygon), [polygon]
    return box, segmentation


def _parse_annotation(entry: Any, categories: dict[str, str], file: str, task: str | None) -> GroundTruthBox:
    location, category_id = f"{file}, annotation {entry.get('id')}", _parse_id(entry.get("category_id"))
    if category_id is None and len(categories) == 1:
        [category_id] = categories
    if str(category_id) not in categories:
        raise InputError(f"{location} has category_id {category_id!r}, which is not in its categories.")
    is_crowd = str(entry.get("iscrowd")).lower() in ("1", "1.0", "true")
    area = parse_coordinate(entry["area"], location) if entry.get("area") else None
    box, segmentation = _parse_geometry(entry, location, task)
    name = categories[str(category_id)]
    return GroundTruthBox(name, box, location, crowd=is_crowd, area=area, segmentation=segmentation)


def _parse_file(file: str, task: str | None) -> tuple[list[AnnotatedImage], dict[str, str], list[str]]:
    """Returns the samples with unresolved paths, the class names by id, and the locations of orphan annotations."""
    content = annotation_io.read_json(file)
    samples, by_image_id = [], collections.defaultdict(list)
    with annotation_io.report_invalid_structure(file, "COCO JSON"):
        entries = sorted(content["categories"], key=lambda entry: int(entry["id"]))
        categories = {str(int(entry["id"])): parse_class_name(entry["name"]) for entry in entries}
        for entry in content["annotations"]:
            annotation = _parse_annotation(entry, categories, file, task)
            by_image_id[str(_parse_id(entry["image_id"]))].append(annotation)
        for image in content["images"]:
            image_id, file_name = _parse_id(image["id"]), str(_parse_id(image["file_name"]))
            height, width = (int(float(image.get(key) or 0)) for key in ("height", "width"))
            samples.append(
                AnnotatedImage(file_name, by_image_id.pop(str(image_id), []), (height, width), image_id)
            )
    if len({str(sample.id) for sample in samples}) != len(samples) or len(categories) != len(entries):
        raise InputError(f"{file} uses an image id or a category id twice.")
    return samples, categories, [orphan.location for orphans in by_image_id.values() for orphan in orphans]


def _read_split(scan: ScanContext, file: str) -> Manifest:
    samples, categories, orphan_locations = _parse_file(file, scan.options.task)
    samples, missing = split_files.resolve_samples(scan, file, samples)
    missing |= dict.fromkeys(orphan_locations, "its image_id is not among the images")
    category_ids = {name: int(category_id) for category_id, name in reversed(categories.items())}
    manifest = box_labels.build_detection_manifest(samples, missing, list(dict.fromkeys(categories.values())))
    return replace(manifest, category_ids=category_ids, has_declared_classes=True)


def _list_annotation_files(scan: ScanContext, directory: DirectoryNode) -> list[str]:
    """Returns the instances files in `directory`, or else its keypoints files, which also have boxes."""
    files = split_files.list_json_files(scan, directory)
    keypoints_files = [file for file in files if os.path.basename(file).startswith("person_keypoints")]
    instances_files = list(filter(_is_instances_file, files))
    return list(filter(scan.is_requested, keypoints_files)) or instances_files or keypoints_files


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the COCO datasets in the tree."""
    files = [file for directory in scan.tree.directories for file in _list_annotation_files(scan, directory)]
    json_files = (file for directory in scan.tree.directories for file in directory.find_files(".json"))
    other_files = [file for file in json_files if os.path.basename(file).startswith(_OTHER_TASK_PREFIXES)]
    candidates = split_files.build_candidates(scan, "coco", files, _read_split)
    return [replace(item, label_files=[*item.label_files, *other_files]) for item in candidates]
