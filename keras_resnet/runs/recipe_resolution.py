"""Resolution of a run's recipe and initial model from the task, the model and the user's overrides."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_resnet import migrations
from keras_resnet.config.pretrained_weights import CHECKPOINTS, list_open_license_checkpoints
from keras_resnet.config.recipe import Recipe
from keras_resnet.graph.network import Network
from keras_resnet.models import loading, zoo
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.initialization import ModelInit, check_model_trainable, count_pretrained_weights
from keras_resnet.models.warm_start import WarmStart
from keras_resnet.runs.warm_start import find_warm_start, is_compatible, read_source_recipe, select_settings
from keras_resnet.tasks.base import Task
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated

type ClassNamesFn = Callable[[], Sequence[str]]


@dataclass(frozen=True)
class _Request:
    """A base recipe and the overrides to apply to it."""

    task: Task
    recipe: Recipe
    changes: dict[str, Any]
    saved_metadata: dict[str, Any] | None
    is_default: bool  # whether the user selected no recipe
    is_inherited: bool = False  # whether `recipe` comes from the source run of the warm start
    warm_start: WarmStart | None = None

    @property
    def model_source(self) -> Any:
        """A model name, a path or a Keras model."""
        return self.changes.get("model", self.recipe.model)


def resolve_recipe(
    user_recipe: Recipe | None,
    task: Task,
    changes: dict[str, Any],
    saved_metadata: dict[str, Any] | None = None,
    get_class_names: ClassNamesFn = tuple,
) -> tuple[Recipe, ModelInit]:
    """Returns the recipe of a run and its initial model. A new run's recipe may still have `auto` values.

    Args:
        user_recipe: The recipe that the user selected, or None for the task's default.
        task: The task of the data.
        changes: The user's recipe overrides, by key.
        saved_metadata: The contents of run.json if the run is resumed, or else None.
        get_class_names: Returns the data's classes. Called only if the model has classes to match.
    """
    recipe = user_recipe or task.get_default_recipe(changes)
    _check_task_support(recipe, task)
    request = _Request(task, recipe, changes, saved_metadata, is_default=user_recipe is None)
    model = loading.resolve_trainable_model(request.model_source)
    request = _apply_warm_start(request, model, get_class_names)
    resolve = _resolve_for_user_model if _should_keep_layers(request, model) else _resolve_for_architecture
    recipe, model_init = resolve(request, model)
    _check_recipe_values(recipe, task)
    model_init = replace(model_init, overrides=frozenset(changes), warm_start=request.warm_start)
    if saved_metadata and recipe.auto:
        values = {key: value for key, value in saved_metadata["recipe"].items() if key in recipe.auto}
        values |= migrations.get_restored_recipe_values(recipe, changes, saved_metadata)
        return apply_auto_values(recipe, model_init, values)
    return recipe, model_init


def apply_auto_values(
    recipe: Recipe, model_init: ModelInit, values: dict[str, Any]
) -> tuple[Recipe, ModelInit]:
    """Returns `recipe` and `model_init` with `values` applied, and with no `auto` key left."""
    recipe = replace(recipe.changed(values), auto=())
    if not model_init.architecture:
        return recipe, model_init
    architecture = _apply_model_options(model_init.architecture, recipe)
    weights = values.get("weights", model_init.weights)
    return recipe, replace(model_init, architecture=architecture, weights=weights)


def _check_task_support(recipe: Recipe, task: Task) -> None:
    if not task.supports_recipe(recipe):
        raise InputError(
            f"The recipe {recipe.name} is not for data with {task.label_description}. "
            "Omit --recipe to use the task's default."
        )


def _check_recipe_values(recipe: Recipe, task: Task) -> None:
    if unsupported := [key for key in recipe.auto if key not in task.auto_keys]:
        keys = format_truncated(unsupported)
        raise InputError(f"{keys} cannot be auto for a {task.model_kind}. Set an explicit value.")
    recipe.check_consistency(task.get_unused_keys(recipe))


def _apply_warm_start(request: _Request, model: Any, get_class_names: ClassNamesFn) -> _Request:
    """Returns `request` with the recipe and the settings of `model`, or unchanged if no warm start applies."""
    # A run that started without a warm start must resume without one.
    is_cold_resume = request.saved_metadata and "warm_start" not in request.saved_metadata
    if is_cold_resume or "weights" in request.changes:
        return request
    if not (warm_start := find_warm_start(request.task, model, get_class_names)):
        return request
    user_recipe = None if request.is_default else request.recipe
    default_recipe = request.task.get_default_recipe(warm_start.settings)
    source_recipe = None if user_recipe else read_source_recipe(request.model_source, default_recipe)
    recipe = user_recipe or source_recipe or default_recipe
    changes = select_settings(warm_start, user_recipe, request.changes) | request.changes
    recipe_changes = {key: value for key, value in changes.items() if key != "model"}
    if not is_compatible(warm_start, recipe.changed(recipe_changes)):
        return request
    is_inherited = source_recipe is not None
    return replace(request, recipe=recipe, changes=changes, is_inherited=is_inherited, warm_start=warm_start)


def _should_keep_layers(request: _Request, model: Architecture | keras.Model) -> bool:
    """Returns whether `model` is trained as it is, instead of being rebuilt from its architecture."""
    if not isinstance(model, keras.Model):
        return False
    if model is request.model_source:
        return True
    # A run that started from only the backbone of a saved model must resume the same way.
    if request.saved_metadata and "own_model" not in request.saved_metadata:
        return False
    return request.task.should_keep_layers(model)


def _resolve_for_user_model(request: _Request, model: keras.Model) -> tuple[Recipe, ModelInit]:
    """Returns the recipe and the initial model for training the built `model`."""
    recipe, changes = request.recipe, request.changes
    check_model_trainable(model)
    if build_keys := [key for key in changes if key.startswith(("weights", "model_options", "mean_image"))]:
        keys = format_truncated(build_keys)
        raise InputError(f"{model.name} is already built, so {keys} cannot apply. Set it when building.")
    if request.saved_metadata and "own_model" in request.saved_metadata:
        # In-place training has changed the weights, so only the metadata has the initial count.
        pretrained_count = request.saved_metadata["own_model"]["pretrained"]
    else:
        pretrained_count = count_pretrained_weights(model)
    model_init = ModelInit(user_model=model, pretrained_count=pretrained_count)

    if request.is_inherited:  # the model is already built with these options
        recipe = replace(recipe, model_options={}, mean_image=False)
    if request.is_inherited or not request.is_default:
        is_set = {"mean_image": recipe.mean_image, "weights": recipe.weights not in (None, "auto")}
        _log_ignored_options([*recipe.model_options, *(key for key in is_set if is_set[key])])
    elif not pretrained_count:
        recipe = request.task.get_from_scratch_recipe(model_init) or recipe
    model_reference = _format_model_reference(changes.get("model", recipe.model))
    changes = changes | {"model": model_reference, "weights": "auto" if pretrained_count else None}
    return replace(recipe, model_options={}, mean_image=False).changed(changes), model_init


def _resolve_for_architecture(request: _Request, model: Any) -> tuple[Recipe, ModelInit]:
    """Returns the recipe and the initial model for building `model`, an `Architecture` or a saved model."""
    recipe, changes, source = request.recipe, request.changes, os.fspath(request.model_source)
    is_saved = not isinstance(model, Architecture)
    architecture, network = loading.extract_architecture(model) if is_saved else (model, None)
    is_recipe_model = zoo.normalize_model_name(source) == zoo.normalize_model_name(os.fspath(recipe.model))
    weights = _resolve_weights(request, architecture, network, is_recipe_model)
    if request.is_default and weights is None:
        recipe = request.task.get_from_scratch_recipe(ModelInit(architecture)) or recipe

    ignored_options = _list_ignored_options(recipe, architecture, is_recipe_model, weights)
    if not request.is_default:
        _log_ignored_options(ignored_options)
    options = {name: value for name, value in recipe.model_options.items() if name not in ignored_options}
    references = {
        "model": _format_model_reference(source) if is_saved else architecture.name,
        "weights": "auto" if is_saved and weights is network else weights and os.fspath(weights),
    }
    has_auto_weights = "weights" in recipe.auto and "weights" not in changes and weights == "imagenet"
    recipe = replace(recipe, model_options=options).changed(changes | references)
    if has_auto_weights:
        recipe = replace(recipe, auto=(*recipe.auto, "weights"))
    architecture = _apply_model_options(architecture, recipe)
    if "schedule.warmup_until_error" not in changes:
        recipe = recipe.with_depth_warmup(sum(architecture.depths))
    return recipe, ModelInit(architecture, weights)


def _resolve_weights(
    request: _Request, architecture: Architecture, network: Network | None, is_recipe_model: bool
) -> Any:
    """Returns the initial weights: a name, a path, the saved model's `network`, or None for random ones."""
    if "weights" in request.changes:
        weights = request.changes["weights"]
    elif is_recipe_model and request.recipe.weights:  # a recipe's checkpoint fits only the recipe's model
        weights = request.recipe.weights
    else:
        weights = "auto" if request.recipe.weights or network is not None else None
    if weights != "auto":
        return weights
    return network or ("imagenet" if list_open_license_checkpoints(architecture.name) else None)


