"""Files that name the classes of masks: class lists, color maps, class tables and data.yaml."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_resnet.data.formats import annotation_io, class_lists, yolo_config
from keras_resnet.data.formats.candidates import ScanContext
from keras_resnet.data.formats.file_tree import DirectoryNode
from keras_resnet.data.formats.mask_values import parse_hex_color
from keras_resnet.image import mask_io
from keras_resnet.utils.errors import InputError

_LIST_FILENAMES = ("label_colors.txt", "labelmap.txt", "classes.txt", "class_names.txt", "_classes.txt")
_TABLE_FILENAME_PATTERN = re.compile(r".*(class|colou?r|palette|label_?map).*\.csv")
_NAME_COLUMNS = ("name", "classname", "classnames", "class", "labelname", "label", "category")
_COLOR_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"), ("hex",), ("color",), ("colour",), ("rgb",))
_INDEX_COLUMNS = ("pixelvalue", "value", "index", "classindex", "classid", "id")
_COLOR_REGEX = r"\(?(?P<rgb>\d{1,9}[\s,]+\d{1,9}[\s,]+\d{1,9})\)?|#(?P<hex>[0-9a-fA-F]{6})"
_COLOR_LINE_PATTERNS = (
    rf"(?P<name>.+?)[\s:,;]+(?:{_COLOR_REGEX})[\s:]*",
    rf"(?:{_COLOR_REGEX})[\s:,;]+(?P<name>.+)",
)


@dataclass(frozen=True)
class MaskLabelMap:
    """The content of a label map.

    Attributes:
        file: Its path, or "" if the dataset has none.
        names: The class names by index, sorted.
        has_indices: Whether the file states the indices, which are otherwise line numbers from 0.
        colors: The packed color of each name, or [] if the file has none.
    """

    file: str = field(default="", compare=False)
    names: dict[int, str] = field(default_factory=dict)
    has_indices: bool = False
    colors: Sequence[int] = ()


def _parse_color(match: re.Match[str]) -> int:
    if match["hex"]:
        return parse_hex_color(match["hex"])
    return int(mask_io.pack_colors(np.minimum(255, [int(text) for text in re.findall(r"\d+", match["rgb"])])))


def _read_list(file: str) -> MaskLabelMap:
    """Reads one class name per line, optionally with its index or its color."""
    lines = list(map(annotation_io.parse_class_name, annotation_io.read_lines(file)))
    lines = [line for line in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    for pattern in _COLOR_LINE_PATTERNS:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if lines and len(matches) == len(lines):
            names = dict(enumerate(match["name"] for match in matches))
            return MaskLabelMap(file, names, colors=list(map(_parse_color, matches)))
    names = class_lists.parse_class_list(lines, file)
    return MaskLabelMap(file, names, has_indices=set(lines).isdisjoint(names.values()))


def _find_table_columns(file: str) -> tuple[list[int], list[int], list[int]]:
    """Returns the positions of a CSV file's name column, index column and color columns. Each may be []."""
    first_line = annotation_io.read_file_prefix(file, 1024).partition(b"\n")[0].decode(errors="replace")
    header = [re.sub(r"[^a-z]", "", cell.lower()) for cell in first_line.split(",")]
    color_columns = next((columns for columns in _COLOR_COLUMNS if set(columns) <= set(header)), ())
    return (
        [header.index(column) for column in _NAME_COLUMNS if column in header][:1],
        [header.index(column) for column in _INDEX_COLUMNS if column in header][:1],
        [header.index(column) for column in color_columns],
    )


def _is_class_table(file: str) -> bool:
    if not _TABLE_FILENAME_PATTERN.fullmatch(os.path.basename(file).lower()):
        return False
    name_columns, index_columns, color_columns = _find_table_columns(file)
    return bool(name_columns and (index_columns or color_columns))


def _read_table(file: str) -> MaskLabelMap:
    [name_column], index_columns, color_columns = _find_table_columns(file)
    names, colors = {}, {}
    for position, line in enumerate(annotation_io.read_lines(file)[1:]):
        try:
            row = next(csv.reader([line], skipinitialspace=True))
            index = int(row[index_columns[0]]) if index_columns else position
            if index in names:
                raise ValueError
            names[index] = annotation_io.parse_class_name(row[name_column])
            if text := " ".join(row[column].strip() for column in color_columns):
                match = re.fullmatch(_COLOR_REGEX, text) or re.fullmatch(_COLOR_REGEX, f"#{text}")
                if not match:
                    raise ValueError
                colors[index] = _parse_color(match)
        except (ValueError, IndexError, csv.Error):
            raise InputError(
                f"{file} has the row {line!r}. Each needs a class name with its own integer value or color."
            ) from None
    sorted_colors = [colors[index] for index in sorted(colors)]
    return MaskLabelMap(file, dict(sorted(names.items())), bool(index_columns), sorted_colors)


def _list_directory_files(directory: DirectoryNode) -> list[str]:
    """Returns the label maps in `directory`, the most explicit kind first."""
    files = {os.path.basename(file).lower(): file for file in directory.other_files}
    return [
        *filter(_is_class_table, directory.find_files(".csv")),
        *(files[name] for name in _LIST_FILENAMES if name in files),
        *yolo_config.list_yaml_configs([directory]),
    ]


def find_label_map_files(directories: Iterable[DirectoryNode]) -> dict[DirectoryNode, list[str]]:
    """Returns the label maps in the nearest directory that has any, at or above each of `directories`."""
    files_by_directory: dict[DirectoryNode, list[str]] = {}
    for directory in directories:
        for node in directory.walk_to_root():
            if node not in files_by_directory:
                files_by_directory[node] = _list_directory_files(node)
            if files_by_directory[node]:
                break
    return {node: files for node, files in files_by_directory.items() if files}


def _read_file(scan: ScanContext, directory: DirectoryNode, file: str) -> MaskLabelMap:
    if file.lower().endswith(".csv"):
        return _read_table(file)
    if file.lower().endswith(".txt"):
        return _read_list(file)
    config = yolo_config.find_yaml_config(scan, directory)
    return MaskLabelMap(config.file, config.class_names, has_indices=True) if config else MaskLabelMap()


def read_label_map(scan: ScanContext, files_by_directory: dict[DirectoryNode, list[str]]) -> MaskLabelMap:
    """Returns the label map among the result of `find_label_map_files`, whose directories must agree."""
    label_maps = [_read_file(scan, node, files[0]) for node, files in files_by_directory.items()]
    for other in label_maps[1:]:
        if other != label_maps[0]:
            raise InputError(f"{label_maps[0].file} and {other.file} name different classes. Keep one.")
    return label_maps[0] if label_maps else MaskLabelMap()
