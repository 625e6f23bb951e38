"""The steps that turn the paths of one image and its label file into more general patterns."""

import difflib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from keras_resnet.data.formats.file_tree import get_stem

# A hexadecimal id, a number, a word or a separator.
_TOKEN_PATTERN = re.compile(r"(?=[a-f]*\d)[\da-f]{12,}|\d+|[^\W\d_]+|.")


class PatternPair(NamedTuple):
    """The values of `--image_pattern` and `--label_pattern`."""

    image: str
    label: str

    def replace_text(self, old: str, new: str) -> "PatternPair":
        """Returns the patterns with `new` for each `old` that is a whole token of a directory name."""
        regex = re.compile(rf"(?<![^\W_]){re.escape(old)}(?![^\W_])(?=.*/)|(?<=\D){re.escape(old)}(?=/)")
        return PatternPair(regex.sub(new, self.image), regex.sub(new, self.label))


def tokenize_name(name: str) -> list[str]:
    """Returns the words, numbers and separators that `name` consists of."""
    return _TOKEN_PATTERN.findall(name)


def _generalize_stems(image: str, label: str) -> Iterator[tuple[str, str]]:
    """Yields two file stems with `{id}` for the tokens that they share, or else as they are."""
    image_tokens, label_tokens = tokenize_name(image), tokenize_name(label)
    matcher = difflib.SequenceMatcher(None, image_tokens, label_tokens, autojunk=False)
    runs = {run: "".join(image_tokens[run.a : run.a + run.size]) for run in matcher.get_matching_blocks()}
    # A shared number identifies a file more often than a shared word does.
    run = max(runs, key=lambda run: (bool(re.search(r"\d", runs[run])), len(runs[run])))
    if (shared := runs[run]).strip("_-. "):
        image_start, label_start, size = run
        field = shared.replace(shared.strip("_-. "), "{id}", 1)
        image_stem = _insert_field(image_tokens[:image_start], field, image_tokens[image_start + size :])
        label_stem = _insert_field(label_tokens[:label_start], field, label_tokens[label_start + size :])
        yield image_stem, label_stem
    yield "".join(_generalize_numbers(image_tokens)), "".join(_generalize_numbers(label_tokens))
    yield "*", "*"


def _insert_field(prefix: list[str], field: str, suffix: list[str]) -> str:
    return "".join([*_generalize_numbers(prefix), field, *_generalize_numbers(suffix)])


def list_initial_patterns(image: str, label: str) -> Iterator[PatternPair]:
    """Yields patterns for the relative paths `image` and `label`, with wildcards only in their file stems."""
    image, label = (re.sub(r"[{}]", "*", path) for path in (image, label))  # A brace would start a field.
    for image_stem, label_stem in _generalize_stems(get_stem(image), get_stem(label)):
        yield PatternPair(_replace_stem(image, image_stem), _replace_stem(label, label_stem))


def _replace_stem(path: str, stem: str) -> str:
    return path[: path.rfind("/") + 1] + stem + os.path.splitext(path)[1]


def _generalize_numbers(tokens: list[str]) -> list[str]:
    """Returns `tokens` with `*` for each number, unless it is one digit of a word, as in "manual1" or "1st"."""
    results = []
    for index, token in enumerate(tokens):
        is_in_word = len(token) == 1 and any(map(str.isalpha, tokens[max(0, index - 1) : index + 2]))
        results.append("*" if any(map(str.isdecimal, token)) and not is_in_word else token)
    return results


def list_generalizations(patterns: PatternPair) -> Iterator[PatternPair]:
    """Yields `patterns` with a wildcard in place of one directory name, one number in it, or the image suffix."""
    image_parts, label_parts = (pattern.split("/")[:-1] for pattern in patterns)
    numbers = [re.findall(r"\d+", "/".join(parts)) for parts in (image_parts, label_parts)]
    texts = [*image_parts, *label_parts, *(number for number in numbers[0] if number in numbers[1])]
    free_fields = [field for field in ("{id}", "{group}") if field not in patterns.image][:1]
    for text in dict.fromkeys(texts):
        if "{" not in text and "*" not in text:
            is_shared = all(text in pattern for pattern in patterns)
            for wildcard in ("*", *(free_fields if is_shared else ())):
                yield patterns.replace_text(text, wildcard)
    yield patterns._replace(image=f"{os.path.splitext(patterns.image)[0]}.*")
