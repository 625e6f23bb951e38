"""Shared logic of the formats with one annotation file (a sidecar) per image: VOC, YOLO, labelme and masks."""

import collections
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_resnet.data.formats import box_labels, file_tree
from keras_resnet.data.formats.box_labels import AnnotatedImage
from keras_resnet.data.formats.candidates import (
    DatasetCandidate,
    ImageLabelPair,
    ScanContext,
    make_lazy_reader,
)
from keras_resnet.data.formats.file_tree import ANNOTATION_WORDS, DirectoryNode, get_stem
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, get_non_split_words, get_split_parent
from keras_resnet.utils.errors import InputError

MISSING_IMAGE_MESSAGE = "its image is missing"

FilesByDirectory = dict[DirectoryNode, list[str]]
# Parses one annotation file. The result's `path` is the image name that the file declares.
SidecarParser = Callable[[str], AnnotatedImage]


class Sidecar(NamedTuple):
    """An annotation file, its directory, and the path of its image (None if that is missing)."""

    file: str
    directory: DirectoryNode
    image: str | None


class SidecarSplit(NamedTuple):
    """The sidecars of one split, and the reason for each listed sample that has none."""

    sidecars: list[Sidecar]
    missing: dict[str, str]


@functools.lru_cache(maxsize=1)
def _index_directories(tree: file_tree.DirectoryTree) -> dict[str, DirectoryNode]:
    return {node.path: node for node in tree.directories}


def get_directory(scan: ScanContext, path: str) -> DirectoryNode:
    """Returns the node of the directory at `path`, which must be in the tree."""
    return _index_directories(scan.tree)[path]


def _get_image_name(scan: ScanContext, file: str, parse: SidecarParser | None) -> str:
    """Returns the file's stem if an image has it, because renaming files leaves the declared name outdated."""
    if parse is None or scan.resolver.has_image(get_stem(file)):
        return get_stem(file)
    try:
        return parse(file).path
    except InputError:
        return ""


def match_images(
    scan: ScanContext, files: FilesByDirectory, parse: SidecarParser | None = None
) -> tuple[list[Sidecar], str]:
    """Returns a sidecar for each of `files`, and the first error about an ambiguous image name (otherwise "").

    With `parse`, a file whose stem matches no image is matched by the image name that it declares.
    """
    sidecars, first_error = [], ""
    for directory, paths in files.items():
        names = [_get_image_name(scan, file, parse) for file in paths]
        images, error = scan.resolver.resolve_paths(names, directory.parts)
        sidecars += [Sidecar(file, directory, image) for file, image in zip(paths, images, strict=True)]
        first_error = first_error or error
    return sidecars, first_error


