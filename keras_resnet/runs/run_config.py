"""The configuration of a training run: its data splits, recipe, initial model and loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras

from keras_resnet.config.recipe import Recipe
from keras_resnet.data.splits import DatasetSplits, LabeledSplit
from keras_resnet.graph.precision import resolve_precision
from keras_resnet.runs.recipe_resolution import apply_auto_values, resolve_recipe
from keras_resnet.runs.warm_start import shorten_schedule
from keras_resnet.tasks.losses import parse_class_weight
from keras_resnet.tasks.registry import get_task
from keras_resnet.training.learner import Learner, get_channel_count
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import console, internals
from keras_resnet.utils.errors import InputError

_MAX_VALIDATION_TOLERANCE = 0.15


class RunConfig:
    """Everything that determines the result of a run.

    The constructor resolves the recipe. The methods complete it, and must be called in their order here.

    Args:
        dataset: The data to train on.
        user_recipe: The recipe that the user selected, or None for the task's default.
        changes: The user's recipe overrides, by key.
        saved_metadata: The contents of run.json if the run is resumed, or else None.
    """

    train_split: LabeledSplit
    validation_split: LabeledSplit

    def __init__(
        self,
        dataset: DatasetSplits[Any],
        user_recipe: Recipe | None,
        changes: dict[str, Any],
        saved_metadata: dict[str, Any] | None,
    ) -> None:
        self.dataset = dataset
        self.task = get_task(dataset.task)
        self.user_recipe = user_recipe
        self.saved_metadata = saved_metadata
        self.is_in_place = isinstance(changes.get("model"), keras.Model)
        self.recipe, self.model_init = resolve_recipe(
            user_recipe, self.task, changes, saved_metadata, dataset.get_class_names
        )
        self.user_loss: Any = None
        self.dataset_probe: dict[str, Any] | None = None  # the reasons for the auto values, for the report
        self.full_schedule: dict[str, Any] = {}  # the recipe values that a warm start replaced

    def apply_user_loss(self, loss: Any) -> None:
        """Replaces the recipe's loss with `loss`, or else with the loss that the user's model is compiled with."""
        self.user_loss = _resolve_loss(loss, self.model_init.user_model)
        if self.user_loss is None:
            return
        for key in ("label_smoothing", "balance"):
            if getattr(self.recipe, key) and (self.user_recipe or key in self.model_init.overrides):
                raise InputError(f"A custom loss ignores {key}. Pass {key}=0, and do that in the loss.")
        # Setting `calibrate` removes it from `auto`: with a custom loss, the scores may not be probabilities.
        changes = {"label_smoothing": 0.0, "balance": 0.0, "calibrate": self.recipe.calibrate}
        self.recipe = self.recipe.changed(changes)

    def apply_class_weight(self, class_weight: Mapping[int | str, float] | None) -> None:
        """Replaces the recipe's class balancing with `class_weight`, unless it is None."""
        if class_weight is None:
            return
        if not self.task.supports_class_weight:
            labels = self.task.label_description
            raise InputError(f"class_weight requires one class per image, but the data has {labels}.")
        if not isinstance(class_weight, Mapping):
            raise InputError(f"class_weight must be a dict by class name or index, not {class_weight!r}.")
        if "balance" in self.model_init.overrides:
            raise InputError("class_weight replaces the recipe's balance. Pass only one of them.")
        self.recipe = self.recipe.changed({"balance": 0.0})
        weights = parse_class_weight(class_weight, self.dataset.get_class_names())
        self.model_init = replace(self.model_init, class_weight=weights)

    def load_splits(self) -> None:
        """Sets `train_split` and `validation_split`. With `keep_best`, the test split is held out of both."""
        self.dataset = self.dataset.reserve_test_split(self.recipe.keep_best)
        console.log_info(*self.dataset.format_summary(self.task.class_count_template))
        self.train_split, self.validation_split = self.dataset.get_train_val_splits()
        self._resolve_band_count()

    def _resolve_band_count(self) -> None:
        """Sets `model_init.band_count`, from a built model or else from the data, and checks every split."""
        warm_start = self.model_init.warm_start
        model = warm_start.model if warm_start else self.model_init.user_model
        band_count = self.train_split.images.band_count
        if channel_count := get_channel_count(model, default=0):
            band_count = 3 if channel_count == 1 else channel_count
        for split in (self.train_split, self.validation_split, self.dataset.get_test_split()):
            if split is not None:
                split.images.check_band_count(band_count)
        self.model_init = replace(self.model_init, band_count=band_count)

    def resolve_auto_values(self, cluster: Cluster, precision: str) -> None:
        """Selects the recipe's `auto` values from the training data."""
        if not self.recipe.auto:
            return
        eval_split = self.dataset.get_test_split() or self.validation_split
        auto_config = self.task.resolve_auto_values(
            self.recipe, self.model_init, self.train_split, eval_split, cluster, resolve_precision(precision)
        )
        if auto_config.reasons:
            console.log_info(" ".join(auto_config.reasons))
        model_init = replace(self.model_init, measurements=auto_config.measurements)
        self.recipe, self.model_init = apply_auto_values(self.recipe, model_init, auto_config.values)
        self.dataset_probe = {"reasons": auto_config.reasons, **auto_config.details}

    def shorten_warm_start(self) -> None:
        """Shortens the schedule of a warm start, unless the user's recipe has a fixed length."""
        warm_start, overrides = self.model_init.warm_start, self.model_init.overrides
        if warm_start and (self.user_recipe is None or "epochs" in self.user_recipe.auto):
            self.recipe, self.full_schedule = shorten_schedule(
                warm_start, self.recipe, self.train_split, overrides, self.saved_metadata
            )

    def build_learner(self) -> Learner:
        """Returns the task's learner for this configuration."""
        splits = self.train_split, self.validation_split
        return self.task.build_learner(self.recipe, *splits, self.model_init, self.user_loss)

    def compute_validation_tolerance(self) -> float:
        """Returns the largest drop in the validation score that checkpoint selection treats as noise."""
        if not self.dataset.has_holdout_with_test():
            return 0.0
        # The small holdout beside a test split can only detect a drop of about two standard errors.
        return min(_MAX_VALIDATION_TOLERANCE, len(self.validation_split) ** -0.5)


def _get_compiled_loss(model: keras.Model) -> Any:
    """Returns the loss of the model's single output, which `compile` also accepts in a list or a dict."""
    losses = keras.tree.flatten(model.loss)
    if len(losses) != 1:
        raise InputError(f"{model.name} is compiled with {len(losses)} losses, and train accepts one.")
    loss_weights = keras.tree.flatten(internals.get_loss_weights(model))
    if any(weight not in (None, 1) for weight in loss_weights):
        raise InputError(
            f"{model.name} is compiled with loss_weights={loss_weights}, which train does not apply. "
            "Remove them, and scale the loss or optimizer.rate instead."
        )
    return losses[0]


def _resolve_loss(loss: Any, user_model: keras.Model | None) -> Any:
    """Returns `loss`, or else the compiled loss of `user_model`, as a callable. Returns None without either."""
    if user_model and user_model.compiled:
        if loss is None:
            loss = _get_compiled_loss(user_model)
        if user_model.optimizer:
            console.log_info(f"{user_model.name} is trained by the recipe's optimizer, not its compiled one.")
    try:
        return keras.losses.get(loss)
    except ValueError as error:
        raise InputError(f"loss must be a Keras loss, its name or a function, not {loss!r}.") from error
