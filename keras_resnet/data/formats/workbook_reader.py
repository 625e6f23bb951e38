"""A reader for tables in Excel workbooks (.xlsx)."""

import io
import re
import zipfile
import zlib
from dataclasses import replace
from typing import Any

import python_calamine

from keras_resnet.data.formats import annotation_io, csv_reader
from keras_resnet.data.formats.csv_reader import LabelTable, TableRow
from keras_resnet.data.formats.image_lookup import ImageResolver
from keras_resnet.data.split_names import find_split_in_name
from keras_resnet.utils.errors import InputError, format_truncated

_MAX_CELL_COUNT = 2 * 10**7
_CELL_REFERENCE_PATTERN = re.compile(rb"""\br=["']([A-Z]{1,3})(\d{1,9})["']""")


def _check_workbook_size(file: str, content: bytes) -> None:
    """Raises `InputError` if the workbook is too large in memory, where each sheet is a dense rectangle."""
    max_megabytes = annotation_io.MAX_MEGABYTES_BY_FILE_TYPE["table"]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        if sum(member.file_size for member in members) > max_megabytes * 10**6:
            raise InputError(f"{file} is over the limit of {max_megabytes} MB when unpacked. Save it as CSV.")
        for member in members:
            row_count, column_letters = 0, set()
            for match in _CELL_REFERENCE_PATTERN.finditer(archive.read(member)):
                column_letters.add(match[1])
                row_count = max(row_count, int(match[2]))
            if row_count * max(map(_parse_column_number, column_letters), default=0) > _MAX_CELL_COUNT:
                raise InputError(
                    f"{file} has a sheet that spans over {_MAX_CELL_COUNT:,} cells. Save it as CSV."
                )


def _parse_column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _format_cell(value: object) -> str:
    if isinstance(value, python_calamine.CellError):
        return value.value
    # Excel stores every number as a float, including ids and class indices.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_rows(sheet: python_calamine.CalamineSheet) -> list[TableRow]:
    """Returns the non-empty rows of `sheet`. Vertically merged cells all have the value of the first."""
    values: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in values[top + 1 : bottom + 1]:
            row[left : left + 1] = values[top][left : left + 1]
    first_column = sheet.start[1] if sheet.start else 0
    rows = (
        TableRow(number, list(map(_format_cell, row[first_column:]))) for number, row in enumerate(values, 1)
    )
    return [row for row in rows if any(row.cells)]


def _read_visible_sheets(file: str) -> dict[str, list[TableRow]]:
    content = annotation_io.read_bytes(file, "table")
    try:
        _check_workbook_size(file, content)
        with python_calamine.load_workbook(io.BytesIO(content)) as workbook:
            return {
                sheet.name: _read_rows(workbook.get_sheet_by_name(sheet.name))
                for sheet in workbook.sheets_metadata
                if sheet.visible == python_calamine.SheetVisibleEnum.Visible
                and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
            }
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(
            f"{file} cannot be read as a workbook: {error}. Save it again, without a password."
        ) from error


def _concatenate_sheets(file: str, tables: dict[str, LabelTable]) -> LabelTable:
    """Returns the rows of all `tables`, with a split column that holds each row's sheet name."""
    first_table = next(iter(tables.values()))
    splits = {name: find_split_in_name(name) or "" for name in tables}
    if not all(splits.values()) or any(table.columns != first_table.columns for table in tables.values()):
        raise InputError(
            f"The sheets {format_truncated(tables)} of {file} all name images. Hide all but one, or give them "
            "the same columns and names such as train and validation."
        )
    return replace(
        first_table,
        columns=["sheet (split)", *first_table.columns],
        line_numbers=[number for table in tables.values() for number in table.line_numbers],
        rows=[[splits[name], *row] for name, table in tables.items() for row in table.rows],
    )


def read_workbook_table(file: str, resolver: ImageResolver, is_requested: bool) -> LabelTable | None:
    """Returns the table in the visible sheets of `file` that name images, as `build_label_table` does."""
    tables = {}
    for name, rows in _read_visible_sheets(file).items():
        table = csv_reader.build_label_table(file, rows, resolver, is_requested)
        if table and table.image_columns:
            tables[name] = table
    return _concatenate_sheets(file, tables) if len(tables) > 1 else next(iter(tables.values()), None)
