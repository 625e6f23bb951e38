"""Conversion of a table's label columns to the manifest of one split."""

import collections
import itertools
import re
from dataclasses import replace

import numpy as np

from keras_resnet.data import class_matching
from keras_resnet.data.formats import box_labels, table_cells, table_columns
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.joined_table import JoinedTable
from keras_resnet.data.formats.outlines import PixelRuns
from keras_resnet.data.formats.table_columns import LabelSpec
from keras_resnet.data.formats.table_geometry import WORDNET_LABEL_PATTERN
from keras_resnet.data.labels import build_multi_hot
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.utils.errors import InputError, format_count, format_truncated

# The class names of each row, or None for a row without a label.
_LabelLists = list[list[str] | None]


def build_classification_manifest(class_by_path: dict[str, str]) -> Manifest:
    """Returns the manifest for a mapping from image paths to class names, with the classes sorted by name."""
    index_by_name = {name: index for index, name in enumerate(sorted(set(class_by_path.values())))}
    labels = np.array([index_by_name[name] for name in class_by_path.values()], np.int32)
    return Manifest(list(class_by_path), labels, list(index_by_name))


def parse_class_cell(cell: str) -> str:
    """Returns the class that `cell` names, or "" if it is null. "-" is a class, as in a set of symbols."""
    # pandas writes an integer column with missing values as floats, such as "3.0".
    if match := WORDNET_LABEL_PATTERN.fullmatch(cell) or re.fullmatch(r"(\d+)[.,]0+", cell):
        return match[1]
    return "" if cell != "-" and table_cells.is_null_cell(cell) else class_matching.normalize_name(cell)


def _parse_flags(
    table: JoinedTable, indices: list[int], spec: LabelSpec
) -> tuple[_LabelLists, list[str], list[str]]:
    """Returns the labels of each row of a table with a column for each class, the class names and notes."""
    flags, is_unlabeled = table_columns.parse_flag_columns(table.columns, spec.columns)
    names, notes = list(map(class_matching.normalize_name, spec.columns)), []
    if count := int((flags[indices] == -1).sum()):
        location = table.locations[indices[int((flags[indices] == -1).any(axis=1).argmax())]]
        notes.append(
            f"Flags of -1 (uncertain) are read as negative: {format_count(count, 'cell')}, the first in {location}. "
            "Replace -1 with 1 to read them as positive, or with n/a to skip their images."
        )
    label_lists: _LabelLists = [[names[index] for index in np.flatnonzero(row == 1)] for row in flags]
    for index in np.flatnonzero(is_unlabeled):
        label_lists[index] = None
    return label_lists, names, notes


def _reject_flag_vectors(table: JoinedTable, cells: list[str], labels_by_cell: dict[str, list[str]]) -> None:
    """Raises `InputError` if the lists are like "[0, 1, 0]", whose items are not class names."""
    lengths = set(map(len, labels_by_cell.values())) - {0}
    items = list({label for labels in labels_by_cell.values() for label in labels})
    if len(lengths) == 1 and lengths != {1} and table_cells.is_flag_column(items):
        cell = next(cell for cell, labels in labels_by_cell.items() if labels)
        raise InputError(
            f"{table.locations[cells.index(cell)]}: {cell[:60]} is a vector of flags, not a list of class names. "
            "Give each class its own column."
        )


def _parse_names(table: JoinedTable, spec: LabelSpec) -> tuple[_LabelLists, list[str], list[str]]:
    """Returns the labels of each row of a table with one label column, the class names and notes."""
    cells = table.columns[spec.columns[0]]
    distinct_cells = dict.fromkeys(cells)
    separator = table_cells.detect_list_separator(distinct_cells)
    has_explicit_lists = separator == "[;|]" or any(map(table_cells.is_bracketed, distinct_cells))
    if spec.task == "multi_label" and (has_explicit_lists or not spec.is_long_format):
        labels_by_cell = table_cells.split_list_cells(distinct_cells, separator)
        _reject_flag_vectors(table, cells, labels_by_cell)
    else:
        labels_by_cell = {cell: [name] if (name := parse_class_cell(cell)) else [] for cell in distinct_cells}
    counts = collections.Counter(label for cell in cells for label in labels_by_cell[cell])
    canonical, notes = class_matching.merge_name_variants(list(counts), list(counts.values()))
    # A blank list has no positives, while a marker such as "N/A" means that the labels are unknown.
    canonical_lists = {
        cell: [canonical[label] for label in labels]
        for cell, labels in labels_by_cell.items()
        if labels or cell in ("", "-") or not table_cells.is_null_cell(cell)
    }
    return [canonical_lists.get(cell) for cell in cells], sorted(set(canonical.values())), notes


def _read_classes(table: JoinedTable, indices: list[int], spec: LabelSpec) -> Manifest:
    has_flags = len(spec.columns) > 1
    label_lists, class_names, notes = (
        _parse_flags(table, indices, spec) if has_flags else _parse_names(table, spec)
    )
    index_by_name = {name: index for index, name in enumerate(class_names)}
    by_image: dict[str, set[int]] = collections.defaultdict(set)
    conflicts = {}
    for index in indices:
        if (labels := label_lists[index]) is not None:
            path, class_indices = table.paths[index], {index_by_name[label] for label in labels}
            if has_flags and by_image.get(path, class_indices) != class_indices:
                conflicts[path] = f"its flags in {table.locations[index]} contradict an earlier row"
            by_image[path] |= class_indices
    by_image = {path: class_indices for path, class_indices in by_image.items() if path not in conflicts}
    paths = (table.paths[index] for index in indices)
    skipped = {path: "it has no label" for path in paths if path not in by_image} | conflicts
    if spec.task == "multi_label":
        manifest = Manifest(list(by_image), build_multi_hot(by_image.values(), len(class_names)), class_names)
    else:
        class_by_path = {}
        for path, class_indices in by_image.items():
            names = sorted(class_names[index] for index in class_indices)
            if len(names) == 1:
                class_by_path[path] = names[0]
            else:
                skipped[path] = (
                    f"it has several labels: {format_truncated(names)}" if names else "it has no label"
                )
        manifest = build_classification_manifest(class_by_path)
    return replace(manifest, left_out=skipped, notes=notes, has_declared_classes=has_flags)


