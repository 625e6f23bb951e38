"""Export steps that the tasks share: calibration, comparison with the float32 model, and the metric check."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from keras_resnet.config.preprocessing import InputRange
from keras_resnet.exporting import publishing, samples
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.tasks.base import Runner

Agreement = dict[str, Any]  # the measurements of an export's verification, which its metadata stores
VerifyFn = Callable[[publishing.SignatureRunner], Agreement]


class Exporter(abc.ABC):
    """Exports one task's models, and verifies each export against its float32 source model."""

    target: ExportTarget
    max_drop: float | None  # the user's bound on the metric's decrease; None for the precision's default

    metric_name: ClassVar[str]  # the metric's key
    metric_title: ClassVar[str]  # the metric's name in messages

    def verify_metric(self, source_value: float, export_value: float, image_count: int) -> Agreement:
        """Returns both values for the export's metadata. Raises `InputError` if the metric drops too far."""
        publishing.check_metric_drop(
            self.metric_title, source_value, export_value, image_count, self.target.precision, self.max_drop
        )
        return {f"source_{self.metric_name}": source_value, self.metric_name: export_value}


class DenseExporter[RunnerT: Runner](Exporter):
    """Exports a detector or a segmenter.

    Args:
        model: The source model.
        target: The export's path, format and precision.
        split: The labeled images for int8 calibration and verification, or None for synthetic images.
        max_drop: The user's bound on the metric's decrease, or None.
    """

    check_image_count: ClassVar[int]  # the number of images on which the outputs are compared

    def __init__(self, model: Any, target: ExportTarget, split: Any, max_drop: float | None) -> None:
        self.model = model
        self.target = target
        self.max_drop = max_drop
        self.value_range = self.get_value_range()
        self.calibration_samples, self.eval_split = samples.select_dense_export_samples(
            split, target.is_int8, self.value_range
        )
        _, self.check_samples = samples.select_export_samples(
            self.eval_split and self.eval_split.images, False, self.check_image_count, self.value_range
        )
        self.should_compare_metric = bool(self.eval_split) and (target.is_int8 or max_drop is not None)

    @abc.abstractmethod
    def get_value_range(self) -> InputRange:
        """Returns the model's value range for high-bit-depth or multi-band images."""

    @abc.abstractmethod
    def compute_metric(self, runner: RunnerT, split: Any) -> float:
        """Returns the task's metric on `split`, which has the classes of `runner`."""

    def describe_check_samples(self) -> Agreement:
        """Returns the number of images on which the outputs are compared, and whether they are synthetic."""
        return {"images": len(self.check_samples), "made_up_images": not self.eval_split}

    def compare_metric(self, source: RunnerT, exported: RunnerT) -> Agreement:
        """Evaluates both runners on `eval_split`. Raises `InputError` if the metric drops too far."""
        split = self.eval_split.remap_labels(source.class_names)
        source_value, export_value = (self.compute_metric(runner, split) for runner in (source, exported))
        return {"scored_images": len(split)} | self.verify_metric(source_value, export_value, len(split))

    def publish_saved_model(
        self, functions: dict[str, Any], verify: VerifyFn, metadata: dict[str, Any]
    ) -> Path:
        """Writes a SavedModel with a warm-up request, calls `verify` on it, and returns the published version."""
        warmup = samples.make_synthetic_images(self.value_range)[:2].make_requests("serving_default")
        path = self.target.path
        return publishing.publish_saved_model(self.model, path, functions, warmup, verify, metadata)
