"""A dataset's splits, which are opened lazily, and the choice of training, validation and test data."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from keras_resnet import migrations
from keras_resnet.data.holdout import HOLDOUT_FRACTION, HOLDOUT_FRACTION_WITH_TEST
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, parse_split_name
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated, make_unknown_name_error

if TYPE_CHECKING:  # it imports TensorFlow
    from keras_resnet.data.image_dataset import Split

# A holdout takes at least one image per class, which is too many if the classes are tiny.
_MAX_HOLDOUT_FRACTION = 0.2
_VALIDATION_NAMES = ("validation", "test")  # in order of preference


class LabeledSplit(Protocol):
    """The interface that `Split`, `DetectionDataset` and `SegmentationDataset` share."""

    @property
    def class_names(self) -> Sequence[str]:
        """The names of the classes, or of the regression targets."""

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each skipped file or annotation, by name."""

    @property
    def images(self) -> "Split":
        """The images. With boxes or masks, each image's label is the index of its annotation."""

    def __len__(self) -> int: ...

    def compute_fingerprint(self) -> str:
        """Returns a hash that changes when the examples do, without reading the images."""

    def compute_content_digest(self) -> str | None:
        """Returns a digest of every image with its label, or None if the images differ in each pass."""

    def remap_labels(self, class_names: Sequence[str]) -> Self:
        """Returns a copy whose labels refer to a model's `class_names`."""

    def select_subset(self, mask: np.ndarray, /) -> Self:
        """Returns the examples for which the boolean `mask` is true."""


