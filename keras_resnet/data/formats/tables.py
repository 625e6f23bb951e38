"""Datasets labeled by tables or plain lists, with one row for each image, label or object."""

import collections
import functools
import os
from dataclasses import replace

from keras_resnet.data import file_index, split_names
from keras_resnet.data.formats import (
    box_list,
    csv_reader,
    json_lines_reader,
    sidecars,
    table_cells,
    table_columns,
    table_geometry,
    table_labels,
    table_masks,
    workbook_reader,
)
from keras_resnet.data.formats.candidates import (
    DataFlags,
    DataOptions,
    DatasetCandidate,
    ScanContext,
    make_lazy_reader,
)
from keras_resnet.data.formats.csv_reader import LabelTable
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem, is_role_name
from keras_resnet.data.formats.joined_table import JoinedTable
from keras_resnet.data.formats.table_columns import LabelSpec
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, parse_split_name, split_words
from keras_resnet.utils.errors import InputError, format_truncated

_TABLE_READERS = {
    **dict.fromkeys(csv_reader.TEXT_SUFFIXES, csv_reader.read_delimited_table),
    ".jsonl": json_lines_reader.read_json_lines_table,
    ".xlsx": workbook_reader.read_workbook_table,
}
# Words in the names of model outputs and documentation, which hold no labels.
_NON_LABEL_WORDS = set("submission submit prediction predictions readme license requirements log".split())
# A directory with more text files than this has one for each image.
_MAX_TABLE_FILES = 30
# The name of the label column that is derived from the directories in a list of paths.
_DIRECTORY_COLUMN = "folder"


def _resolve_long_format(table: JoinedTable, spec: LabelSpec, task: str | None) -> LabelSpec:
    """Returns `spec`, or its long-format variant if the table has a row for each of an image's labels."""
    if len(spec.columns) > 1 or spec.task == "regression" or task == "classification":
        return spec
    [name] = spec.columns
    cells_by_image = collections.defaultdict(set)
    for path, cell in zip(table.paths, table.columns[name], strict=True):
        cells_by_image[path].update([cell.casefold()] if cell else [])
    repeated_count = sum(len(cells) > 1 for cells in cells_by_image.values())
    # A few conflicting rows are mistakes, unless the user states that images have several labels.
    is_long_format = repeated_count > max(1, 0.1 * len(cells_by_image))
    if repeated_count and task and not is_long_format:
        is_long_format = table_columns.infer_column_tasks(name, table.columns[name]) == ["classification"]
    return spec._replace(task="multi_label", is_long_format=True) if is_long_format else spec


def _infer_label_specs(table: JoinedTable, options: DataOptions) -> list[LabelSpec]:
    if (specs := table_geometry.infer_geometry_specs(table, options)) is not None:
        return specs
    specs = table_columns.infer_label_specs(table.columns, options.label_column, options.task)
    if table.has_repeated_images:
        return list(dict.fromkeys(_resolve_long_format(table, spec, options.task) for spec in specs))
    return specs


def _get_spec_warning(table: JoinedTable, spec: LabelSpec) -> str:
    if spec.task == "classification" and len(spec.columns) == 1:
        class_names = set(map(table_labels.parse_class_cell, set(table.columns[spec.columns[0]])))
        if len(table.paths) > 10 and len(class_names) > 0.8 * len(table.paths):
            return "nearly every row has a unique label"
    return ""


def _get_missing_images_error(table: JoinedTable) -> str:
    try:
        file_index.check_failure_rate(table.missing["train"] | table.missing[ALL_SPLIT], len(table.paths))
    except InputError as error:
        return str(error)
    return ""


def _list_alternatives(table: JoinedTable, spec: LabelSpec) -> list[DataFlags]:
    """Returns the flags for another task on the column of `spec`, and then for each other column."""
    other_names = [
        name
        for name in table_columns.list_informative_columns(table.columns)
        if name not in (*spec.columns, *spec.geometry_columns)
    ]
    if spec.geometry_columns:
        return [] if spec.error else [{"label_column": name, "task": spec.task} for name in other_names]
    readings = []
    if spec.task == "classification" and len(spec.columns) == 1:
        is_numeric = table_cells.is_numeric_column(table.columns[spec.columns[0]])
        readings.append((spec.columns[0], "regression" if is_numeric else "multi_label"))
    for name in other_names:
        readings += [(name, task) for task in table_columns.infer_column_tasks(name, table.columns[name])]
    return [{"label_column": name, "task": task} for name, task in readings]


def _build_candidate(table: JoinedTable, spec: LabelSpec, options: DataOptions) -> DatasetCandidate:
    read_columns = (*spec.columns, *spec.geometry_columns)
    splits = sidecars.group_by_split((split, index) for index, split in enumerate(table.splits))
    # A test table often has the label columns with only empty cells.
    splits = {name: indices for name, indices in splits.items() if table.has_values(indices, read_columns)}
    notes = [*dict.fromkeys(table.notes), *table.describe_unread_columns(read_columns)]
    display_columns = spec.columns or spec.geometry_columns
    example = format_truncated(cell[:60] for cell in table.get_cells(0, display_columns))
    spec_error = f"In {format_truncated(table.files)}, {spec.error}." if spec.error else ""
    label_flags = {"label_column": ",".join(spec.columns)} if spec.columns else {}
    return DatasetCandidate(
        "table",
        spec.task,
        images=list(dict.fromkeys(table.paths[index] for indices in splits.values() for index in indices)),
        sources=table.files,
        splits={
            name: make_lazy_reader(table_labels.read_split, table, splits[name], name, spec)
            for name in splits
        },
        label_files=table.files,
        list_alternatives=functools.partial(_list_alternatives, table, spec),
        detail=f"column {format_truncated(display_columns)} (such as {example})",
        warning="" if options.label_column or options.task else _get_spec_warning(table, spec),
        error=spec_error or table.ambiguity_error or _get_missing_images_error(table),
        cli_flags={**label_flags, "task": spec.task},
        notes=notes,
    )


