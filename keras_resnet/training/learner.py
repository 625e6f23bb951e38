"""The interface between the training loop and a task: a model with its data, loss and evaluation."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_resnet.config.preprocessing import InputRange, is_per_band, parse_value_range
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.image_dataset import SamplerConfig, Split
from keras_resnet.data.pipeline import Batch
from keras_resnet.data.splits import LabeledSplit
from keras_resnet.data.value_range import estimate_band_statistics, estimate_value_range
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.initialization import ModelInit
from keras_resnet.training.compiled_metrics import has_compiled_metrics
from keras_resnet.utils import internals
from keras_resnet.utils.types import Dataset, Tensor

# Takes a batch's image count, and its "loss" with any of `compiled_metrics.METRIC_INPUT_KEYS`.
BatchObserver = Callable[[int, dict[str, Tensor]], None]
# Maps a batch to its mean "loss" and any other batch means to log.
Objective = Callable[[Batch], dict[str, Tensor]]
ResultObserver = Callable[["EvaluationResult"], None]
Devices = Sequence[str]  # TensorFlow device names


@dataclass(frozen=True)
class EvaluationResult:
    """The result of evaluating a model on a split."""

    metrics: dict[str, Any]
    score: float  # the value that schedules monitor; higher is better
    details: dict[str, Any]  # for the report
    skipped: dict[str, str]  # the error of each image that was not evaluated, by file name
    loss: float | None = None


def get_channel_count(model: Any, default: int = 3) -> int:
    """Returns the last dimension of the input of `model`, or of a detector's backbone, or else `default`."""
    inputs = getattr(model.backbone if isinstance(model, DetectorModel) else model, "inputs", None)
    return (inputs[0].shape[-1] if inputs else None) or default


def get_value_range(model: Any) -> InputRange:
    """Returns the value range in the metadata of `model`, or else in its `Normalize` layer.

    It is per band if, and only if, the model has neither 1 nor 3 channels.
    """
    if hasattr(model, "resnet_metadata") and model.resnet_metadata.preprocessing:
        value_range = model.resnet_metadata.preprocessing.get("value_range")
    else:
        layers = [layer for layer in internals.flatten_layers(model) if isinstance(layer, Normalize)]
        value_range = layers[0].preprocessing.value_range if layers else None
    channel_count = get_channel_count(model)
    if (
        is_per_band(value_range) and len(value_range) != channel_count
    ):  # of a backbone inside the user's model
        value_range = None
    return parse_value_range(value_range, channel_count)


def estimate_input_scaling(split: Split, model_init: ModelInit) -> dict[str, Any]:
    """Returns the `Preprocessing` fields that depend on the training images. A user's model keeps its normalization."""
    if model_init.band_count == 3:
        return {"value_range": estimate_value_range(split)}
    statistics = estimate_band_statistics(split)
    return statistics if model_init.architecture else {"value_range": statistics["value_range"]}


