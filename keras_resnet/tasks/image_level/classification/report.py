"""The classification sections of the report, and its findings. This module imports without Keras."""

import base64
import collections
import io
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from keras_resnet.report import sections
from keras_resnet.report.charts import ChartLine, render_chart
from keras_resnet.report.sections import Finding, HeadlineMetric, MetricSeries
from keras_resnet.utils.errors import format_truncated

_SMALL_CLASS_SIZE = 30
_MAX_CONFUSION_MATRIX_SIZE = 250  # the cells of a larger heat map would be too small to see
_MAX_LABELED_CLASSES, _MAX_LISTED_CONFUSIONS = 25, 30


def _detect_fit_problems(details: dict[str, Any], epoch_metrics: dict[str, Any]) -> list[Finding]:
    """Returns a finding of overfitting or underfitting, from the training and evaluation error rates."""
    train_error, eval_error = epoch_metrics.get("error", 0.0), 1 - details["metrics"]["top1"]
    evidence = f"The error is {train_error:.1%} in the last training epoch, {eval_error:.1%} in evaluation."
    if eval_error > max(0.05, 3 * train_error):
        return [sections.make_overfitting_finding(evidence)]
    if min(train_error, eval_error) > 0.05:
        return [sections.make_underfitting_finding(evidence, epoch_metrics)]
    return []


def _detect_small_classes(details: dict[str, Any], dataset_probe: dict[str, Any]) -> list[Finding]:
    """Returns a finding for the classes that have both few training images and a low accuracy."""
    sizes = dataset_probe.get("class_sizes", {})
    min_size = max(_SMALL_CLASS_SIZE, max(sizes.values(), default=0) / 10)
    classes = [
        f"{row['class']} ({sizes[row['class']]} training images, {row['top1']:.0%} accuracy)"
        for row in sorted(details["per_class"], key=lambda row: row["top1"])
        if sizes.get(row["class"], min_size) < min_size and row["top1"] < min(0.9, details["metrics"]["top1"])
    ]
    if not classes:
        return []
    remedy = "Collect more images of these first. Merge any classes that are indistinguishable."
    return [Finding("Some classes have too few images", f"{format_truncated(classes)}.", remedy)]


def _detect_confused_classes(details: dict[str, Any]) -> list[Finding]:
    """Returns a finding for the class pairs that account for many of the mistakes."""
    pair_counts: collections.Counter[tuple[int, int]] = collections.Counter()
    for label, prediction, count in details["confusion"]:
        if label != prediction:
            pair_counts[min(label, prediction), max(label, prediction)] += count
    names, total = details["classes"], pair_counts.total()
    pairs = [
        f"{names[first]} and {names[second]} ({count} of the {total} mistakes)"
        for (first, second), count in pair_counts.most_common(3)
        if count >= max(3, 0.1 * total)
    ]
    if not pairs or len(names) <= 2:
        return []
    remedy = (
        "Review their images among the mistakes. If the labels are ambiguous, merge the classes or refine "
        "their definitions. If a small detail distinguishes them, raise --image_size."
    )
    return [Finding("Some classes are confused with each other", f"{'; '.join(pairs)}.", remedy)]


def _detect_label_noise(dataset_probe: dict[str, Any]) -> list[Finding]:
    if not dataset_probe.get("suspects"):
        return []
    evidence = (
        f"Of {dataset_probe['examined']:,} training images that were examined, a linear probe assigns some to a "
        "class other than their label. The most likely label errors are shown below."
    )
    remedy = "Review them, correct the wrong labels, and train in a new run. Some will only be hard examples."
    return [Finding("Some training labels may be wrong", evidence, remedy)]


def _build_confusion_context(class_names: list[str], cells: list[list[int]]) -> dict[str, Any]:
    """Returns a table of counts for few classes, or else a heat map and the most frequent confusions.

    `cells` has a (label, prediction, count) row for each nonzero cell of the confusion matrix.
    """
    labels, predictions, counts = np.array(cells).T
    class_count = len(class_names)
    if class_count <= _MAX_LABELED_CLASSES:
        matrix = np.zeros((class_count, class_count), int)
        matrix[labels, predictions] = counts
        return {"rows": list(zip(class_names, matrix.tolist(), strict=True))}
    size = min(class_count, _MAX_CONFUSION_MATRIX_SIZE)
    intensity = np.zeros((size, size))
    row_fractions = counts / np.bincount(labels, counts)[labels]
    np.maximum.at(intensity, (labels * size // class_count, predictions * size // class_count), row_fractions)
    png = io.BytesIO()
    Image.fromarray((255 - intensity[..., None] ** 0.4 * [255, 141, 77]).astype(np.uint8)).save(png, "PNG")
    off_diagonal = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    most_frequent = [
        {"class": class_names[label], "predicted": class_names[prediction], "images": count}
        for label, prediction, count in off_diagonal[:_MAX_LISTED_CONFUSIONS]
    ]
    heat_map = base64.b64encode(png.getvalue()).decode()
    return {"shared_cells": size < class_count, "heat_map": heat_map, "most_frequent": most_frequent}


class ClassificationReport(sections.TaskReport):
    """Reports top-1 accuracy, accuracy by confidence, the confusion matrix and likely label errors."""

    template_path = "image_level/classification/report.html"
    metric_chart_title = "Error, %"
    metric_series = (
        MetricSeries("error", "training"),
        MetricSeries("val_top1", "validation", complement=True),
    )
    details_schema: ClassVar = {
        "classes": [str],
        "per_class": [{"class": str, "examples": int, "top1": float}],
        "metrics": {"top1": float, "examples": int},
        "confusion": [(int, int, int)],
    }

    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        return {
            "training_error": epoch_metrics.get("error"),
            "validation_error": 1 - epoch_metrics["val_top1"],
            "macs": metadata.get("macs"),
        }

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric:
        top1, count = details["metrics"]["top1"], details["metrics"]["examples"]
        majority = max(details["per_class"], key=lambda row: row["examples"])
        strategy = f"predicting “{majority['class']}”"
        fractions = (top1, *sections.compute_wilson_interval(top1, count), majority["examples"] / count)
        value, low, high, baseline = (f"{fraction:.1%}" for fraction in fractions)
        return HeadlineMetric("top-1 accuracy", value, low, high, strategy, baseline)

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        return [
            *_detect_fit_problems(details, epoch_metrics),
            *_detect_small_classes(details, dataset_probe),
            *_detect_confused_classes(details),
            *_detect_label_noise(dataset_probe),
        ]

    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        points = [(100 * row["kept"], 100 * row["top1"]) for row in details.get("by_confidence", ())]
        chart = render_chart("Top-1 accuracy, %", "coverage, %", [ChartLine("", points, 0)], from_zero=False)
        return {
            "confidence_chart": chart,
            "per_class": sorted(details["per_class"], key=lambda row: row["top1"]),
            "confusion": _build_confusion_context(details["classes"], details["confusion"]),
        }


PART = ClassificationReport()
