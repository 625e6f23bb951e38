"""Pascal VOC: one XML file for each image, beside it or in an annotation directory."""

import os
import re
from collections.abc import Sequence
from typing import Any

from keras_resnet.data.class_matching import normalize_name
from keras_resnet.data.formats import annotation_io, box_labels, outlines, sidecars
from keras_resnet.data.formats.box_labels import AnnotatedImage, Box, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ImageLabelPair, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem
from keras_resnet.data.formats.sidecars import Sidecar, SidecarSplit
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, parse_split_name, split_words
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError


def _get_text(element: Any, xpath: str) -> str:
    return (element.findtext(xpath) or "").strip()


def _parse_file(path: str) -> AnnotatedImage:
    root = annotation_io.read_xml(path)
    if root.tag != "annotation":
        raise InputError(f"{path} is not a VOC annotation: its root is <{root.tag}>.")
    objects = [
        _parse_object(element, f"{path}, object {number}")
        for number, element in enumerate(root.iter("object"), 1)
        if _get_text(element, "deleted") != "1"
    ]
    size_texts = (_get_text(root, f"size/{tag}").partition(".")[0] for tag in ("height", "width"))
    height, width = (int(text) if text.isdecimal() and len(text) < 10 else 0 for text in size_texts)
    return AnnotatedImage(_get_text(root, "filename"), objects, (height, width))


def _parse_values(element: Any, tags: Sequence[str], location: str) -> list[float]:
    return [annotation_io.parse_coordinate(element.findtext(tag), f"{location}, <{tag}>") for tag in tags]


def _parse_box(element: Any, location: str) -> Box:
    x0, y0, x1, y1 = _parse_values(element, ("xmin", "ymin", "xmax", "ymax"), location)
    # VOC coordinates are 1-based and inclusive. Equal coordinates are an accidental click, and get no area.
    return min(x0, x1) - (x0 != x1), min(y0, y1) - (y0 != y1), max(x0, x1), max(y0, y1)


