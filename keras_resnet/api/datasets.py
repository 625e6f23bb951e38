"""Opens the `data` argument: a path, a TFDS name, a pair of arrays or a `tf.data.Dataset`."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import tensorflow as tf

from keras_resnet.api.model_loading import ModelHandle, ModelLike
from keras_resnet.data import arrays
from keras_resnet.data.formats import dense_arrays, label_arrays
from keras_resnet.data.formats.candidates import DataFlags, format_flags
from keras_resnet.data.loading import DataOptions, open_raw_splits, resolve_data_path
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.data.splits import DatasetSplits, LabeledSplit
from keras_resnet.image.perceptual_hash import merge_training_hashes
from keras_resnet.runs import leakage
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.registry import get_task
from keras_resnet.utils import console, files
from keras_resnet.utils.errors import InputError, format_truncated
from keras_resnet.utils.types import Dataset

type DataInput = str | os.PathLike[str] | tuple[Any, Any] | Dataset


def is_data_path(data: DataInput) -> TypeGuard[str | os.PathLike[str]]:
    """Returns whether `data` is a path or a TFDS name, as opposed to in-memory data."""
    return isinstance(data, str | os.PathLike)


def open_task_splits(
    data: str | os.PathLike[str], options: DataOptions | None = None, is_for_training: bool = True
) -> DatasetSplits[Any]:
    """Returns the dataset at the path `data`, with splits of the type that its task trains on."""
    dataset = open_raw_splits(data, options or DataOptions(), is_for_training)
    for note in dataset.notes:
        console.log_info(note)
    return replace(dataset, task_split_fn=get_task(dataset.task).build_split)


def open_data(
    data: DataInput,
    options: DataOptions,
    validation_data: DataInput | None = None,
    class_names: Sequence[str] | None = None,
) -> DatasetSplits[Any]:
    """Returns the splits of `data`. `validation_data` and `class_names` apply only to in-memory data."""
    class_names = None if class_names is None else list(class_names)
    if class_names and len(set(class_names)) < len(class_names):
        raise InputError(f"class_names has a name twice: {format_truncated(class_names)}.")
    if is_data_path(data):
        if validation_data is not None or class_names:
            raise InputError("validation_data and class_names apply to arrays or a dataset, not to a path.")
        return open_task_splits(data, options)
    if options != DataOptions(task=options.task):
        names = [name for name in options.to_flags() if name != "task"]
        raise InputError(f"These options for files do not apply to in-memory data: {', '.join(names)}.")
    if validation_data is not None and is_data_path(validation_data):
        raise InputError("validation_data must be arrays or a dataset, like data, and not a path.")
    if dense_task := dense_arrays.infer_dense_task(data, options.task):
        dataset = dense_arrays.open_dense_arrays(data, validation_data, dense_task, class_names)
        return replace(dataset, task_split_fn=get_task(dense_task).build_split)
    train_split = _build_in_memory_split(data, class_names, options.task)
    name = f"The data in memory ({train_split.compute_cache_key()[-8:]})"
    if validation_data is None:
        return DatasetSplits(name, {ALL_SPLIT: lambda: train_split}, train_split.task)
    validation_names = _map_validation_classes(data, validation_data, train_split.class_names)
    validation_split = _build_in_memory_split(validation_data, validation_names, train_split.task)
    loaders = {"train": lambda: train_split, "validation": lambda: validation_split}
    return DatasetSplits(name, loaders, train_split.task)


def _build_in_memory_split(
    data: Any, class_names: Sequence[str] | None, task: str | None
) -> arrays.InMemorySplit:
    # `image_dataset_from_directory` stores its directory names in this attribute.
    class_names = class_names or getattr(data, "class_names", None)
    parse_labels = functools.partial(label_arrays.parse_label_array, class_names=class_names, task=task)
    if isinstance(data, tf.data.Dataset):
        return arrays.build_tf_data_split(data, parse_labels)
    if isinstance(data, tuple | list) and len(data) == 2:
        return arrays.build_array_split(data[0], data[1], parse_labels)
    raise InputError(f"data must be a path, (images, labels) or tf.data.Dataset, not {type(data).__name__}.")


def _map_validation_classes(data: Any, validation_data: Any, class_names: Sequence[str]) -> Sequence[str]:
    """Returns the training class name of each validation label.

    The labels of two `image_dataset_from_directory` datasets index different lists, which are matched by name.
    """
    if not (hasattr(data, "class_names") and hasattr(validation_data, "class_names")):
        return class_names
    name_map = dict(zip(data.class_names, class_names, strict=False))
    return [name_map.get(name, name) for name in validation_data.class_names]


def find_model_run(model: ModelLike) -> RunDir | None:
    """Returns the finished run that `model` is the directory or the model file of, or None."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    run = RunDir(path.parent if path.name == "model.keras" else path)
    return run if run.is_finished() else None


def _read_run_flags(run: RunDir, data: str | os.PathLike[str]) -> DataFlags:
    """Returns the data options that `run` recorded and that may apply to `data`."""
    metadata = run.read_metadata()
    flags = metadata.get("data_options", {})
    files.check_json_schema(flags, {str: str}, run.metadata_file)
    flags = {name: flags[name] for name in vars(DataOptions()) if name in flags}
    # Any directory can be read as class directories, so that option would hide the labels of other data.
    if flags.get("labels") == "folders" and metadata["recipe"].get("data") != resolve_data_path(data):
        del flags["labels"]
    return flags


def _open_with_run_options(
    data: str | os.PathLike[str], options: DataOptions, run: RunDir | None
) -> DatasetSplits[Any]:
    """Opens `data` with the run's options where `options` has none, or without them if it has another layout."""
    run_flags = _read_run_flags(run, data) if run else {}
    if flags := {name: value for name, value in run_flags.items() if not getattr(options, name)}:
        with contextlib.suppress(InputError):
            dataset = open_task_splits(data, replace(options, **flags), is_for_training=False)
            console.log_info(f"The data is read as in training, with {format_flags(flags)}.")
            return dataset
    return open_task_splits(data, options, is_for_training=False)


def open_evaluation_split(
    models: Sequence[ModelHandle],
    data: DataInput,
    options: DataOptions,
    class_names: Sequence[str] | None,
    split_name: str | None = None,
    run: RunDir | None = None,
) -> LabeledSplit:
    """Returns the split of `data` to evaluate `models` on, which must have the same task.

    Args:
        models: The models, whose training images are excluded unless `split_name` is set.
        data: The labeled images.
        options: How to read `data`.
        class_names: The model's classes, which the labels of in-memory data index.
        split_name: The split to select, or None for the default.
        run: The run that trained the first model. Its data options are the defaults for `options`.
    """
    task = models[0].task
    if not is_data_path(data) and task.name in label_arrays.LABEL_CONVERTERS:
        options = replace(options, task=options.task or task.name)
    if is_data_path(data):
        dataset = _open_with_run_options(data, options, run)
    else:
        dataset = open_data(data, options, class_names=None if hasattr(data, "class_names") else class_names)
    if dataset.task != task.name:
        raise InputError(
            f"The model is a {task.model_kind}, so --data must have {task.label_description}, but {dataset.name} "
            f"is read as data for {dataset.task}. If it supports both tasks, pass --task {task.name}."
        )
    training_hashes = merge_training_hashes(model.training_hashes for model in models)
    return leakage.select_evaluation_split(dataset, training_hashes, split_name)
