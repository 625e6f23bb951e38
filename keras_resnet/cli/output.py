"""Formatting of command results as aligned tables, JSON and CSV."""

import csv
import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from keras_resnet.config.preprocessing import is_per_band
from keras_resnet.report.problems import select_problems
from keras_resnet.utils.errors import escape_unprintable, format_truncated
from keras_resnet.utils.files import replace_non_finite

# The start of a spreadsheet formula. In locales whose list separator is ";", a cell also starts after each ";".
_CSV_FORMULA_PATTERN = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])""")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")
_MAX_PRINTED_CLASSES = 40
_MAX_PRINTED_PROBLEMS = 30
_MAX_CLASS_NAME_LENGTH = 60
_CLASS_COLUMN_TITLES = {"detection": "boxes of", "segmentation": "pixels of", "regression": "target"}


def format_json(value: Any) -> str:
    """Returns `value` as strict JSON, which has no NaN or infinity."""
    return json.dumps(replace_non_finite(value))


def _format_table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else escape_unprintable(value or "-")


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    """Returns `rows` as aligned columns under the keys of the first row. Numeric columns are right-aligned."""
    lines = [list(rows[0]), *(list(map(_format_table_cell, row.values())) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    alignments = [">" if isinstance(value, int | float) else "<" for value in rows[0].values()]
    format_specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, format_specs)).rstrip() for line in lines)


def format_metrics_table(metrics: dict[str, Any]) -> str:
    """Returns the table of overall metrics, preceded by the per-class table if `metrics` has one."""
    overall = format_table([{name: value for name, value in metrics.items() if name != "per_class"}])
    return f"{format_table(metrics['per_class'])}\n\n{overall}" if "per_class" in metrics else overall


def format_serving_commands(version: Path, metadata: dict[str, Any]) -> str:
    """Returns the shell commands that serve and query the SavedModel in the directory `version`."""
    export_root = version.parent.resolve()
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", export_root.name)
    mount_source = str(export_root).replace('"', '""')
    mount = shlex.quote(f'type=bind,"source={mount_source}",target=/models/{name},readonly')
    onednn_option = "" if metadata["precision"] == "float32" else "-e TF_ENABLE_ONEDNN_OPTS=1 "
    url = f"http://127.0.0.1:8501/v1/models/{name}"
    body = """printf '{"instances": [{"b64": "%s"}]}' "$(base64 < photo.jpg | tr -d '\\n')\""""
    query = f"curl {url}/metadata" if metadata["kind"] == "backbone" else f"{body} | curl -d @- {url}:predict"
    value_range = metadata.get("preprocessing", {}).get("value_range")
    if is_per_band(value_range) and metadata["kind"] != "backbone":
        shape = f"[batch, height, width, {len(value_range)}]"
        query = query.replace("photo.jpg", "image.tif")
        query += f"\nTF Serving takes no TIFF: send it raw values in the shape {shape}."
    return (
        f"It needs {metadata['server_needs']}. Serve it with either of these:\n"
        f"  keras-resnet serve {escape_unprintable(shlex.quote(str(export_root)))}\n"
        f"  docker run --rm -p 127.0.0.1:8501:8501 --mount {escape_unprintable(mount)} "
        f"-e MODEL_NAME={name} {onednn_option}tensorflow/serving:2.22.0\n"
        f"Query it:\n  {query}"
    )


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.7g}"
    if not isinstance(value, str) or _NEGATIVE_NUMBER_PATTERN.fullmatch(value):
        return value
    return _CSV_FORMULA_PATTERN.sub(r"\1'", escape_unprintable(value))


def write_csv_rows(rows: Iterable[Sequence[Any]]) -> None:
    """Writes `rows` to stdout as CSV, escaped against formula injection in spreadsheets."""
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_format_csv_cell, row) for row in rows)


def _format_class_statistic(value: Any) -> Any:
    """Returns a regression target's statistics as a range, and a count unchanged."""
    return f"{value['min']:g} to {value['max']:g}" if isinstance(value, dict) else value


def _format_class_lines(summary: dict[str, Any]) -> list[str]:
    """Returns the table of class statistics by split, or only the class names if there are no statistics."""
    split_stats = {split: stats for split, stats in summary["by_class"].items() if stats}
    if not split_stats:
        class_list = format_truncated(summary["classes"], _MAX_PRINTED_CLASSES)
        return [f"classes  {class_list}"] if summary["classes"] else []
    title = _CLASS_COLUMN_TITLES.get(summary["task"], "class")
    class_names = list(dict.fromkeys(name for stats in split_stats.values() for name in stats))
    rows = []
    for name in class_names[:_MAX_PRINTED_CLASSES]:
        cells = {split: _format_class_statistic(stats.get(name, 0)) for split, stats in split_stats.items()}
        label = name if len(name) <= _MAX_CLASS_NAME_LENGTH else f"{name[: _MAX_CLASS_NAME_LENGTH - 3]}..."
        rows.append({title: label, **cells})
    lines = ["", format_table(rows)]
    if omitted_count := len(class_names) - len(rows):
        lines.append(f"and {omitted_count} more, which --json lists")
    return lines


def _format_problem_lines(problems: Sequence[str]) -> list[str]:
    """Returns some problems of each kind, and the count of the others."""
    lines = list(map(escape_unprintable, select_problems(problems, _MAX_PRINTED_PROBLEMS)))
    if omitted_count := len(problems) - len(lines):
        lines.append(f"and {omitted_count} more, which --json lists")
    return ["", *lines] if lines else []


def format_inspection(summary: dict[str, Any]) -> str:
    """Returns the result of `inspect_dataset` as terminal text."""
    fields = {name: summary[name] for name in ("data", "format", "task")}
    fields["images"] = ", ".join(f"{count} {split}" for split, count in summary["splits"].items())
    if sizes := summary.get("sizes"):
        fields["sizes"] = ", ".join("{} {width}x{height}".format(name, **sizes[name]) for name in sizes)
        fields["depths"] = ", ".join(f"{depth} ({count})" for depth, count in summary["depths"].items())
    fields["channels"] = summary["channels"]
    lines = [escape_unprintable(f"{name:<8} {value}") for name, value in fields.items()]
    return "\n".join([*lines, *_format_class_lines(summary), *_format_problem_lines(summary["problems"])])
