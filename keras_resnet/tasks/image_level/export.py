"""Exports a model that outputs one vector per image, and verifies the export against the source model."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.data.image_dataset import Split
from keras_resnet.exporting import signatures
from keras_resnet.exporting.publishing import make_export_check_error
from keras_resnet.exporting.saved_model import freeze_network
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.tasks.export import Exporter
from keras_resnet.tasks.image_level.runner import ScoreActivation
from keras_resnet.utils.types import Tensor

# The maximum difference between a score of the export and that of the source model, by precision.
MAX_OUTPUT_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.25, "int8": 0.25}
_PROBABILITY_TOLERANCE = 1e-5


@dataclass(frozen=True)
class ImageLevelExporter(Exporter):
    """Exports and verifies an image-level model. All scores are float32 (images, classes)."""

    class_names: Sequence[str]
    output_kind: str  # which of `OUTPUT_KINDS` the model outputs
    target: ExportTarget
    max_drop: float | None

    output_name: ClassVar[str]  # the output key of the `pixels` signature
    output_description: ClassVar[str]  # for messages

    @abc.abstractmethod
    def compute_expected_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the reference scores for the source model's `outputs`.

        This must not call the task's `ScoreActivation`, or an error in it would cancel out of the verification.
        """

    @abc.abstractmethod
    def build_response(self, scores: Tensor, errors: Tensor) -> dict[str, Tensor]:
        """Returns the outputs of `serving_default`. `errors` has each image's decoding error."""

    @abc.abstractmethod
    def compute_response_difference(self, response: dict[str, np.ndarray], scores: np.ndarray) -> float:
        """Returns the largest difference between a `serving_default` response and the leading rows of `scores`."""

    @abc.abstractmethod
    def compute_metric(self, scores: np.ndarray, labels: np.ndarray) -> float:
        """Returns the value of `metric_name`; higher is better."""

    def compute_max_difference(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """Returns the difference that `MAX_OUTPUT_DIFFERENCE` bounds."""
        return float(np.abs(expected - actual).max())

    def publish_model(
        self, model: keras.Model, split: Split | None, model_kind: str, activation: ScoreActivation
    ) -> Path:
        """Exports `model` with `activation`, verifies it on `split` or synthetic images, and returns its path."""
        split = split and split.remap_labels(self.class_names)
        network = freeze_network(model, self.target, split, include_embedding=True)
        tolerance = MAX_OUTPUT_DIFFERENCE[self.target.precision]

        def check_export(actual: np.ndarray, response: dict[str, np.ndarray] | None) -> dict[str, Any]:
            expected = self.compute_expected_scores(network.compute_reference_outputs())
            if response and not self.compute_response_difference(response, actual) <= tolerance:
                raise make_export_check_error("its two signatures disagree")
            return self.verify_agreement(expected, actual, network.check_samples.labels)

        def to_scores(output: Tensor) -> Tensor:
            return activation(output, self.output_kind)

        metadata = {"kind": model_kind, "classes": list(self.class_names)}
        return network.publish_export(
            self.output_name, to_scores, self.build_response, check_export, metadata
        )

    def verify_agreement(
        self, expected: np.ndarray, actual: np.ndarray, labels: np.ndarray | None
    ) -> dict[str, Any]:
        """Returns the measurements for the export's metadata. Raises `InputError` if the scores differ too much."""
        difference, precision = self.compute_max_difference(expected, actual), self.target.precision
        # At reduced precision, labeled images are verified by the metric instead. NaN always fails.
        tolerance = MAX_OUTPUT_DIFFERENCE[precision] if labels is None or precision == "float32" else np.inf
        if not difference <= tolerance:
            raise make_export_check_error(
                f"{self.output_description} differs from the model's by {difference:.3g}"
            )
        results = {"images": len(actual), "made_up_images": labels is None, "largest_difference": difference}
        if labels is None:
            return results
        source_value, export_value = (self.compute_metric(scores, labels) for scores in (expected, actual))
        return results | self.verify_metric(source_value, export_value, len(labels))


class ProbabilityExporter(ImageLevelExporter):
    """An exporter whose `serving_default` signature returns the top classes, by descending probability."""

    output_name, output_description = "probabilities", "a probability"
    max_served_classes: ClassVar[int]  # per image in a response

    def build_response(self, scores: Tensor, errors: Tensor) -> dict[str, Tensor]:
        top_k = tf.math.top_k(scores, min(self.max_served_classes, len(self.class_names)))
        outputs = {"scores": top_k.values, "indices": top_k.indices}
        return signatures.add_class_outputs(outputs, self.class_names, errors)

    def compute_response_difference(self, response: dict[str, np.ndarray], scores: np.ndarray) -> float:
        top_scores = response["scores"][:, 0]
        return self.compute_max_difference(scores[: len(top_scores)].max(1), top_scores)


def check_probabilities(outputs: np.ndarray, remedy: str) -> None:
    """Raises an export check error that ends in `remedy` unless all `outputs` are between 0 and 1."""
    low, high = outputs.min(), outputs.max()
    if low < -_PROBABILITY_TOLERANCE or high > 1 + _PROBABILITY_TOLERANCE:
        raise make_export_check_error(
            f"the model returns {low:.3g} to {high:.3g}, and probabilities lie in 0 to 1. {remedy}"
        )
