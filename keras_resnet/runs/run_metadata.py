"""The contents of run.json, and the check that a resumed run has the same settings, data and loss."""

import itertools
import json
import os
import platform
import shlex
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet import migrations
from keras_resnet.data.splits import LabeledSplit
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.initialization import compute_structure_fingerprint
from keras_resnet.runs.run_config import RunConfig
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.losses import build_mean_loss
from keras_resnet.training.learner import Learner
from keras_resnet.utils.errors import InputError, format_truncated
from keras_resnet.version import __version__

type Metadata = dict[str, Any]

# A signature batch has a row per class, plus extra rows so that a wrong shape cannot broadcast.
_MAX_SIGNATURE_ROWS, _EXTRA_SIGNATURE_ROWS = 1000, 7
_LOSS_SIGNATURE_RTOL = 1e-3  # allows for differences between CPUs


def build_run_metadata(config: RunConfig, learner: Learner) -> Metadata:
    """Returns the contents of run.json, except the runtime settings of the training loop."""
    model_init, class_names = config.model_init, list(learner.train_split.class_names)
    test_split = config.dataset.get_test_split()
    splits = {"training": learner.train_split, "validation": learner.validation_split, "test": test_split}
    digests = {name: split.compute_content_digest() if split else "" for name, split in splits.items()}
    metadata: Metadata = {
        "task": config.task.name,
        "recipe": learner.recipe.to_flat_dict(),
        "loss": _format_loss_config(config.user_loss),
        "data": _format_data_fingerprint(learner.train_split, learner.validation_split),
        "content_digests": digests,
        "classes": class_names,
        "data_options": dict(config.dataset.flags),
        "versions": {
            "keras_resnet": __version__,
            "keras": keras.__version__,
            "tensorflow": tf.__version__,
            "python": platform.python_version(),
        },
    }
    if model_init.class_weight is not None:
        metadata["class_weight"] = model_init.class_weight.tolist()
    if config.user_loss is not None:
        metadata["loss_signature"] = _compute_loss_signature(config.user_loss, len(class_names))
    if model_init.user_model:
        structure = compute_structure_fingerprint(model_init.user_model)
        metadata["own_model"] = {"structure": structure, "pretrained": model_init.pretrained_count}
    if model_init.warm_start:
        # In-place training changes the source weights, so their digest would differ when the run resumes.
        digest = None if config.is_in_place else model_init.warm_start.compute_digest()
        metadata["warm_start"] = {"weights": digest, "full_schedule": config.full_schedule}
    return metadata


def _format_data_fingerprint(train_split: LabeledSplit, validation_split: LabeledSplit) -> str:
    sizes = f"{len(train_split)} + {len(validation_split)} images in {len(train_split.class_names)} classes"
    digest = train_split.compute_fingerprint()[:12] + validation_split.compute_fingerprint()[:4]
    return f"{sizes}, contents {digest}"


def _format_loss_config(loss: Any) -> str | None:
    if not isinstance(loss, keras.losses.Loss):
        return loss and getattr(loss, "__name__", type(loss).__name__)
    config = {key: value for key, value in loss.get_config().items() if key != "name"}
    literals = {key: value for key, value in config.items() if isinstance(value, int | float | str | list)}
    return f"{type(loss).__name__} {literals}"


def _evaluate_loss(loss: Any, labels: np.ndarray, outputs: np.ndarray) -> float | None:
    """Returns the mean loss, or None if `loss` rejects these shapes, is not finite or is not deterministic."""
    mean_loss, tensors = build_mean_loss(loss), (tf.constant(labels), tf.constant(outputs, tf.float32))
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns about unsuitable shapes
            first, second = (float(mean_loss(*tensors)) for _ in range(2))
    except Exception:  # the user's function may raise anything
        return None
    return first if np.isclose(first, second) and np.isfinite(first) else None


def _compute_loss_signature(loss: Any, class_count: int) -> list[float | None]:
    """Returns the loss on fixed batches, in each encoding of labels and outputs that a task uses.

    These values identify a loss function, whose name says nothing about its code or its closure.
    """
    rng = np.random.RandomState(0)  # unlike Generator, its stream is the same in every NumPy release
    signature = []
    for width in (class_count, 1):
        shape = (min(width, _MAX_SIGNATURE_ROWS) + _EXTRA_SIGNATURE_ROWS, width)
        indices = np.arange(shape[0]) % width
        one_hot, multi_hot = indices[:, None] == np.arange(width), rng.randint(0, 2, shape)
        probabilities, logits = rng.uniform(0.02, 0.98, shape), rng.normal(0, 30, shape)
        for labels, outputs in itertools.product((indices, one_hot, multi_hot), (probabilities, logits)):
            signature.append(_evaluate_loss(loss, labels, outputs))
    return signature


