"""Detection of the table columns that locate objects: boxes, points, coordinate lists and run lengths."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from keras_resnet.data.formats import table_cells, table_columns
from keras_resnet.data.formats.candidates import DataOptions
from keras_resnet.data.formats.joined_table import JoinedTable
from keras_resnet.data.formats.table_columns import IMAGE_LEVEL_TASKS, LabelSpec, TableColumns
from keras_resnet.data.split_names import split_words
from keras_resnet.utils.errors import format_truncated

BOX_CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_CORNER_ALIASES = (
    BOX_CORNER_COLUMNS,
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
)
# ImageNet's classification labels come with localization boxes: "n01440764 12 30 200 180".
WORDNET_LABEL_PATTERN = re.compile(r"(n\d{8})(( \d+){4}( \1( \d+){4})*)?")
_COORDINATE_PATTERN = re.compile(r"(?<![\w:./-])-?\d+(?:\.\d+)?(?![\w:./-])")
_SAMPLE_CELL_COUNT = 1000


def _sample_cells(cells: Sequence[str]) -> list[str]:
    """Returns the first distinct cells that are neither null nor an empty list or mask."""
    distinct_cells = (cell for cell in dict.fromkeys(cells) if cell not in ("[]", "-1"))
    return list(
        itertools.islice(itertools.filterfalse(table_cells.is_null_cell, distinct_cells), _SAMPLE_CELL_COUNT)
    )


def _is_run_length_column(name: str, cells: Sequence[str]) -> bool:
    """Returns whether `cells` are pairs of a start and a length. Short ones need a header that says so."""
    number_lists = [cell.split() for cell in _sample_cells(cells)]
    if not number_lists or not all(
        re.fullmatch(r"(\d{1,12} )+", " ".join([*row, ""])) for row in number_lists
    ):
        return False
    if {"rle", "encoded", "encodedpixels"}.intersection(split_words(name)):
        return max(map(len, number_lists)) > 1
    if any(len(row) % 2 for row in number_lists) or max(map(len, number_lists)) < 8:
        return False
    run_arrays = (np.array(row, np.int64).reshape(-1, 2) for row in number_lists)
    return all((runs[:-1].sum(axis=1) <= runs[1:, 0]).all() for runs in run_arrays)


def _is_coordinate_list_column(cells: Sequence[str]) -> bool:
    """Returns whether every cell lists points or boxes. Lists of class ids have arbitrary lengths instead."""
    sample = _sample_cells(cells)
    all_counts = [len(_COORDINATE_PATTERN.findall(cell.replace('":', " "))) for cell in sample]
    if 0 in all_counts:  # One text, such as "no box", may mark the images without objects.
        all_counts.remove(0)
    counts = set(all_counts)
    if not counts or min(counts) < 2:
        return False
    is_nested = any(re.search(r"[\[({].*[\[({]|\":", cell) for cell in sample)
    is_point = counts == {2} and all(cell.startswith("(") or "." in cell for cell in sample)
    has_boxes = any(all(count % size == 0 for count in counts) for size in (4, 5, 6))
    has_polygons = min(counts) >= 4 and all(count % 2 == 0 for count in counts)
    return (is_nested or is_point or has_boxes or has_polygons) and not table_cells.is_numeric_column(sample)


def _is_coordinate_column(cells: Sequence[str]) -> bool:
    return not table_cells.is_flag_column(cells) and table_cells.is_numeric_column(cells)


def _find_point_columns(columns: TableColumns) -> list[str]:
    """Returns the numeric columns whose names differ only in the axis, such as nose_x and nose_y."""
    name_by_key = {name.lower(): name for name in columns}
    key_pairs = [("left", "top"), ("right", "bottom")]
    for key in name_by_key:
        key_pairs += [
            (key, f"{key[:index]}y{key[index + 1 :]}") for index, char in enumerate(key) if char == "x"
        ]
    pairs = [[name_by_key[key] for key in keys] for keys in key_pairs if set(keys) <= name_by_key.keys()]
    names = {
        name for pair in pairs if all(_is_coordinate_column(columns[name]) for name in pair) for name in pair
    }
    return [name for name in columns if name in names]


def _find_named_corners(columns: TableColumns) -> tuple[str, ...]:
    name_by_key = {"".join(split_words(name)): name for name in columns}
    if "x3" in name_by_key:  # The points are the vertices of a polygon.
        return ()
    keys = next((keys for keys in _CORNER_ALIASES if name_by_key.keys() >= set(keys)), ())
    return tuple(name_by_key[key] for key in keys)


def _find_unnamed_corners(table: JoinedTable, names: list[str]) -> tuple[str, ...]:
    """Returns the only four consecutive columns among `names` that are valid corners in every row, or ()."""
    arrays = [table_cells.parse_number_column(table.columns[name], table.locations) for name in names]
    matches = []
    for start in range(len(names) - 3):
        x0, y0, x1, y1 = arrays[start : start + 4]
        if not ((x1 < x0) | (y1 < y0)).any():
            matches.append(tuple(names[start : start + 4]))
    return matches[0] if len(matches) == 1 else ()


def _build_object_specs(
    table: JoinedTable, options: DataOptions, task: str, geometry_columns: tuple[str, ...]
) -> list[LabelSpec]:
    """Returns a spec for each column that may hold the objects' classes, or else one without classes."""
    other_columns = {name: cells for name, cells in table.columns.items() if name not in geometry_columns}
    specs = table_columns.infer_label_specs(other_columns, options.label_column, "classification")
    class_columns = [spec.columns for spec in specs if len(spec.columns) == 1] if specs else [()]
    return [LabelSpec(names, task, geometry_columns) for names in class_columns]


