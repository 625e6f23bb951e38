"""The multi-label sections of the report, and its findings. This module imports without Keras."""

import math
from typing import Any, ClassVar

from keras_resnet.report import sections
from keras_resnet.report.sections import Finding, HeadlineMetric, MetricSeries
from keras_resnet.utils.errors import format_truncated


class MultiLabelReport(sections.TaskReport):
    """Reports the mean average precision, and the labels that score far below it."""

    template_path = "image_level/multi_label/report.html"
    metric_chart_title = "Validation scores, %"
    metric_series = (MetricSeries("val_f1", "F1"), MetricSeries("val_map", "mean average precision"))
    details_schema: ClassVar = {
        "classes": [str],
        "per_class": [{"class": str, "examples": int, "ap": float}],
        "metrics": {"map": float, "examples": int},
        "mistakes": [{"file": str, "score": float}],
    }

    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        return {"map": epoch_metrics["val_map"], "f1": epoch_metrics.get("val_f1")}

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric:
        rows, mean_ap = details["per_class"], details["metrics"]["map"]
        # A label's AP has about the variance of a binomial proportion of its positives (Boyd et al., 2013).
        total_variance = sum(row["ap"] * (1 - row["ap"]) / row["examples"] for row in rows)
        margin = sections.Z_95 * math.sqrt(total_variance) / len(rows)
        prevalence = sum(row["examples"] for row in rows) / len(rows) / details["metrics"]["examples"]
        fractions = (mean_ap, max(0, mean_ap - margin), min(1, mean_ap + margin), prevalence)
        value, low, high, baseline = (f"{fraction:.1%}" for fraction in fractions)
        return HeadlineMetric("mean average precision", value, low, high, "giving equal scores", baseline)

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        findings = sections.detect_fit_problems(epoch_metrics)
        labels = [
            f"{row['class']} ({row['ap']:.0%})"
            for row in sorted(details["per_class"], key=lambda row: row["ap"])
            if row["ap"] < 0.8 * details["metrics"]["map"]
        ]
        if labels:
            remedy = "Collect more positive examples of them, and check the data for missing labels."
            evidence = f"{format_truncated(labels)}."
            findings.append(Finding("Some labels score far below the rest", evidence, remedy))
        return findings

    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        evaluated_names = {row["class"] for row in details["per_class"]}
        return {
            "per_class": sorted(details["per_class"], key=lambda row: row["ap"]),
            "unevaluated": [name for name in details["classes"] if name not in evaluated_names],
        }


PART = MultiLabelReport()
