"""Inference of a table's image-level label columns: classes, class lists, flags or regression targets."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_resnet.data.formats import table_cells
from keras_resnet.data.formats.table_cells import is_flag_column, is_null_cell, parse_quantity
from keras_resnet.data.split_names import split_words
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import make_unknown_name_error

# The cells of the rows that have an image, by column name.
TableColumns = Mapping[str, Sequence[str]]

IMAGE_LEVEL_TASKS = ("classification", "multi_label", "regression")
_MULTI_LABEL_HEADER_WORDS = {"labels", "tags", "classes", "categories", "genres", "attributes"}
_CLASS_HEADER_WORDS = _MULTI_LABEL_HEADER_WORDS | set("label class category tag classname classid".split())
_LABEL_HEADER_WORDS = _CLASS_HEADER_WORDS | {"target", "targets"}
_NUMERIC_HEADER_WORDS = set("age count price score weight mass angle length area value year amount".split())
_INDEX_HEADER_WORDS = {"id", "index", "idx", "no"}
# An integer column with more distinct values is more likely a measurement than a class.
_MAX_CATEGORICAL_VALUES = 10


class LabelSpec(NamedTuple):
    """One interpretation of a table's columns.

    Attributes:
        columns: The label columns. For detection and segmentation, the class column if there is one.
        task: The task that the labels are for.
        geometry_columns: The columns of x0, y0, x1 and y1 for detection, or of run lengths for segmentation.
        is_long_format: Whether a multi-label table has a row for each label, instead of lists.
        error: If set, the interpretation is never selected.
    """

    columns: tuple[str, ...]
    task: str
    geometry_columns: tuple[str, ...] = ()
    is_long_format: bool = False
    error: str = ""


def resolve_column_name(requested_name: str, column_names: Sequence[str], flag: str) -> str:
    """Returns the column that the value of `flag` names: an exact match, or else a case-insensitive one."""
    for name in sorted(column_names, key=lambda name: name != requested_name):
        if name.casefold() == requested_name.strip().casefold():
            return name
    raise make_unknown_name_error(f"column for {flag}:", requested_name, column_names)


def parse_flag_columns(columns: TableColumns, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the int8 flags of shape (rows, columns), 0 where null, and a boolean mask of the unlabeled rows.

    A row is unlabeled if it has a marker such as "n/a", or if it is blank while other rows state their negatives
    or are all one-hot.
    """
    cells = {cell for name in names for cell in columns[name]}
    flag_by_cell = {cell: table_cells.parse_flag_cell(cell) for cell in cells}
    blank, unknown = 2, 3
    codes = {
        cell: (unknown if cell else blank) if flag is None else flag for cell, flag in flag_by_cell.items()
    }
    codes["-"] = 0
    flags = np.stack([np.array([codes[cell] for cell in columns[name]], np.int8) for name in names], axis=1)
    is_blank, is_unlabeled = (flags == blank).all(axis=1), (flags == unknown).any(axis=1)
    if (flags <= 0).any() or (flags == 1).sum(axis=1).max() <= 1:
        is_unlabeled |= is_blank
    if not np.isin(flags[~is_unlabeled], (0, blank)).any():  # -1 is the negative value, not a third one.
        flags[flags == -1] = 0
    flags[flags > 1] = 0
    return flags, is_unlabeled


def _infer_numeric_tasks(name: str, quantities: list[table_cells.Quantity]) -> list[str]:
    words = set(split_words(name))
    values = {value for item in quantities for value in item.values.values()}
    if not all(value.is_integer() for value in values) or words & _NUMERIC_HEADER_WORDS:
        return ["regression"]
    if unit := max(item.unit for item in quantities):
        return ["classification", "regression"] if unit.isalpha() else ["regression"]
    is_dense = min(values) in (0, 1) and max(values) < 2 * len(values)
    has_few_values = len(values) <= _MAX_CATEGORICAL_VALUES
    has_class_header = bool(words & _CLASS_HEADER_WORDS) or name.isdecimal()
    class_evidence_count = sum((is_dense, has_few_values, has_class_header))
    if len(values) <= 2 or class_evidence_count >= 2:
        return ["classification"]
    return ["classification", "regression"] if class_evidence_count else ["regression"]