def _parse_numbers(table: JoinedTable, names: tuple[str, ...]) -> np.ndarray:
    """Returns float64 values of shape (rows, len(names)), with NaN for non-numeric cells."""
    return np.stack(
        [table_cells.parse_number_column(table.columns[name], table.locations) for name in names], 1
    )


def _read_targets(table: JoinedTable, indices: list[int], spec: LabelSpec) -> Manifest:
    targets = _parse_numbers(table, spec.columns)
    first_rows: dict[str, int] = {}
    skipped = {}
    for index in indices:
        if np.isnan(targets[index]).any():
            cells = format_truncated(map(repr, table.get_cells(index, spec.columns)))
            skipped[table.locations[index]] = f"it needs a number in place of {cells}"
        elif (targets[first_rows.setdefault(table.paths[index], index)] != targets[index]).any():
            skipped[table.locations[index]] = "an earlier row gives its image another value"
    notes = [
        f"Column {name} is read in percent: 25% is 25, not 0.25."
        for name in spec.columns
        if any("%" in cell for cell in table.columns[name])
    ]
    labels = targets[list(first_rows.values())]
    return Manifest(list(first_rows), labels, spec.columns, left_out=skipped, notes=notes)


def _parse_object_classes(
    table: JoinedTable, spec: LabelSpec, default_name: str
) -> tuple[list[str], list[str]]:
    """Returns the class name of each row of a table of objects, and notes on merged names."""
    cells = table.columns[spec.columns[0]] if spec.columns else [""] * len(table.paths)
    names = [parse_class_cell(cell) or cell or default_name for cell in cells]
    counts = collections.Counter(names)
    canonical, notes = class_matching.merge_name_variants(list(counts), list(counts.values()))
    return [canonical[name] for name in names], notes


def _read_boxes(table: JoinedTable, indices: list[int], spec: LabelSpec) -> Manifest:
    names, notes = _parse_object_classes(table, spec, "object")
    corners = _parse_numbers(table, spec.geometry_columns)
    objects_by_image: dict[str, list[GroundTruthBox]] = {table.paths[index]: [] for index in indices}
    for index in indices:
        cells, location = table.get_cells(index, spec.geometry_columns), table.locations[index]
        if not np.isnan(corners[index]).any():
            box = box_labels.compute_bounding_box(corners[index].tolist())
            objects_by_image[table.paths[index]].append(GroundTruthBox(names[index], box, location))
        elif not all(map(table_cells.is_null_cell, cells)):
            cell = cells[int(np.isnan(corners[index]).argmax())]
            raise InputError(f"{location}: {cell!r} is not a coordinate. Write a number such as 12 or 12.5.")
    samples = [AnnotatedImage(path, objects, (0, 0)) for path, objects in objects_by_image.items()]
    manifest = box_labels.build_detection_manifest(samples, {})
    if not table.has_header:
        notes.append(f"Columns {', '.join(spec.geometry_columns)} are read as xmin, ymin, xmax and ymax.")
    return replace(manifest, notes=[*manifest.notes, *notes])


def _parse_pixel_runs(cell: str, location: str) -> PixelRuns:
    if not re.fullmatch(r"(\d{1,12}\s+\d{1,12}\s+)++", f"{cell} "):
        raise InputError(f"{location}: a run-length mask must be pairs of a start and a length.")
    return PixelRuns(list(map(int, cell.split())))


def _read_run_lengths(table: JoinedTable, indices: list[int], spec: LabelSpec) -> Manifest:
    names, notes = _parse_object_classes(table, spec, "foreground")
    [column] = spec.geometry_columns
    cells = table.columns[column]
    has_pixels = [cell != "-1" and not table_cells.is_null_cell(cell) for cell in cells]
    objects_by_image: dict[str, list[GroundTruthBox]] = {table.paths[index]: [] for index in indices}
    for index in indices:
        if has_pixels[index]:
            location = table.locations[index]
            annotation = GroundTruthBox(
                names[index], (), location, segmentation=_parse_pixel_runs(cells[index], location)
            )
            objects_by_image[table.paths[index]].append(annotation)
    samples = [AnnotatedImage(path, objects, (0, 0)) for path, objects in objects_by_image.items()]
    manifest = box_labels.build_detection_manifest(
        samples, {}, sorted(set(itertools.compress(names, has_pixels)))
    )
    notes.append(
        f"Column {column} is read as run lengths that count pixels from 1, down each column of the image."
    )
    return replace(manifest, notes=[*manifest.notes, *notes])


def read_split(table: JoinedTable, indices: list[int], split: str, spec: LabelSpec) -> Manifest:
    """Returns the manifest of the split `split`, which consists of the rows `indices`."""
    readers = {"regression": _read_targets, "detection": _read_boxes, "segmentation": _read_run_lengths}
    # A row without an image has no directory to infer a split from, so it is reported with the training split.
    missing = table.missing[split] | (table.missing[ALL_SPLIT] if split == "train" else {})
    return replace(readers.get(spec.task, _read_classes)(table, indices, spec), missing=missing)
