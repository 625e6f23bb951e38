"""Recognition of split names in the directories, files and columns of every dataset format."""

import collections
import functools
import re
from collections.abc import Mapping, Sequence

from keras_resnet.utils.errors import InputError

TFDS_PREFIX = "tfds:"  # marks a dataset name as one of TensorFlow Datasets
ALL_SPLIT = "all"  # the only split of a dataset that names none
_SPLIT_ALIASES = {
    "train": "train training",
    "validation": "val valid validate validation dev eval",
    "test": "test testing",
}
# Suffixes that may be joined to an alias without a separator, as in "trainset".
_SPLIT_SUFFIXES = ("", "set", "data", "dataset", "images", "labels", "annot")
_SPLIT_WORDS = {
    alias + suffix: (split, suffix)
    for split, aliases in _SPLIT_ALIASES.items()
    for alias in aliases.split()
    for suffix in _SPLIT_SUFFIXES
}
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_a-zA-Z]+")

_PathParts = tuple[str, ...]


@functools.lru_cache(2**16)
def split_words(name: str) -> tuple[str, ...]:
    """Returns the lowercase words of `name`: "ILSVRC2012_valImages" has ilsvrc, 2012, val and images."""
    return tuple(word.lower() for word in WORD_PATTERN.findall(name))


def get_non_split_words(name: str) -> tuple[str, ...]:
    """Returns the words of `name` that do not identify a split."""
    words = (_SPLIT_WORDS[word][1] if word in _SPLIT_WORDS else word for word in split_words(name))
    return tuple(word for word in words if word not in ("", "set"))


def find_split_in_name(name: str) -> str | None:
    """Returns the split that `name` mentions, as in "instances_val2017", or None unless exactly one."""
    splits = {_SPLIT_WORDS[word][0] for word in split_words(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Returns "train", "validation" or "test" if `name` is only an alias of that split, or else None."""
    return None if get_non_split_words(name) else find_split_in_name(name)


def infer_path_split(parts: Sequence[str]) -> str:
    """Returns the split named by the innermost of the path's `parts` that names one, or `ALL_SPLIT`."""
    return next(filter(None, map(find_split_in_name, reversed(parts))), ALL_SPLIT)


def get_split_parent(parts: Sequence[str]) -> _PathParts:
    """Returns the path's `parts` before the one that determines its split, or all if none does."""
    indices = [index for index, part in enumerate(parts) if find_split_in_name(part)]
    return tuple(parts[: indices[-1]] if indices else parts)


def group_into_datasets[T](by_path: Mapping[_PathParts, T]) -> list[dict[str, T]]:
    """Groups files or directories, each holding one split, into datasets that map split names to values.

    Where a split occurs twice, as in train2014 and train2017, the rest of the name identifies the dataset.
    """
    paths_by_parent = collections.defaultdict(list)
    for parts in by_path:
        paths_by_parent[get_split_parent(parts)[: len(parts) - 1]].append(parts)
    groups = [group for paths in paths_by_parent.values() for group in _group_sibling_paths(paths)]
    return [{split: by_path[parts] for split, parts in group.items()} for group in groups]


def _group_sibling_paths(paths: list[_PathParts]) -> list[dict[str, _PathParts]]:
    split_counts = collections.Counter(map(infer_path_split, paths))
    standalone_groups = []
    shared_splits = {}
    versions: dict[tuple[str, ...], dict[str, _PathParts]] = collections.defaultdict(dict)
    for parts in paths:
        split = infer_path_split(parts)
        # A single path that names no split is the training split of its siblings, if they have none.
        if split == ALL_SPLIT and (split_counts["train"] or split_counts[ALL_SPLIT] > 1):
            standalone_groups.append({ALL_SPLIT: parts})
        elif split_counts[split] == 1:
            shared_splits[split] = parts
        else:
            path = "/".join(parts)
            existing = versions[get_non_split_words(path)].setdefault(split, parts)
            if existing != parts:
                raise InputError(f"{'/'.join(existing)} and {path} are both the {split} split. Keep one.")
    groups = [shared_splits | version for version in versions.values()] or [shared_splits]
    return [group for group in groups + standalone_groups if group]