class Learner[SplitT: LabeledSplit, RunnerT](abc.ABC):
    """A model with its data and its loss.

    Args:
        recipe: The resolved recipe.
        train_split: The training split, which defines the class order.
        validation_split: The validation split. Its labels are remapped to the classes of `train_split`.
        model_init: The architecture or the user's model to start from.
        user_loss: The user's Keras loss, or None for the task's default.
    """

    model: Any  # the model to save
    pipeline: Any  # the task's input pipeline, which has `get_failures`
    user_model: Any = None  # the user's model object, if `model` shares all its layers
    activation_count: int  # the activation values that a training step stores per image
    macs: int | None = None
    pretrained_variables: Sequence[Any] = ()  # the variables that `optimizer.backbone_rate` applies to
    supports_xla = True  # whether XLA can compile the objective
    supports_compiled_metrics = True  # whether the objective can return the inputs of Keras metrics
    display_metrics: tuple[str, ...]  # the metrics in each epoch's log line, besides the loss
    lower_is_better: tuple[str, ...] = ()  # the metrics to minimize, besides the losses

    def __init__(
        self,
        recipe: Recipe,
        train_split: SplitT,
        validation_split: SplitT,
        model_init: ModelInit,
        user_loss: Any = None,
    ) -> None:
        self.recipe = recipe
        self.train_split = train_split
        self.model_init = model_init
        self.user_loss = user_loss
        self.check_inputs()
        self.validation_split = validation_split.remap_labels(train_split.class_names)
        self.warm_start: Any = model_init.warm_start  # a `WarmStart` if the run updates a trained model
        has_metrics = self.supports_compiled_metrics and has_compiled_metrics(model_init.user_model)
        self.compiled_model: Any = model_init.user_model if has_metrics else None
        self._runner_cache: dict[str, RunnerT] = {}

    @property
    def epoch_size(self) -> int:
        """The number of examples in an epoch."""
        return len(self.train_split)

    def check_inputs(self) -> None:  # noqa: B027
        """Raises `InputError` if the task cannot train with `recipe`, `train_split` or `user_loss`."""

    @abc.abstractmethod
    def build(self) -> None:
        """Builds `model` and `pipeline`. Called in the distribution strategy's scope."""

    def resolve_input_scaling(self) -> dict[str, Any]:
        """Returns the "value_range" of the warm start's model, or else `estimate_input_scaling`."""
        if self.warm_start:
            return {"value_range": get_value_range(self.warm_start.model)}
        return estimate_input_scaling(self.train_split.images, self.model_init)

    def initialize_from_data(self, precision: str, devices: Devices, on_result: ResultObserver) -> None:  # noqa: B027
        """Sets the data-dependent initial weights, before the first step.

        If they already make a usable model, calls `on_result` with its evaluation while they are assigned.
        """

    @abc.abstractmethod
    def apply_warm_start(self, precision: str) -> None:
        """Copies the weights of `warm_start` that `build` has not. Called instead of `initialize_from_data`."""

    @abc.abstractmethod
    def count_class_examples(self) -> np.ndarray:
        """Returns each class's number of images, objects or pixels in the training split."""

    def calibrate(self, precision: str, devices: Devices) -> bool:
        """Calibrates the trained model's scores on the validation split, and returns whether it could."""
        raise NotImplementedError

    @abc.abstractmethod
    def build_train_dataset(
        self, sampler: SamplerConfig, batch_size: int, epoch: int, progress: float
    ) -> Dataset:
        """Returns at least an epoch of batches, each with an "image". `progress` is the run's completed fraction."""

    def get_failed_images(self) -> dict[str, str]:
        """Returns the error of each training image that the latest batches skipped, by file name."""
        return self.pipeline.get_failures()

    @abc.abstractmethod
    def build_objective(self, precision: str) -> Objective:
        """Returns the objective. With a `compiled_model`, its result also has the `METRIC_INPUT_KEYS`."""

    def restore_model(self) -> None:  # noqa: B027
        """Reverts the training-only changes to the user's model. Called even if training fails."""

    def set_validation_split(self, split: SplitT) -> None:
        """Replaces the validation split. `split` must have the classes of `train_split`."""
        self.validation_split = split

    @abc.abstractmethod
    def build_runner(self, precision: str, devices: Devices) -> RunnerT:
        """Returns a new inference runner that reads the current weights of `model` at each call."""

    def get_runner(self, precision: str, devices: Devices) -> RunnerT:
        """Returns the runner for `precision`, which is built and traced only once."""
        if precision not in self._runner_cache:
            self._runner_cache[precision] = self.build_runner(precision, devices)
        return self._runner_cache[precision]

    @abc.abstractmethod
    def evaluate(self, precision: str, devices: Devices, is_final: bool) -> EvaluationResult:
        """Evaluates the model on the validation split. `is_final` adds the details that the report shows."""

    @abc.abstractmethod
    def evaluate_batches(self, precision: str, devices: Devices, on_batch: BatchObserver) -> EvaluationResult:
        """Evaluates the model like `evaluate`, and calls `on_batch` with the loss of each validation batch."""
