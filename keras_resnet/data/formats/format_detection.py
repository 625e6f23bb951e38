"""Dataset format detection: accepts the one reading of a directory tree that passes verification.

Any other outcome is an error that gives the evidence and the flags for each valid reading.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_resnet.data.formats import suggestions, verification
from keras_resnet.data.formats.candidate_selection import CandidateSelection, select_candidates
from keras_resnet.data.formats.candidates import DATASET_TASKS, DataOptions, DatasetCandidate, format_flags
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.mask_labels import SegmentationMask
from keras_resnet.data.formats.registry import DATASET_FORMATS
from keras_resnet.data.formats.suggestions import Suggestion
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError, check_choice, format_truncated

_MAX_LISTED_ITEMS = 12
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_PATTERN_HINT = (
    "Any layout can be described by its paths: --image_pattern with {class} where the class is, or with "
    "--label_pattern and {id} for masks or annotation files."
)


def detect_dataset_format(path: Path, options: DataOptions, is_for_training: bool = True) -> DatasetCandidate:
    """Returns the only candidate that matches `path` and `options`. Its notes list the data that it does not use.

    Args:
        path: A dataset directory, or an annotation file whose directory contains the images.
        options: The user's constraints on the task and the labels.
        is_for_training: Whether to verify the classes. For evaluation, they are matched to a model's instead.

    Raises:
        InputError: If no candidate or several match, or if the only one fails verification.
    """
    if options.task:
        check_choice("--task", options.task, DATASET_TASKS)
    selection = select_candidates(path, options)
    if len(selection.matches) != 1:
        raise InputError(_describe_ambiguity(selection, is_for_training))
    scan, [selected] = selection.scan, selection.matches
    if selected.error:
        raise InputError("\n".join([selected.error, *_list_alternatives(selection, is_for_training)]))
    if selected.shards:
        return selected
    notes = _verify_selection(selection, is_for_training)
    notes += [*scan.tree.problems, *selected.notes]
    if not scan.file:
        notes += _describe_others(selection) + _describe_unused_images(scan.tree, selected)
    return replace(selected, notes=notes)


def _verify_selection(selection: CandidateSelection, is_for_training: bool) -> list[str]:
    """Raises `InputError` if the only match fails verification. Returns the evidence that the user overrides."""
    scan, [selected] = selection.scan, selection.matches
    if ambiguities := verification.describe_ambiguities(selection):
        raise InputError(_describe_rejection(selection, ambiguities, is_for_training))
    try:
        selected.splits[selected.get_main_split_name(is_for_training)]()
    except InputError as error:
        if lines := _list_alternatives(selection, is_for_training):
            raise InputError("\n".join([str(error), *lines])) from error
        return []  # The error is raised again if the split is used.
    errors = verification.describe_training_errors(scan.tree, selected) if is_for_training else []
    has_named_classes = selected.task == "classification" and (
        scan.options.labels or scan.options.label_column
    )
    if errors and not has_named_classes:
        raise InputError(_describe_rejection(selection, errors, is_for_training))
    is_unchecked = selected.task == "detection" and not scan.file
    return errors + (verification.describe_unread_labels(selection) if is_unchecked else [])


def _describe_candidate(candidate: DatasetCandidate, tree: DirectoryTree) -> str:
    text = f"{candidate.task} from {DATASET_FORMATS.get(candidate.format, ['the patterns'])[0]}"
    if sources := [tree.to_relative_path(source) for source in candidate.sources if source != tree.root.path]:
        text += f" in {format_truncated(sources, 2)}"
    if candidate.images:
        text += f", {len(candidate.images)} images"
    return f"{text} with {candidate.detail}" if candidate.detail else text


def _describe_classes(manifest: Manifest) -> str:
    """Returns the class names, each with its fraction of the pixels if the labels are masks."""
    if not isinstance(manifest.labels[0], SegmentationMask):
        return f"the classes {format_truncated(manifest.class_names)}"
    counts = np.sum([mask.count_pixels_by_class() for mask in manifest.labels], axis=0)
    fractions = zip(manifest.class_names, counts / max(1, counts.sum()), strict=True)
    return f"the classes {format_truncated(f'{name} ({fraction:.1%})' for name, fraction in fractions)}"


def _format_suggestions(valid_suggestions: Sequence[Suggestion], tree: DirectoryTree) -> list[str]:
    """Returns a heading, and then each suggestion's description and flags on a line each."""
    if not valid_suggestions:
        return []
    lines = [
        "Pass the flags below the reading that you mean. `inspect --preview FILE.html` shows its labels."
    ]
    for suggestion in valid_suggestions[:_MAX_LISTED_ITEMS]:
        _, candidate, manifest = suggestion
        if manifest and not candidate.detail:
            candidate = replace(candidate, detail=_describe_classes(manifest))
        lines += [f"  {_describe_candidate(candidate, tree)}", f"    {format_flags(suggestion.flags)}"]
    return lines