def _infer_text_tasks(cells: list[str], has_plural_header: bool) -> list[str]:
    """Returns the possible tasks for a text column with the distinct, non-null `cells`."""
    if all(cell.startswith("[") and cell.endswith("]") for cell in cells):
        return ["multi_label"]
    separator = table_cells.detect_list_separator(cells)
    label_lists = list(table_cells.split_list_cells(cells, separator).values())
    multi_label_lists = [labels for labels in label_lists if len(labels) > 1]
    if not multi_label_lists:
        return ["classification"]
    single_labels = {labels[0] for labels in label_lists if len(labels) == 1}
    is_composite = list(map(single_labels.issuperset, multi_label_lists))
    counts = collections.Counter(label for labels in label_lists for label in set(labels))
    has_shared_label, has_combinations = max(counts.values()) > 1, len(counts) < len(cells)
    has_delimiter = " " not in separator
    if all(label.isdecimal() for label in counts):
        return ["multi_label"]
    if all(is_composite) or (any(is_composite) and (has_plural_header or has_delimiter)):
        return ["multi_label"]
    if has_shared_label and (
        separator == "[;|]" or (has_plural_header and (has_delimiter or has_combinations))
    ):
        return ["multi_label"]
    if (
        "," in separator
        and not has_plural_header
        and all(counts[labels[0]] == 1 for labels in multi_label_lists)
    ):
        return ["classification"]  # In "Portland, OR" and "Salem, OR", the first part determines the second.
    # "red apple" and "green apple" are classes, but "haze road" and "clear road water" may be label lists.
    is_ragged = len(set(map(len, label_lists))) > 1
    has_frequent_tag = has_plural_header and max(counts.values()) > len(cells) / 2
    if has_delimiter or any(is_composite) or (is_ragged and (has_combinations or has_frequent_tag)):
        return ["classification", "multi_label"]
    return ["classification"]


def infer_column_tasks(name: str, cells: Sequence[str]) -> list[str]:
    """Returns the possible tasks for one column, most likely first."""
    counts = {cell: count for cell, count in collections.Counter(cells).items() if not is_null_cell(cell)}
    if not counts:
        return []
    quantities = {cell: quantity for cell in counts if (quantity := parse_quantity(cell))}
    numeric_fraction = sum(counts[cell] for cell in quantities) / sum(counts.values())
    has_plural_header = not _MULTI_LABEL_HEADER_WORDS.isdisjoint(split_words(name))
    has_lists = has_plural_header and any("," in cell for cell in counts)
    has_several_units = len({item.unit for item in quantities.values() if item.unit.isalpha()}) > 1
    if numeric_fraction <= 0.5 or has_lists or has_several_units:
        return _infer_text_tasks(list(counts), has_plural_header)
    tasks = _infer_numeric_tasks(name, list(quantities.values()))
    if numeric_fraction == 1:
        return tasks
    text_tasks = _infer_text_tasks(list(counts), has_plural_header)
    if "regression" not in tasks or text_tasks == ["multi_label"]:
        return text_tasks
    # A few stray cells in a numeric column are skipped.
    return tasks if numeric_fraction > 0.8 else ["regression", *text_tasks]


def is_label_header(name: str) -> bool:
    """Returns whether `name` is a plain name for labels, such as "label", "class_id" or "target"."""
    words = set(split_words(name)) - {"id", "name"}
    return bool(words) and words <= _LABEL_HEADER_WORDS


def _is_identifier_column(name: str, cells: Sequence[str]) -> bool:
    """Returns whether a column is empty, or holds row numbers, file names or URLs."""
    distinct_cells, words = [cell for cell in set(cells) if not is_null_cell(cell)], split_words(name)
    if all(file_listing.has_image_suffix(cell) or "://" in cell for cell in distinct_cells):
        return True
    if _LABEL_HEADER_WORDS.intersection(words):
        return False
    # "species_id" is a label, but "row_id", whose values are unique, is not.
    is_unique = len(distinct_cells) == len(cells)
    return words[:1] == ("unnamed",) or (
        bool(_INDEX_HEADER_WORDS.intersection(words)) and (len(words) == 1 or is_unique)
    )


