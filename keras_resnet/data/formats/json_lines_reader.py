"""A reader for JSON Lines tables, such as the `metadata.jsonl` of Hugging Face's ImageFolder."""

import json
from dataclasses import replace
from typing import Any

from keras_resnet.data.formats import annotation_io, csv_reader
from keras_resnet.data.formats.csv_reader import LabelTable, TableRow
from keras_resnet.data.formats.image_lookup import ImageResolver
from keras_resnet.data.formats.table_geometry import BOX_CORNER_COLUMNS
from keras_resnet.utils.errors import InputError

_Record = dict[str, Any]


def _format_cell(value: object) -> str:
    if value is None:
        return "null"
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _has_boxes(record: _Record) -> bool:
    return isinstance(record.get("objects"), dict) and "bbox" in record["objects"]


def _expand_objects(record: _Record, location: str) -> list[_Record]:
    """Returns a record for each box in `objects`, which holds parallel lists and COCO's [x, y, width, height]."""
    if not _has_boxes(record):
        return [record]
    objects, fields = record["objects"], {key: value for key, value in record.items() if key != "objects"}
    if not all(
        isinstance(values, list) and len(values) == len(objects["bbox"]) for values in objects.values()
    ):
        raise InputError(f'{location}: each field of "objects" must be a list with one item for each box.')
    records = []
    for index, box in enumerate(objects["bbox"]):
        if not isinstance(box, list) or len(box) != 4:
            raise InputError(f'{location}: "bbox" must be a list of [x, y, width, height], not of {box!r}.')
        x, y, width, height = annotation_io.parse_coordinates(box, location)
        corners = dict(zip(BOX_CORNER_COLUMNS, (x, y, x + width, y + height), strict=True))
        attributes = {key: values[index] for key, values in objects.items() if key != "bbox"}
        records.append(fields | attributes | corners)
    return records or [fields | dict.fromkeys(BOX_CORNER_COLUMNS, "")]


def _parse_record(line: str, location: str) -> _Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}. Write one object on each line.") from error
    if not isinstance(record, dict):
        raise InputError(f"{location} is not a JSON object. Write one object on each line.")
    return record


def read_json_lines_table(file: str, resolver: ImageResolver, is_requested: bool) -> LabelTable | None:
    """Returns the table with a column for each key of the objects in `file`, as `build_label_table` does."""
    records, has_boxes = [], False
    for line_number, line in enumerate(annotation_io.read_text(file, "table").split("\n"), 1):
        if line.strip():
            location = f"{file}, line {line_number}"
            record = _parse_record(line, location)
            has_boxes |= _has_boxes(record)
            records += [(line_number, item) for item in _expand_objects(record, location)]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    if not keys:
        return None
    if len(keys) * len(records) > 10 * sum(len(record) for _, record in records) + 10**7:
        raise InputError(
            f"{file} has {len(keys)} keys, far more than each of its objects. Use the same keys in all."
        )
    rows = [
        TableRow(number, [_format_cell(record.get(key, "")) for key in keys]) for number, record in records
    ]
    table = csv_reader.build_label_table(file, [TableRow(0, keys), *rows], resolver, is_requested)
    notes = ['Each "bbox" is read as [x, y, width, height] in pixels.'] if has_boxes else []
    return replace(table, notes=notes) if table else None
