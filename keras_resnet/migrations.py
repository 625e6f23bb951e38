"""Upgrades the records that earlier releases stored in runs, checkpoints and models.

Format 1 is release 0.1, and format 2 begins with release 0.2.0. Records are upgraded in memory when they are read,
and stored files are never rewritten. Each format has an archive in tests/stored/.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any

from keras_resnet.config.recipe import RECIPE_DEFAULTS, Recipe, contains_field

type Record = dict[str, Any]


def upgrade_run_metadata(metadata: Record) -> Record:
    """Returns the contents of run.json with a "task", which format 1 did not store."""
    return {"task": "detection" if "detector.neck" in metadata["recipe"] else "classification"} | metadata


def upgrade_evaluation_details(details: Record) -> Record:
    """Returns the contents of evaluation.json with a "scoring". Format 1 always scored the validation split."""
    return {"scoring": {"split": "validation"}} | details


def upgrade_train_state(state: Record, batch_size: int) -> Record:
    """Returns a checkpoint's state with its example counts. Format 1 counted only steps of `batch_size` examples."""
    if "examples" in state:
        return state
    epoch_steps = state["step"] - (state["history"][-1]["step"] if state["history"] else 0)
    return state | {"examples": state["step"] * batch_size, "epoch_examples": epoch_steps * batch_size}


def is_keyed_by_path(checkpoint_keys: Collection[str]) -> bool:
    """Returns whether a checkpoint keys the weights by their Keras paths, as format 1 did, and not by index."""
    return "model/0" not in checkpoint_keys


def upgrade_data_fingerprint(
    saved: Record, current: Record, compute_legacy: Callable[[], str | None]
) -> Record:
    """Returns the run metadata `saved` with the data fingerprint of `current`, if both describe the same data.

    Args:
        saved: The contents of run.json.
        current: The metadata of the command that resumes the run.
        compute_legacy: Returns the fingerprint that format 1 gave the current data, which included the validation
            images that duplicate training images. Returns None if there are no duplicates.
    """
    if saved["format_version"] > 1:
        return saved
    if saved["recipe"]["data"].startswith("tfds:voc"):
        # Format 1 read these boxes one pixel off, so only the sizes are comparable.
        is_same_data = saved["data"].partition(", contents")[0] == current["data"].partition(", contents")[0]
    else:
        is_same_data = saved["data"] == compute_legacy()
    return saved | {"data": current["data"]} if is_same_data else saved


def upgrade_model_fingerprint(saved: Record, current: Record, compute_legacy: Callable[[], str]) -> Record:
    """Returns the run metadata `saved` with the model fingerprint of `current`, if both describe the same model.

    `compute_legacy` returns the fingerprint that release 0.2.0 gave the user's model, which included `stretch=True`.
    """
    if (
        "own_model" in saved
        and "own_model" in current
        and saved["own_model"]["structure"] == compute_legacy()
    ):
        return saved | {"own_model": saved["own_model"] | {"structure": current["own_model"]["structure"]}}
    return saved


def get_restored_recipe_values(recipe: Recipe, overrides: Collection[str], metadata: Record) -> Record:
    """Returns the stored values that a resumed run applies to `recipe`, in addition to those of its `auto` keys.

    The built-in recipes had other values in format 1, so such a run keeps all that are not in `overrides`.
    """
    saved_values = metadata["recipe"]
    if metadata["format_version"] > 1 or saved_values["name"] != recipe.name:
        return {}
    excluded_keys = {"data", "model", "weights", "auto"} - set(recipe.auto)
    keys = recipe.to_flat_dict().keys() & (RECIPE_DEFAULTS.keys() - excluded_keys)
    return {
        key: saved_values.get(key, RECIPE_DEFAULTS[key]) for key in keys if not contains_field(key, overrides)
    }


def has_inheritable_recipe(metadata: Record) -> bool:
    """Returns whether a warm start can inherit the run's recipe. Format 1 stored values that are now invalid."""
    return metadata["format_version"] > 1


def matches_data_hashes(data_hashes: str, identifiers: Iterable[str]) -> bool:
    """Returns whether `data_hashes` has the hash of one of a dataset's `identifiers`: its path and its fingerprint.

    A model of format 1 stores these hashes instead of those of its training images.
    """
    return any(hashlib.sha256(os.fsencode(text)).hexdigest()[:16] in data_hashes for text in identifiers)