def _make_dataset_key(parts: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the dataset root of an annotation directory, and the words that name its set of annotations."""
    root = get_split_parent(parts)
    words: tuple[str, ...] = ()
    indices = [index for index, part in enumerate(parts) if file_tree.has_any_word(part, ANNOTATION_WORDS)]
    if indices:
        root, words = root[: indices[-1]], get_non_split_words(parts[indices[-1]])
        if find_split_in_name(parts[indices[-1]]):  # "train2019_labels" belongs with "val_labels".
            words = tuple(word for word in words if word in ANNOTATION_WORDS)
    elif root and root == parts:  # With annotations beside the images, sibling directories are one dataset.
        has_role_name = file_tree.has_only_words(root[-1], file_tree.IMAGE_WORDS | file_tree.VARIANT_WORDS)
        root = root[:-2] if has_role_name else root[:-1]
    # VOC2007 and VOC2012 are trained on together.
    return tuple(part for part in root if not re.fullmatch(r"voc\d+", part.lower())), words


def group_by_dataset[T](by_directory: dict[DirectoryNode, T]) -> list[dict[DirectoryNode, T]]:
    """Partitions a mapping from annotation directories into one mapping per dataset, dropping empty values."""
    groups: dict[object, dict[DirectoryNode, T]] = collections.defaultdict(dict)
    for directory, value in by_directory.items():
        if value:
            groups[_make_dataset_key(directory.parts)][directory] = value
    return list(groups.values())


def group_by_split[T](pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Groups (split, item) pairs by split. Items of `ALL_SPLIT` are dropped if there is a training split."""
    splits = collections.defaultdict(list)
    for split, item in pairs:
        splits[split].append(item)
    return {split: items for split, items in splits.items() if split != ALL_SPLIT or "train" not in splits}


def split_by_directory(scan: ScanContext, sidecars: list[Sidecar]) -> dict[str, SidecarSplit]:
    """Groups sidecars by the split that the annotation's path names, or else by that of the image's path."""
    pairs = []
    for sidecar in sidecars:
        paths = [
            path for path in (sidecar.file, sidecar.image) if path and path.startswith(scan.tree.root.path)
        ]
        pairs.append((scan.tree.infer_file_split(*paths), sidecar))
    return {split: SidecarSplit(items, {}) for split, items in group_by_split(pairs).items()}


def _drop_placeholders(samples: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Returns `samples` without the objects that have no box, with which some tools mark an image as empty.

    Raises:
        InputError: Unless all of them have one name, which no box has, and other objects have boxes.
    """
    placeholders = {item.name: item for sample in samples for item in sample.objects if not item.box}
    if not placeholders:
        return samples
    class_names = {item.name for sample in samples for item in sample.objects if item.box}
    if len(placeholders) > 1 or not class_names or class_names & placeholders.keys():
        name = max(placeholders, key=lambda name: name in class_names)
        raise InputError(f"{placeholders[name].location} needs a <name> and one <bndbox>.")
    return [replace(sample, objects=[item for item in sample.objects if item.box]) for sample in samples]


def _read_split(split: SidecarSplit, parse: SidecarParser) -> Manifest:
    samples, missing = [], dict(split.missing)
    for sidecar in split.sidecars:
        sample = parse(sidecar.file)
        if sidecar.image:
            samples.append(replace(sample, path=sidecar.image))
        else:
            missing[sidecar.file] = MISSING_IMAGE_MESSAGE
    return box_labels.build_detection_manifest(_drop_placeholders(samples), missing)


def build_detection_candidates(
    scan: ScanContext,
    format_name: str,
    files: FilesByDirectory,
    parse: SidecarParser,
    assign_splits: Callable[[ScanContext, list[Sidecar]], dict[str, SidecarSplit]] = split_by_directory,
) -> list[DatasetCandidate]:
    """Returns a detection candidate for each dataset among the annotation `files`, which `parse` can read."""
    candidates = []
    for group in group_by_dataset(files):
        sidecars, error = match_images(scan, group, parse)
        splits = assign_splits(scan, sidecars)
        images = [sidecar.image for split in splits.values() for sidecar in split.sidecars if sidecar.image]
        sources = [directory.path for directory in group]
        readers = {name: make_lazy_reader(_read_split, split, parse) for name, split in splits.items()}
        label_files = [sidecar.file for sidecar in sidecars]
        candidates.append(
            DatasetCandidate(format_name, "detection", images, sources, readers, label_files, error=error)
        )
    return candidates


def list_label_directories(pairs: Sequence[ImageLabelPair]) -> list[str]:
    """Returns the distinct directories of the label files in `pairs`."""
    return list(dict.fromkeys(os.path.dirname(file) for pair in pairs for file in pair.label_files))


def _read_pairs(pairs: list[ImageLabelPair], parse: SidecarParser) -> Manifest:
    samples = []
    for pair in pairs:
        parts = [parse(file) for file in pair.label_files]
        objects = [annotation for part in parts for annotation in part.objects]
        regions = [region for part in parts for region in part.regions]
        samples.append(replace(parts[0], path=pair.image, objects=objects, regions=regions))
    return box_labels.build_detection_manifest(_drop_placeholders(samples), {})


def build_paired_candidate(
    format_name: str, pairs: Sequence[ImageLabelPair], parse: SidecarParser
) -> DatasetCandidate:
    """Returns the detection candidate of the `pairs` that have label files, which `parse` can read."""
    splits = group_by_split((pair.split, pair) for pair in pairs if pair.label_files)
    images = [pair.image for split_pairs in splits.values() for pair in split_pairs]
    readers = {
        name: make_lazy_reader(_read_pairs, split_pairs, parse) for name, split_pairs in splits.items()
    }
    label_files = [file for pair in pairs for file in pair.label_files]
    return DatasetCandidate(
        format_name, "detection", images, list_label_directories(pairs), readers, label_files
    )
