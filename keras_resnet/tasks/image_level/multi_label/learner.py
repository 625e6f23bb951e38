"""The multi-label learner: binary cross-entropy, a linear probe, and a fitted threshold for each label."""

import math

import keras
import numpy as np
from scipy.special import expit, logit

from keras_resnet.graph import outputs
from keras_resnet.graph.steps import build_graph
from keras_resnet.tasks import losses
from keras_resnet.tasks.image_level import user_model
from keras_resnet.tasks.image_level.evaluation import TTAIterator
from keras_resnet.tasks.image_level.learner import ImageLevelLearner
from keras_resnet.tasks.image_level.linear_probe import LinearWeights, fit_logistic
from keras_resnet.tasks.image_level.multi_label import evaluation, thresholds
from keras_resnet.tasks.image_level.runner import to_label_probabilities
from keras_resnet.training.learner import Devices
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError

_WEIGHT_DECAY = 1e-4  # of the linear probe
_MAX_CALIBRATION_IMAGES = 5000  # from the training split
_PROBABILITY_RANGE = (1e-30, 1 - 1e-7)  # their logits are finite in float32


class MultiLabelLearner(ImageLevelLearner):
    """Trains a multi-label classifier on boolean (batch, labels) targets."""

    task_name, primary_metric, head_activation = "multi_label", "map", "sigmoid"
    display_metrics = ("val_map", "val_f1")
    score_activation = staticmethod(to_label_probabilities)
    compute_metrics = staticmethod(evaluation.compute_multi_label_metrics)

    def infer_user_output_kind(self) -> str:
        graph = build_graph(self.model)
        if outputs.has_softmax_output(graph):
            raise InputError(
                f"{self.model.name} ends in a softmax, which picks one class, and these images may have "
                "several labels. End it in a sigmoid."
            )
        if outputs.has_probability_output(self.model):
            return "probabilities"
        if (from_logits := losses.get_from_logits(self.user_loss)) is not None:
            return "logits" if from_logits else "probabilities"
        if outputs.find_linear_head(graph):
            return "logits"
        scores = user_model.predict_on_noise(self.model)
        if scores.min() < 0 or scores.max() > 1:
            return "logits"
        if self.user_loss is keras.losses.binary_crossentropy:
            return "probabilities"
        raise user_model.make_ambiguous_output_error(self.model)

    def build_default_loss(self, smoothing: float) -> losses.MeanLoss:
        from_logits = self.output_kind == "logits"
        return losses.build_mean_loss(keras.losses.BinaryCrossentropy(from_logits, smoothing))

    def fit_head(self, features: np.ndarray, labels: np.ndarray) -> LinearWeights:
        return fit_logistic(features, lambda logits: expit(logits) - labels, labels.shape[1], _WEIGHT_DECAY)

    def calibrate(self, precision: str, devices: Devices) -> bool:
        """Subtracts each label's fitted threshold from the head's bias, so that 0.5 is the operating point."""
        returns_logits = self.output_kind == "logits"
        head = outputs.find_linear_head(self.graph) if returns_logits else outputs.find_last_dense(self.graph)
        if not (head and head.op.trainable and head.op.use_bias):
            console.log_info(
                f"{self.model.name} does not end in a trainable Dense layer with a bias, so no thresholds are fitted."
            )
            return False
        validation_iterator = self.get_validation_iterator(precision, devices)
        train_subset = self.train_split
        if (stride := math.ceil(len(train_subset) / _MAX_CALIBRATION_IMAGES)) > 1:
            train_subset = train_subset.select_subset(np.arange(len(train_subset)) % stride == 0)
        runner, batch_size = validation_iterator.runner, validation_iterator.batch_size
        train_iterator = TTAIterator(runner, train_subset, batch_size=batch_size)
        batches = [
            (output, labels > 0, np.full(len(labels), iterator is train_iterator))
            for iterator in (validation_iterator, train_iterator)
            for _, labels, output in iterator
        ]
        output, labels, is_training = map(np.concatenate, zip(*batches, strict=True))
        logits = output if returns_logits else logit(np.clip(output, *_PROBABILITY_RANGE))
        head.op.bias.assign(head.op.bias.numpy() - thresholds.fit_thresholds(logits, labels, is_training))
        return True