def _list_alternatives(selection: CandidateSelection, is_for_training: bool) -> list[str]:
    """Returns the lines that suggest the format's own alternatives to the only match, which cannot be read."""
    scan, [selected] = selection.scan, selection.matches
    flags = {"data": scan.file or scan.tree.root.path, **scan.options.to_flags()}
    return _format_suggestions(suggestions.suggest_alternatives(flags, selected, is_for_training), scan.tree)


def _describe_rejection(selection: CandidateSelection, evidence: list[str], is_for_training: bool) -> str:
    """Returns the error message for a match that fails verification."""
    scan, [selected] = selection.scan, selection.matches
    path, description = scan.file or scan.tree.root.path, _describe_candidate(selected, scan.tree)
    lines = [f"It is not clear how to read {path}. It looks like {description}, but:"]
    lines += [f"  {sentence}" for sentence in evidence[:_MAX_LISTED_ITEMS]]
    valid_suggestions = suggestions.find_suggestions(selection, is_for_training)
    lines += _format_suggestions(valid_suggestions, scan.tree) or [_PATTERN_HINT]
    return "\n".join(lines + scan.tree.problems[:_MAX_LISTED_ITEMS])


def _describe_ambiguity(selection: CandidateSelection, is_for_training: bool) -> str:
    """Returns the error message for when no candidate matches, or several do."""
    scan, candidates, matches = selection
    tree, path = scan.tree, scan.file or scan.tree.root.path
    if matches:
        lines = [f"It is not clear how to read {path}, since it matches several layouts."]
    elif candidates and not scan.file:
        lines = [f"Nothing in {path} matches the flags that were passed."]
    else:
        lines = [f"Found no class directories or other labels for images in {path}."]
    valid_suggestions = suggestions.find_suggestions(selection, is_for_training)
    suggested_sources = [suggestion.candidate.sources for suggestion in valid_suggestions]
    warnings = dict.fromkeys(candidate.warning for candidate in matches if candidate.warning)
    lines += [f"  Note that {warning}." for warning in list(warnings)[:3]]
    for candidate in (matches or ([] if scan.file else candidates))[:_MAX_LISTED_ITEMS]:
        if candidate.sources not in suggested_sources and (error := _find_error(candidate, tree)):
            description = _describe_candidate(replace(candidate, detail=""), tree)
            lines.append(f"  It is not valid as {description}. {error}")
    lines += tree.problems[:_MAX_LISTED_ITEMS]
    lines += _format_suggestions(valid_suggestions, tree)
    if not valid_suggestions and not tree.problems:
        if not scan.file and (tables := suggestions.list_unread_tables(selection)):
            listing = format_truncated(map(tree.to_relative_path, tables))
            lines.append(
                f"A table needs a column of image names and one of labels, which were not found in {listing}."
            )
        lines += _describe_contents(tree)
    return "\n".join(lines)


def _find_error(candidate: DatasetCandidate, tree: DirectoryTree) -> str:
    """Returns the first reason why `candidate` is invalid, or ""."""
    try:
        return candidate.error or next(iter(verification.describe_training_errors(tree, candidate)), "")
    except InputError as error:
        return str(error)


def _describe_contents(tree: DirectoryTree) -> list[str]:
    """Returns where the images of a tree without a valid dataset are, and how to label them."""
    archives = [path for directory in tree.directories for path in directory.find_files(*_ARCHIVE_SUFFIXES)]
    lines = []
    if archives:
        lines.append(
            f"Archives are not read, so extract {format_truncated(map(tree.to_relative_path, archives))}."
        )
    if not (
        locations := format_truncated(directory.path for directory in tree.directories if directory.images)
    ):
        return ["It has no images.", *lines]
    other_files = [path for directory in tree.directories for path in directory.other_files]
    return [
        f"Its images are in {locations}.",
        *verification.describe_sidecars(tree, tree.root.list_all_images(), other_files),
        *lines,
        f"Use the layout {tree.root.path}/CLASS/image.jpg, or add a table with the columns image and label, "
        "or masks, or boxes in a format such as COCO or YOLO.",
        _PATTERN_HINT,
    ]


def _describe_others(selection: CandidateSelection) -> list[str]:
    """Returns notes on up to three candidates that are not selected."""
    scan, candidates, [selected] = selection
    used_sources = (selected.sources, selected.merged_sources)
    others = [other for other in candidates if other.sources not in used_sources and not other.error]
    return [
        f"Not read: {_describe_candidate(other, scan.tree)}. --task and --labels select among datasets."
        for other in others[:3]
        if not (other.is_fallback or (other.warning and other.format == "folders"))
    ]


def _describe_unused_images(tree: DirectoryTree, selected: DatasetCandidate) -> list[str]:
    """Returns a note on the images that `selected` does not label, or [] if there are none."""
    if len(selected.images) >= tree.root.image_count:
        return []
    used_images, locations, unused_count = set(selected.images), [], 0
    for directory in tree.directories:
        paths = [path for path in directory.images if path not in used_images]
        unused_count += len(paths)
        is_entire_subdirectory = len(paths) == len(directory.images) > 1 and directory.parts
        locations += [directory.path] if is_entire_subdirectory else paths
    listing = format_truncated(map(tree.to_relative_path, locations))
    return [f"Not used, because they have no label or no split: {unused_count} images, in {listing}."]
