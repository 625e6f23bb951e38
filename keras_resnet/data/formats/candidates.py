"""The input (`ScanContext`) and output (`DatasetCandidate`) of each format's `find_candidates`."""

import functools
import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.image_lookup import ImageResolver
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT

DATASET_TASKS = ("classification", "multi_label", "regression", "detection", "segmentation")

# The values of command-line flags, by name: "data" or a field of `DataOptions`.
type DataFlags = dict[str, str]


@dataclass(frozen=True)
class DataOptions:
    """Options for reading a dataset. All but `data_dir` disambiguate data that can be read in several ways.

    Attributes:
        data_dir: The TFDS data directory.
        task: One of `DATASET_TASKS`.
        image_column: The table column that names the images.
        label_column: The table column with the labels, or several separated by commas.
        labels: A format name, or the path of the label file or directory, relative to the data directory.
        image_pattern: A path pattern that selects the images, relative to the data directory.
        label_pattern: A path pattern that selects each image's masks or annotation file.
        mask_values: The class of each mask value or color, as in "0=background,255=wound,32=ignore".
    """

    data_dir: str | None = None
    task: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    labels: str | None = None
    image_pattern: str | None = None
    label_pattern: str | None = None
    mask_values: str | None = None

    def to_flags(self, *names: str) -> DataFlags:
        """Returns the options that are set, among `names` if any are given."""
        return {name: str(value) for name in names or vars(self) if (value := getattr(self, name))}


def format_flags(flags: DataFlags) -> str:
    """Returns `flags` as shell-quoted command-line arguments."""
    return " ".join(f"--{name} {shlex.quote(value)}" for name, value in flags.items())


class ImageLabelPair(NamedTuple):
    """An image with its split and its label files, which may be none.

    `label_files` maps each file to the class that its path names, or to "".
    """

    image: str
    label_files: dict[str, str]
    split: str


@dataclass(frozen=True, eq=False)
class ScanContext:
    """A scanned directory tree with the user's options.

    If `--data` names a file, `file` is its path and `tree` is its parent directory.
    """

    tree: DirectoryTree
    options: DataOptions
    file: str | None = None

    @functools.cached_property
    def resolver(self) -> ImageResolver:
        return ImageResolver(self.tree)

    def is_requested(self, file: str) -> bool:
        """Returns whether `--data` or `--labels` names `file`."""
        return file == self.file or self.tree.to_relative_path(file) == self.options.labels


@dataclass(frozen=True, eq=False)
class DatasetCandidate:
    """One interpretation of a directory tree as a labeled dataset.

    Attributes:
        format: A key of `registry.DATASET_FORMATS`.
        task: One of `DATASET_TASKS`.
        images: The paths of the images that it labels.
        sources: The files or directories that the labels come from.
        splits: For each split, a function that returns its manifest, whose images are not yet validated.
        label_files: The files in `sources` and elsewhere that it reads or that its format accounts for.
        list_alternatives: Returns sets of flags that state how to read the same files. If the candidate is
            rejected, those that give a valid dataset are suggested.
        detail: Describes the labels in messages.
        warning: If set, the candidate is selected only on explicit request.
        error: If set, the candidate is never selected.
        cli_flags: The flags that distinguish it from other candidates with the same `sources`.
        notes: Messages to log if it is selected.
        is_fallback: Whether any other candidate takes precedence.
        merged_sources: The label files that supply an extra split to a class-directory dataset.
        dataset_root: The directory that identifies the dataset, which may be below `--data`.
        shards: For TFRecords, the files of each split. Replaces `splits`.
    """

    format: str
    task: str
    images: Sequence[str]
    sources: Sequence[str]
    splits: Mapping[str, Callable[[], Manifest]]
    label_files: Sequence[str] = ()
    list_alternatives: Callable[[], list[DataFlags]] = list
    detail: str = ""
    warning: str = ""
    error: str = ""
    cli_flags: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    is_fallback: bool = False
    merged_sources: Sequence[str] = ()
    dataset_root: str | None = None
    shards: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def caveat(self) -> str:
        return self.error or self.warning

    def get_main_split_name(self, is_for_training: bool) -> str:
        """Returns the split that a model is trained on, or evaluated on, or else the first."""
        names = ("train", ALL_SPLIT) if is_for_training else ("validation", "test")
        return next(name for name in (*names, *self.splits) if name in self.splits)


def make_lazy_reader(read: Callable[..., Manifest], *arguments: object) -> Callable[[], Manifest]:
    """Returns a function that calls `read(*arguments)` on first use and caches the manifest."""
    return functools.cache(functools.partial(read, *arguments))


def select_listed_subset(manifest: Manifest, mask: np.ndarray) -> Manifest:
    """Returns the examples for which the boolean `mask` is true, of a manifest that is not yet validated."""
    return replace(
        manifest, paths=list(itertools.compress(manifest.paths, mask)), labels=manifest.labels[mask]
    )
