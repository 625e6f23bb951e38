"""The multi-label classification task: prediction and export."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from keras_resnet.config.recipe import Recipe
from keras_resnet.data.prediction_inputs import InputImageGroup
from keras_resnet.models.initialization import ModelInit
from keras_resnet.tasks.base import Predictions
from keras_resnet.tasks.image_level import task
from keras_resnet.tasks.image_level.auto_config import ProbeEvaluator
from keras_resnet.tasks.image_level.export import ProbabilityExporter, check_probabilities
from keras_resnet.tasks.image_level.multi_label import evaluation
from keras_resnet.tasks.image_level.multi_label.learner import MultiLabelLearner
from keras_resnet.tasks.image_level.runner import ImageRunner, to_label_probabilities

_UNUSED_KEYS = {key: labels for key, labels in task.NON_CLASSIFIER_UNUSED_KEYS.items() if key != "calibrate"}


class MultiLabelExporter(ProbabilityExporter):
    """Exports a multi-label classifier, and verifies its mean average precision."""

    metric_name, metric_title, max_served_classes = "map", "mean average precision", 100

    def compute_expected_scores(self, outputs: np.ndarray) -> np.ndarray:
        if self.output_kind == "logits":
            return expit(outputs)
        check_probabilities(outputs, "Train it with a loss that has from_logits=True")
        return outputs

    def compute_metric(self, scores: np.ndarray, labels: np.ndarray) -> float:
        per_label = evaluation.compute_per_label_metrics(scores, labels, self.class_names)
        return evaluation.compute_macro_average(per_label, "ap")


class MultiLabelProbeEvaluator(ProbeEvaluator):
    """Enables threshold calibration, without analyzing the features."""

    fine_tuning_values: ClassVar = {"calibrate": True}


class MultiLabelTask(task.ImageLevelTask):
    """Assigns any number of labels to each image."""

    name, model_kind, label_description = "multi_label", "multi-label classifier", "several labels an image"
    class_count_template = "with {} labels"
    option_names = ("views", "batch_size", "top", "min_score", "max_drop")
    unused_keys = _UNUSED_KEYS
    learner_class, exporter_class = MultiLabelLearner, MultiLabelExporter
    probe_evaluator_class = MultiLabelProbeEvaluator
    score_activation = staticmethod(to_label_probabilities)
    compute_metrics = staticmethod(evaluation.compute_multi_label_metrics)

    def get_from_scratch_recipe(self, model_init: ModelInit) -> Recipe:
        # `calibrate` is in `auto` so that a resumed run keeps the value that it recorded.
        return replace(super().get_from_scratch_recipe(model_init), auto=("calibrate",))

    def predict(self, runner: ImageRunner, images: InputImageGroup, **options: Any) -> Predictions:
        """Yields each image's "classes", "indices" and "scores", for up to `top` labels that reach `min_score`."""
        top_k, min_score = options.get("top", len(runner.class_names)), options.get("min_score", 0.0)
        task.check_top_k(top_k)
        for image, scores in runner.score_images(images):
            label_count = min(top_k, int((scores >= min_score).sum()))
            yield image, task.build_top_k_row(scores, runner.class_names, label_count)

    def get_text_options(self, runner: ImageRunner) -> dict[str, Any]:
        return {"min_score": evaluation.LABEL_THRESHOLD}


TASK = MultiLabelTask()
