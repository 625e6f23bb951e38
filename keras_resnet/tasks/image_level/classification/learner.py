"""The classification learner: cross-entropy with class weights, a linear probe, and temperature scaling."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.losses import binary_crossentropy, categorical_crossentropy

from keras_resnet.graph.outputs import find_last_dense, has_probability_output
from keras_resnet.graph.steps import build_graph
from keras_resnet.tasks import losses
from keras_resnet.tasks.image_level import user_model
from keras_resnet.tasks.image_level.classification import evaluation, linear_probe
from keras_resnet.tasks.image_level.evaluation import ScoredBatch, TTAIterator
from keras_resnet.tasks.image_level.learner import ImageLevelLearner
from keras_resnet.tasks.image_level.linear_probe import LinearWeights
from keras_resnet.tasks.image_level.runner import to_class_probabilities
from keras_resnet.training.learner import Devices, EvaluationResult
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_MAX_CALIBRATION_SCORES = 10**7  # images x classes
_TEMPERATURE_RANGE = (0.1, 10.0)


def _is_regression_loss(loss: Any) -> bool:
    """Returns whether `loss` is one of Keras's regression losses."""
    name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
    return name.startswith(("meansquared", "meanabsolute", "huber", "logcosh"))


class ClassificationLearner(ImageLevelLearner):
    """Trains a classifier on int32 class indices. For two classes, the model may have a single output."""

    task_name, primary_metric, head_activation = "classification", "top1", "softmax"
    display_metrics = ("error", "val_top1")
    lower_is_better = ("error",)
    score_activation = staticmethod(to_class_probabilities)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.model_init.user_model and _is_regression_loss(self.user_loss):
            self._reject_regressor(self.model_init.user_model)

    def check_inputs(self) -> None:
        class_names = self.train_split.class_names
        if len(class_names) < 2:
            raise InputError(
                f"Training needs two classes or more, and {self.recipe.data} has only {class_names[0]!r}. "
                "Put each class's images in a separate directory."
            )

    def _reject_regressor(self, model: Any) -> None:
        """Raises `InputError` if `model` has one output, since its integer labels are then regression targets."""
        inputs, output = user_model.get_input_and_output(model, self.user_preprocessing)
        is_binary = len(self.class_names) == 2
        if output.shape[-1] == 1 and not (is_binary and has_probability_output(keras.Model(inputs, output))):
            raise InputError(
                f"The labels are read as classes, but {model.name} has one output and a loss for regression. "
                'Pass task="regression" (--task), or else a cross-entropy as the loss.'
            )

    @property
    def _output_count(self) -> int:
        return self.model.outputs[0].shape[-1]

    @functools.cached_property
    def _class_weights(self) -> np.ndarray | None:
        if self.model_init.class_weight is None and self.recipe.balance:
            return losses.compute_class_weights(self.count_class_examples(), self.recipe.balance)
        return self.model_init.class_weight

    def supports_output_count(self, output_count: int) -> bool:
        return max(2, output_count) == len(self.class_names)

    def infer_user_output_kind(self) -> str:
        if has_probability_output(self.model):
            return "probabilities"
        if (from_logits := losses.get_from_logits(self.user_loss)) is not None:
            return "logits" if from_logits else "probabilities"
        scores = user_model.predict_on_noise(self.model)
        if scores.shape[1] == 1 and not find_last_dense(build_graph(self.model)):
            raise user_model.make_ambiguous_output_error(self.model)
        return "probabilities" if scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02) else "logits"

    def build(self) -> None:
        super().build()
        self._encode_labels = losses.select_label_encoder(self.user_loss, self._output_count)

    def build_default_loss(self, smoothing: float, weights: np.ndarray | None = None) -> losses.MeanLoss:
        """Returns the mean cross-entropy as a function of class indices. `weights` has one factor per class."""
        loss_fn = binary_crossentropy if self._output_count == 1 else categorical_crossentropy

        def compute_mean(labels: Tensor, output: Tensor) -> Tensor:
            targets = losses.encode_class_targets(labels, self._output_count)
            values = loss_fn(targets, output, self.output_kind == "logits", smoothing)
            return tf.reduce_mean(values if weights is None else values * tf.gather(weights, labels))

        return compute_mean

    def build_loss(self, training: bool) -> losses.MeanLoss:
        weights = self._class_weights if training else None
        if self.user_loss:
            return losses.wrap_class_index_loss(self.user_loss, self._output_count, weights)
        return self.build_default_loss(self.recipe.label_smoothing if training else 0, weights)

    def count_class_examples(self) -> np.ndarray:
        return np.bincount(self.train_split.get_labels(), minlength=len(self.class_names))

    def get_metric_inputs(self, labels: Tensor, output: Tensor, training: bool) -> dict[str, Tensor]:
        inputs = {"y_true": self._encode_labels(labels), "y_pred": output}
        if training and self.model_init.class_weight is not None:
            inputs["sample_weight"] = tf.gather(self.model_init.class_weight, labels)
        return inputs

    def fit_head(self, features: np.ndarray, labels: np.ndarray) -> LinearWeights:
        return linear_probe.fit_classification_head(features, labels, self._output_count, self._class_weights)

    def fit_added_columns(
        self, head: LinearWeights, is_added: np.ndarray, features: np.ndarray, labels: np.ndarray
    ) -> LinearWeights:
        if self._output_count == 1:  # one logit scores both classes
            return self.fit_head(features, labels)
        return linear_probe.fit_added_classes(head, is_added, features, labels)

    def compute_training_metrics(self, labels: Tensor, output: Tensor) -> dict[str, Tensor]:
        is_incorrect = tf.argmax(self.to_scores(output), 1, tf.int32) != labels
        return {"error": tf.reduce_mean(tf.cast(is_incorrect, tf.float32))}

    def compute_metrics(self, batches: Iterable[ScoredBatch], tta: TTAIterator) -> EvaluationResult:
        result = evaluation.compute_classification_metrics(batches, tta)
        if not self.recipe.balance:
            return result
        # Top-1 accuracy alone would favor a model that ignores a minority class.
        return replace(result, score=(result.metrics["top1"] + result.metrics["balanced_top1"]) / 2)

    def calibrate(self, precision: str, devices: Devices) -> bool:
        """Fits a temperature on the validation split, and folds it into the head's weights."""
        head = find_last_dense(self.graph)
        if not head or not head.op.trainable:
            console.log_info(f"{self.model.name} has no trainable Dense head, so it is not calibrated.")
            return False
        stride = math.ceil(len(self.validation_split) * len(self.class_names) / _MAX_CALIBRATION_SCORES)
        batches = [
            (np.log(self.to_scores(output).numpy()[::stride] + 1e-30), labels[::stride])
            for _, labels, output in self.get_validation_iterator(precision, devices)
        ]
        logits, labels = map(np.concatenate, zip(*batches, strict=True))
        # As in Platt scaling: n correct predictions do not prove an error rate below 1 / (n + 2).
        temperature = linear_probe.fit_temperature(logits, labels, smoothing=1 / (len(labels) + 2))
        temperature = np.clip(temperature, *_TEMPERATURE_RANGE)
        head.op.set_weights([weight / temperature for weight in head.op.get_weights()])
        return True
