"""The checks that every dataset passes after its format has read it. Each returns its evidence as sentences."""

import collections
import contextlib
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_resnet.data.formats import annotation_io, file_tree
from keras_resnet.data.formats.candidate_selection import CandidateSelection
from keras_resnet.data.formats.candidates import DatasetCandidate
from keras_resnet.data.formats.file_tree import DirectoryTree, get_stem
from keras_resnet.data.formats.mask_labels import SegmentationMask
from keras_resnet.data.formats.mask_sniffing import is_mask_like
from keras_resnet.data.formats.pattern_datasets import PATTERN_FORMAT
from keras_resnet.data.formats.pattern_inference import PairingSearch, PatternProposal
from keras_resnet.data.formats.split_statistics import compute_class_stats
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name
from keras_resnet.image import file_listing, pillow_io
from keras_resnet.utils.errors import InputError, format_truncated

_TEXT_SUFFIXES = (".json", ".jsonl", ".geojson", ".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml")
_ANNOTATION_SUFFIXES = (
    *_TEXT_SUFFIXES,
    ".mat",
    ".npy",
    ".npz",
    ".h5",
    ".pkl",
    ".pts",
    ".roi",
    ".nii",
    ".shp",
)
# Files that concern a smaller fraction of a dataset's images are samples or illustrations.
_MIN_IMAGE_FRACTION = 0.2
_SNIFFED_IMAGE_COUNT = 12
_SNIFFED_TEXT_FILE_COUNT = 20
_SNIFFED_BYTE_COUNT = 2**18
# About this many image names fit in the sniffed bytes of a verbose annotation file.
_MAX_REQUIRED_NAME_COUNT = 20
_NAME_TOKEN_PATTERN = re.compile(r"""[^\s"',;<>|/\\:\[\]]+""")


def _sample_paths(paths: Sequence[str], max_count: int) -> list[str]:
    """Returns a deterministic random sample of at most `max_count` of `paths`."""
    return random.Random(0).sample(paths, min(len(paths), max_count))


def _has_mask_word(tree: DirectoryTree, path: str) -> bool:
    return file_tree.has_any_word(path[len(tree.root.path) :], file_tree.MASK_WORDS)


def _list_unread_files(selection: CandidateSelection, candidate: DatasetCandidate) -> list[str]:
    """Returns the files that no valid candidate reads, except for documentation and model outputs."""
    tree = selection.scan.tree
    valid_candidates = [candidate, *(item for item in selection.candidates if not item.error)]
    read_files = set(candidate.images).union(
        *([*item.sources, *item.label_files] for item in valid_candidates)
    )
    dataset_parts = set(tree.to_parts(candidate.images[0]))
    return [
        path
        for directory in tree.directories
        if not any(map(file_tree.is_auxiliary_name, set(directory.parts) - dataset_parts))
        for path in directory.images + directory.other_files
        if path not in read_files
    ]


def _list_stem_variants(path: str) -> tuple[str, str, str]:
    """Returns the lowercase stem of `path`, and the same without its last and without its first word."""
    stem = get_stem(path).lower()
    return stem, re.sub(r"[-_.][a-z]+$", "", stem), re.sub(r"^[a-z]+[-_.]", "", stem)


def describe_sidecars(tree: DirectoryTree, images: Sequence[str], files: list[str]) -> Iterator[str]:
    """Yields evidence of an annotation file for each image, whose names differ by at most a word each."""
    files = [file for file in files if file.lower().endswith(_ANNOTATION_SUFFIXES)]
    if len(files) <= _MIN_IMAGE_FRACTION * len(images):
        return
    stems = {stem for path in images for stem in _list_stem_variants(path)}
    sidecars = collections.defaultdict(list)
    for file in files:
        if not stems.isdisjoint(_list_stem_variants(file)):
            suffix = os.path.splitext(file)[1].lower()
            sidecars[suffix].append(tree.to_relative_path(file))
    for suffix, names in sidecars.items():
        if len(names) > max(1, _MIN_IMAGE_FRACTION * len(images)):
            listing = format_truncated(names, 2)
            yield f"{len(names)} {suffix} files are named after the images and are not read: {listing}."


def _describe_listings(tree: DirectoryTree, images: Sequence[str], files: list[str]) -> Iterator[str]:
    """Yields evidence of a text file that names many of the images and says more about them."""
    files = [file for file in files if file.lower().endswith(_TEXT_SUFFIXES)]
    files = [file for file in files if not file_tree.is_auxiliary_name(get_stem(file))]
    if not files:
        return
    names = {os.path.basename(path) for path in images}
    names |= {stem for stem in map(get_stem, images) if not stem.isdecimal()}
    min_count = min(_MAX_REQUIRED_NAME_COUNT, max(2, _MIN_IMAGE_FRACTION * len(images)))
    for file in sorted(files, key=os.path.getsize, reverse=True)[:_SNIFFED_TEXT_FILE_COUNT]:
        text = annotation_io.read_file_prefix(file, _SNIFFED_BYTE_COUNT).decode(errors="replace")
        is_name_list = all(os.path.basename(line.strip()) in names for line in text.splitlines()[:10])
        if not is_name_list and len(names.intersection(_NAME_TOKEN_PATTERN.findall(text))) >= min_count:
            yield f"{tree.to_relative_path(file)} names the images and is not read, but may hold their labels."


