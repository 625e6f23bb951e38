"""The interface of a task's report section, and the findings that all tasks share. Must not import Keras."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

Z_95 = 1.96  # the half-width of a 95% confidence interval, in standard errors


class MetricSeries(NamedTuple):
    """A metric of the training history, to plot by epoch."""

    key: str
    label: str
    complement: bool = False  # whether to plot `1 - value`


class HeadlineMetric(NamedTuple):
    """A run's primary metric with its 95% confidence interval and a trivial baseline, all formatted as text."""

    name: str
    value: str
    low: str
    high: str
    baseline_description: str  # completes "always ...", as in "finding nothing"
    baseline: str


class Finding(NamedTuple):
    """A problem that the report diagnoses in a run."""

    title: str
    evidence: str
    remedy: str


class TaskReport(abc.ABC):
    """The task-specific content of a report. `details` is always the run's stored evaluation details."""

    template_path: str  # relative to tasks/
    metric_chart_title: str
    metric_scale = 100  # the factor that is applied to the metrics in their chart
    metric_series: tuple[MetricSeries, ...]
    details_schema: ClassVar[Any]  # the required structure of `details`, for `files.check_json_schema`

    @abc.abstractmethod
    def summarize_metrics(self, epoch_metrics: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        """Returns the run's columns in a comparison table, from the epoch whose weights were saved."""

    def build_headline(self, details: dict[str, Any]) -> HeadlineMetric | None:
        """Returns the metric to show at the top of the report, or None."""
        return None

    def collect_findings(
        self, details: dict[str, Any], epoch_metrics: dict[str, Any], dataset_probe: dict[str, Any]
    ) -> list[Finding]:
        """Returns the run's problems. `epoch_metrics` is the last epoch's, and `dataset_probe` may be empty."""
        return []

    def render_charts(self, details: dict[str, Any]) -> list[str]:
        """Returns the task's additional SVG charts."""
        return []

    @abc.abstractmethod
    def build_context(self, details: dict[str, Any]) -> dict[str, Any]:
        """Returns the template variables, with the per-class metrics in "per_class", worst first."""


def format_quantity(value: float) -> str:
    """Returns a regression value with five significant digits, or as an integer if it is large."""
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of a `proportion` that was observed in `count` trials."""
    z_squared = Z_95**2
    margin = math.sqrt(z_squared * proportion * (1 - proportion) / count + z_squared**2 / (4 * count**2))
    center = proportion + z_squared / (2 * count)
    denominator = 1 + z_squared / count
    return (center - margin) / denominator, (center + margin) / denominator


def make_overfitting_finding(evidence: str) -> Finding:
    """Returns the finding for a model that is much better on its training split than on validation."""
    return Finding("Overfitting", evidence, "Add more, and more varied, images. More epochs will not help.")


def make_underfitting_finding(evidence: str, epoch_metrics: dict[str, Any]) -> Finding:
    """Returns the finding for a model that does not fit its training split. `epoch_metrics` is the last epoch's."""
    remedy = (
        f"Train longer in a new run, with --epochs {3 * epoch_metrics['epoch']}. If the labels depend on fine "
        "details, also increase --image_size. If neither helps, check that the labels can be inferred from the images."
    )
    return Finding("Underfitting", evidence, remedy)


def detect_fit_problems(epoch_metrics: dict[str, Any]) -> list[Finding]:
    """Returns an overfitting or underfitting finding, if any. The two losses must be comparable for the task."""
    loss, val_loss = epoch_metrics.get("loss"), epoch_metrics.get("val_loss")
    if not (loss and val_loss):
        return []
    evidence = f"In the last epoch, the training loss was {loss:.3g} and the validation loss {val_loss:.3g}."
    if val_loss > 2 * loss:
        return [make_overfitting_finding(evidence)]
    if val_loss < 1.2 * loss and epoch_metrics["epoch"] > 1:
        return [make_underfitting_finding(evidence, epoch_metrics)]
    return []


def detect_data_leakage(scoring: dict[str, Any], dataset_probe: dict[str, Any]) -> list[Finding]:
    """Returns a finding if evaluation images are duplicates or near-duplicates of training images."""
    evidence = []
    if count := scoring.get("copies"):
        evidence.append(f"Excluded {count:,} {scoring['split']} images that duplicate training images.")
    if count := dataset_probe.get("look_alike_count"):
        evidence.append(
            f"Of {dataset_probe['compared']:,} evaluation images that were checked, {count:,} are near-duplicates "
            "of a training image. If they show the same subject, the metrics are optimistic."
        )
    remedy = "Split by group, so that all images of one object, person, location or video share a split."
    return [Finding("Data leakage between splits", " ".join(evidence), remedy)] if evidence else []
