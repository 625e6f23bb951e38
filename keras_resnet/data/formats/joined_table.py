"""The rows of a dataset's tables, concatenated and resolved to image files and splits."""

import collections
import functools
from collections.abc import Sequence

from keras_resnet.data import class_matching
from keras_resnet.data.formats import table_cells
from keras_resnet.data.formats.candidates import ScanContext
from keras_resnet.data.formats.csv_reader import LabelTable
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, parse_split_name, split_words
from keras_resnet.utils.errors import InputError, format_truncated

_SPLIT_HEADER_WORDS = set("split set subset partition usage stage phase fold dataset".split())


class JoinedTable:
    """The concatenated rows of a dataset's tables, restricted to those whose image exists.

    Attributes:
        files: The paths of the tables.
        has_header: Whether the tables have a header row.
        notes: Messages about how the tables were read.
        paths: The image path of each row.
        splits: The split of each row.
        locations: The file and line of each row, for messages.
        columns: The cells of each column, except the image and split columns.
        missing: For each split, the reason for each dropped row, by its location.
        ambiguity_error: Describes the first image name that matches several images, or is "".
    """

    def __init__(self) -> None:
        self.files: list[str] = []
        self.has_header = True
        self.notes: list[str] = []
        self.paths: list[str] = []
        self.splits: list[str] = []
        self.locations: list[str] = []
        self.columns: dict[str, list[str]] = {}
        self.missing: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.ambiguity_error = ""

    def append_rows(self, scan: ScanContext, table: LabelTable, image_column: str, file_split: str) -> None:
        """Appends the rows of `table`, grouped by split. `file_split` applies if it has no split column."""
        names, parts = table.get_column(image_column), scan.tree.to_parts(table.file)
        split_column, row_splits = _find_split_column(table, scan.options.label_column, file_split)
        offset, rows = len(self.paths), []
        self.files.append(table.file)
        self.has_header &= table.has_header
        self.notes += table.notes
        for split in dict.fromkeys(row_splits):
            indices = [index for index, row_split in enumerate(row_splits) if row_split == split]
            source_parts = (*parts, split) if split_column else parts
            paths, error = scan.resolver.resolve_paths([names[index] for index in indices], source_parts)
            if error and not self.ambiguity_error:
                self.ambiguity_error = f"In {table.file}, {error}"
            for index, path in zip(indices, paths, strict=True):
                location = f"{table.file}, line {table.line_numbers[index]}"
                if path:
                    rows.append(table.rows[index])
                    self.paths.append(path)
                    self.locations.append(location)
                    self.splits.append(scan.tree.infer_file_split(path) if split == ALL_SPLIT else split)
                else:
                    self.missing[split][location] = f"there is no image {names[index]!r}"
        for index, name in enumerate(table.columns):
            if name not in (image_column, split_column):
                self.columns.setdefault(name, [""] * offset).extend(row[index] for row in rows)
        for cells in self.columns.values():
            cells.extend([""] * (len(self.paths) - len(cells)))

    def get_cells(self, index: int, column_names: Sequence[str]) -> list[str]:
        """Returns the cells of row `index` in the columns `column_names`."""
        return [self.columns[name][index] for name in column_names]

    def has_values(self, indices: list[int], column_names: Sequence[str]) -> bool:
        """Returns whether any cell in the rows `indices` and the columns `column_names` is non-empty."""
        return any(self.columns[name][index] for name in column_names for index in indices)

    def describe_unread_columns(self, read_columns: Sequence[str]) -> list[str]:
        """Returns a note on the non-empty columns other than `read_columns`, or [] if there are none."""
        read_names = set(read_columns)
        names = [name for name, cells in self.columns.items() if name not in read_names and any(cells)]
        note = f"Columns that are not read: {format_truncated(names)}. --label_column selects one."
        return [note] if names else []

    @functools.cached_property
    def has_repeated_images(self) -> bool:
        """Whether any image has several rows that differ. Valid after the last `append_rows`."""
        image_count = len(set(self.paths))
        if image_count == len(self.paths):
            return False
        return image_count < len(set(zip(self.paths, *self.columns.values(), strict=True)))


def _parse_split_cell(cell: str) -> str:
    cell = cell.translate(class_matching.FULLWIDTH_TO_ASCII)
    return find_split_in_name(cell) or class_matching.normalize_name(cell).lower() or ALL_SPLIT


def _parse_split_flag(cell: str, split: str, location: str) -> str:
    """Returns `split` if the boolean `cell` is true, or else the complementary split."""
    flag = table_cells.parse_flag_cell(cell or "0")
    if flag is None:
        raise InputError(f"{location} must be yes or no, not {cell!r}.")
    other_split = "validation" if split == "train" else "train"
    return split if flag == 1 else other_split


def _find_split_column(table: LabelTable, label_column: str | None, file_split: str) -> tuple[str, list[str]]:
    """Returns the name of the split column ("" if none) and each row's split. A flag like is_valid qualifies."""
    for index, name in enumerate(table.columns):
        if name == label_column or name in table.image_columns:
            continue
        cells, words = [row[index] for row in table.rows], split_words(name)
        values = set(cells) - {""}
        has_split_header = not _SPLIT_HEADER_WORDS.isdisjoint(words)
        splits = {value: parse_split_name(value.lower().replace("trainval", "train")) for value in values}
        split_count = len(set(splits.values()) - {None})
        if (split_count and has_split_header) or (split_count > 1 and all(splits.values())):
            return name, [splits.get(cell) or _parse_split_cell(cell) for cell in cells]
        if words[:1] == ("is",) and (split := parse_split_name(name[2:])):
            return name, [_parse_split_flag(cell, split, f"{table.file}: {name}") for cell in cells]
    return "", [file_split] * len(table.rows)