def _build_unsupported_spec(names: list[str]) -> LabelSpec:
    error = (
        f"the coordinates in column {format_truncated(names)} are not in a supported form. Write a row for each "
        "box, with the columns xmin, ymin, xmax and ymax in pixels. For one label per image, set --task "
        "to classification, multi_label or regression"
    )
    return LabelSpec((), "detection", tuple(names), error=error)


def _infer_coordinate_spec(table: JoinedTable, names: list[str]) -> LabelSpec:
    """Returns regression if the columns `names` and all others are measurements, and otherwise an error."""
    columns = table.columns
    label_names = table_columns.list_informative_columns(columns)
    has_box_sizes = any(split_words(name)[-1:] in (("w",), ("width",)) for name in columns)
    has_classes = any(
        table_columns.is_label_header(name)
        or "regression" not in table_columns.infer_column_tasks(name, columns[name])
        for name in set(label_names) - set(names)
    )
    if table.has_repeated_images or has_box_sizes or has_classes:
        return _build_unsupported_spec(names)
    return LabelSpec(tuple(label_names), "regression")


def infer_geometry_specs(table: JoinedTable, options: DataOptions) -> list[LabelSpec] | None:
    """Returns the interpretations of a table that locates objects, or None if its labels are image-level."""
    columns = table.columns
    if options.task in IMAGE_LEVEL_TASKS:
        return None
    if options.task != "segmentation" and (corners := _find_named_corners(columns)):
        return _build_object_specs(table, options, "detection", corners)
    for name, cells in columns.items():
        if _is_run_length_column(name, cells):
            return _build_object_specs(table, options, "segmentation", (name,))
        if options.task is None and all(map(WORDNET_LABEL_PATTERN.fullmatch, cells)):
            return [LabelSpec((name,), "classification")]
    if names := [name for name, cells in columns.items() if _is_coordinate_list_column(cells)]:
        return [_build_unsupported_spec(names)]
    if table.has_header:
        names = _find_point_columns(columns)
    else:
        names = [name for name, cells in columns.items() if table_cells.is_numeric_column(cells)]
        if sum(_is_coordinate_column(columns[name]) for name in names) < 4:
            return None
        if len(columns) <= 5 and (corners := _find_unnamed_corners(table, names)):
            specs = _build_object_specs(table, options, "detection", corners)
            # With only numbers and one row for each image, the columns may also be regression targets.
            if len(names) == len(columns) and not table.has_repeated_images:
                specs.append(LabelSpec(tuple(names), "regression"))
            return specs
    if not names:
        return None
    if options.label_column:  # Naming only coordinates or other measurements requests regression.
        specs = table_columns.infer_label_specs(columns, options.label_column, None)
        if all(spec.task == "regression" for spec in specs):
            return specs
    return [_infer_coordinate_spec(table, names)]
