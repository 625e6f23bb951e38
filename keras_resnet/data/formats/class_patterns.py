"""Proposals for an `--image_pattern` with `{class}`, for classes in file names or in repeated directories."""

import collections
import os
import re
from collections.abc import Iterator, Sequence

from keras_resnet.data.formats.candidates import DataFlags
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.path_patterns import PathPattern, generalize_splits
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError

# A number, or words with the separators between them.
_NAME_PART_PATTERN = re.compile(r"(\d+|[^\W\d_]+(?:[-_ ][^\W\d_]+)*)")
_SAMPLE_COUNT = 5
_MIN_IMAGES_PER_CLASS = 3
_MAX_NUMERIC_CLASSES = 20
_MAX_PROPOSALS = 3


def _list_name_patterns(file_name: str) -> Iterator[str]:
    """Yields a pattern for each part of `file_name` that may be its class, with `*` for the other parts."""
    has_suffix = file_listing.has_image_suffix(file_name)
    pieces = _NAME_PART_PATTERN.split(os.path.splitext(file_name)[0] if has_suffix else file_name)
    indices = range(1, len(pieces), 2)
    if len(indices) == 1 and pieces[1].isdecimal():  # The file is only numbered.
        return
    for class_index in sorted(indices, key=lambda index: pieces[index].isdecimal()):
        tokens = ["*" if index in indices else piece for index, piece in enumerate(pieces)]
        tokens[class_index] = "{class}"
        yield re.sub(r"\*+", "*", "".join(tokens)) + (".*" if has_suffix else "")


def _list_patterns(path: str, repeated_names: set[str]) -> Iterator[list[str]]:
    """Yields, for each position of the class in `path`, patterns with fewer and with more wildcards."""
    *directories, file_name = path.split("/")
    literal = list(map(generalize_splits, directories))
    general = [name if "{" in name else "*" for name in literal]
    for index, name in enumerate(directories):
        if name in repeated_names and "{" not in literal[index]:
            variants = (literal[:depth] + general[depth:] for depth in range(index, -1, -1))
            yield ["/".join([*parts[:index], "{class}", *parts[index + 1 :], "*"]) for parts in variants]
    for name_pattern in _list_name_patterns(file_name):
        yield ["/".join([*parts, name_pattern]) for parts in (literal, general)]


def _count_classes(pattern: str, paths: Sequence[str]) -> collections.Counter[str]:
    try:
        matches = PathPattern(pattern).match_paths(paths)
    except InputError:
        return collections.Counter()
    return collections.Counter(fields["class"].lower() for fields in matches.values())


def propose_class_patterns(tree: DirectoryTree, include_file_names: bool) -> list[DataFlags]:
    """Returns the image patterns that give a large part of the images a few classes."""
    paths = list(tree.map_relative_paths())
    name_counts = collections.Counter(node.name for node in tree.directories if node.image_count)
    repeated_names = {name for name, count in name_counts.items() if count > 1}
    patterns: dict[frozenset[str], str] = {}
    for path in paths[:: 1 + len(paths) // _SAMPLE_COUNT]:
        for variants in _list_patterns(path, repeated_names):
            if include_file_names or "{class}/" in variants[0]:
                counts = {pattern: _count_classes(pattern, paths) for pattern in variants}
                pattern = max(counts, key=lambda pattern: counts[pattern].total())
                class_counts = counts[pattern]
                has_few_classes = 1 < len(class_counts) <= class_counts.total() / _MIN_IMAGES_PER_CLASS
                # The class is a word or a number in the sample, so a mixture of both is part of an id.
                id_count = sum(
                    not name.isdecimal() and any(map(str.isdecimal, name)) for name in class_counts
                )
                is_id = "{class}/" not in pattern and 2 * id_count > len(class_counts)
                if has_few_classes and not is_id and 3 * class_counts.total() > len(paths):
                    patterns.setdefault(frozenset(class_counts), pattern)
    # Beside words, many numbers are indices or dates rather than classes.
    by_words = [pattern for names, pattern in patterns.items() if not all(map(str.isdecimal, names))]
    by_numbers = [
        pattern for names, pattern in patterns.items() if not by_words or len(names) <= _MAX_NUMERIC_CLASSES
    ]
    return [{"image_pattern": pattern} for pattern in dict.fromkeys(by_words + by_numbers)][:_MAX_PROPOSALS]
