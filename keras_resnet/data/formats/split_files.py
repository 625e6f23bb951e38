"""Shared logic of the box formats with one annotation file per split, such as COCO and VIA."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from keras_resnet.data import split_names
from keras_resnet.data.formats.box_labels import AnnotatedImage
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext, make_lazy_reader
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError, format_truncated

# A directory with more JSON files has one per image, so only files with conventional names are sniffed.
_MAX_JSON_FILES = 30
_CONVENTIONAL_NAME_PATTERN = re.compile("coco|annotations|^instances|^person_keypoints|^via_")

type SplitReader = Callable[[ScanContext, str], Manifest]


def list_json_files(scan: ScanContext, directory: DirectoryNode) -> list[str]:
    """Returns the JSON files in `directory` that may annotate a split."""
    files = directory.find_files(".json")
    if scan.file:
        return [file for file in files if file == scan.file]
    if len(files) <= _MAX_JSON_FILES:
        return files
    return [
        file
        for file in files
        if _CONVENTIONAL_NAME_PATTERN.search(os.path.basename(file).lower())
        or split_names.parse_split_name(get_stem(file))
    ]


def resolve_samples(
    scan: ScanContext, file: str, samples: Sequence[AnnotatedImage]
) -> tuple[list[AnnotatedImage], dict[str, str]]:
    """Returns the `samples` of `file` with the paths of their images, and the reason for each without an image."""
    image_names = [sample.path for sample in samples]
    paths, ambiguity_error = scan.resolver.resolve_paths(image_names, scan.tree.to_parts(file))
    if ambiguity_error:
        raise InputError(f"In {file}, {ambiguity_error}")
    resolved_samples, missing = [], {}
    for sample, path in zip(samples, paths, strict=True):
        if path:
            resolved_samples.append(replace(sample, path=path))
        else:
            missing[f"{file}: {sample.path}"] = "the image is missing"
    if not resolved_samples:
        scan.tree.problems.append(
            f"{file} is not read, because its images are not inside {scan.tree.root.path}: "
            f"{format_truncated(image_names, 3)}. Set --data to a directory that also contains them."
        )
    return resolved_samples, missing


def _build_candidate(
    scan: ScanContext, format_name: str, file_by_split: dict[str, str], read: SplitReader
) -> DatasetCandidate:
    splits, errors = {}, []
    images: list[str] = []
    for split, file in file_by_split.items():
        read_split = make_lazy_reader(read, scan, file)
        try:
            if not read_split().paths:  # Downloads often include annotations for absent splits.
                continue
            images += read_split().paths
        except InputError as error:  # Raised again if this split is used.
            errors.append(str(error))
        splits[split] = read_split
    sources = list(file_by_split.values())
    if errors and not images:  # The labeled images are unknown, so the candidate covers all of them.
        images = scan.tree.root.list_all_images()
        return DatasetCandidate(format_name, "detection", images, sources, {}, sources, error=errors[0])
    return DatasetCandidate(format_name, "detection", images, sources, splits, sources)


def build_candidates(
    scan: ScanContext, format_name: str, files: Sequence[str], read: SplitReader
) -> list[DatasetCandidate]:
    """Returns a detection candidate for each dataset among the annotation `files`, which `read` can read."""
    # An empty file with the name of another split's is a failed export, and must not drop its split in silence.
    names = set(map(os.path.basename, files))
    directories = scan.tree.directories if files else []
    namesakes = (file for node in directories for file in node.other_files if os.path.basename(file) in names)
    files = [*files, *(file for file in namesakes if file.endswith(".json") and not os.path.getsize(file))]
    by_parts = {scan.tree.to_parts(file): file for file in files if scan.file in (None, file)}
    return [
        _build_candidate(scan, format_name, group, read)
        for group in split_names.group_into_datasets(by_parts)
    ]
