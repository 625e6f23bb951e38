"""Collects the candidates of every format in a directory tree, and narrows them down by the user's options."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keras_resnet.data import class_matching
from keras_resnet.data.formats import pattern_datasets, polygons, split_lists
from keras_resnet.data.formats.candidates import DataOptions, DatasetCandidate, ScanContext
from keras_resnet.data.formats.duplicate_candidates import deduplicate_candidates
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.registry import DATASET_FORMATS
from keras_resnet.data.split_names import ALL_SPLIT

Candidates = list[DatasetCandidate]

# A candidate with less than this fraction of the largest candidate's images is a sample or an illustration.
_MIN_CANDIDATE_FRACTION = 0.1


class CandidateSelection(NamedTuple):
    """A scanned tree, all of its candidates, and those that remain after the user's options are applied."""

    scan: ScanContext
    candidates: Candidates
    matches: Candidates


def select_candidates(path: Path, options: DataOptions) -> CandidateSelection:
    """Scans `path`, a dataset directory or an annotation file beside its images, for the datasets in it."""
    if options.labels and options.labels not in DATASET_FORMATS:
        options = replace(options, labels=Path(options.labels).as_posix())
    file = None if path.is_dir() else str(path)
    scan = ScanContext(DirectoryTree(path.parent if file else path), options, file)
    candidates = _collect_candidates(scan)
    requested = [candidate for candidate in candidates if _is_requested(candidate, scan)]
    matches = deduplicate_candidates(_drop_minor_candidates(requested))
    if len(matches) == 1:
        matches = [split_lists.apply_split_lists(scan, matches[0])]
    return CandidateSelection(scan, candidates, matches)


def _collect_candidates(scan: ScanContext) -> Candidates:
    """Returns the non-empty candidates of all formats, and records the errors of the empty ones in the tree."""
    if described := pattern_datasets.apply_patterns(scan):
        candidates = [described]
    else:
        candidates = [candidate for _, find in DATASET_FORMATS.values() for candidate in find(scan)]
    scan.tree.problems += [item.error for item in candidates if item.error and not item.images]
    candidates = [_merge_listed_splits(item, candidates) for item in candidates if item.images or item.shards]
    # Mask files take precedence over polygons, unless the user names the labels.
    has_masks = any(item.task == "segmentation" for item in candidates)
    if scan.options.task != "segmentation" or (has_masks and not (scan.options.labels or scan.file)):
        return candidates
    return [
        replace(item, task="segmentation") if item.format in polygons.POLYGON_FORMATS else item
        for item in candidates
    ]


def _is_requested(candidate: DatasetCandidate, scan: ScanContext) -> bool:
    """Returns whether `candidate` is consistent with the user's options."""
    options = scan.options
    if scan.file and scan.file not in candidate.sources:
        return False
    if (options.label_column or options.image_column) and candidate.format not in ("table", "via"):
        return False
    if options.task not in (None, candidate.task) or (
        options.mask_values and candidate.task != "segmentation"
    ):
        return False
    if options.labels is None or options.labels in map(scan.tree.to_relative_path, candidate.sources):
        return True
    # "masks" is both a format name and a common directory name. The directory takes precedence.
    is_directory_name = options.labels == "masks" and scan.tree.root.find_child("masks")
    return options.labels == candidate.format and not is_directory_name


def _merge_listed_splits(candidate: DatasetCandidate, others: Candidates) -> DatasetCandidate:
    """Adds to class directories the splits that a label file defines, such as a flat validation directory."""
    if candidate.format != "folders" or "train" not in candidate.splits:
        return candidate
    for other in others:
        if other.format == "folders" or other.task != "classification" or other.error:
            continue
        for split in sorted(other.splits.keys() - candidate.splits.keys() - {ALL_SPLIT}):
            train_manifest, manifest = candidate.splits["train"](), other.splits[split]()
            is_compatible = class_matching.can_match_classes(manifest.class_names, train_manifest.class_names)
            if is_compatible and set(manifest.paths).isdisjoint(candidate.images):
                images = [*candidate.images, *manifest.paths]
                splits = {**candidate.splits, split: other.splits[split]}
                candidate = replace(candidate, images=images, splits=splits, merged_sources=other.sources)
    return candidate


def _drop_minor_candidates(candidates: Candidates) -> Candidates:
    """Drops the candidates that are derived from, merged into, superseded by or much smaller than another."""
    if any(item.task == "detection" for item in candidates):  # TFRecords beside boxes are derived data.
        candidates = [item for item in candidates if not item.shards]
    merged_sources = {source for item in candidates for source in item.merged_sources}
    candidates = [item for item in candidates if merged_sources.isdisjoint(item.sources)]
    # The class list of a set of masks is not a table of labels, even if it names images by chance.
    label_files = {file for item in candidates if item.format == "masks" for file in item.label_files}
    candidates = [
        item for item in candidates if item.format != "table" or not label_files.issuperset(item.sources)
    ]
    candidates = [item for item in candidates if not item.is_fallback] or candidates
    candidates = [item for item in candidates if not any(_is_superseded(item, other) for other in candidates)]
    min_image_count = _MIN_CANDIDATE_FRACTION * max((len(item.images) for item in candidates), default=0)
    return [item for item in candidates if len(item.images) >= min_image_count or item.shards]


def _has_implausible_classes(candidate: DatasetCandidate, other: DatasetCandidate) -> bool:
    """Returns whether `candidate` has class directories that are more likely the splits or the cases of `other`."""
    if candidate.format != "folders" or other.task == candidate.task or list(candidate.splits) != [ALL_SPLIT]:
        return False
    return len(other.splits) > 1 or 2 * len(candidate.splits[ALL_SPLIT]().class_names) > len(candidate.images)


def _is_superseded(candidate: DatasetCandidate, other: DatasetCandidate) -> bool:
    """Returns whether `candidate` has a caveat or implausible classes, and `other` covers it or is much larger."""
    if other.caveat or not (candidate.caveat or _has_implausible_classes(candidate, other)):
        return False
    if other.format == "folders" and candidate.task == "detection":  # Invalid boxes still indicate detection.
        return False
    if candidate.format == "folders" and 2 * len(candidate.images) < len(other.images):
        return True
    # Nested class directories do not supersede their parents, nor does one column of a table supersede another.
    if candidate.format == other.format == "folders" or candidate.sources == other.sources:
        return False
    return 2 * len(set(candidate.images).intersection(other.images)) > len(candidate.images)