def _enumerate_candidates(scan: ScanContext, tables: dict[str, LabelTable]) -> list[DatasetCandidate]:
    """Returns a candidate for each combination of image column and label columns, given a table for each split."""
    image_columns = max((table.image_columns for table in tables.values()), key=len)
    candidates = table_masks.find_mask_file_candidates(scan, tables)
    if candidates:
        return candidates
    for index, image_column in enumerate(image_columns):
        joined = JoinedTable()
        for split, table in tables.items():
            column = table.image_columns[min(index, len(table.image_columns) - 1)]
            joined.append_rows(scan, table, column, split)
        if not joined.columns:  # A list of paths defines the split, and class directories define the labels.
            names = [os.path.basename(os.path.dirname(path)) for path in joined.paths]
            classes = set(names)
            if len(classes) < 2 or any(is_role_name(name) or find_split_in_name(name) for name in classes):
                continue
            joined.columns[_DIRECTORY_COLUMN] = names
        flags = {"image_column": image_column} if len(image_columns) > 1 else {}
        for spec in _infer_label_specs(joined, scan.options) if joined.paths else []:
            candidate = _build_candidate(joined, spec, scan.options)
            candidates.append(replace(candidate, cli_flags={**flags, **candidate.cli_flags}))
    return candidates


def _is_table_name(scan: ScanContext, stem: str) -> bool:
    is_lock_file = stem.startswith("~$")  # Excel writes one beside an open workbook.
    return (
        _NON_LABEL_WORDS.isdisjoint(split_words(stem))
        and not is_lock_file
        and not scan.resolver.has_image(stem)
    )


def _list_table_files(scan: ScanContext, directory: DirectoryNode) -> list[str]:
    if scan.file:
        is_table = scan.file in directory.other_files and not scan.file.endswith((".json", ".yaml", ".yml"))
        return [scan.file] if is_table else []
    files = directory.find_files(*_TABLE_READERS)
    if len(files) > _MAX_TABLE_FILES:
        text_files = set(directory.find_files(".txt"))
        files = [file for file in files if file not in text_files or parse_split_name(get_stem(file))]
    if any(part.lower() == "imagesets" for part in directory.parts):  # These are VOC's split lists.
        return list(filter(scan.is_requested, files))
    return [file for file in files if scan.is_requested(file) or _is_table_name(scan, get_stem(file))]


def _load_table(scan: ScanContext, file: str) -> LabelTable | None:
    """Returns the table in `file`, or None if it does not name the tree's images."""
    if box_list.is_box_list(file) and not scan.options.label_column:
        return None
    image_column, is_requested = scan.options.image_column, scan.is_requested(file)
    read_table = _TABLE_READERS.get(os.path.splitext(file)[1].lower(), csv_reader.read_delimited_table)
    table = read_table(file, scan.resolver, is_requested or bool(image_column))
    if table and image_column:
        image_column = table_columns.resolve_column_name(image_column, table.columns, "--image_column")
        return replace(table, image_columns=[image_column])
    if table and table.image_columns:
        # Repeated integers in a table without a header may match image names by chance.
        names = table.get_column(table.image_columns[0])
        is_spurious = not table.has_header and all(map(str.isdecimal, names)) and len(set(names)) < len(names)
        return None if is_spurious and not is_requested else table
    if is_requested:
        raise InputError(
            f"No column of {file} names an image inside {scan.tree.root.path}. If the images are "
            "elsewhere, set --data to a directory that contains both them and the table."
        )
    return None


def _find_table_groups(scan: ScanContext) -> list[dict[str, LabelTable]]:
    """Returns the tables of each dataset, by split. A path list is never grouped with a table of labels."""
    label_tables: dict[tuple[str, ...], LabelTable] = {}
    path_lists: dict[tuple[str, ...], LabelTable] = {}
    for file in (file for directory in scan.tree.directories for file in _list_table_files(scan, directory)):
        try:
            if table := _load_table(scan, file):
                tables = label_tables if len(table.columns) > 1 else path_lists
                tables[scan.tree.to_parts(file)] = table
        except InputError as error:
            scan.tree.problems.append(str(error))
    return split_names.group_into_datasets(label_tables) + split_names.group_into_datasets(path_lists)


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the datasets that the tree's tables label."""
    candidates, problems = [], scan.tree.problems
    for tables in _find_table_groups(scan):
        by_split = {ALL_SPLIT: next(iter(tables.values()))} if scan.file else tables
        try:
            results = _enumerate_candidates(scan, by_split)
        except InputError as error:
            problems.append(f"In {format_truncated(table.file for table in tables.values())}: {error}")
            continue
        if not results and ALL_SPLIT in tables and (scan.file or len(tables[ALL_SPLIT].columns) > 1):
            problems.append(f"{tables[ALL_SPLIT].file} names images, but no column of it gives them labels.")
        candidates += results
    return candidates