def list_informative_columns(columns: TableColumns) -> list[str]:
    """Returns the names of the columns that describe an image's content, unlike its identity or its size."""
    names = [name for name, cells in columns.items() if not _is_identifier_column(name, cells)]
    size_names = [name for name in names if name.lower() in ("width", "height")]
    return [name for name in names if name not in size_names or len(size_names) < 2]


def _is_class_id_column(cells: Sequence[str], name_cells: Sequence[str]) -> bool:
    """Returns whether `cells` are integer ids of the class names in `name_cells`, and therefore redundant."""
    pairs = set(zip(cells, name_cells, strict=True))
    is_bijection = len(pairs) == len(set(cells)) == len(set(name_cells)) < len(cells)
    return is_bijection and all(cell.isdecimal() and parse_quantity(name) is None for cell, name in pairs)


def _infer_multi_column_task(columns: TableColumns, names: Sequence[str]) -> str | None:
    """Returns the task for which the columns `names` form one label, or None."""
    if all(is_flag_column(columns[name]) for name in names):
        flags, is_unlabeled = parse_flag_columns(columns, names)
        is_one_hot = (flags >= 0).all() and (flags[~is_unlabeled].sum(axis=1) == 1).all()
        return "classification" if is_one_hot else "multi_label"
    if all(infer_column_tasks(name, columns[name]) == ["regression"] for name in names):
        return "regression"
    return None


def _is_valid_spec(columns: TableColumns, spec: LabelSpec) -> bool:
    cell_lists = [columns[name] for name in spec.columns]
    if spec.task == "regression":
        return all(any(map(parse_quantity, cells)) for cells in cell_lists)
    return len(cell_lists) == 1 or all(map(is_flag_column, cell_lists))


def _is_free_text_column(name: str, cells: Sequence[str]) -> bool:
    """Returns whether a column has a different text in each row, as timestamps and captions do."""
    is_unique = len(set(cells)) == len(cells) > _MAX_CATEGORICAL_VALUES
    return is_unique and not is_label_header(name) and infer_column_tasks(name, cells) == ["classification"]


def _find_label_column_groups(columns: TableColumns) -> list[list[str]]:
    """Returns each group of one or more columns that may hold the labels."""
    names = list_informative_columns(columns)
    names = [name for name in names if not _is_free_text_column(name, columns[name])] or names
    if len(names) > 1 and not any(map(is_label_header, names)) and _infer_multi_column_task(columns, names):
        return [names]
    name_columns = [columns[name] for name in names[:20] if not table_cells.is_numeric_column(columns[name])]
    names = [
        name for name in names if not any(_is_class_id_column(columns[name], cells) for cells in name_columns)
    ]
    if label_names := list(filter(is_label_header, names)):
        return [[name] for name in label_names]
    names = [name for name in names if len(set(columns[name])) > 1] or names
    flag_names = [name for name in names if is_flag_column(columns[name])]
    if len(flag_names) > 1:
        return [[name] for name in names if not is_flag_column(columns[name])] + [flag_names]
    return [[name] for name in names]


def infer_label_specs(columns: TableColumns, label_column: str | None, task: str | None) -> list[LabelSpec]:
    """Returns each plausible interpretation of `columns`, constrained by the user's `label_column` and `task`."""
    if label_column:
        names = [label_column] if label_column in columns else label_column.split(",")
        groups = [[resolve_column_name(name, list(columns), "--label_column") for name in names]]
    else:
        groups = _find_label_column_groups(columns)
    specs = []
    for group in map(tuple, groups):
        if len(group) > 1:
            specs.append(LabelSpec(group, _infer_multi_column_task(columns, group) or "regression"))
        else:
            specs += [LabelSpec(group, name) for name in infer_column_tasks(group[0], columns[group[0]])]
    if task in IMAGE_LEVEL_TASKS:
        matches = [spec for spec in specs if spec.task == task]
        specs = matches or list(dict.fromkeys(spec._replace(task=task) for spec in specs))
    return [spec for spec in specs if _is_valid_spec(columns, spec)]
