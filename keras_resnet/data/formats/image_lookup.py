"""Resolution of the image references in annotations (a path, a file name or an id) to files in the tree.

Only files in the scanned tree are returned, so an annotation cannot refer to a file outside `--data`.
"""

import collections
import filecmp
import functools
import itertools
import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_resnet.data import class_matching
from keras_resnet.data.formats import file_tree
from keras_resnet.data.formats.file_tree import DirectoryNode, DirectoryTree, get_stem
from keras_resnet.data.split_names import ALL_SPLIT, get_non_split_words, infer_path_split
from keras_resnet.image import file_listing

ImageEntry = tuple[DirectoryNode, str]  # An image's directory and path.


class _ImageReference(NamedTuple):
    """A parsed image reference: the lookup keys of its directories, innermost first, and its file name."""

    directory_keys: tuple[str, ...]
    file_name: str


def _make_lookup_key(name: str) -> str:
    """Returns `name` normalized for case, Unicode form and leading zeros (spreadsheets turn 007 into 7)."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", class_matching.normalize_name(name))
    key = name.casefold()
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (left, right) in enumerate(pairs) if left != right), len(pairs))


def _has_same_content(first_path: str, second_path: str) -> bool:
    try:
        return filecmp.cmp(first_path, second_path, shallow=False)
    except OSError:
        return False


def _parse_reference(name: str) -> _ImageReference:
    """Parses a POSIX or Windows path, which may come from another machine."""
    *directories, file_name = name.strip().replace("\\", "/").split("/")
    keys = tuple(_make_lookup_key(part) for part in reversed(directories) if part not in ("", ".", ".."))
    return _ImageReference(keys, file_name)


class ImageResolver:
    """An index of a tree's images by file stem."""

    def __init__(self, tree: DirectoryTree) -> None:
        self._by_stem: dict[str, list[ImageEntry]] = collections.defaultdict(list)
        for directory in tree.directories:
            for path in directory.images:
                self._by_stem[_make_lookup_key(get_stem(path))].append((directory, path))

    @functools.cached_property
    def _by_directory(self) -> dict[tuple[str, str], list[ImageEntry]]:
        """The images by the lookup keys of (directory name, file stem)."""
        index = collections.defaultdict(list)
        for stem_key, entries in self._by_stem.items():
            for directory, path in entries:
                index[_make_lookup_key(directory.name), stem_key].append((directory, path))
        return index

    @functools.cached_property
    def _by_location(self) -> dict[tuple[tuple[str, ...], str], list[ImageEntry]]:
        """The images by (path components of the directory, lookup key of the file stem)."""
        index = collections.defaultdict(list)
        for stem_key, entries in self._by_stem.items():
            for directory, path in entries:
                index[directory.parts, stem_key].append((directory, path))
        return index

    def _get_stem_key(self, file_name: str) -> str:
        """Returns the key without an image suffix, which references may omit and format conversion may change."""
        key = _make_lookup_key(file_name)
        if key not in self._by_stem and file_listing.has_image_suffix(key):
            return _make_lookup_key(get_stem(key))
        return key

    def has_image(self, name: str) -> bool:
        """Returns whether any image in the tree has the stem of the reference `name`."""
        return self._get_stem_key(_parse_reference(name).file_name) in self._by_stem

    def _find_entries(self, references: list[_ImageReference]) -> list[list[ImageEntry]]:
        """Returns the images that each reference may refer to."""
        keys = [(directories, self._get_stem_key(file_name)) for directories, file_name in references]
        # If a referenced directory exists, a file that it lacks is missing even if another directory has that name.
        existing = {parts for parts, stem in keys if parts and (parts[0], stem) in self._by_directory}
        return [
            self._by_directory.get((parts[0], stem), []) if parts in existing else self._by_stem.get(stem, [])
            for parts, stem in keys
        ]

    def _find_sibling_entries(
        self, references: list[_ImageReference], source_parts: tuple[str, ...]
    ) -> list[list[ImageEntry]]:
        """Returns the matches beside the source, or in X/images for X/labels, if all `references` have one.

        Ranking every image with the same stem takes quadratic time if many directories use the same file names.
        """
        if any(reference.directory_keys for reference in references):
            return []
        parent_parts, locations = source_parts[:-1], [source_parts]
        if source_parts[-1:] == ("labels",):
            locations.append((*parent_parts, "images"))
        elif infer_path_split(parent_parts) == infer_path_split(source_parts):
            locations.append(parent_parts)
        stem_keys = [self._get_stem_key(reference.file_name) for reference in references]
        for parts in locations:
            entry_lists = [self._by_location.get((parts, key), []) for key in stem_keys]
            if all(entry_lists):
                return entry_lists
        return []

    def resolve_paths(self, names: list[str], source_parts: tuple[str, ...]) -> tuple[list[str | None], str]:
        """Resolves the image references of one annotation file or directory.

        Args:
            names: The references.
            source_parts: The path components of the annotation file or directory, below the tree's root.

        Returns:
            The path for each name (None if its image is missing), and an error message if a name matches two
            images equally well (otherwise "").
        """
        references = {name: _parse_reference(name) for name in dict.fromkeys(names)}
        reference_list = list(references.values())
        entry_lists = self._find_sibling_entries(reference_list, source_parts)
        entries = dict(zip(references, entry_lists or self._find_entries(reference_list), strict=True))
        ranker = _ImageRanker(source_parts, entries.values())
        matched_names = [name for name in entries if entries[name]]
        best = {name: ranker.select_entry(entries[name], references[name]) for name in matched_names}
        paths, keys_by_path = {}, collections.defaultdict(set)
        for name, (directory, path) in best.items():
            keys = references[name].directory_keys
            if (keys, directory) not in ranker.excluded_directories:
                paths[name] = path
                keys_by_path[path].add(keys)
        # References with different directories cannot both refer to one file.
        paths = {name: path for name, path in paths.items() if len(keys_by_path[path] - {()}) < 2}
        return [paths.get(name) for name in names], ranker.ambiguity_error


