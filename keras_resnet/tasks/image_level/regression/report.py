"""The regression sections of the report. This module imports without Keras.

Metrics are passed to the page as strings, since its tables format a float as a percentage.
"""

import statistics
from typing import Any, ClassVar

from keras_resnet.report import sections
from keras_resnet.report.charts import ChartLine, render_chart
from keras_resnet.report.sections import Finding, HeadlineMetric, MetricSeries, format_quantity


def _format_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    return {**metrics, "mae": format_quantity(metrics["mae"]), "r2": f"{metrics['r2']:.3f}"}


class RegressionReport(sections.TaskReport):
    """Reports the mean absolute error and R², and plots the predictions against the targets."""

    template_path = "image_level/regression/report.html"
    metric_chart_title, metric_scale = "Mean absolute error", 1
    metric_series = (MetricSeries("mae", "training"), MetricSeries("val_mae", "validation"))
    details_schema: ClassVar = {
        "metrics": {"mae": float, "r2": float},
        "per_class": [{"mae": float, "r2": float}],
        "mae_of_median": [float],
        "mae_standard_error": float,
        "plotted": {str: [(float, float)]},
        "mistakes": [{"file": str, "value": float, "predicted": float}],
    }

    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        return _format_metrics({"mae": epoch_metrics["val_mae"], "r2": epoch_metrics["val_r2"]})

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric:
        mae, margin = details["metrics"]["mae"], sections.Z_95 * details["mae_standard_error"]
        errors = (mae, max(0, mae - margin), mae + margin, statistics.fmean(details["mae_of_median"]))
        value, low, high, baseline = (format_quantity(float(f"{error:.4g}")) for error in errors)
        return HeadlineMetric("mean absolute error", value, low, high, "predicting the median", baseline)

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        return sections.detect_fit_problems(epoch_metrics)

    def render_charts(self, details: dict[str, Any]) -> list[str]:
        charts = []
        for name, pairs in details["plotted"].items():
            # Each prediction is a line of one point, and only the first has a legend entry.
            lines = [
                ChartLine("" if rank else "predicted", [(rank, prediction)], color_index=0, dashed=True)
                for rank, (_, prediction) in enumerate(pairs)
            ]
            lines.append(ChartLine("true", list(enumerate(target for target, _ in pairs)), color_index=1))
            charts.append(render_chart(name, "images, by their true value", lines, from_zero=False))
        return charts

    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(details["per_class"], details["mae_of_median"], strict=False)
        targets = [
            {**_format_metrics(row), "mae of predicting the median": format_quantity(baseline_mae)}
            for row, baseline_mae in sorted(pairs, key=lambda pair: pair[0]["r2"])
        ]
        details = {**details, "metrics": _format_metrics(details["metrics"])}
        return {"details": details, "targets": targets, "format_quantity": format_quantity}


PART = RegressionReport()
