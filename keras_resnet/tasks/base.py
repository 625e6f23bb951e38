"""The `Task` interface, which is all that the API and the command line know of a task."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import keras

from keras_resnet.config.preprocessing import InputRange
from keras_resnet.config.recipe import RECIPE_DEFAULTS, Recipe
from keras_resnet.config.recipe_files import load_recipe
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.prediction_inputs import InputImage, InputImageGroup
from keras_resnet.data.splits import LabeledSplit
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.introspection import preprocessing_of
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.models import loading
from keras_resnet.models.initialization import ModelInit
from keras_resnet.models.warm_start import WarmStart, get_head_weights
from keras_resnet.training.learner import EvaluationResult, Learner
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils.errors import InputError, make_unknown_name_error

PredictionRow = dict[str, Any]
Predictions = Iterator[tuple[InputImage, PredictionRow]]
_PREDICT_OPTIONS = ("top", "min_score", "explain", "draw", "masks", "coco")

# For `Task.get_unused_keys`: recipe keys, each with the kind of label that it requires.
DETECTION_ONLY_KEYS = {"augment.window": "boxes"}
DENSE_ONLY_KEYS = DETECTION_ONLY_KEYS | dict.fromkeys(("augment.zoom", "augment.lighting"), "boxes or masks")


def get_classifier_only_keys(*used_keys: str) -> dict[str, str]:
    """Returns the recipe keys that only image-level tasks read, except `used_keys`, for `Task.get_unused_keys`."""
    keys = [key for key in RECIPE_DEFAULTS if key.startswith("augment.") and key not in DENSE_ONLY_KEYS]
    keys += ["schedule.warmup_until_error", "schedule.deep_warmup_until_error"]
    keys += ["label_smoothing", "balance", "whole_image", "mean_image", "probe", "head_scale", "calibrate"]
    return {key: "a classifier" for key in keys if key not in used_keys}


class Runner(Protocol):
    """A model or an export that is prepared for inference. Its other members are specific to its task."""

    @property
    def class_names(self) -> Sequence[str]: ...

    @property
    def value_range(self) -> InputRange: ...


@dataclass(frozen=True)
class AutoConfig:
    """The recipe values that a task has resolved from the training data."""

    values: dict[str, Any]  # by key of `Recipe.auto`
    reasons: list[str]  # sentences that explain the values
    details: dict[str, Any] = field(default_factory=dict)  # for the report
    measurements: Any = None  # for the task's learner, which then does not recompute them


class Task[SplitT: LabeledSplit, RunnerT: Runner](abc.ABC):
    """The training, evaluation, prediction and export of one kind of model."""

    name: str  # as stored in models and runs
    model_kind: str  # the noun for its models, in messages and in export metadata
    label_description: str  # the kind of label that its data has, for messages
    class_count_template = "in {} classes"  # follows an image count, in messages
    default_recipe_name: str
    unused_keys: dict[str, str]  # the recipe keys that it ignores, each with a phrase for what it requires
    learner_class: type[Learner[SplitT, RunnerT]]
    option_names: tuple[str, ...]  # the keywords that `evaluate`, `predict` and `export` accept
    auto_keys: tuple[str, ...] = ()  # the recipe keys that `resolve_auto_values` can resolve
    supports_class_weight = False  # whether its learner applies `ModelInit.class_weight`

    def validate_options(self, **options: Any) -> dict[str, Any]:
        """Returns the options that are not None. Raises `InputError` if one is not in `option_names`."""
        options = {name: value for name, value in options.items() if value is not None}
        if unsupported := options.keys() - self.option_names:
            raise InputError(f"--{min(unsupported)} does not apply to a {self.model_kind}. Omit it.")
        return options

    def validate_predict_options(self, **options: Any) -> dict[str, Any]:
        """Returns `validate_options(**options)`, after rejecting the names that no task's `predict` accepts."""
        if unknown := options.keys() - _PREDICT_OPTIONS:
            raise make_unknown_name_error("option", min(unknown), _PREDICT_OPTIONS)
        return self.validate_options(**options)

    @abc.abstractmethod
    def build_split(self, manifest: Manifest) -> SplitT:
        """Returns the examples of `manifest` as the split that `build_learner`, `evaluate` and `export` take."""

    def get_default_recipe(self, overrides: dict[str, Any]) -> Recipe:
        """Returns the recipe to use if the user names none. `overrides` has the user's recipe values."""
        return load_recipe(self.default_recipe_name)

    def get_from_scratch_recipe(self, model_init: ModelInit) -> Recipe | None:
        """Returns the recipe that replaces the default if there are no pretrained weights, or None to keep it."""
        return None

    @abc.abstractmethod
    def supports_recipe(self, recipe: Recipe) -> bool:
        """Returns whether `recipe` is written for this task."""

    def get_unused_keys(self, recipe: Recipe) -> dict[str, str]:
        """Returns the recipe keys that this task ignores, each with a phrase for what it requires."""
        return self.unused_keys

    def should_keep_layers(self, model: keras.Model) -> bool:
        """Returns whether training continues with all layers of the saved `model`, and not only its backbone."""
        return not loading.is_unmodified_model(model)

    def read_warm_start(self, model: keras.Model) -> WarmStart | None:
        """Returns what a warm start keeps of one of this task's models, or None if its head is untrained."""
        head = get_head_weights(model, len(model.class_names))
        is_trained = head.bias.any() if head else get_training_hashes(model).image_hashes.size
        if not is_trained:
            return None
        return WarmStart(model, list(model.class_names), head, self.read_preprocessing_settings(model))

    def read_preprocessing_settings(self, model: keras.Model) -> dict[str, Any]:
        """Returns the recipe values that reproduce the model's preprocessing."""
        try:
            preprocessing = preprocessing_of(model)
        except InputError:  # the model stores none, so the recipe's values apply
            return {}
        return {"image_size": preprocessing.crop, "whole_image": preprocessing.stretch}

    @abc.abstractmethod
    def resolve_auto_values(
        self,
        recipe: Recipe,
        model_init: ModelInit,
        train_split: SplitT,
        eval_split: SplitT,
        cluster: Cluster,
        precision: str,
    ) -> AutoConfig:
        """Returns values for the keys in `recipe.auto`. Called on every worker, before a new run.

        `eval_split` gives the run's final metrics, so it may affect only the report.
        """

    def build_learner(
        self, recipe: Recipe, train_split: SplitT, validation_split: SplitT, model_init: ModelInit, loss: Any
    ) -> Learner[SplitT, RunnerT]:
        """Returns the learner for a run. `loss` is the user's Keras loss, or None."""
        return self.learner_class(recipe, train_split, validation_split, model_init, loss)

    def supports_model(self, model: keras.Model) -> bool:
        """Returns whether `model`, which does not store its task, belongs to this one."""
        return False

    @abc.abstractmethod
    def build_runner(self, model: keras.Model, precision: str) -> RunnerT:
        """Returns a runner with the current weights of `model` frozen."""

    @abc.abstractmethod
    def load_export_runner(self, version_directory: Path) -> RunnerT:
        """Returns a runner for one version of a SavedModel export."""

    @abc.abstractmethod
    def evaluate(self, runners: Sequence[RunnerT], split: SplitT, **options: Any) -> EvaluationResult:
        """Evaluates a runner, or an ensemble, on `split`, which has the classes of the first runner."""

    @abc.abstractmethod
    def predict(self, runner: RunnerT, images: InputImageGroup, **options: Any) -> Predictions:
        """Yields each decodable image with its prediction, in input order. Must be thread-safe."""

    def get_display_names(self, runner: RunnerT) -> list[str]:
        """Returns the class names as they appear in predictions."""
        return list(runner.class_names)

    def get_embedding_model(self, model: keras.Model) -> tuple[keras.Model, bool]:
        """Returns the model to embed with, and whether the embedding is its output and not its last feature map."""
        return loading.extract_backbone(model), False

    def get_text_options(self, runner: RunnerT) -> dict[str, Any]:
        """Returns the defaults of the options of `predict` for human-readable output."""
        return {}

    @abc.abstractmethod
    def export(self, model: keras.Model, target: ExportTarget, split: SplitT | None, **options: Any) -> Path:
        """Exports `model`, verifies the export on `split` or on synthetic images, and returns its path."""
