"""The directory tree under `--data`, and the roles that directory names indicate.

The tree is scanned once, and formats open only the files that it lists. For split names, see `data.split_names`.
"""

import functools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keras_resnet.data.class_matching import normalize_name
from keras_resnet.data.split_names import ALL_SPLIT, get_non_split_words, infer_path_split, split_words
from keras_resnet.image import file_listing, pillow_io

MAX_DIRECTORY_DEPTH = 40

IMAGE_WORDS = set("image images img imgs jpegimages jpeg jpg png input inputs raw original originals".split())
MASK_WORDS = set(
    "mask masks gt gts groundtruth ground truth seg segs segmentation segmentations segmentationclass "
    "label labels annotation annotations annot annots anno ann anns".split()
)
ANNOTATION_WORDS = MASK_WORDS | {"xml", "xmls", "txt", "json", "jsons"}
CONTAINER_WORDS = {"data", "dataset", "datasets", "db"}
# Directories with other versions of the same images.
VARIANT_WORDS = set("orig original raw processed augmented aug rotated flipped cropped resized".split())
# Directories that repositories keep beside their data.
_AUXILIARY_WORDS = set(
    "example examples sample samples demo demos doc docs readme asset assets static resources figure figures "
    "fig figs result results output outputs runs logs pred predictions unlabeled unlabelled src".split()
)
# Auxiliary directories or class names, depending on the image count.
AMBIGUOUS_AUXILIARY_WORDS = set(
    "screenshot screenshots plots charts graphs icons logo logos media pics pictures".split()
)
# Role words that may also be class names, such as "raw" beside "cooked".
AMBIGUOUS_ROLE_WORDS = set("raw original originals figure figures static truth".split())
_ROLE_WORDS = (
    IMAGE_WORDS | ANNOTATION_WORDS - {"mask", "masks", "ground", "label"} | CONTAINER_WORDS | _AUXILIARY_WORDS
)


def has_any_word(name: str, vocabulary: set[str]) -> bool:
    """Returns whether any word of `name`, ignoring split names, is in `vocabulary`."""
    return not vocabulary.isdisjoint(get_non_split_words(name))


def has_only_words(name: str, vocabulary: set[str]) -> bool:
    """Returns whether `name` consists of `vocabulary` words, ignoring splits and numbers ("train_images_2")."""
    words = [word for word in get_non_split_words(name) if not word.isdecimal()]
    return bool(words) and vocabulary.issuperset(words)


def is_role_name(name: str) -> bool:
    """Returns whether a directory name states the directory's purpose ("images", "docs") instead of a class."""
    return has_only_words(name, _ROLE_WORDS) or "readme" in split_words(name)


def is_auxiliary_name(name: str) -> bool:
    """Returns whether a file or directory is named like documentation, a sample or a model's output."""
    return has_any_word(name, _AUXILIARY_WORDS | {"prediction", "submission", "log"})


def get_stem(path: str) -> str:
    """Returns the file name of `path` without its suffix."""
    return os.path.splitext(os.path.basename(path))[0]


@dataclass(eq=False)
class DirectoryNode:
    """A directory of a `DirectoryTree`.

    `parts` are the path components below the tree's root. `images` and `other_files` are the full paths of the
    directory's direct entries, sorted by name.
    """

    path: str
    parts: tuple[str, ...]
    parent: "DirectoryNode | None" = None
    children: list["DirectoryNode"] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @functools.cached_property
    def image_count(self) -> int:
        """The number of images in this directory and its descendants."""
        return len(self.images) + sum(child.image_count for child in self.children)

    @functools.cached_property
    def image_children(self) -> list["DirectoryNode"]:
        """The subdirectories that contain an image at any depth."""
        return [child for child in self.children if child.image_count]

    def find_child(self, name: str) -> "DirectoryNode | None":
        """Returns the subdirectory whose lowercased name is `name`, or None."""
        return next((child for child in self.children if child.name.lower() == name), None)

    def find_files(self, *suffixes: str) -> list[str]:
        """Returns the non-image files whose lowercased names end with one of `suffixes`."""
        return [path for path in self.other_files if path.lower().endswith(suffixes)]

    def walk(self) -> Iterator["DirectoryNode"]:
        """Yields this directory and its descendants in depth-first order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_to_root(self) -> Iterator["DirectoryNode"]:
        """Yields this directory and its ancestors, up to the tree's root."""
        yield self
        if self.parent:
            yield from self.parent.walk_to_root()

    def list_all_images(self) -> list[str]:
        """Returns the images in this directory and its descendants, in `walk` order."""
        return [path for node in self.walk() for path in node.images]

    def list_all_files(self) -> list[str]:
        """Returns the files in this directory and its descendants, sorted by path components."""
        if not self.children and not self.other_files:
            return self.images
        paths = (path for node in self.walk() for path in node.images + node.other_files)
        return sorted(paths, key=lambda path: path.split(os.sep))