def _parse_polygon(element: Any, location: str) -> list[float]:
    """Returns the vertices of an object's <polygon>, as <x1>, <y1>, <x2>, ... or as points of <x> and <y>."""
    values = [item for item in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", item.tag)]
    if "".join(item.tag[0] for item in values) != "xy" * (len(values) // 2):
        raise InputError(f"{location} needs a <polygon> in which x and y alternate.")
    return annotation_io.parse_coordinates((item.text for item in values), location)


def _parse_geometry(element: Any, location: str) -> tuple[Box, list[float]]:
    """Returns an object's box and its polygon. Either is empty if the object has none."""
    if (rotated_box := element.find("robndbox")) is not None:  # roLabelImg's angle is in radians.
        polygon = outlines.make_rotated_rectangle(
            *_parse_values(rotated_box, ("cx", "cy", "w", "h", "angle"), location)
        )
        return box_labels.compute_bounding_box(polygon), polygon
    polygon = _parse_polygon(element, location)
    if (box_element := element.find("bndbox")) is None:
        if polygon:
            return box_labels.compute_bounding_box(polygon), polygon
        if any(len(child) for child in element):
            raise InputError(f"{location} needs a <name> and one <bndbox>.")
        return (), []
    box = _parse_box(box_element, location)
    for angle in element.xpath("(. | bndbox)/*[self::angle or self::rotation]/text()"):
        if angle.strip() and annotation_io.parse_coordinate(angle, location):
            raise InputError(
                f"{location} has the angle {angle}, whose unit is unknown. Write it as a <robndbox>."
            )
    cvat_angle = _get_text(element, "attributes/attribute[name='rotation']/value")
    if degrees := annotation_io.parse_coordinate(cvat_angle or 0, location):
        polygon = outlines.rotate_box(box, degrees)
        return box_labels.compute_bounding_box(polygon), polygon
    return box, polygon


def _parse_object(element: Any, location: str) -> GroundTruthBox:
    """Parses an <object> element, ignoring the boxes of its <part> children."""
    name = normalize_name(_get_text(element, "name"))
    box, polygon = _parse_geometry(element, location)
    if (box and not name) or len(element.findall("bndbox")) > 1:
        raise InputError(f"{location} needs a <name> and one <bndbox>.")
    is_difficult = _get_text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    segmentation = [polygon] if polygon else None
    return GroundTruthBox(name, box, f"{location} ({name})", is_difficult, segmentation=segmentation)


def _find_voc_root(directory: DirectoryNode) -> DirectoryNode | None:
    """Returns the nearest ancestor with ImageSets, unless it is a split directory, which overrides the lists."""
    root = next((node for node in directory.walk_to_root() if node.find_child("imagesets")), None)
    return None if root and root.parts and find_split_in_name(root.name) else root


def _read_image_ids(root: DirectoryNode, set_name: str) -> list[str]:
    """Returns the distinct ids in the ImageSets list for `set_name`, which is a split or "trainval"."""
    image_sets = root.find_child("imagesets")
    paths = (image_sets.find_child("main") or image_sets).find_files(".txt") if image_sets else []
    files = {parse_split_name(get_stem(path)) or "".join(split_words(get_stem(path))): path for path in paths}
    lines = map(normalize_name, annotation_io.read_lines(files[set_name]) if set_name in files else [])
    image_ids = (line.rpartition(".")[0] if file_listing.has_image_suffix(line) else line for line in lines)
    return list(dict.fromkeys(image_ids))


def _read_image_set(by_root_and_id: dict[DirectoryNode, dict[str, Sidecar]], set_name: str) -> SidecarSplit:
    split = SidecarSplit([], {})
    for root, by_id in by_root_and_id.items():
        image_ids = _read_image_ids(root, set_name)
        if by_id.keys().isdisjoint(image_ids):
            continue
        for image_id in image_ids:
            if image_id in by_id:
                split.sidecars.append(by_id[image_id])
            else:
                split.missing[f"{root.path}: {image_id}"] = "listed in ImageSets, but it has no annotation"
    return split


def _assign_splits(scan: ScanContext, all_sidecars: list[Sidecar]) -> dict[str, SidecarSplit]:
    """Returns the splits that ImageSets lists, or else those that the directories name.

    If the test set is annotated, the splits are trainval and test, as in the literature; otherwise train and val.
    """
    all_sidecars = sorted(all_sidecars, key=lambda sidecar: sidecar.file.split(os.sep))
    roots = {node: _find_voc_root(node) for node in {sidecar.directory for sidecar in all_sidecars}}
    by_root_and_id: dict[DirectoryNode, dict[str, Sidecar]] = {}
    for sidecar in all_sidecars:
        if root := roots[sidecar.directory]:
            image_id = "/".join((*sidecar.directory.parts[len(root.parts) + 1 :], get_stem(sidecar.file)))
            by_root_and_id.setdefault(root, {})[normalize_name(image_id)] = sidecar
    set_names = ("train", "validation", "trainval", "test")
    train, validation, trainval, test = (_read_image_set(by_root_and_id, name) for name in set_names)
    if test.sidecars:
        combined = SidecarSplit(train.sidecars + validation.sidecars, train.missing | validation.missing)
        splits = {"train": trainval if trainval.sidecars else combined, "test": test}
    else:
        splits = {"train": train, "validation": validation} if train.sidecars else {ALL_SPLIT: trainval}
    splits = {name: split for name, split in splits.items() if split.sidecars}
    return splits or sidecars.split_by_directory(scan, all_sidecars)


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the VOC datasets in the tree."""
    files = {}
    for directory in scan.tree.directories:
        paths = directory.find_files(".xml")
        if any(annotation_io.has_prefix_match(path, rb"(?i)<(\w+:)?annotation[\s>/]") for path in paths[:5]):
            files[directory] = paths
    return sidecars.build_detection_candidates(scan, "voc", files, _parse_file, _assign_splits)


def build_paired_candidate(scan: ScanContext, pairs: Sequence[ImageLabelPair]) -> DatasetCandidate:
    """Returns the dataset of `pairs`, whose label files are VOC's. An image without one is not used."""
    return sidecars.build_paired_candidate("voc", pairs, _parse_file)
