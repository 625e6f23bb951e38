"""`inspect`: the statistics and the problems of a dataset, as `train` would read it. Needs no TensorFlow."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_resnet.api.preview import write_preview
from keras_resnet.data import class_matching
from keras_resnet.data.band_counts import resolve_channel_count
from keras_resnet.data.formats.split_statistics import compute_class_stats, compute_image_stats
from keras_resnet.data.loading import DataOptions, open_raw_splits, resolve_data_path
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import TFDS_PREFIX
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.report import pages
from keras_resnet.utils.errors import InputError


def inspect_dataset(
    data: str | os.PathLike[str], *, preview: str | os.PathLike[str] | None = None, **data_options: str | None
) -> dict[str, Any]:
    """Validates a dataset, and returns what `keras-resnet inspect --json` prints.

    Duplicates of training images are not counted, and a missing validation split is held out as `train` would.

    Args:
        data: A directory, an annotation file or "tfds:NAME".
        preview: An .html file to write, which shows samples of each split with their labels, boxes or masks.
        **data_options: `task`, `labels`, `image_column`, `label_column`, `image_pattern`, `label_pattern`,
            `mask_values` and `data_dir`, as in `train`.

    Returns:
        The "format", "task", "classes", "splits", "channels" and "problems". For image files, also the class
        counts ("by_class"), the image "sizes" and the bit "depths".

    Raises:
        InputError: If `data` cannot be read, or if `preview` is set for TFRecords or TFDS or names another
            program's file.

    Example:
        ```python
        summary = keras_resnet.inspect_dataset("photos", preview="preview.html")
        print(summary["classes"], summary["problems"])
        ```
    """
    preview_path = None if preview is None else _resolve_preview_path(preview, data)
    problems: list[str] = []
    options = DataOptions(**data_options)
    dataset = replace(open_raw_splits(data, options), log_fn=problems.append)
    splits = _load_splits(dataset, problems)
    summary = _summarize_splits(dataset, splits, problems)
    if preview_path:
        if not all(isinstance(split, Manifest) for split in splits.values()):
            raise _make_records_error(data)
        write_preview(preview_path, summary, _select_preview_splits(dataset, splits), options)
    return summary


def _resolve_preview_path(preview: str | os.PathLike[str], data: str | os.PathLike[str]) -> Path:
    """Returns the path of the page, after the checks that need not read `data`."""
    path = pages.resolve_page_path(preview, "--preview")
    if os.fspath(data).startswith(TFDS_PREFIX):
        raise _make_records_error(data)
    if not path.parent.exists() and path.resolve().is_relative_to(resolve_data_path(data)):
        raise InputError(
            f"--preview would create the directory {path.parent} inside --data, where it could be read as a "
            "class or a split. Choose an existing directory, or one outside the dataset."
        )
    return path


def _make_records_error(data: str | os.PathLike[str]) -> InputError:
    return InputError(
        f"--preview draws image files, but {os.fspath(data)} is stored as TFRecords. Omit --preview to see its "
        "classes and splits. For a TFDS dataset, tfds.show_examples draws samples."
    )


def _select_preview_splits(dataset: DatasetSplits[Any], splits: dict[str, Manifest]) -> dict[str, Manifest]:
    """Returns `splits` as the default recipes use them: they hold out training images to reserve a test split."""
    dataset = dataset.reserve_test_split(True)
    if "train" not in splits or dataset.resolve_validation_name() != "held-out":
        return splits
    if dataset.has_holdout_with_test():
        train_split, val_split = dataset.get_train_val_splits()
    elif "validation" in splits:
        train_split, val_split = splits["train"], splits["validation"]
    else:
        return splits
    others = {name: split for name, split in splits.items() if name not in ("train", "validation")}
    return {"train": train_split, "validation (held out)": val_split, **others}


def _summarize_splits(
    dataset: DatasetSplits[Any], splits: dict[str, Any], problems: list[str]
) -> dict[str, Any]:
    class_names = list(next(iter(splits.values())).class_names)
    for name, split in splits.items():
        problems += [f"Skipped {file}: {error}" for file, error in split.left_out.items()]
        if split.class_names and not class_matching.can_match_classes(split.class_names, class_names):
            problems.append(f"The {name} split has classes that the training split does not.")
    manifests = {name: split for name, split in splits.items() if isinstance(split, Manifest)}
    return {
        "data": dataset.name,
        "format": dataset.format,
        "task": dataset.task,
        "classes": class_names,
        "splits": {name: len(split) for name, split in splits.items()},
        "validated_on": (dataset.get_validation_name() or "held out") if "train" in splits else None,
        "copies": dataset.duplicate_counts,
        "by_class": {name: compute_class_stats(dataset.task, split) for name, split in manifests.items()},
        "channels": resolve_channel_count(list(manifests.values())),
        **compute_image_stats(list(manifests.values())),
        "problems": list(dict.fromkeys([*dataset.notes, *problems])),
    }


def _load_splits(dataset: DatasetSplits[Any], problems: list[str]) -> dict[str, Any]:
    """Returns the splits by name, training first. Errors in splits that `train` skips go to `problems`."""
    splits = {}
    train_name = dataset.get_training_name()
    if not train_name:
        problems.append("There is no training split, so this data can only be evaluated on.")
    elif validation_name := dataset.get_validation_name():
        splits = {"train": dataset.get_split(train_name), validation_name: dataset.get_split(validation_name)}
    else:
        try:
            splits["train"], splits["validation"] = dataset.get_train_val_splits()
        except InputError as error:
            splits["train"] = dataset.get_split(train_name)
            problems.append(str(error))
    for name in dataset.splits:
        if name != train_name and name not in splits:
            try:
                splits[name] = dataset.get_split(name)
            except InputError as error:
                if not splits:
                    raise
                problems.append(str(error))
    return splits
