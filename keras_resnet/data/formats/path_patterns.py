"""The path patterns of `--image_pattern` and `--label_pattern`, and the pairing of the files that they match."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keras_resnet.data.class_matching import normalize_name
from keras_resnet.data.split_names import WORD_PATTERN, find_split_in_name, get_non_split_words
from keras_resnet.utils.errors import InputError

PATTERN_FIELDS = ("id", "class", "split", "group")
# Matching time grows polynomially with the wildcards in one path component.
MAX_COMPONENT_WILDCARDS = 8
_TOKEN_PATTERN = re.compile(r"(\{[^{}/]*\}|(?<![^/])\*\*/|\*+)")
# Adjacent wildcards, as in "{class}*", meet between a letter and a digit.
_DIGIT_BOUNDARY_REGEX = r"(?:(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d]))"

# The value of each field, by relative path.
type FieldsByPath = dict[str, dict[str, str]]


class PathPattern:
    """A relative path with wildcards, which is matched without regard to letter case.

    `*` matches any text within one path component, and `**/` matches any number of directories. A field such as
    `{id}` matches non-empty text within one component, and the same text wherever it is repeated. A field takes
    as much text as it can, and `*` as little.

    Attributes:
        text: The pattern.
        fields: The names of its fields.
        literal_length: The number of characters that are not wildcards.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: set[str] = set()
        normalized = normalize_name(text).replace("\\", "/").removeprefix("./")
        if any(len(_TOKEN_PATTERN.findall(part)) > MAX_COMPONENT_WILDCARDS for part in normalized.split("/")):
            raise InputError(
                f"The pattern {text!r} has over {MAX_COMPONENT_WILDCARDS} wildcards in one name."
            )
        tokens = _TOKEN_PATTERN.split(normalized)
        literals, wildcards = tokens[0::2], tokens[1::2]
        self.literal_length = sum(map(len, literals))
        regex = re.escape(literals[0])
        for index, (wildcard, literal) in enumerate(zip(wildcards, literals[1:], strict=True)):
            if index and not literals[index] and "/" not in wildcards[index - 1]:
                regex += _DIGIT_BOUNDARY_REGEX
            regex += self._translate_wildcard(wildcard) + re.escape(literal)
        self._regex = re.compile(regex, re.IGNORECASE)

    def _translate_wildcard(self, wildcard: str) -> str:
        if wildcard.startswith("*"):
            return "(?:[^/]+/)*?" if wildcard == "**/" else "[^/]*?"
        name = wildcard[1:-1]
        if name not in PATTERN_FIELDS:
            fields = ", ".join(f"{{{field}}}" for field in PATTERN_FIELDS)
            raise InputError(
                f"The pattern {self.text!r} has the unknown field {wildcard}. Use {fields} or *."
            )
        if name in self.fields:
            return f"(?P={name})"
        self.fields.add(name)
        return f"(?P<{name}>[^/]+)"

    def match_paths(self, paths: Iterable[str]) -> FieldsByPath:
        """Returns the fields of each of the normalized, relative `paths` that matches."""
        return {path: match.groupdict() for path in paths if (match := self._regex.fullmatch(path))}


class PatternMatches(NamedTuple):
    """The images and the label files that two patterns match, and the label files of each image."""

    images: FieldsByPath
    labels: FieldsByPath
    labels_by_image: dict[str, list[str]]


def parse_split_field(value: str) -> str:
    """Returns the split that the value of a `{split}` field names, or else the value in lowercase."""
    return find_split_in_name(value) or value.lower()


def generalize_splits(text: str) -> str:
    """Returns `text` with `{split}` for each word that names a split, as in "{split}_images" or "{split}annot"."""

    def replace_word(match: re.Match[str]) -> str:
        if not find_split_in_name(word := match[0]):
            return word
        suffix = "".join(get_non_split_words(word))
        return "{split}" + word[len(word) - len(suffix) :]

    return WORD_PATTERN.sub(replace_word, text)


def _make_pairing_key(fields: Mapping[str, str], names: list[str]) -> tuple[str, ...]:
    return tuple(
        parse_split_field(fields[name]) if name == "split" else fields[name].lower() for name in names
    )


def pair_paths(
    image_pattern: PathPattern, label_pattern: PathPattern, image_paths: Iterable[str], paths: Iterable[str]
) -> PatternMatches:
    """Pairs each matching image with the matching label files whose shared fields are equal.

    A file that matches both patterns, as "1_mask.png" matches "{id}.png" and "{id}_mask.png", belongs to the one
    with more literal text.

    Args:
        image_pattern: Selects among `image_paths`.
        label_pattern: Selects among `paths`.
        image_paths: The normalized, relative paths of the images.
        paths: Those of all files.

    Raises:
        InputError: If the patterns do not determine one image for each label file.
    """
    if not (shared_fields := sorted(image_pattern.fields & label_pattern.fields)):
        raise InputError(
            "--image_pattern and --label_pattern need a common field, such as {id}, to pair files."
        )
    images, labels = image_pattern.match_paths(image_paths), label_pattern.match_paths(paths)
    for path in images.keys() & labels.keys():
        if image_pattern.literal_length == label_pattern.literal_length:
            raise InputError(
                f"{path} matches both --image_pattern and --label_pattern. Make one more specific."
            )
        del (images if image_pattern.literal_length < label_pattern.literal_length else labels)[path]

    labels_by_key = collections.defaultdict(list)
    for path, fields in labels.items():
        labels_by_key[_make_pairing_key(fields, shared_fields)].append(path)
    image_by_key: dict[tuple[str, ...], str] = {}
    labels_by_image = {}
    for path, fields in images.items():
        key = _make_pairing_key(fields, shared_fields)
        if key in labels_by_key and image_by_key.setdefault(key, path) != path:
            raise InputError(
                f"{labels_by_key[key][0]} pairs with both {image_by_key[key]} and {path}. Make --image_pattern more "
                "specific, or put a field such as {group} in both patterns where the paths differ."
            )
        labels_by_image[path] = labels_by_key.get(key, [])
    return PatternMatches(images, labels, labels_by_image)