class _ImageRanker:
    """Selects among images with the same stem, for the references of one annotation source.

    Attributes:
        ambiguity_error: Describes the last tie between different files, or is "".
        excluded_directories: The (directory keys, directory) pairs that ranked below another directory.
            Directories that number their images alike hold different images, so one must not supply the files
            that another lacks.
    """

    def __init__(self, source_parts: tuple[str, ...], entry_lists: Iterable[list[ImageEntry]]) -> None:
        self._source_parts = source_parts
        self._source_split = infer_path_split(source_parts)
        # The number of references that each directory can resolve.
        self._match_counts = collections.Counter(node for entries in entry_lists for node in dict(entries))
        self._get_proximity = functools.cache(self._compute_proximity)
        self.ambiguity_error = ""
        self.excluded_directories: set[tuple[tuple[str, ...], DirectoryNode]] = set()

    def _compute_proximity(self, directory: DirectoryNode) -> tuple[int, ...]:
        """Returns a sort key that is larger the more closely `directory` is related to the annotation source."""
        source_words = set(get_non_split_words("/".join(self._source_parts))) - file_tree.ANNOTATION_WORDS
        return (
            infer_path_split(directory.parts) == self._source_split,
            _count_common_prefix(directory.parts, self._source_parts),
            directory.parts in (self._source_parts, self._source_parts[:-1]),
            len(source_words.intersection(get_non_split_words("/".join(directory.parts)))),
            file_tree.has_only_words(directory.name, file_tree.IMAGE_WORDS | file_tree.CONTAINER_WORDS),
            self._match_counts[directory],
        )

    def select_entry(self, entries: list[ImageEntry], reference: _ImageReference) -> ImageEntry:
        """Returns the best match for `reference`, and updates `ambiguity_error` and `excluded_directories`."""
        if len(entries) == 1:
            return entries[0]
        directory_keys, file_name = reference
        max_match_count = max(self._match_counts[directory] for directory, _ in entries)

        def rank_entry(entry: ImageEntry) -> tuple[int, ...]:
            directory, path = entry
            return (
                _count_common_prefix(directory_keys, list(map(_make_lookup_key, reversed(directory.parts)))),
                len({infer_path_split(directory.parts), self._source_split} - {ALL_SPLIT}) < 2,
                2 * self._match_counts[directory] > max_match_count,  # False for a few copied samples.
                *self._get_proximity(directory),
                file_name in (os.path.basename(path), get_stem(path)),
            )

        best, *others = sorted(entries, key=rank_entry, reverse=True)
        best_rank = rank_entry(best)
        tied_paths = (
            path for _, path in itertools.takewhile(lambda entry: rank_entry(entry) == best_rank, others)
        )
        if other_path := next((path for path in tied_paths if not _has_same_content(best[1], path)), None):
            self.ambiguity_error = f"{file_name} may be {best[1]} or {other_path}. Rename or remove one."
        for directory, _ in others:
            if directory is not best[0] and 2 * self._match_counts[best[0]] > self._match_counts[directory]:
                self.excluded_directories.add((directory_keys, directory))
        return best
