"""The box lists of keras-yolo3 and Roboflow: a line "IMAGE x0,y0,x1,y1,CLASS_INDEX ..." for each image."""

import os
import re
from dataclasses import replace

from keras_resnet.data.formats import annotation_io, sidecars, split_files, yolo_config
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext
from keras_resnet.data.formats.file_tree import get_stem
from keras_resnet.data.formats.yolo_config import YoloConfig
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError

_FIRST_BOX_REGEX = rb"\.[A-Za-z]{3,4}[ \t]+(-?[\d.]+,){4}\d+(\s|$)"
_BOX_START_PATTERN = re.compile(r"\s(?=-?[\d.]+,)")


def is_box_list(file: str) -> bool:
    """Returns whether `file` is a text file with an image name that is followed by a box."""
    return file.lower().endswith(".txt") and annotation_io.has_prefix_match(file, _FIRST_BOX_REGEX, 2**16)


def _parse_box(text: str, location: str, config: YoloConfig) -> GroundTruthBox:
    *corners, index = text.split(",")
    if len(corners) != 4 or not re.fullmatch(r"\d{1,9}", index):
        raise InputError(f"{location} needs each box as x0,y0,x1,y1,CLASS_INDEX, not {text!r}.")
    x0, y0, x1, y1 = box = annotation_io.parse_coordinates(corners, location)
    if x1 < x0 or y1 < y0:
        raise InputError(
            f"{location} has the box {text!r}, but needs x0,y0,x1,y1 with x0 <= x1 and y0 <= y1."
        )
    return GroundTruthBox(config.get_class_name(int(index), location), tuple(box), location)


def _read_split(scan: ScanContext, file: str) -> Manifest:
    directory = sidecars.get_directory(scan, os.path.dirname(file))
    config, samples = yolo_config.ConfigLoader(scan).find_config([directory]), []
    for line_number, line in enumerate(annotation_io.read_text(file, "table").splitlines(), 1):
        if line.strip():
            name, *boxes = _BOX_START_PATTERN.split(line.strip(), maxsplit=1)
            location = f"{file}, line {line_number}"
            objects = [_parse_box(text, location, config) for text in "".join(boxes).split()]
            samples.append(AnnotatedImage(name.strip(), objects, (0, 0)))
    return config.build_manifest(*split_files.resolve_samples(scan, file, samples))


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the box list datasets in the tree."""
    text_files = (file for directory in scan.tree.directories for file in directory.find_files(".txt"))
    files = [file for file in text_files if not scan.resolver.has_image(get_stem(file)) and is_box_list(file)]
    class_files = yolo_config.list_class_files(scan.tree.directories) if files else []
    candidates = split_files.build_candidates(scan, "box_list", files, _read_split)
    return [replace(item, label_files=[*item.label_files, *class_files]) for item in candidates]
