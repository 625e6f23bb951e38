"""Create ML: a JSON list of images with their boxes, in one file for each split or for each image."""

import re
from typing import Any

from keras_resnet.data.formats import annotation_io, box_labels, sidecars, split_files
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext
from keras_resnet.data.formats.file_tree import get_stem
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError

_KEY_PATTERNS = (rb'"annotations?"\s*:\s*\[', rb'"coordinates"\s*:\s*\{', rb'"label"\s*:')


def _is_createml_file(file: str) -> bool:
    prefix = annotation_io.read_file_prefix(file, 2**16)
    return all(re.search(pattern, prefix) for pattern in _KEY_PATTERNS)


def _parse_annotation(entry: dict[str, Any], location: str) -> GroundTruthBox:
    """Parses a box whose x and y are its center, in pixels."""
    values = (entry["coordinates"][key] for key in ("x", "y", "width", "height"))
    box = box_labels.convert_center_box(*annotation_io.parse_coordinates(values, location))
    return GroundTruthBox(annotation_io.parse_class_name(entry["label"]), box, location)


def _parse_file(file: str) -> list[AnnotatedImage]:
    samples = []
    with annotation_io.report_invalid_structure(file, "Create ML JSON"):
        for entry in annotation_io.read_json(file):
            name = str(entry["imagefilename" if "imagefilename" in entry else "image"])
            annotations = enumerate(entry["annotation" if "annotation" in entry else "annotations"], 1)
            objects = [
                _parse_annotation(item, f"{file}, {name}, box {number}") for number, item in annotations
            ]
            samples.append(AnnotatedImage(name, objects, (0, 0)))
    return samples


def _parse_sidecar(file: str) -> AnnotatedImage:
    samples = _parse_file(file)
    if len(samples) != 1:
        raise InputError(f"{file} is named after one image, but describes {len(samples)}. Rename it.")
    return samples[0]


def _read_split(scan: ScanContext, file: str) -> Manifest:
    return box_labels.build_detection_manifest(*split_files.resolve_samples(scan, file, _parse_file(file)))


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the Create ML datasets in the tree."""
    files, sidecar_files = [], {}
    for directory in scan.tree.directories:
        paths = [path for path in directory.find_files(".json") if scan.resolver.has_image(get_stem(path))]
        if any(map(_is_createml_file, paths[:5])):
            sidecar_files[directory] = paths
        else:
            files += list(filter(_is_createml_file, split_files.list_json_files(scan, directory)))
    return [
        *split_files.build_candidates(scan, "createml", files, _read_split),
        *sidecars.build_detection_candidates(scan, "createml", sidecar_files, _parse_sidecar),
    ]