def _list_ignored_options(
    recipe: Recipe, architecture: Architecture, is_recipe_model: bool, weights: Any
) -> list[str]:
    """Returns the recipe's model options that do not apply to the user's choice of model or weights."""
    options = recipe.model_options
    if not is_recipe_model and "depths" in options:
        return list(options)  # they define the recipe's custom architecture, which has been replaced
    ignored = set()
    if not is_recipe_model:
        ignored = {name for name in options if not _supports_model_option(architecture, name, options[name])}
    if weights is None and recipe.weights is not None:
        ignored.add("frozen_stages")
    is_published = weights == "imagenet" or str(weights).removeprefix("timm/") in CHECKPOINTS
    if recipe.weights is None and (is_published or (isinstance(weights, Network) and not is_recipe_model)):
        ignored.add("stride_in")  # pretrained weights determine it
    return [name for name in options if name in ignored]


def _supports_model_option(architecture: Architecture, name: str, value: Any) -> bool:
    try:
        architecture.with_options(**{name: value})
    except InputError:
        return False
    return True


def _apply_model_options(architecture: Architecture, recipe: Recipe) -> Architecture:
    defaults = {"norm": "frozen"} if recipe.frozen_norm else {}
    return architecture.with_options(**(defaults | recipe.model_options))


def _format_model_reference(model: Any) -> str:
    """Returns the value that run.json stores for a model name, a path or a Keras model."""
    if isinstance(model, keras.Model):
        return "your own"
    return os.path.realpath(model) if os.path.exists(model) else os.fspath(model)


def _log_ignored_options(names: list[str]) -> None:
    if names:
        console.log_info(f"Ignored recipe options that do not fit the model or weights: {', '.join(names)}.")