def _find_mask_pairings(
    tree: DirectoryTree, images: Sequence[str], files: Sequence[str]
) -> list[PatternProposal]:
    """Returns the ways in which some of `files` are masks of a large part of `images`."""
    sample = _sample_paths(files, _SNIFFED_IMAGE_COUNT)
    if len(files) < _MIN_IMAGE_FRACTION * len(images) or not any(map(is_mask_like, sample)):
        return []
    image_set, file_set = set(images), set(files)
    proposals = []
    for proposal in PairingSearch(DirectoryTree(tree.root.path)).find_proposals(files):
        pairs = proposal.labels_by_image.items()
        masks = [mask for image, labels in pairs if image in image_set for mask in labels if mask in file_set]
        if len(masks) > _MIN_IMAGE_FRACTION * len(images):
            proposals.append(proposal)
    return proposals


def describe_unread_labels(selection: CandidateSelection) -> list[str]:
    """Returns evidence of masks or annotation files for the only match's images that no format has read."""
    [candidate] = selection.matches
    tree, images = selection.scan.tree, candidate.images
    files = _list_unread_files(selection, candidate)
    unread_images = [file for file in files if file_listing.has_image_suffix(file)]
    evidence = [
        f"The images also have masks that are not read: {proposal.patterns.label}."
        for proposal in _find_mask_pairings(tree, images, unread_images)
    ]
    evidence += describe_sidecars(tree, images, files)
    if not evidence and candidate.task not in ("detection", "segmentation"):
        evidence += _describe_listings(tree, images, files)
    return evidence


def _describe_partial_labels(selection: CandidateSelection) -> Iterator[str]:
    """Yields evidence of label files that are each too small to be a dataset, but together cover most images."""
    [candidate] = selection.matches
    others = [item for item in selection.candidates if item.format != "folders" and not item.error]
    parts = [item for item in others if len(item.images) < _MIN_IMAGE_FRACTION * len(candidate.images)]
    labeled_images = set(candidate.images).intersection(image for item in parts for image in item.images)
    if 2 * len(labeled_images) > len(candidate.images):
        listing = format_truncated(
            (selection.scan.tree.to_relative_path(item.sources[0]) for item in parts), 2
        )
        yield f"{listing} each label a few of the images and are not read. Merge them into one file, with paths."


def _describe_mask_classes(tree: DirectoryTree, candidate: DatasetCandidate) -> Iterator[str]:
    """Yields evidence of a class directory that holds masks, whose names do not show their images."""
    sample = _sample_paths(candidate.images, 2 * _SNIFFED_IMAGE_COUNT)
    named_paths = [path for path in sample if _has_mask_word(tree, path)]
    if 0 < len(named_paths) < len(sample) and all(map(is_mask_like, named_paths)):
        yield f"Some of its images look like masks, such as {tree.to_relative_path(named_paths[0])}."


def describe_ambiguities(selection: CandidateSelection) -> list[str]:
    """Returns evidence that the user may mean other labels than the only match, unless a flag names them."""
    scan, [candidate] = selection.scan, selection.matches
    options = scan.options
    if scan.file or options.labels or options.label_column or options.label_pattern or candidate.shards:
        return []
    if candidate.format == PATTERN_FORMAT:
        return []
    ambiguities = []
    if candidate.warning and not (options.task and candidate.format != "folders"):
        ambiguities.append(f"{candidate.warning[0].upper()}{candidate.warning[1:]}.")
    if candidate.format == "folders":
        ambiguities += [*_describe_partial_labels(selection), *_describe_mask_classes(scan.tree, candidate)]
    # A box format states what its labels are, whatever else lies beside it.
    return ambiguities if candidate.task == "detection" else ambiguities + describe_unread_labels(selection)


def _is_worth_decoding(tree: DirectoryTree, path: str) -> bool:
    """Returns False for a JPEG whose path does not suggest a mask, which spares decoding most datasets' images."""
    is_jpeg = path.lower().endswith((".jpg", ".jpeg"))
    return not is_jpeg or _has_mask_word(tree, path)


def has_masks_among_images(tree: DirectoryTree, candidate: DatasetCandidate) -> bool:
    """Returns whether some of a sample of the candidate's images look like masks, and others do not."""
    sample = _sample_paths(candidate.images, 2 * _SNIFFED_IMAGE_COUNT)
    return 0 < sum(_is_worth_decoding(tree, path) and is_mask_like(path) for path in sample) < len(sample)


def _describe_masks_as_images(tree: DirectoryTree, candidate: DatasetCandidate) -> Iterator[str]:
    if has_masks_among_images(tree, candidate):
        for proposal in _find_mask_pairings(tree, candidate.images, candidate.images)[:1]:
            yield f"Some of its images are the masks of others: {proposal.patterns.label}."


