"""Proposals for `--image_pattern` and `--label_pattern`, generalized from sample paths and tested on the tree.

A proposal never selects a dataset. It is evidence for verification, or a suggestion in an error message.
"""

import collections
import functools
import heapq
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_resnet.data.formats import file_tree
from keras_resnet.data.formats.candidates import DataFlags
from keras_resnet.data.formats.file_tree import DirectoryTree, get_stem
from keras_resnet.data.formats.mask_labels import has_same_aspect_ratio
from keras_resnet.data.formats.mask_sniffing import is_mask_like
from keras_resnet.data.formats.path_patterns import PathPattern, generalize_splits, pair_paths
from keras_resnet.data.formats.pattern_generalization import (
    PatternPair,
    list_generalizations,
    list_initial_patterns,
    tokenize_name,
)
from keras_resnet.image import file_listing, mask_io, pillow_io
from keras_resnet.utils.errors import InputError

_ANNOTATION_SUFFIXES = (".xml", ".txt", ".json")
_MAX_SAMPLE_COUNT = 30
_MAX_PARTNER_CANDIDATES = 8
_MAX_PROPOSALS = 6


class PatternProposal(NamedTuple):
    """A pair of patterns, with the full paths of the label files that they give each labeled image."""

    patterns: PatternPair
    labels_by_image: dict[str, list[str]]

    @property
    def flags(self) -> DataFlags:
        return {"image_pattern": self.patterns.image, "label_pattern": self.patterns.label}


def _make_family_key(path: str) -> tuple[str, ...]:
    """Returns what the files with one role have in common: the directory's words, the last word and the suffix."""
    directory_words = filter(str.isalpha, tokenize_name(os.path.basename(os.path.dirname(path))))
    last_words = list(filter(str.isalpha, tokenize_name(get_stem(path))))[-1:]
    return os.path.splitext(path)[1], "".join(directory_words), *last_words


