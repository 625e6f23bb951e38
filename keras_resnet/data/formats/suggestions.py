"""The flags that an error message suggests. Each set is applied to the data and verified before it is shown."""

import contextlib
import os
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_resnet.data import file_index
from keras_resnet.data.formats import verification
from keras_resnet.data.formats.candidate_flags import list_candidate_flags
from keras_resnet.data.formats.candidate_selection import Candidates, CandidateSelection, select_candidates
from keras_resnet.data.formats.candidates import (
    DataFlags,
    DataOptions,
    DatasetCandidate,
    ScanContext,
    select_listed_subset,
)
from keras_resnet.data.formats.class_patterns import propose_class_patterns
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.pattern_datasets import PATTERN_FORMAT
from keras_resnet.data.formats.pattern_inference import PairingSearch
from keras_resnet.data.formats.split_validation import load_split
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError

# Each check reads the labels again.
_MAX_CHECKED_CANDIDATES = 12
_MAX_ALTERNATIVES = 4
_VALIDATED_IMAGE_COUNT = 32
# --mask_values may leave any part of the foreground unscored, but is not suggested if it leaves more than this.
_MAX_UNSCORED_FRACTION = 0.99


class Suggestion(NamedTuple):
    """Flags that have been verified, with the dataset that they select and the manifest of its main split."""

    flags: DataFlags
    candidate: DatasetCandidate
    manifest: Manifest | None


