"""A reader for delimited text files that detects the delimiter, the header row and the image column."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_resnet.data.formats import annotation_io
from keras_resnet.data.formats.image_lookup import ImageResolver
from keras_resnet.data.split_names import split_words
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab")
_DELIMITERS = (",", "\t", ";", "|", " ")
_IMAGE_HEADER_WORDS = set(
    "image images img file files filename filenames fname path paths filepath name id imageid photo picture".split()
)
# The number of rows sampled to detect the delimiter and the image column.
_SAMPLE_ROW_COUNT = 2000
_MAX_COLUMNS = 25_000
_IMAGE_SUFFIX_REGEX = "|".join(map(re.escape, file_listing.IMAGE_SUFFIXES))
_LEADING_IMAGE_PATH_PATTERN = re.compile(rf"(.*?(?:{_IMAGE_SUFFIX_REGEX}))(?:\s|$)(.*)", re.IGNORECASE)
_JOINED_ID_PATTERN = re.compile(rf"(.+?(?:{_IMAGE_SUFFIX_REGEX}))_(.+)", re.IGNORECASE)
csv.field_size_limit(max(csv.field_size_limit(), 2**27))  # A run-length mask exceeds the default.


class TableRow(NamedTuple):
    """The cells of a row, with its line number in the file."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class LabelTable:
    """A parsed table with at least one column of image names.

    Attributes:
        file: The path of the table.
        columns: The column names, which are "1", "2", ... without a header.
        has_header: Whether the file has a header row.
        line_numbers: The line number of each row.
        rows: The data rows, padded to one cell per column.
        image_columns: The columns that name the most images. More than one is ambiguous.
        notes: Messages about how the file was read.
    """

    file: str
    columns: list[str]
    has_header: bool
    line_numbers: list[int]
    rows: list[list[str]]
    image_columns: list[str]
    notes: Sequence[str] = ()

    def get_column(self, name: str) -> list[str]:
        """Returns the cells of the column `name`."""
        index = self.columns.index(name)
        return [row[index] for row in self.rows]


def _split_on_whitespace(line: str) -> list[str]:
    """Splits a line into cells. A leading file name with an image suffix may contain spaces."""
    match = _LEADING_IMAGE_PATH_PATTERN.match(line.strip())
    return [match[1], *match[2].split()] if match else line.split()