def _list_used_classes(manifest: Manifest, images: set[str]) -> list[str]:
    """Returns the classes that have any of `images`. A class directory may hold only other files."""
    indices = {
        label for path, label in zip(manifest.paths, manifest.labels.tolist(), strict=True) if path in images
    }
    return [manifest.class_names[index] for index in sorted(indices)]


def _describe_class_errors(
    manifest: Manifest, other_manifests: list[Manifest], images: set[str]
) -> Iterator[str]:
    names = _list_used_classes(manifest, images)
    listing = format_truncated(names)
    if len(names) > 10 and 2 * len(names) > len(manifest):
        yield (
            f"It has {len(names)} classes for {len(manifest)} training images, so they seem to be ids: {listing}. "
            "Classes that --labels or --label_column names are exempt from this check."
        )
    if len(names) > 1 and all(find_split_in_name(name) or file_tree.is_role_name(name) for name in names):
        yield f"Its classes are named like splits or other parts of a dataset: {listing}."
    other_names = {name for other in other_manifests for name in _list_used_classes(other, images)} - set(
        names
    )
    if len(names) == 1 and other_names:
        yield (
            f"Its training split has only the class {listing}, and {format_truncated(sorted(other_names))} occur "
            "only in evaluation, as in anomaly detection. A classifier needs training images of every class."
        )
    elif len(names) == 1:
        yield f"Training needs two classes or more, and it has only {listing}."


def _describe_empty_classes(manifest: Manifest, counts: Iterable[int], unit: str) -> Iterator[str]:
    if empty_names := [name for name, count in zip(manifest.class_names, counts, strict=True) if not count]:
        yield f"The classes {format_truncated(empty_names)} have no {unit}."


def _list_masks(manifests: Sequence[Manifest]) -> list[SegmentationMask]:
    """Returns the labels that are masks. Polygons are rasterized later, and have no values to misread."""
    return [mask for item in manifests for mask in item.labels if isinstance(mask, SegmentationMask)]


def compute_unscored_fraction(*manifests: Manifest) -> float:
    """Returns the fraction of the masks' pixels outside the largest class that are not scored."""
    if not (masks := _list_masks(manifests)):
        return 0.0
    counts = np.sum([mask.count_pixels_by_class() for mask in masks], axis=0)
    unscored_count = sum(mask.count_unscored_pixels() for mask in masks)
    return float(unscored_count / max(1, unscored_count + counts.sum() - counts.max()))


def _describe_mask_errors(manifests: list[Manifest]) -> Iterator[str]:
    if masks := _list_masks(manifests):
        counts = np.sum([mask.count_pixels_by_class() for mask in masks], axis=0)
        yield from _describe_empty_classes(manifests[0], counts, "pixels")
    if (fraction := compute_unscored_fraction(*manifests)) > 0.5:
        yield f"{fraction:.0%} of the pixels outside the largest class would not be scored."


def _describe_dropped_pages(candidate: DatasetCandidate) -> Iterator[str]:
    sample = _sample_paths(candidate.images, _SNIFFED_IMAGE_COUNT)
    tiffs = [path for path in sample if path.lower().endswith((".tif", ".tiff"))]
    stacks = [path for path in tiffs if pillow_io.inspect_image_file(path).frame_count > 1]
    if 2 * len(stacks) > len(sample):
        yield (
            f"Its images, such as {stacks[0]}, have several pages that are not declared as channels, and only "
            "the first would be read. Save them with a band for each page, or with one page."
        )


def _describe_label_errors(tree: DirectoryTree, candidate: DatasetCandidate) -> list[str]:
    train_name = next((name for name in ("train", ALL_SPLIT) if name in candidate.splits), None)
    if train_name is None:
        return []
    manifest = candidate.splits[train_name]()
    others = []
    for name in candidate.splits.keys() - {train_name}:
        with contextlib.suppress(InputError):  # It is raised again if the split is used.
            others.append(candidate.splits[name]())
    if candidate.task == "classification":
        return [
            *_describe_class_errors(manifest, others, set(candidate.images)),
            *_describe_masks_as_images(tree, candidate),
        ]
    if manifest.has_declared_classes or not len(manifest):
        return []
    if candidate.task == "segmentation":
        return list(_describe_mask_errors([manifest, *others]))
    if candidate.task == "multi_label":
        stats = [compute_class_stats(candidate.task, item) for item in (manifest, *others)]
        counts = [sum(item.get(name, 0) for item in stats) for name in manifest.class_names]
        return list(_describe_empty_classes(manifest, counts, "positive image"))
    return []


def describe_training_errors(tree: DirectoryTree, candidate: DatasetCandidate) -> list[str]:
    """Returns evidence that a model should not be trained on the candidate as it is read.

    Raises:
        InputError: If its training split cannot be read.
    """
    return [*_describe_label_errors(tree, candidate), *_describe_dropped_pages(candidate)]