class DirectoryTree:
    """A recursive listing of a directory.

    Attributes:
        root: The top directory.
        directories: All directories, in depth-first order.
        problems: Messages about entries that could not be listed, and files that a format could not read.
    """

    def __init__(self, root: str | Path) -> None:
        self.problems: list[str] = []
        self.root = DirectoryNode(str(root), ())
        self._scan_directory(self.root, (os.path.realpath(root),))
        self.directories = list(self.root.walk())
        if not any(directory.images for directory in self.directories):
            self._identify_images_by_content()

    def _identify_images_by_content(self) -> None:
        for directory in self.directories:
            paths, directory.other_files = directory.other_files, []
            for path in paths:
                is_image = not pillow_io.inspect_image_file(path).problem
                (directory.images if is_image else directory.other_files).append(path)

    def _scan_directory(self, directory: DirectoryNode, real_paths: tuple[str, ...]) -> None:
        for entry in file_listing.list_entries(directory.path):
            if file_listing.is_directory_entry(entry):
                self._add_child(directory, entry, real_paths)
            elif file_listing.has_image_suffix(entry.name):
                directory.images.append(entry.path)
            elif not entry.is_file(follow_symlinks=False) and not os.path.isfile(entry.path):
                self.problems.append(f"Skipped {entry.path}: {file_listing.NOT_A_FILE_MESSAGE}.")
            else:
                directory.other_files.append(entry.path)

    def _add_child(self, parent: DirectoryNode, entry: os.DirEntry[str], real_paths: tuple[str, ...]) -> None:
        """Scans a subdirectory. `real_paths` are the resolved paths of its ancestors, to detect symlink cycles."""
        real_path = os.path.join(real_paths[-1], entry.name)
        if entry.is_symlink():
            real_path = os.path.realpath(entry.path)
            if file_listing.is_symlink_cycle(real_path, real_paths):
                return
        if len(parent.parts) >= MAX_DIRECTORY_DEPTH:
            self.problems.append(f"Skipped {entry.path}: it is more than {MAX_DIRECTORY_DEPTH} levels deep.")
            return
        child = DirectoryNode(entry.path, (*parent.parts, entry.name), parent)
        try:
            self._scan_directory(child, (*real_paths, real_path))
            parent.children.append(child)
        except OSError as error:
            self.problems.append(f"Skipped {entry.path}: {error.strerror}.")

    def to_relative_path(self, path: str) -> str:
        """Returns `path` relative to the root, with forward slashes."""
        return Path(os.path.relpath(path, self.root.path)).as_posix()

    def to_parts(self, path: str) -> tuple[str, ...]:
        """Returns the components of `path` below the root."""
        return tuple(self.to_relative_path(path).split("/"))

    def map_relative_paths(self, include_other_files: bool = False) -> dict[str, str]:
        """Returns the full path of each image by its relative path, in Unicode NFC and with forward slashes."""
        paths = {}
        for directory in self.directories:
            prefix = "".join(f"{part}/" for part in directory.parts)
            for path in directory.images + (directory.other_files if include_other_files else []):
                paths[normalize_name(prefix + os.path.basename(path))] = path
        return paths

    def infer_file_split(self, *paths: str) -> str:
        """Returns the split named by the directories of the first of `paths` that is in one, or `ALL_SPLIT`."""
        splits = (infer_path_split(path[len(self.root.path) :].split(os.sep)[:-1]) for path in paths)
        return next((split for split in splits if split != ALL_SPLIT), ALL_SPLIT)

    def exclude_images(self, images: Collection[str]) -> None:
        """Removes `images` from the listing, so that other formats do not treat masks as input images."""
        for directory in self.directories:
            directory.images = [path for path in directory.images if path not in images]
            vars(directory).pop("image_count", None)
            vars(directory).pop("image_children", None)
