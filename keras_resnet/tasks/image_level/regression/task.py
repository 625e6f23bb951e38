"""The regression task: prediction and export."""

from typing import Any

import numpy as np

from keras_resnet.data.prediction_inputs import InputImageGroup
from keras_resnet.exporting import signatures
from keras_resnet.tasks.base import Predictions
from keras_resnet.tasks.image_level.export import ImageLevelExporter
from keras_resnet.tasks.image_level.regression import evaluation
from keras_resnet.tasks.image_level.regression.learner import RegressionLearner
from keras_resnet.tasks.image_level.runner import ImageRunner, to_values
from keras_resnet.tasks.image_level.task import NON_CLASSIFIER_UNUSED_KEYS, ImageLevelTask
from keras_resnet.utils.types import Tensor


class RegressionExporter(ImageLevelExporter):
    """Exports a regressor, and verifies its R². Differences are relative to each target's largest magnitude."""

    output_name, output_description = "values", "a value, as a fraction of its target's largest,"
    metric_name, metric_title = "r2", "R²"

    def compute_expected_scores(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def build_response(self, scores: Tensor, errors: Tensor) -> dict[str, Tensor]:
        return signatures.add_error_output(scores, errors)

    def compute_max_difference(self, expected: np.ndarray, actual: np.ndarray) -> float:
        magnitudes = np.maximum(np.abs(expected).max(0), np.finfo(np.float32).tiny)
        return float((np.abs(expected - actual) / magnitudes).max())

    def compute_response_difference(self, response: dict[str, np.ndarray], scores: np.ndarray) -> float:
        return self.compute_max_difference(scores[: len(response["values"])], response["values"])

    def compute_metric(self, scores: np.ndarray, labels: np.ndarray) -> float:
        return float(evaluation.compute_r2(scores, labels, self.class_names).mean())


class RegressionTask(ImageLevelTask):
    """Predicts one or more numeric targets for each image."""

    name, model_kind, label_description = "regression", "regressor", "numeric targets"
    class_count_template = "with values for"
    # There is no test-time augmentation ("views"), since a crop or a flip may change a target.
    option_names = ("batch_size", "max_drop")
    default_recipe_name = "regression"
    unused_keys = NON_CLASSIFIER_UNUSED_KEYS | {"label_smoothing": "classes"}
    learner_class, exporter_class = RegressionLearner, RegressionExporter
    score_activation = staticmethod(to_values)
    compute_metrics = staticmethod(evaluation.compute_regression_metrics)

    def predict(self, runner: ImageRunner, images: InputImageGroup, **options: Any) -> Predictions:
        """Yields each image's "targets" and their "values"."""
        for image, values in runner.score_images(images):
            yield image, {"targets": list(runner.class_names), "values": values.tolist()}


TASK = RegressionTask()
