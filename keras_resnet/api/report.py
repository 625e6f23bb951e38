"""Writes a self-contained HTML report of one run, or a comparison of several. Needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_resnet.report import pages
from keras_resnet.report.charts import ChartLine, render_chart
from keras_resnet.report.sections import MetricSeries, detect_data_leakage
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.registry import get_task_report

_COMMON_CURVES = {
    "Loss": (MetricSeries("loss", "training"), MetricSeries("val_loss", "validation")),
    "Learning rate": (MetricSeries("rate", ""),),
    "Throughput, images per second": (MetricSeries("images_per_second", ""),),
}
# (summary key, divisor, axis label)
_COST_AXES = (("macs", 1e6, "million multiply-accumulates"), ("training_seconds", 1, "seconds of training"))


def write_report(
    runs: Sequence[RunDir],
    path: Path,
    title: str | None = None,
    responses: Mapping[str, Sequence[float]] | None = None,
) -> None:
    """Writes the report of `runs` to the .html file `path`.

    Args:
        runs: The runs. The report of a single finished run also has its evaluation details.
        path: The output file.
        title: The page title. Defaults to the run names.
        responses: The standard deviation of each layer's responses, by run name, to plot.
    """
    path = pages.resolve_page_path(path, "--to")
    rows = [summarize_run(run) for run in runs]
    charts = _render_response_charts(responses or {}) + _render_training_curves(runs)
    context = _build_run_context(runs[0]) if len(runs) == 1 else {"charts": _render_cost_charts(rows)}
    context["charts"] = list(filter(None, charts + context.get("charts", [])))
    title = title or ", ".join(row["run"] for row in rows)
    context |= {"title": title, "runs": rows, "settings": _collect_settings(runs)}
    pages.write_page(path, "page.html", context)


def summarize_run(run: RunDir) -> dict[str, Any]:
    """Returns the run's row in a comparison table: its name, length, metrics and training time."""
    metadata, history = run.read_metadata(), run.read_history()
    task_report = get_task_report(metadata)
    row = {"run": run.path.resolve().name, "epochs": len(history)}
    if history and task_report.metric_series[-1].key in history[-1]:
        scoring = run.read_evaluation_details().get("scoring", {})
        row |= task_report.summarize_metrics(_get_saved_epoch_metrics(history, scoring), metadata)
    return row | {"training_seconds": round(sum(epoch["seconds"] for epoch in history))}


def _get_saved_epoch_metrics(history: list[dict[str, Any]], scoring: dict[str, Any]) -> dict[str, Any]:
    """Returns the metrics of the epoch whose weights were saved. Epoch 0 is the model before fine-tuning."""
    epoch = scoring.get("kept_epoch")
    if epoch == 0:
        return {f"val_{name}": value for name, value in scoring["head_alone"].items()}
    return history[epoch - 1 if epoch else -1]


def _collect_settings(runs: Sequence[RunDir]) -> dict[str, list[Any]]:
    """Returns each run's value, or None, for every recipe key, runtime setting and version."""
    columns = []
    for run in runs:
        metadata = run.read_metadata()
        data_and_loss = {"examples": metadata["data"], "loss": metadata.get("loss")}
        columns.append(metadata["recipe"] | data_and_loss | metadata["setting"] | metadata["versions"])
    keys = dict.fromkeys(key for column in columns for key in column)
    return {key: [column.get(key) for column in columns] for key in keys}


def _build_run_context(run: RunDir) -> dict[str, Any]:
    """Returns the template variables of a single run's report. An unfinished run has only its skipped images."""
    metadata = run.read_metadata()
    task_report = get_task_report(metadata)
    context = {"skipped": [{"file": file, "reason": error} for file, error in run.read_skipped().items()]}
    if not (details := run.read_evaluation_details(task_report.details_schema)):
        return context
    dataset_probe, history = run.read_dataset_probe(), run.read_history()
    scoring = details["scoring"]
    findings = task_report.collect_findings(details, history[-1], dataset_probe) if history else []
    return context | {
        "task_template": task_report.template_path,
        "details": details,
        "charts": task_report.render_charts(details),
        "headline": task_report.build_headline(details),
        "findings": findings + detect_data_leakage(scoring, dataset_probe),
        "scoring": scoring,
        "dataset_probe": dataset_probe,
        "recipe": metadata["recipe"],
        **task_report.build_context(details),
    }


def _render_training_curves(runs: Sequence[RunDir]) -> list[str]:
    """Returns a chart per metric, with a color per run. All series of a chart but the last are dashed."""
    histories = [run.read_history() for run in runs]
    reports = [get_task_report(run.read_metadata()) for run in runs]
    curves = {report.metric_chart_title: (report.metric_series, report.metric_scale) for report in reports}
    curves |= {title: (series, 1) for title, series in _COMMON_CURVES.items()}
    charts = []
    for title, (series, scale) in curves.items():
        lines = []
        for run_index, (run, history) in enumerate(zip(runs, histories, strict=True)):
            for key, label, complement in series:
                values = [(row["epoch"], row[key]) for row in history if key in row]
                points = [(epoch, scale * (1 - value if complement else value)) for epoch, value in values]
                if len(runs) > 1:
                    label = f"{run.path.resolve().name} {label}".rstrip()
                lines.append(ChartLine(label, points, run_index, dashed=key != series[-1].key))
        charts.append(render_chart(title, "epoch", lines))
    return charts


def _render_cost_charts(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Returns a scatter plot of the runs' validation error against each of `_COST_AXES`."""
    charts = []
    for key, divisor, axis_label in _COST_AXES:
        lines = [
            ChartLine(row["run"], [(row[key] / divisor, 100 * row["validation_error"])], run_index)
            for run_index, row in enumerate(rows)
            if row.get("macs")
        ]
        charts.append(render_chart("Validation error, %", axis_label, lines))
    return charts


def _render_response_charts(responses: Mapping[str, Sequence[float]]) -> list[str]:
    """Returns charts of the layer responses in network order and in descending order."""
    sorted_responses = {name: sorted(values, reverse=True) for name, values in responses.items()}
    charts = []
    for axis_label, curves in (("layer, in order", responses), ("layer, sorted", sorted_responses)):
        lines = [ChartLine(name, list(enumerate(curves[name])), index) for index, name in enumerate(curves)]
        charts.append(render_chart("Standard deviation of responses", axis_label, lines))
    return charts