def upgrade_fingerprints(saved: Metadata, current: Metadata, config: RunConfig, learner: Learner) -> Metadata:
    """Returns `saved` with the fingerprints of `current`, if an earlier release hashed the same data or model."""

    def compute_with_duplicates() -> str | None:
        split, train_split = config.dataset.get_validation_with_duplicates(), learner.train_split
        return (
            _format_data_fingerprint(train_split, split.remap_labels(train_split.class_names))
            if split
            else None
        )

    saved = migrations.upgrade_data_fingerprint(saved, current, compute_with_duplicates)
    model = config.model_init.user_model
    return migrations.upgrade_model_fingerprint(
        saved, current, lambda: compute_structure_fingerprint(model, stretch=True)
    )


def check_same_run(
    run: RunDir, config: RunConfig, saved: Metadata, current: Metadata, data_arguments: list[str]
) -> None:
    """Raises `InputError` if `saved` and `current` differ in anything that affects the result.

    Args:
        run: The run to resume.
        config: The current configuration.
        saved: The run's migrated metadata.
        current: The metadata of `config`.
        data_arguments: The command-line arguments that open the data, or an empty list for in-memory data.
    """
    unused_keys = {"name", *config.recipe.get_unused_fields(), *config.task.get_unused_keys(config.recipe)}
    differences = _diff_settings(saved, current, unused_keys)
    if not any(difference.startswith("data") for difference in differences):
        differences += _diff_split_contents(saved, current, run.is_finished())
        differences += _diff_loss_values(saved, current)
    if not differences:
        return
    remedy = "Repeat its settings to resume it, or choose another --run_dir."
    if run.is_finished() and any(difference.startswith("data") for difference in differences):
        remedy += f"\nTo update its model with this data:\n  {_format_update_command(run, data_arguments)}"
    summary = "\n  ".join([f"{run.path} holds a run with other settings:", *differences])
    raise InputError(f"{summary}\n{remedy}")


def _get_comparable_settings(metadata: Metadata) -> dict[str, Any]:
    """Returns the settings to compare. The data may have moved, so its fingerprint replaces its path."""
    return metadata["recipe"] | {
        "data": metadata["data"],
        "loss": metadata.get("loss"),
        "model structure": metadata.get("own_model", {}).get("structure"),
        "class_weight": metadata.get("class_weight"),
        "warm start weights": metadata.get("warm_start", {}).get("weights"),
    }


def _diff_settings(saved: Metadata, current: Metadata, unused_keys: set[str]) -> list[str]:
    """Returns a line per changed setting, ignoring `unused_keys` and the keys that later releases added."""
    old, new = _get_comparable_settings(saved), _get_comparable_settings(current)
    if architecture := Architecture.registry.get(new["model"]):
        options = json.loads(json.dumps(architecture.to_config()))
        defaults = {f"model_options.{name}": value for name, value in options.items()}
        old, new = defaults | old, defaults | new
    new_classes: list[str] = current["classes"]
    old_classes = saved.get("classes", new_classes)
    if old_classes != new_classes:
        added_classes = [name for name in new_classes if name not in old_classes]
        old["data's classes"] = format_truncated(name for name in old_classes if name not in new_classes)
        new["data's classes"] = format_truncated(added_classes) or "reordered"
    keys = sorted((old.keys() | {key for key in new if key.startswith("model_options.")}) - unused_keys)
    return [f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in keys if old.get(key) != new.get(key)]


def _diff_split_contents(saved: Metadata, current: Metadata, is_finished: bool) -> list[str]:
    """Returns a line if a split's digest changed. Random splits and runs of earlier releases have no digest."""
    old, new = saved.get("content_digests", {}), current["content_digests"]
    # The test split affects only the final metrics.
    names = ("training", "validation", "test") if is_finished else ("training", "validation")
    changed = [name for name in names if None not in (old.get(name), new[name]) and old[name] != new[name]]
    return [f"data: the images or the labels have changed, for {' and '.join(changed)}"] if changed else []


def _diff_loss_values(saved: Metadata, current: Metadata) -> list[str]:
    """Returns a line if a loss of the same name has another signature. None (NaN) equals only None."""
    if saved.get("loss") != current["loss"] or "loss_signature" not in saved:
        return []
    old, new = (np.array(metadata["loss_signature"], float) for metadata in (saved, current))
    is_equal = np.allclose(old, new, rtol=_LOSS_SIGNATURE_RTOL, equal_nan=True)
    return [] if is_equal else [f"loss: {current['loss']!r} now computes other values"]


def _format_update_command(run: RunDir, data_arguments: list[str]) -> str:
    """Returns the command or the Python call that warm-starts from the run's model, in a sibling directory."""
    candidates = (f"{run.path.resolve()}-{number}" for number in itertools.count(2))
    run_dir = next(path for path in candidates if not os.path.lexists(path))
    model = str(run.path)
    if not data_arguments:
        return f"keras_resnet.train(data, {run_dir!r}, model={model!r})"
    return shlex.join(["keras-resnet", "train", *data_arguments, "--model", model, "--run_dir", run_dir])
