"""The regression learner. The model learns standardized targets, and a last layer restores their units."""

import math
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.data.pipeline import Batch
from keras_resnet.graph.network import Network
from keras_resnet.graph.outputs import find_linear_head
from keras_resnet.graph.steps import GraphStep, build_graph
from keras_resnet.tasks import losses
from keras_resnet.tasks.image_level import linear_probe
from keras_resnet.tasks.image_level.learner import ImageLevelLearner
from keras_resnet.tasks.image_level.regression import evaluation
from keras_resnet.tasks.image_level.runner import to_values
from keras_resnet.training.learner import Objective
from keras_resnet.utils.types import Tensor

_RIDGE_PENALTIES = np.logspace(-5, 3, 17)


@dataclass(frozen=True)
class TargetScaler:
    """Converts between standardized targets and their original units, by the training split's statistics."""

    mean: np.ndarray  # (targets,)
    std: np.ndarray  # (targets,)

    def standardize_targets(self, targets: np.ndarray) -> np.ndarray:
        """Returns `targets` in standard deviations from the mean."""
        return (targets - self.mean) / self.std

    def append_rescaling(self, model: Network) -> Network:
        """Returns a model that shares the layers of `model`, and rescales its output to the original units."""
        scale, offset = self.std.tolist(), self.mean.tolist()
        output = keras.layers.Rescaling(scale, offset, dtype="float32", name="to_units")(model.outputs[0])
        rescaled_model = Network(model.inputs[0], output, name=model.name, card=model.resnet_metadata)
        rescaled_model.train_image_hashes = model.train_image_hashes
        return rescaled_model

    def fold_into_dense(self, dense: keras.layers.Dense) -> None:
        """Changes the weights of `dense` so that it outputs the original units instead of standardized values."""
        kernel, bias = dense.get_weights()
        dense.set_weights([np.float32(kernel * self.std), np.float32(bias * self.std + self.mean)])

    def remove_from_dense(self, dense: keras.layers.Dense) -> None:
        """Reverts `fold_into_dense`."""
        kernel, bias = dense.get_weights()
        dense.set_weights([np.float32(kernel / self.std), np.float32(self.standardize_targets(bias))])


class RegressionLearner(ImageLevelLearner):
    """Trains a regressor on (batch, targets) values."""

    task_name, primary_metric, head_activation = "regression", "mae", None
    display_metrics = ("mae", "val_mae", "val_r2")
    lower_is_better = ("mae", "val_mae")
    score_activation = staticmethod(to_values)
    compute_metrics = staticmethod(evaluation.compute_regression_metrics)

    _standardized_model: Network | None = None  # `model` without its last, rescaling layer
    _user_head: Any = None  # the Dense layer of the user's model, while it outputs standardized values

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Each column is sorted, so that the sums do not depend on the order of a shuffled dataset.
        self._targets = np.sort(self.train_split.get_labels(), axis=0)
        self.target_scaler = TargetScaler(self._targets.mean(0), evaluation.compute_target_std(self._targets))

    def infer_user_output_kind(self) -> str:
        return "values"

    def build_model(self) -> None:
        super().build_model()
        self.model.resnet_metadata = replace(self.model.resnet_metadata, outputs="values")
        head = find_linear_head(build_graph(self.model))
        if not head or not head.op.use_bias or any(weight.constraint for weight in head.op.weights):
            return  # the scaling could not be folded into such a head, so it learns the original units
        if self.user_model:
            # Callbacks get the rescaled model, since the user's outputs standardized values until `restore_model`.
            self.user_model = None
            self._user_head = head.op
            if linear_probe.is_head_trained(head.op):
                self.target_scaler.remove_from_dense(head.op)
        self._standardized_model = self.model
        self.model = self.target_scaler.append_rescaling(self.model)

    def restore_model(self) -> None:
        """Folds the rescaling into the head of the user's model, and makes that the model to save."""
        model, head = self._standardized_model, self._user_head
        if model and head and linear_probe.is_head_trained(head):
            self.target_scaler.fold_into_dense(head)
            model.resnet_metadata = self.model.resnet_metadata
            model.train_image_hashes = self.model.train_image_hashes
            self.model = model
            self._user_head = None

    def build_default_loss(self, smoothing: float) -> losses.MeanLoss:
        """Returns the mean squared error of the standardized targets."""
        std = np.float32(self.target_scaler.std)
        return losses.build_mean_loss(lambda targets, predictions: tf.square((predictions - targets) / std))

    def build_objective(self, precision: str) -> Objective:
        """Returns the objective with its gradient, but not its value, divided by the loss of predicting the mean.

        A recipe's learning rates then suit the user's loss, whatever the targets' units.
        """
        compute_objective = super().build_objective(precision)
        means = np.broadcast_to(np.float32(self.target_scaler.mean), self._targets.shape)
        baseline_loss = float(self.loss(tf.constant(self._targets), tf.constant(means)))
        divisor = baseline_loss if 0 < baseline_loss < math.inf else 1.0

        def compute_scaled_objective(batch: Batch) -> dict[str, Tensor]:
            results = compute_objective(batch)
            value = tf.stop_gradient(results["loss"])
            return {**results, "loss": value + (results["loss"] - value) / divisor}

        return compute_scaled_objective

    def find_probe_head(self) -> GraphStep | None:
        if not self._standardized_model:
            return None
        return linear_probe.find_untrained_head(self.graph.slice_to(self.graph.steps[-1].inputs[0]))

    def fit_head(self, features: np.ndarray, labels: np.ndarray) -> linear_probe.LinearWeights:
        from sklearn.linear_model import RidgeCV  # slow to import

        def fit_ridge(inputs: np.ndarray) -> linear_probe.LinearWeights:
            ridge = RidgeCV(_RIDGE_PENALTIES, alpha_per_target=True)
            ridge.fit(inputs.astype(np.float64), self.target_scaler.standardize_targets(labels))
            return ridge.coef_.reshape(-1, inputs.shape[1]).T, ridge.intercept_

        return linear_probe.fit_on_standardized(features, fit_ridge)

    def compute_training_metrics(self, labels: Tensor, output: Tensor) -> dict[str, Tensor]:
        return {"mae": tf.reduce_mean(tf.abs(output - tf.cast(labels, tf.float32)))}
