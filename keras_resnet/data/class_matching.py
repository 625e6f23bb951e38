"""Matching of a dataset's class names to a model's."""

import collections
import unicodedata
from collections.abc import Sequence

from keras_resnet.utils import console, imagenet
from keras_resnet.utils.errors import InputError, format_truncated

FULLWIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # a table for `str.translate`
_INVISIBLE_CHARACTERS = str.maketrans("", "", "\0\u200b\ufeff")


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC with undecodable bytes escaped, the same on any file system."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def _normalize_whitespace(name: str) -> str:
    """Returns `name` stripped, with single ASCII spaces and without invisible characters."""
    return " ".join(name.translate(_INVISIBLE_CHARACTERS).split())


def _to_match_key(name: str) -> str:
    name = imagenet.load_imagenet_class_index().get(name, name)
    return _normalize_whitespace(name.casefold().replace("_", " "))


def merge_name_variants(names: Sequence[str], counts: Sequence[int]) -> tuple[dict[str, str], list[str]]:
    """Merges class names that differ only in letter case, character width, whitespace or a final period.

    Single letters are not merged, since "a" and "A" may be different classes.

    Args:
        names: The class names.
        counts: The number of images with each name. The most frequent variant becomes the canonical name.

    Returns:
        The canonical name for each of `names`, and a log message for each merged class.
    """
    groups: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, count in zip(names, counts, strict=True):
        key = _normalize_whitespace(normalize_name(name))
        if len(key.removesuffix(".")) > 1:
            key = key.translate(FULLWIDTH_TO_ASCII).casefold().removesuffix(".")
        groups[key][name] += count
    canonical_names: dict[str, str] = {}
    notes = []
    for group in groups.values():
        canonical = normalize_name(
            max(group, key=lambda name: (name == _normalize_whitespace(name), group[name], name))
        )
        canonical_names |= dict.fromkeys(group, canonical)
        if len(set(map(normalize_name, group))) > 1:
            notes.append(f"{format_truncated(map(repr, group))} are read as one class, {canonical!r}.")
    return canonical_names, notes


def infer_label_offset(names: Sequence[str]) -> int | None:
    """Returns the base of numeric class names (0 if "0" occurs, else 1), or None if any is not a number."""
    are_numbers = names and all(name.isdecimal() and len(name) < 10 for name in names)
    return min(1, *map(int, names)) if are_numbers else None


def find_class_indices(
    names: Sequence[str], model_names: Sequence[str], label_offset: int | None = None
) -> list[int | None]:
    """Returns the index of each of `names` in `model_names`, or None where it has no unique match.

    A name matches exactly, or else ignoring case, or else by WordNet ID. With `label_offset`, the names are
    ImageNet class numbers that start at that offset.
    """
    index_by_name = {name: index for index, name in enumerate(model_names)}
    indices_by_key = collections.defaultdict(list)
    for index, name in enumerate(model_names):
        indices_by_key[_to_match_key(name)].append(index)
    wordnet_ids = dict(enumerate(imagenet.load_imagenet_class_index(), label_offset or 0))

    def find_index(name: str) -> int | None:
        if name in index_by_name:
            return index_by_name[name]
        if label_offset is not None:
            name = wordnet_ids.get(int(name), name)
        candidates = indices_by_key[_to_match_key(name)]
        return candidates[0] if len(candidates) == 1 else None

    return [find_index(name) for name in names]


def can_match_classes(names: Sequence[str], model_names: Sequence[str]) -> bool:
    """Returns whether each of `names` has a match in `model_names`."""
    return None not in find_class_indices(names, model_names, infer_label_offset(names))


def match_class_names(
    names: Sequence[str], model_names: Sequence[str], label_offset: int | None = None
) -> list[int]:
    """Returns the indices from `find_class_indices`, and raises `InputError` if any name has no match."""
    indices = find_class_indices(names, model_names, label_offset)
    if unmatched := [name for name, index in zip(names, indices, strict=True) if index is None]:
        raise InputError(
            f"The data has classes that the model does not: {format_truncated(unmatched)}. "
            f"The model's are {format_truncated(model_names)}. Rename or remove the others."
        )
    if label_offset is not None and names[0] not in model_names:
        console.log_info(f"The labels are read as ImageNet class numbers, counted from {label_offset}.")
    return [index for index in indices if index is not None]