def _sample_families(paths: Sequence[str]) -> list[str]:
    """Returns a file from each of the largest families, and from each directory name and suffix."""
    families = collections.defaultdict(list)
    for path in paths:
        key = _make_family_key(path)
        families[key].append(path)
        families[(*key[:2], "*")].append(path)
    largest = sorted(families.values(), key=len, reverse=True)[:_MAX_SAMPLE_COUNT]
    return list(dict.fromkeys(family[len(family) // 2] for family in largest))


def _list_path_tokens(path: str) -> set[str]:
    stem = get_stem(path)
    return {
        *path.split("/")[:-1],
        f"/{stem}",
        *filter(str.isalnum, tokenize_name(os.path.splitext(path)[0])),
    }


class PairingSearch:
    """Finds the patterns that pair a tree's images with masks or annotation files."""

    def __init__(self, tree: DirectoryTree) -> None:
        self._image_paths = tree.map_relative_paths()
        self._paths = tree.map_relative_paths(include_other_files=True)
        self._is_mask = functools.cache(lambda path: is_mask_like(self._paths[path]))
        self._get_pairs = functools.cache(self._pair_files)

    @functools.cached_property
    def _images_by_token(self) -> dict[str, list[str]]:
        index = collections.defaultdict(list)
        for path in self._image_paths:
            for token in _list_path_tokens(path):
                index[token].append(path)
        return index

    def _pair_files(self, patterns: PatternPair) -> dict[str, list[str]]:
        """Returns the label files of each image that has some, or {} if the patterns are ambiguous."""
        try:
            image_pattern, label_pattern = map(PathPattern, patterns)
            matches = pair_paths(image_pattern, label_pattern, self._image_paths, self._paths)
        except InputError:
            return {}
        return {image: labels for image, labels in matches.labels_by_image.items() if labels}

    def _count_labels(self, patterns: PatternPair) -> int:
        return sum(map(len, self._get_pairs(patterns).values()))

    def _list_splits(self, patterns: PatternPair) -> set[str | None]:
        if not (images := self._get_pairs(patterns)):
            return set()
        matches = PathPattern(patterns.image).match_paths(images)
        return {fields.get("split") for fields in matches.values()}

    def _has_same_shape(self, image: str, mask: str) -> bool:
        infos = (pillow_io.inspect_image_file(self._paths[path]) for path in (image, mask))
        return has_same_aspect_ratio(*(sorted((info.height, info.width)) for info in infos))

    def _find_images(self, label: str) -> list[str]:
        """Returns up to two images whose paths share the rarest tokens with that of `label`, and that it may label."""
        scores: dict[str, float] = collections.defaultdict(float)
        for token in _list_path_tokens(label):
            paths = self._images_by_token.get(token, [])
            for path in paths:
                scores[path] += math.log(len(self._image_paths) / len(paths))
        families = {_make_family_key(label): label}
        for path in heapq.nlargest(1000, scores, key=scores.__getitem__):
            families.setdefault(_make_family_key(path), path)
        images = [
            path for path in list(families.values())[1:][:_MAX_PARTNER_CANDIDATES] if not self._is_mask(path)
        ]
        if label in self._image_paths:
            images = [path for path in images if self._has_same_shape(path, label)]
        return [path for path in images[:2] if scores[path] > 0.7 * scores[images[0]]]

    def _generalize_patterns(self, patterns: PatternPair) -> PatternPair:
        """Adds wildcards one at a time, while each pairs more images without giving each more label files."""
        while True:
            pairs = self._get_pairs(patterns)
            max_ratio = 2 * self._count_labels(patterns) / len(pairs) if pairs else math.inf
            options = [
                option
                for option in list_generalizations(patterns)
                if len(self._get_pairs(option)) > len(pairs)
            ]
            options = [
                option
                for option in options
                if self._count_labels(option) < max_ratio * len(self._get_pairs(option))
            ]
            if not options:
                break
            patterns = max(options, key=lambda option: len(self._get_pairs(option)))
        # An image's further masks extend the first one's name, as in "1_mask.png" and "1_mask_2.png".
        stem, suffix = os.path.splitext(patterns.label)
        extended = patterns._replace(label=f"{stem}*{suffix}")
        has_more_masks = stem[-1].isalpha() and self._count_labels(extended) > self._count_labels(patterns)
        return extended if has_more_masks else patterns

    def _infer_patterns(self, image: str, label: str) -> PatternPair | None:
        """Returns the patterns that pair the most images, among those that pair `image` with `label`."""
        results = []
        for literal in list_initial_patterns(image, label):
            with_splits = PatternPair(*map(generalize_splits, literal))
            options = [self._generalize_patterns(with_splits), self._generalize_patterns(literal)]
            # Of equal results the first is used, and a word that names one split everywhere is not a field.
            if len(self._list_splits(options[0])) < 2:
                options.reverse()
            results += [patterns for patterns in options if label in self._get_pairs(patterns).get(image, ())]
        return max(results, key=lambda patterns: len(self._get_pairs(patterns)), default=None)

    def _merge_as_classes(self, proposals: list[PatternPair]) -> list[PatternPair]:
        """Returns a pattern with `{class}`, if the label patterns differ in one name and have binary masks."""
        if len(proposals) < 2 or len({patterns.image for patterns in proposals}) > 1:
            return []
        token_lists = [re.split(r"([/_.-])", patterns.label) for patterns in proposals]
        if len(set(map(len, token_lists))) > 1:
            return []
        tokens = [
            column[0] if len(set(column)) == 1 else "{class}" for column in zip(*token_lists, strict=True)
        ]
        masks = [self._paths[next(iter(self._get_pairs(patterns).values()))[0]] for patterns in proposals]
        if tokens.count("{class}") > 1 or not all(map(file_listing.has_image_suffix, masks)):
            return []
        is_binary = all(len(mask_io.compute_mask_histogram(mask).values) <= 2 for mask in masks)
        return [proposals[0]._replace(label="".join(tokens))] if is_binary else []

    def find_proposals(self, label_files: Sequence[str] | None = None) -> list[PatternProposal]:
        """Returns the patterns that pair the most images, starting from samples of `label_files` or of all files."""
        seeds = None if label_files is None else set(label_files)
        paths = [path for path in self._paths if seeds is None or self._paths[path] in seeds]
        masks = filter(self._is_mask, _sample_families([path for path in paths if path in self._image_paths]))
        annotations = _sample_families(
            [path for path in paths if path.lower().endswith(_ANNOTATION_SUFFIXES)]
        )
        results: list[PatternPair] = []
        paired_labels: set[str] = set()
        for label in (*masks, *annotations[:3]):
            if label in paired_labels or len(results) >= _MAX_PROPOSALS:
                continue
            options = [
                patterns
                for image in self._find_images(label)
                if (patterns := self._infer_patterns(image, label))
            ]
            max_count = max((len(self._get_pairs(patterns)) for patterns in options), default=0)
            for patterns in options:
                if len(self._get_pairs(patterns)) == max_count > 1:
                    results.append(patterns)
                    paired_labels.update(*self._get_pairs(patterns).values())
        results = sorted(dict.fromkeys(results), key=self._rank_patterns)
        return [self._build_proposal(patterns) for patterns in results + self._merge_as_classes(results)]

    def _rank_patterns(self, patterns: PatternPair) -> tuple[int, bool, bool]:
        has_image_name = file_tree.has_any_word(
            patterns.image, file_tree.IMAGE_WORDS - {"png", "jpg", "jpeg"}
        )
        return -len(self._get_pairs(patterns)), not has_image_name, "label" not in patterns.label.lower()

    def _build_proposal(self, patterns: PatternPair) -> PatternProposal:
        paths, pairs = self._paths, self._get_pairs(patterns)
        labels_by_image = {paths[image]: [paths[label] for label in pairs[image]] for image in pairs}
        return PatternProposal(patterns, labels_by_image)
