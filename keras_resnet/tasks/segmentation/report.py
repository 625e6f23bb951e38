"""The segmentation sections of a run's report. This module must import without Keras."""

from typing import Any, ClassVar

import numpy as np

from keras_resnet.report.sections import Finding, HeadlineMetric, MetricSeries, TaskReport
from keras_resnet.tasks.segmentation.mask_rendering import get_css_color
from keras_resnet.utils.errors import format_truncated


class SegmentationReport(TaskReport):
    """Reports the mean IoU, the classes with a low IoU, and the worst images with their masks."""

    template_path = "segmentation/report.html"
    metric_chart_title = "Validation metrics, %"
    metric_series = (
        MetricSeries("val_pixel_accuracy", "pixel accuracy"),
        MetricSeries("val_miou", "mean IoU"),
    )
    details_schema: ClassVar = {
        "metrics": {"miou": float, "examples": int},
        "classes": [str],
        "per_class": [{"class": str, "pixels": int, "iou": float}],
        "confusion": [[int]],
        "interval": (float, float),
        "worst": [{"file": str, "miou": float}],
    }

    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        return {"miou": epoch_metrics["val_miou"], "pixel_accuracy": epoch_metrics.get("val_pixel_accuracy")}

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric:
        present = [row for row in details["per_class"] if row["pixels"]]
        majority = max(present, key=lambda row: row["pixels"])
        baseline_miou = majority["pixels"] / sum(row["pixels"] for row in present) / len(present)
        values = (details["metrics"]["miou"], *details["interval"], baseline_miou)
        miou, low, high, baseline = (f"{value:.1%}" for value in values)
        return HeadlineMetric("mean IoU", miou, low, high, f"predicting “{majority['class']}”", baseline)

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        names = details["classes"]
        confusion = np.array(details["confusion"])
        np.fill_diagonal(confusion, 0)
        weak_classes = [
            f"{row['class']} ({row['iou']:.0%}, most often confused with "
            f"{names[confusion[names.index(row['class'])].argmax()]})"
            for row in sorted(details["per_class"], key=lambda row: row["iou"])
            if row["pixels"] and row["iou"] < 0.7 * details["metrics"]["miou"]
        ]
        if not weak_classes:
            return []
        remedy = (
            "Small and thin classes gain most from more --epochs, and from more images that contain them. "
            "Also check that every mask labels them."
        )
        return [Finding("Some classes have a much lower IoU", f"{format_truncated(weak_classes)}.", remedy)]

    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        legend = [(name, get_css_color(index)) for index, name in enumerate(details["classes"])]
        return {"per_class": sorted(details["per_class"], key=lambda row: row["iou"]), "legend": legend}


PART = SegmentationReport()
