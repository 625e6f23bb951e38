"""Warm starts: whether a run updates a trained model, and the recipe and schedule of that update."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet import migrations
from keras_resnet.config.recipe import RECIPE_DEFAULTS, Recipe, contains_field
from keras_resnet.data import hashing
from keras_resnet.data.splits import LabeledSplit
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.warm_start import WarmStart
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.base import Task
from keras_resnet.tasks.registry import infer_model_task
from keras_resnet.training.learner import Learner
from keras_resnet.utils import console, imagenet
from keras_resnet.utils.errors import format_count, format_truncated

# Fractions of the length and of the learning rate of a run that starts without a trained head.
_MIN_LENGTH_FRACTION = 0.25
_MIN_LENGTH_FRACTION_WITH_ADDED_CLASSES = 0.6
_MIN_LR_FRACTION = 0.3
_MIN_WARMUP_FRACTION = 0.1
_LENGTH_KEYS = ("epochs", "iterations")
_LR_KEYS = ("optimizer.rate", "optimizer.muon_rate")
_NON_INHERITED_KEYS = {"data", "model", "auto"}


def find_warm_start(
    task: Task, model: Architecture | keras.Model, get_class_names: Callable[[], Sequence[str]]
) -> WarmStart | None:
    """Returns the warm start from `model`, or None unless it was trained for `task` on a class of the data."""
    source_names = list(getattr(model, "class_names", None) or ())
    is_imagenet = source_names == list(imagenet.get_imagenet_class_names())
    if not source_names or (is_imagenet and not get_training_hashes(model).image_hashes.size):
        return None  # an untrained or a published model
    if (source_task := infer_model_task(model)) is not task:
        reason = f"{model.name} is a {source_task.model_kind}, and the data has {task.label_description}."
        console.log_info(f"No warm start: {reason}")
        return None
    warm_start = task.read_warm_start(model)
    if warm_start and (reason := _describe_class_mismatch(warm_start, get_class_names())):
        console.log_info(f"No warm start: {reason}")
        return None
    return warm_start


def _describe_class_mismatch(warm_start: WarmStart, class_names: Sequence[str]) -> str:
    """Returns why the source model's head cannot be used for `class_names`, or "" if it can."""
    indices = warm_start.match_classes(class_names)
    if all(index is None for index in indices):
        return (
            f"none of the data's classes ({format_truncated(class_names)}) is one of the model's "
            f"({format_truncated(warm_start.class_names)}). To keep its head, give the classes the same names."
        )
    if warm_start.head is None and indices != list(range(len(warm_start.class_names))):
        return f"the classes differ, and {warm_start.model.name} has no output layer that can be resized."
    return ""


def read_source_recipe(source: Any, default_recipe: Recipe) -> Recipe | None:
    """Returns the recipe of the run at `source` with its full schedule, or None if `source` is not a run."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    run = RunDir(path.parent if path == RunDir(path.parent).model_file else path)
    if not run.has_metadata() or not migrations.has_inheritable_recipe(metadata := run.read_metadata()):
        return None
    saved_values = metadata["recipe"] | metadata.get("warm_start", {}).get("full_schedule", {})
    option_keys = [f"model_options.{name}" for name in Architecture.non_structural_fields]
    inherited_keys = (RECIPE_DEFAULTS.keys() | option_keys) - _NON_INHERITED_KEYS
    values = {key: value for key, value in saved_values.items() if key in inherited_keys}
    return replace(default_recipe, model_options={}).changed(values | {"auto": ()})


def select_settings(
    warm_start: WarmStart, user_recipe: Recipe | None, overrides: Collection[str]
) -> dict[str, Any]:
    """Returns the source model's recipe values, except those that `user_recipe` or `overrides` set."""
    keys = [key for key in warm_start.settings if not contains_field(key, overrides)]
    if user_recipe:
        keys = [key for key in keys if key in user_recipe.auto or user_recipe.to_flat_dict()[key] is None]
    settings = {key: warm_start.settings[key] for key in keys}
    if "segmenter.scale" in overrides:  # `shorter_side` would take precedence over it
        settings.pop("segmenter.shorter_side", None)
    return settings | {"keep_best": True}  # makes the source model a candidate for the saved weights


def _list_changed_keys(warm_start: WarmStart, recipe: Recipe, keys: Collection[str]) -> list[str]:
    """Returns the `keys` whose values in `recipe` differ from the source model's."""
    values, source_values = recipe.to_flat_dict(), recipe.changed(warm_start.settings).to_flat_dict()
    return [key for key in keys if values[key] != source_values[key]]