def _read_verified_split(selection: CandidateSelection, is_for_training: bool) -> Manifest:
    """Returns the main split of the only match. Raises `InputError` if it fails a check, or a sample of it does."""
    [candidate] = selection.matches
    if is_for_training and (errors := verification.describe_training_errors(selection.scan.tree, candidate)):
        raise InputError(errors[0])
    split_name = candidate.get_main_split_name(is_for_training)
    manifest = candidate.splits[split_name]()
    has_masks = candidate.task == "segmentation"
    if has_masks and verification.compute_unscored_fraction(manifest) > _MAX_UNSCORED_FRACTION:
        raise InputError("Nearly all of the foreground is not scored.")
    file_index.check_failure_rate(manifest.missing, len(manifest))
    is_sampled = np.arange(len(manifest)) % (1 + len(manifest) // _VALIDATED_IMAGE_COUNT) == 0
    sample = replace(select_listed_subset(manifest, is_sampled), missing={})
    load_split(replace(candidate, splits={split_name: lambda: sample}), "A sample", split_name)
    return manifest


def _verify_flags(flags: DataFlags, is_for_training: bool, can_extend: bool = True) -> list[Suggestion]:
    """Returns `flags` if they select a valid dataset, or else the extensions of them that do."""
    options = DataOptions(**{name: value for name, value in flags.items() if name != "data"})
    try:
        selection = select_candidates(Path(flags["data"]), options)
    except InputError:
        return []
    if (
        len(selection.matches) != 1
        or selection.matches[0].error
        or verification.describe_ambiguities(selection)
    ):
        return []
    [candidate] = selection.matches
    if candidate.shards:
        return [Suggestion(flags, candidate, None)]
    try:
        return [Suggestion(flags, candidate, _read_verified_split(selection, is_for_training))]
    except InputError:
        return suggest_alternatives(flags, candidate, is_for_training) if can_extend else []


def suggest_alternatives(
    flags: DataFlags, candidate: DatasetCandidate, is_for_training: bool
) -> list[Suggestion]:
    """Returns the valid readings that the format proposes for `candidate`, which `flags` select."""
    try:
        alternatives = candidate.list_alternatives()[:_MAX_ALTERNATIVES]
    except InputError:
        return []
    results = (_verify_flags(flags | extra, is_for_training, can_extend=False) for extra in alternatives)
    return [suggestion for suggestions in results for suggestion in suggestions]


def _suggest_candidate(
    candidate: DatasetCandidate, selection: CandidateSelection, is_for_training: bool
) -> list[Suggestion]:
    """Returns the simplest valid flags for `candidate`."""
    for flags in list_candidate_flags(candidate, selection):
        suggestions = _verify_flags(flags, is_for_training)
        if suggestions and suggestions[0].candidate.format == candidate.format:
            return suggestions
    return []


def _suggest_candidates(
    candidates: Candidates, selection: CandidateSelection, is_for_training: bool
) -> list[Suggestion]:
    largest = sorted(candidates, key=lambda item: -len(item.images))[:_MAX_CHECKED_CANDIDATES]
    results = (_suggest_candidate(item, selection, is_for_training) for item in largest if not item.error)
    return [suggestion for suggestions in results for suggestion in suggestions]


def _suggest_patterns(scan: ScanContext, candidates: Candidates, is_for_training: bool) -> list[Suggestion]:
    """Returns the valid path patterns that add to the valid `candidates`. Label files precede file names."""
    tree = DirectoryTree(scan.tree.root.path)  # `scan.tree` lacks the masks that were recognized.
    flags, suggestions = {"data": tree.root.path}, []
    for proposal in PairingSearch(tree).find_proposals():
        label_files = set().union(*proposal.labels_by_image.values())
        if not any(label_files.issubset(candidate.label_files) for candidate in candidates):
            pattern_flags = flags | proposal.flags | scan.options.to_flags("mask_values")
            suggestions += _verify_flags(pattern_flags, is_for_training)
    if not suggestions:
        has_label_files = any(candidate.format != "folders" for candidate in candidates)
        for extra in propose_class_patterns(tree, include_file_names=not has_label_files):
            results = _verify_flags(flags | extra, is_for_training)
            suggestions += [
                item for item in results if not verification.has_masks_among_images(tree, item.candidate)
            ]
    if is_for_training:
        return [item for item in suggestions if item.candidate.splits.keys() & {"train", ALL_SPLIT}]
    return suggestions


def list_unread_tables(selection: CandidateSelection) -> list[str]:
    """Returns the spreadsheet files that are no candidate's source, largest first."""
    sources = {source for candidate in selection.candidates for source in candidate.sources}
    files = (
        file for node in selection.scan.tree.directories for file in node.find_files(".csv", ".tsv", ".xlsx")
    )
    return sorted((file for file in files if file not in sources), key=os.path.getsize, reverse=True)


def _suggest_unread_tables(selection: CandidateSelection, is_for_training: bool) -> list[Suggestion]:
    """Returns the valid readings of tables that detection passes over, such as one that is named like a log."""
    tree, suggestions = selection.scan.tree, []
    for file in list_unread_tables(selection)[:_MAX_ALTERNATIVES]:
        with contextlib.suppress(InputError):
            table_selection = select_candidates(
                Path(tree.root.path), DataOptions(labels=tree.to_relative_path(file))
            )
            suggestions += _suggest_candidates(table_selection.matches, table_selection, is_for_training)
    return suggestions


def _is_redundant(candidate: DatasetCandidate, other: DatasetCandidate) -> bool:
    """Returns whether `candidate` is a part of `other`, or has the masks of `other` among its images."""
    label_files = set(other.label_files)
    if candidate.task == other.task and candidate.label_files and set(candidate.label_files) < label_files:
        return set(candidate.images) < set(other.images)
    return not label_files.isdisjoint(candidate.images)


def _has_path_labels(candidate: DatasetCandidate) -> bool:
    return candidate.format in ("folders", PATTERN_FORMAT)


def _make_reading_key(suggestion: Suggestion) -> Hashable:
    """Returns a key that is equal for suggestions that give the same labels to the same images."""
    flags, candidate, manifest = suggestion
    masks = frozenset(filter(file_listing.has_image_suffix, candidate.label_files))
    sources = masks if masks or _has_path_labels(candidate) else (candidate.format, *candidate.sources)
    class_names = tuple(manifest.class_names) if manifest else ()
    columns = flags.get("label_column"), flags.get("image_column"), flags.get("mask_values")
    return candidate.task, frozenset(candidate.images), sources, class_names, columns


def find_suggestions(selection: CandidateSelection, is_for_training: bool) -> list[Suggestion]:
    """Returns the valid ways to read the data that `selection` does not resolve.

    Those with label files precede those with classes in the paths, and larger datasets precede smaller ones.
    """
    scan = selection.scan
    candidates = selection.matches if selection.matches or scan.file else selection.candidates
    suggestions = _suggest_candidates(candidates, selection, is_for_training)
    if not scan.file:
        if all(_has_path_labels(item.candidate) for item in suggestions):
            suggestions += _suggest_unread_tables(selection, is_for_training)
        suggestions += _suggest_patterns(scan, [item.candidate for item in suggestions], is_for_training)
    suggestions.sort(key=lambda item: (_has_path_labels(item.candidate), -len(item.candidate.images)))
    unique: dict[Hashable, Suggestion] = {}
    for suggestion in suggestions:
        if not any(_is_redundant(suggestion.candidate, other.candidate) for other in suggestions):
            unique.setdefault(_make_reading_key(suggestion), suggestion)
    return list(unique.values())