def _iter_rows(text: str, delimiter: str, strict: bool = False) -> Iterator[TableRow]:
    """Yields the non-empty rows of `text`."""
    lines = io.StringIO(text, newline=None)
    if delimiter == " ":
        rows = (
            TableRow(line_number, _split_on_whitespace(line)) for line_number, line in enumerate(lines, 1)
        )
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        rows = (TableRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return (row for row in rows if any(row.cells))


def _split_joined_ids(rows: list[TableRow]) -> list[TableRow]:
    """Splits a first column such as Image_Label, whose cells are like "1.jpg_cat", into two columns."""
    if len(rows) < 2 or "_" not in rows[0].cells[0]:
        return rows
    header, *body = rows
    split_rows = [TableRow(header.line_number, [*header.cells[0].rsplit("_", 1), *header.cells[1:]])]
    for line_number, (joined_id, *cells) in body:
        if not (match := _JOINED_ID_PATTERN.fullmatch(joined_id)) or file_listing.has_image_suffix(joined_id):
            return rows
        split_rows.append(TableRow(line_number, [*match.groups(), *cells]))
    return split_rows


def _find_image_names(rows: list[TableRow], resolver: ImageResolver) -> list[set[str]]:
    """Returns, for each of the first 50 columns, the cells that name an image."""
    columns = itertools.zip_longest(*(row.cells[:50] for row in rows), fillvalue="")
    return [set(filter(resolver.has_image, set(column))) for column in columns]


def _detect_delimiter(text: str, resolver: ImageResolver) -> str | None:
    """Returns the delimiter for which one column names the most images, or None if no column names any.

    In a tie, bare integers lose, because they match by chance. Then the shortest cells win, because a wrong
    delimiter joins other cells to the paths.
    """
    scores = {}
    for delimiter in _DELIMITERS:
        try:
            rows = _split_joined_ids(list(itertools.islice(_iter_rows(text, delimiter), _SAMPLE_ROW_COUNT)))
        except csv.Error:
            continue
        if image_names := max(_find_image_names(rows, resolver), key=len, default=None):
            is_numeric = all(map(str.isdecimal, image_names))
            scores[delimiter] = len(image_names), not is_numeric, -sum(map(len, image_names))
    return max(scores, key=scores.__getitem__, default=None)


def _is_image_header(name: str) -> bool:
    return not _IMAGE_HEADER_WORDS.isdisjoint(split_words(name)) and not re.search(r"\d\d|\d$", name)


def _find_header_row(rows: list[TableRow], image_index: int) -> TableRow | None:
    """Returns the header among the `rows` above the first image, which may include a title and missing images."""
    rows = [row for row in rows if len(row.cells) > image_index]
    rows = [row for row in rows if not file_listing.has_image_suffix(row.cells[image_index])]
    keyword_rows = [row for row in rows if _is_image_header(row.cells[image_index])]
    wide_keyword_rows = [row for row in keyword_rows if sum(map(bool, row.cells)) > 1]
    wide_rows = [row for row in rows if len(row.cells) > 1 and not re.search(r"\d", row.cells[image_index])]
    return next(reversed(wide_keyword_rows or wide_rows or keyword_rows), None)


def _split_header(rows: list[TableRow], image_names: list[set[str]]) -> tuple[list[str], list[TableRow]]:
    """Returns the header's cells ([] without a header) and the data rows, dropping any title rows."""
    names = max(image_names, key=len)
    column = image_names.index(names)
    start = next(index for index, row in enumerate(rows) if names & set(row.cells[column : column + 1]))
    if header := _find_header_row(rows[:start], column):
        return header.cells, [row for row in rows if row.line_number > header.line_number]
    return [], [row for row in rows[:start] if len(row.cells) == len(rows[start].cells)] + rows[start:]


def _make_column_names(header: list[str], column_count: int) -> list[str]:
    """Returns `column_count` names. Blank and duplicate names get their column number as a suffix."""
    if not header:
        return [str(number) for number in range(1, column_count + 1)]
    names: dict[str, None] = {}
    for number, name in enumerate(header + [""] * (column_count - len(header)), 1):
        names[name if name and name not in names else f"{name or 'unnamed'} {number}"] = None
    return [*names, *map(str, range(len(names), column_count))]


def _find_image_columns(image_names: list[set[str]], header: list[str], is_requested: bool) -> list[int]:
    """Returns the indices of the columns that most likely name the images.

    Integers such as epochs or row numbers match files like 1.jpg by chance, so they need an image-like header.
    """
    header = header + [""] * len(image_names)
    scores = []
    for index, names in enumerate(image_names):
        is_numeric = all(name.isdecimal() for name in names)
        has_image_header = _is_image_header(header[index])
        is_unnamed = not any(header) or (index == 0 and not header[0])
        is_plausible = not is_numeric or has_image_header or is_requested or is_unnamed
        is_large = 2 * len(names) > max(map(len, image_names))
        scores.append((is_large and is_plausible, is_large and not is_numeric, len(names), has_image_header))
    return [index for index, score in enumerate(scores) if score == max(scores) and score[0]]


def build_label_table(
    file: str, rows: list[TableRow], resolver: ImageResolver, is_requested: bool, delimiter: str = ""
) -> LabelTable | None:
    """Returns the table with the non-empty `rows`, or None if no column names an image that `resolver` can find.

    Args:
        file: The path that the rows come from.
        rows: The rows, including any title and header.
        resolver: The index of the dataset's images.
        is_requested: Whether the user named the file or its image column, which disables plausibility checks.
        delimiter: The delimiter, for a text file.
    """
    rows = _split_joined_ids(rows)
    image_names = _find_image_names(rows[:_SAMPLE_ROW_COUNT], resolver)
    if not any(image_names):
        return None
    header, rows = _split_header(rows, image_names)
    if delimiter == " " and len({len(row.cells) for row in rows}) > 1 and len(header) < 3:
        # Each line is an image name followed by a variable number of labels.
        rows = [TableRow(line_number, [cells[0], " ".join(cells[1:])]) for line_number, cells in rows]
        image_names = image_names[:1]

    width = max(len(header), *(len(row.cells) for row in rows))
    if width > _MAX_COLUMNS or width * len(rows) > 10 * sum(len(row.cells) for row in rows) + 10**7:
        raise InputError(f"{file} has a row of {width} cells, far more than its other rows or the limit.")
    if delimiter == " " and header and width > len(header) and not is_requested:
        return None  # The file is prose that mentions some images.
    if header and (line := next((row.line_number for row in rows if any(row.cells[len(header) :])), None)):
        raise InputError(f"{file}, line {line} has more cells than the header. Quote any {delimiter!r}.")
    if header:  # Concatenated files repeat their header.
        rows = [row for row in rows if row.cells != header]
    columns = _make_column_names(header, width)
    image_indices = _find_image_columns(image_names[:width], header, is_requested)
    image_columns = [columns[index] for index in image_indices]
    cells = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    return LabelTable(file, columns, bool(header), [row.line_number for row in rows], cells, image_columns)


def read_delimited_table(file: str, resolver: ImageResolver, is_requested: bool) -> LabelTable | None:
    """Returns the table in the text file `file`, as `build_label_table` does."""
    text = annotation_io.read_text(file, "table")
    if not (delimiter := _detect_delimiter(text[: 2**20], resolver)):
        return None
    try:
        rows = list(_iter_rows(text, delimiter, strict=True))
    except csv.Error as error:
        raise InputError(f"{file} is not a well-formed table: {error}. Check its quotation marks.") from error
    return build_label_table(file, rows, resolver, is_requested, delimiter)