def is_compatible(warm_start: WarmStart, recipe: Recipe) -> bool:
    """Returns whether `recipe` builds layers that the source model's weights fit, and logs why if it does not."""
    if conflicts := format_truncated(_list_changed_keys(warm_start, recipe, warm_start.structure_keys)):
        console.log_info(f"No warm start: {conflicts} would change, so only the backbone is kept.")
    return not conflicts


def _compute_schedule(warm_start: WarmStart, recipe: Recipe, train_split: LabeledSplit) -> dict[str, Any]:
    """Returns a schedule whose length scales with the new data, and its learning rate with the added classes."""
    added_fraction = np.mean([index is None for index in warm_start.match_classes(train_split.class_names)])
    source_hashes = get_training_hashes(warm_start.model).image_hashes
    new_image_fraction = 1 - hashing.find_leaked_examples(train_split.images, source_hashes).mean()
    min_length_fraction = _MIN_LENGTH_FRACTION_WITH_ADDED_CLASSES if added_fraction else _MIN_LENGTH_FRACTION
    length_fraction = max(min_length_fraction, new_image_fraction, added_fraction)
    lr_fraction = max(_MIN_LR_FRACTION, math.sqrt(added_fraction))
    values = recipe.to_flat_dict()
    return {
        "schedule.kind": "cosine",
        "schedule.warmup": max(recipe.schedule.warmup, _MIN_WARMUP_FRACTION),
        "schedule.warmup_until_error": 0.0,
        **{key: max(1, round(values[key] * length_fraction)) for key in _LENGTH_KEYS if values[key]},
        **{key: float(f"{values[key] * lr_fraction:.2g}") for key in _LR_KEYS if values[key]},
    }


def shorten_schedule(
    warm_start: WarmStart,
    recipe: Recipe,
    train_split: LabeledSplit,
    overrides: frozenset[str],
    saved_metadata: dict[str, Any] | None,
) -> tuple[Recipe, dict[str, Any]]:
    """Reduces the length and the learning rate of `recipe`, since the model is already trained.

    Args:
        warm_start: The model to update.
        recipe: The recipe of a full run, with no `auto` value left.
        train_split: The training split.
        overrides: The recipe keys that the user has set, which are not changed.
        saved_metadata: The contents of run.json if the run is resumed, in which case its schedule is reused.

    Returns:
        The recipe, and the values that were replaced in it.
    """
    if saved_metadata:
        full_schedule = saved_metadata["warm_start"]["full_schedule"]
        schedule = {key: saved_metadata["recipe"][key] for key in full_schedule}
    else:
        full_schedule = recipe.to_flat_dict()
        schedule = _compute_schedule(warm_start, recipe, train_split)
    # Either length key sets the length, and any schedule key refers to the source run's `schedule.kind`.
    fixed_keys = set(overrides)
    if fixed_keys.intersection(_LENGTH_KEYS):
        fixed_keys.update(_LENGTH_KEYS)
    if any(key.startswith("schedule.") for key in overrides):
        fixed_keys.add("schedule")
    schedule = {key: value for key, value in schedule.items() if not contains_field(key, fixed_keys)}
    return recipe.changed(schedule), {key: full_schedule[key] for key in schedule}


def log_warm_start(warm_start: WarmStart, learner: Learner) -> None:
    """Logs the classes that are kept, added and removed, and whether the preprocessing changes."""
    class_names, recipe = learner.train_split.class_names, learner.recipe
    indices = warm_start.match_classes(class_names)
    kept = [name for name, index in zip(class_names, indices, strict=True) if index is not None]
    added = [name for name, index in zip(class_names, indices, strict=True) if index is None]
    removed = [name for index, name in enumerate(warm_start.class_names) if index not in indices]

    text = f"Warm start from {recipe.model}: kept all layers, and the head for {format_truncated(kept, 10)}."
    if added:
        text += f" Added {format_count(len(added), 'output')}: {format_truncated(added, 10)}."
    if any(index not in (None, new_index) for new_index, index in enumerate(indices)):
        text += " The class indices change."
    if changed_keys := _list_changed_keys(warm_start, recipe, warm_start.settings):
        text += f" Changed {format_truncated(changed_keys)}, as requested."
    else:
        text += " The preprocessing is unchanged."
    console.log_info(text)
    counts = dict(zip(class_names, learner.count_class_examples(), strict=True))
    if missing := removed + [name for name in kept if not counts[name]]:
        console.log_info(
            f"The training data has no example of {format_truncated(missing, 10)}, which the updated model "
            "will no longer predict. To keep a class, include its images in --data."
        )
