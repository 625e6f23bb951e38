"""Splits from lists of image names, such as train.txt and val.txt, for a dataset of any format that has none."""

import collections
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from keras_resnet.data.formats import annotation_io
from keras_resnet.data.formats.candidates import (
    DatasetCandidate,
    ScanContext,
    make_lazy_reader,
    select_listed_subset,
)
from keras_resnet.data.formats.file_tree import get_stem
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, get_non_split_words
from keras_resnet.utils.errors import InputError, format_truncated

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
# A directory with more lists has some for each class, so only those that are named just by a split are read.
_MAX_LIST_COUNT = 30


def _find_list_groups(scan: ScanContext) -> list[dict[str, str]]:
    """Returns each set of lists that differ only in their split's name, as a mapping from splits to files."""
    groups: dict[object, dict[str, str]] = collections.defaultdict(dict)
    for directory in scan.tree.directories:
        # train.txt sorts before trainval.txt, which is the training list only if it is alone.
        stems = {file: get_stem(file).lower() for file in directory.find_files(*_LIST_SUFFIXES)}
        stems = {file: stem.replace("trainval", "train") for file, stem in stems.items()}
        splits = {file: split for file, stem in stems.items() if (split := find_split_in_name(stem))}
        for file, split in splits.items():
            words = get_non_split_words(stems[file])
            if not (words and len(splits) > _MAX_LIST_COUNT) and not scan.resolver.has_image(get_stem(file)):
                groups[directory, words].setdefault(split, file)
    return list(groups.values())


def _read_list(scan: ScanContext, file: str) -> list[str | None]:
    """Returns the image that each line names, as a whole or in its first cell, or None."""
    try:
        lines = [line for line in annotation_io.read_lines(file, "table") if not line.startswith("#")]
    except InputError:
        return []
    first_cells = (line.replace(",", " ").replace(";", " ").split()[:1] or [""] for line in lines)
    pairs = zip(lines, first_cells, strict=True)
    names = [line if scan.resolver.has_image(line) else cell.strip('"') for line, [cell] in pairs]
    return scan.resolver.resolve_paths(names, scan.tree.to_parts(file))[0]


def _assign_splits(
    scan: ScanContext, files: dict[str, str], images: set[str]
) -> tuple[float, dict[str, str]]:
    """Returns the intersection over union of the listed images and `images`, and the split of each one."""
    split_by_image, unknown_count = {}, 0
    # The last list of an image wins: a training image is never scored, but trainval.txt includes val.txt.
    has_trainval = "trainval" in get_stem(files.get("train", "")).lower()
    for split in ("test", "train", "validation") if has_trainval else ("test", "validation", "train"):
        for path in _read_list(scan, files[split]) if split in files else ():
            if path in images:
                split_by_image[path] = split
            else:
                unknown_count += 1
    if len(split_by_image) <= unknown_count:  # The lists are for other data.
        return 0.0, {}
    overlap = len(split_by_image) / (len(images) + unknown_count)
    if "train" not in files:
        return overlap, dict.fromkeys(images, "train") | split_by_image
    return overlap, split_by_image


def _read_split(read_all: Callable[[], Manifest], split_by_image: dict[str, str], split: str) -> Manifest:
    manifest = read_all()
    is_in_split = np.array([split_by_image.get(path) == split for path in manifest.paths], bool)
    subset = select_listed_subset(manifest, is_in_split)
    return subset if split == "train" else replace(subset, missing={}, left_out={}, notes=())


def apply_split_lists(scan: ScanContext, candidate: DatasetCandidate) -> DatasetCandidate:
    """Returns `candidate` with the splits of the lists that best match its images, if it has no splits itself."""
    if scan.file or list(candidate.splits) != [ALL_SPLIT]:
        return candidate
    images, label_files = set(candidate.images), {*candidate.sources, *candidate.label_files}
    results = []
    for files in _find_list_groups(scan):
        overlap, split_by_image = _assign_splits(scan, files, images)
        splits = set(split_by_image.values())
        if "train" in splits and len(splits) > 1:
            results.append((overlap, split_by_image, list(files.values())))
    if not results:
        return candidate
    overlap, split_by_image, list_files = max(results, key=lambda result: result[0])
    best_files = [file for other, _, files in results if other == overlap for file in files]
    listing = format_truncated(map(scan.tree.to_relative_path, best_files))
    if any(other == overlap and assignment != split_by_image for other, assignment, _ in results):
        note = (
            f"The lists {listing} divide the images in several ways, so none is used. Keep one set to use it."
        )
        return replace(candidate, notes=[*candidate.notes, note], label_files=[*label_files, *best_files])
    split_names = [
        split for split in ("train", "validation", "test") if split in set(split_by_image.values())
    ]
    read_all = candidate.splits[ALL_SPLIT]
    return replace(
        candidate,
        images=[path for path in candidate.images if path in split_by_image],
        splits={name: make_lazy_reader(_read_split, read_all, split_by_image, name) for name in split_names},
        label_files=[*label_files, *best_files],
        notes=[
            *candidate.notes,
            f"The splits are those of {format_truncated(map(scan.tree.to_relative_path, list_files))}.",
        ],
    )
