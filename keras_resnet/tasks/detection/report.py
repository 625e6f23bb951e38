"""The detection sections of a run's report. This module must import without Keras."""

import collections
from typing import Any, ClassVar

from keras_resnet.report.charts import ChartLine, render_chart
from keras_resnet.report.sections import Finding, HeadlineMetric, MetricSeries, TaskReport
from keras_resnet.utils.errors import format_truncated

_CURVES_PER_CHART, _MAX_PR_CURVES = 8, 32
# The description and the remedy of each of `error_analysis.ERROR_TYPES`.
_ERROR_DESCRIPTIONS = {
    "wrong class": (
        "The box matches an object of another class.",
        "Add images of the classes with the lowest AP. If people would confuse them too, merge them. If a small "
        "detail distinguishes them, raise --image_size.",
    ),
    "poor box": (
        "The box overlaps an object of its class, but with an IoU below 0.5.",
        "Train with more --epochs, or raise --image_size if the objects are small. Also check that the "
        "ground-truth boxes are tight and consistent.",
    ),
    "duplicate": (
        "A box with a higher score already matches the object.",
        "Unless the objects really overlap, train with --set detector.nms_threshold=0.35.",
    ),
    "background": (
        "The box matches no annotated object.",
        "Inspect the false positives below, since many are unlabeled objects. Label those. For the rest, "
        "add images with such backgrounds and no object.",
    ),
    "missed": (
        "No box matches the object.",
        "Raise --image_size if the objects are small, and otherwise train with more --epochs. If a false "
        "negative costs more than a false positive, pass a lower --min_score to predict.",
    ),
}
_GREEN, _AMBER, _RED = "#00c853", "#ffb000", "#ff1744"


def _build_panel(title: str, color: str, rows: list[Any], show_errors: bool = False) -> dict[str, Any]:
    """Returns one panel of an image. The class names go in the caption, where they cannot overlap."""
    labels = [f"{row['class']} ({row['kind']})" if show_errors else row["class"] for row in rows]
    scores = [f" {row['score']:.2f}" if "score" in row else "" for row in rows]
    boxes = [(row["box"], label + score) for row, label, score in zip(rows, labels, scores, strict=True)]
    counts = collections.Counter(labels).most_common()
    caption = format_truncated((f"{count} {label}" for label, count in counts), 12) or "none"
    return {"title": title, "color": color, "boxes": boxes, "caption": caption}


def _build_panels(sample: dict[str, Any]) -> list[dict[str, Any]]:
    if "truth" in sample:  # format 1 did not match detections to objects
        objects = [{"box": box, "class": "object"} for box in sample["truth"]]
        return [_build_panel("Labeled", _GREEN, objects), _build_panel("Predicted", _RED, sample["found"])]
    return [
        _build_panel("True positives", _GREEN, sample["found"]),
        _build_panel("False negatives", _AMBER, sample["missed"]),
        _build_panel("False positives", _RED, sample["false"], show_errors=True),
    ]


def _build_error_rows(details: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a table row for each error type, most frequent first."""
    return [
        {"error": name, "count": count, "description": _ERROR_DESCRIPTIONS[name][0]}
        for name, count in collections.Counter(details.get("outcomes", {})).most_common()
        if name in _ERROR_DESCRIPTIONS
    ]


class DetectionReport(TaskReport):
    """Reports AP, the precision-recall curves, the error breakdown, and the images with the most errors."""

    template_path = "detection/report.html"
    metric_chart_title = "Average precision, %"
    metric_series = (MetricSeries("val_ap50", "AP50"), MetricSeries("val_ap", "AP"))
    details_schema: ClassVar = {"per_class": [{"ap": float}], "precision_recall": {str: [int | float]}}

    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        return {"ap50": epoch_metrics["val_ap50"], "ap": epoch_metrics["val_ap"]}

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric | None:
        if "interval" not in details:
            return None
        value, low, high = (f"{ap:.1%}" for ap in (details["metrics"]["ap50"], *details["interval"]))
        return HeadlineMetric("AP50", value, low, high, "detecting nothing", "0%")

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        errors = _build_error_rows(details)
        if not (total := sum(row["count"] for row in errors)):
            return []
        name, count = errors[0]["error"], errors[0]["count"]
        description, remedy = _ERROR_DESCRIPTIONS[name]
        evidence = f"{description} That accounts for {count:,} of the {total:,} errors."
        return [Finding(f"The most frequent error is “{name}”", evidence, remedy)]

    def render_charts(self, details: dict[str, Any]) -> list[str]:
        curves = details["precision_recall"]
        worst_classes = sorted(curves, key=lambda name: sum(curves[name]))[:_MAX_PR_CURVES]
        lines = [
            ChartLine(name, [(percent / 100, value) for percent, value in enumerate(curves[name])], index)
            for index, name in enumerate(worst_classes)
        ]
        return [
            render_chart("Precision at IoU 0.5", "recall", lines[start : start + _CURVES_PER_CHART])
            for start in range(0, len(lines), _CURVES_PER_CHART)
        ]

    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        return {
            "per_class": sorted(details["per_class"], key=lambda row: row["ap"]),
            "errors": _build_error_rows(details),
            "samples": [{**sample, "panels": _build_panels(sample)} for sample in details.get("scenes", ())],
        }


PART = DetectionReport()
