"""Base classes and helpers for the dense prediction tasks: detection and segmentation."""

import abc
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_resnet.data.splits import LabeledSplit
from keras_resnet.data.tf_options import disable_autograph
from keras_resnet.models.initialization import ModelInit
from keras_resnet.training.learner import BatchObserver, Devices, EvaluationResult, Learner, Objective
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset

ACTIVATIONS_PER_PIXEL = 600  # approximately, for ResNet-50 with a feature pyramid or a decoder


def build_base_model(model_init: ModelInit) -> Any:
    """Returns a new backbone of `model_init.architecture`, or else the user's model."""
    if model_init.architecture:
        return model_init.build_backbone()
    return model_init.user_model


def select_batch_keys(batches: Dataset, *keys: str) -> Dataset:
    """Returns prefetched `batches` with only the entries `keys`."""
    return batches.map(disable_autograph(lambda batch: {key: batch[key] for key in keys})).prefetch(2)


def get_single_runner[RunnerT](runners: Sequence[RunnerT], model_kind: str) -> RunnerT:
    """Returns the only runner. Raises `InputError` for an ensemble."""
    if len(runners) > 1:
        raise InputError(f"Ensembles are for classifiers. Evaluate a {model_kind} alone.")
    return runners[0]


class DenseLearner[SplitT: LabeledSplit, RunnerT](Learner[SplitT, RunnerT]):
    """A learner whose validation loss needs a separate pass, since its runner returns only final predictions."""

    _validation_objective: Objective | None = None  # traced on first use

    @abc.abstractmethod
    def build_objective(self, precision: str, training: bool = True) -> Objective:
        """Returns the objective, with the model in training or inference mode."""

    @abc.abstractmethod
    def build_validation_dataset(self) -> Dataset:
        """Returns the validation split as unaugmented batches of one image, for the objective."""

    def evaluate_batches(self, precision: str, devices: Devices, on_batch: BatchObserver) -> EvaluationResult:
        objective = self._validation_objective or tf.function(
            self.build_objective(precision, training=False), autograph=False, reduce_retracing=True
        )
        self._validation_objective = objective
        for batch in self.build_validation_dataset():
            on_batch(1, objective(batch))
        return self.evaluate(precision, devices, is_final=False)
