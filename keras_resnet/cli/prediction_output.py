"""Terminal and CSV formatting of prediction rows. Importing this module loads TensorFlow."""

from typing import Any

from keras_resnet.api.predict import Predictor
from keras_resnet.report.sections import format_quantity
from keras_resnet.tasks.base import PredictionRow
from keras_resnet.utils.errors import escape_unprintable

type CsvTable = tuple[list[str], list[list[Any]]]  # (header, records)


def _zip_fields(row: PredictionRow, *fields: str) -> list[tuple[Any, ...]]:
    return list(zip(*(row[field] for field in fields), strict=True))


def format_prediction_text(row: PredictionRow) -> str:
    """Returns `row` as terminal text: one line per image, plus one line per detected box."""
    file = escape_unprintable(row["file"])
    if "boxes" in row:
        lines = [
            f"\n  {escape_unprintable(name)} {score:.3f} at {list(map(round, box))}"
            for name, score, box in _zip_fields(row, "classes", "scores", "boxes")
        ]
        return f"{file}:{''.join(lines) or ' nothing found'}"
    if "values" in row:
        items = [f"{name} {format_quantity(value)}" for name, value in _zip_fields(row, "targets", "values")]
    elif "shares" in row:
        items = [f"{name} {fraction:.1%}" for name, fraction in _zip_fields(row, "classes", "shares")]
    else:
        items = [f"{name} {score:.3f}" for name, score in _zip_fields(row, "classes", "scores")]
    return f"{file}: {escape_unprintable(', '.join(items)) or 'no label'}"


def _build_top_k_table(row: PredictionRow, predictor: Predictor) -> CsvTable:
    suffixes = ["", *(f"_{rank}" for rank in range(2, len(row["classes"]) + 1))]
    header = [column + suffix for suffix in suffixes for column in ("class", "score")]
    return header, [[cell for pair in _zip_fields(row, "classes", "scores") for cell in pair]]


def _build_label_table(row: PredictionRow, predictor: Predictor) -> CsvTable:
    scores = dict(_zip_fields(row, "classes", "scores"))
    labels = [name for name, score in scores.items() if score >= predictor.display_options["min_score"]]
    return ["labels", *predictor.class_names], [["|".join(labels), *map(scores.get, predictor.class_names)]]


def _build_box_table(row: PredictionRow, predictor: Predictor) -> CsvTable:
    header = ["class", "score", "x0", "y0", "x1", "y1"]
    detections = _zip_fields(row, "classes", "scores", "boxes")
    records = [[name, score, *(round(value, 1) for value in box)] for name, score, box in detections]
    return header, records or [[None] * len(header)]


def _build_area_table(row: PredictionRow, predictor: Predictor) -> CsvTable:
    fractions = dict(_zip_fields(row, "indices", "shares"))
    return predictor.class_names, [[fractions.get(index, 0.0) for index in range(len(predictor.class_names))]]


_TABLE_BUILDERS = {
    "classification": _build_top_k_table,
    "multi_label": _build_label_table,
    "regression": lambda row, predictor: (row["targets"], [row["values"]]),
    "detection": _build_box_table,
    "segmentation": _build_area_table,
}


def build_prediction_table(row: PredictionRow, predictor: Predictor) -> CsvTable:
    """Returns the CSV header and records of `row`. All rows of one call of `predictor` have the same header.

    A detector has one record per box, or one empty record if there is no box. Other tasks have one record.
    """
    header, records = _TABLE_BUILDERS[predictor.task.name](row, predictor)
    output_paths = {field: row[field] for field in ("mask", "picture") if field in row}
    records = [[row["file"], *record, *output_paths.values()] for record in records]
    return ["file", *header, *output_paths], records