@dataclass(frozen=True)
class DatasetSplits[S]:
    """The splits of one dataset. `S` is the task's split class.

    Attributes:
        name: The dataset's path or TFDS name.
        splits: A function, by split name, that returns a `Manifest` for image files or an `S` for records.
            A dataset without splits has only `ALL_SPLIT`.
        task: The name of the task that the labels are for.
        format: The name of the dataset format.
        notes: Messages about content of the dataset's directory that is not read.
        flags: The options that the data was read with, by name.
        task_split_fn: Converts a `Manifest` to an `S`.
        log_fn: Logs a message.
        is_test_reserved: Whether to keep the test split out of validation, for a run that selects a model by
            its validation score.
        duplicate_counts: The number of copies of training images that were removed from each opened split.
    """

    name: str
    splits: Mapping[str, Callable[[], Any]]
    task: str = "classification"
    format: str = ""
    notes: Sequence[str] = ()
    flags: Mapping[str, str] = field(default_factory=dict)
    task_split_fn: Callable[[Any], S] = lambda manifest: manifest
    log_fn: Callable[[str], None] = console.log_info
    is_test_reserved: bool = False
    duplicate_counts: dict[str, int] = field(default_factory=dict, init=False)
    _raw_splits: dict[str, Any] = field(default_factory=dict, init=False)
    _deduplicated_splits: dict[str, Any] = field(default_factory=dict, init=False)

    def _get_raw_split(self, name: str) -> Any:
        if name not in self._raw_splits:
            self._raw_splits[name] = self.splits[name]()
            for note in getattr(self._raw_splits[name], "notes", ()):
                self.log_fn(note)
        return self._raw_splits[name]

    def get_split(self, name: str) -> Any:
        """Returns the split `name` as its format lists it, without copies of training images."""
        if name not in self._deduplicated_splits:
            split = self._get_raw_split(name)
            if isinstance(split, Manifest):
                split = self._remove_duplicates(name, split)
            self._deduplicated_splits[name] = split
        return self._deduplicated_splits[name]

    def _remove_duplicates(self, name: str, manifest: Manifest) -> Manifest:
        distinct = manifest.with_distinct_digests()
        train_name = self.get_training_name()
        if train_name is None or train_name == name:
            return distinct
        is_duplicate = manifest.find_duplicates(self._get_raw_split(train_name))
        if count := int(is_duplicate.sum()):
            self.duplicate_counts[name] = count
            paths = format_truncated(distinct.select_subset(is_duplicate).paths, 3)
            self.log_fn(
                f"{count} of {len(manifest)} {name} images are copies of training images, "
                f"and are not scored: {paths}."
            )
        return distinct.select_subset(~is_duplicate)

    def _has_examples(self, name: str) -> bool:
        return name in self.splits and len(self.get_split(name)) > 0

    def _to_task_split(self, split: Any) -> S:
        return self.task_split_fn(split) if isinstance(split, Manifest) else split

    def get_training_name(self) -> str | None:
        """Returns the name of the training split, or None if there is none."""
        return next((name for name in ("train", ALL_SPLIT) if name in self.splits), None)

    def get_validation_name(self) -> str | None:
        """Returns "validation" or else "test", or None if neither split has any examples."""
        return next(filter(self._has_examples, _VALIDATION_NAMES), None)

    def _get_train_split(self) -> Any:
        if not (name := self.get_training_name()):
            raise InputError(f"{self.name} has no training split, only {', '.join(self.splits)}.")
        return self.get_split(name)

    def get_class_names(self) -> Sequence[str]:
        """Returns the class names of the training split."""
        return self._get_train_split().class_names

    def reserve_test_split(self, is_reserved: bool) -> "DatasetSplits[S]":
        """Returns a copy with `is_test_reserved` set, which reuses the splits that are already open."""
        dataset = replace(self, is_test_reserved=is_reserved)
        dataset._raw_splits.update(self._raw_splits)
        return dataset

    @functools.cached_property
    def _holdout_with_test(self) -> tuple[Any, Any] | None:
        """The (training, validation) pair that keeps a reserved test split out of validation, if one can."""
        if not (self.is_test_reserved and self.get_validation_name() == "test"):
            return None
        key = f"The training split of {self.name}"
        try:
            full_split = self._get_train_split()
            train_split, val_split = full_split.split_train_val(key, HOLDOUT_FRACTION_WITH_TEST)
        except InputError:
            return None
        return (train_split, val_split) if len(val_split) <= _MAX_HOLDOUT_FRACTION * len(full_split) else None

    def has_holdout_with_test(self) -> bool:
        """Returns whether validation images are held out from training to keep the test split reserved."""
        return self._holdout_with_test is not None

    def resolve_validation_name(self) -> str:
        """Returns the name of the split that a run validates on: "validation", "test" or "held-out"."""
        name = self.get_validation_name()
        return name if name and not self._holdout_with_test else "held-out"

    def get_test_split(self) -> S | None:
        """Returns the test split if it is reserved for the final evaluation, or else None."""
        if not self.is_test_reserved or "test" not in self.splits or self.resolve_validation_name() == "test":
            return None
        return self._to_task_split(self.get_split("test")) if self._has_examples("test") else None

    @functools.cached_property
    def _train_val_splits(self) -> tuple[Any, Any]:
        train_split = self._get_train_split()
        if self._holdout_with_test:
            return self._holdout_with_test
        if name := self.get_validation_name():
            return train_split, self.get_split(name)
        train_split, val_split = train_split.split_train_val(self.name, HOLDOUT_FRACTION)
        self.log_fn(f"{self.name} has no validation split: {len(val_split)} images are held out as one.")
        return train_split, val_split

    def get_train_val_splits(self) -> tuple[S, S]:
        """Returns the training and validation splits, holding out part of the former if necessary."""
        train_split, val_split = self._train_val_splits
        return self._to_task_split(train_split), self._to_task_split(val_split)

    def format_summary(self, class_count_template: str = "in {} classes") -> list[str]:
        """Returns the lines logged before training, which make a misdetected task or format apparent."""
        train_split, val_split = self._train_val_splits
        format_clause = f", in the format {self.format!r}" if self.format else ""
        class_names = train_split.class_names
        summary = (
            f"{len(train_split)} training and {len(val_split)} {self.resolve_validation_name()} images "
            f"{class_count_template.format(len(class_names))}: {format_truncated(class_names, 10)}."
        )
        used_names = {self.get_training_name(), self.get_validation_name()}
        if self.get_test_split():
            used_names.add("test")
            summary += " The test split is reserved for the final evaluation."
        if unused_names := sorted(self.splits.keys() - used_names):
            summary += f" Other splits, which training does not use: {format_truncated(unused_names)}."
        return [f"{self.name} is read as data for {self.task}{format_clause}.", summary]

    def get_evaluation_split(self, split: str | None = None, data_hashes: str = "") -> S:
        """Returns the split to evaluate a model on.

        Args:
            split: A split name or alias. Defaults to the validation split, then the test split, then any.
            data_hashes: The hashes of the datasets that trained a model of format 1. If they identify this
                dataset, and it has no validation split, the default is only the part that was held out.
        """
        if split is not None:
            name = split if split in self.splits else parse_split_name(split)
            if name is None or name not in self.splits:
                raise make_unknown_name_error(f"split of {self.name}:", split, self.splits)
            if not self._has_examples(name):
                raise InputError(f"The {name} split of {self.name} has only copies of training images.")
        elif not (name := self.get_validation_name()):
            if data_hashes and self.get_training_name() and self._is_in_data_hashes(data_hashes):
                return self.get_train_val_splits()[1]
            name = self.get_training_name() or next(iter(self.splits))
        return self._to_task_split(self.get_split(name))

    def _is_in_data_hashes(self, data_hashes: str) -> bool:
        """Returns whether `data_hashes` identifies this dataset, by its path or by its content."""
        train_split: Any = self._to_task_split(self._get_train_split())
        return migrations.matches_data_hashes(data_hashes, (self.name, train_split.compute_fingerprint()))

    def get_validation_with_duplicates(self) -> S | None:
        """Returns the validation split with its copies of training images, or None if none."""
        name = next((name for name in _VALIDATION_NAMES if name in self.splits), "")
        return self._to_task_split(self._get_raw_split(name)) if name in self.duplicate_counts else None
