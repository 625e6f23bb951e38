"""Lists the files that may be images."""

import operator
import os
from collections.abc import Iterator
from pathlib import Path

# An unreadable file with one of these suffixes is reported as damaged. Any other is reported as not an image.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .gif .webp .bmp .tif .tiff .ppm .pgm .avif .heic .heif .jxl .jp2 "
    ".dng .cr2 .cr3 .nef .arw".split()
)
NOT_A_FILE_MESSAGE = "a broken link, or not a regular file"
_IGNORED_NAMES = frozenset(
    ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "node_modules", "site-packages")
)


def has_image_suffix(name: str) -> bool:
    """Returns whether `name` ends in one of `IMAGE_SUFFIXES`, ignoring case."""
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Returns the entries of `directory` sorted by name, without hidden entries and system or tool artifacts."""
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=operator.attrgetter("name"))
    return [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _IGNORED_NAMES]


def is_directory_entry(entry: os.DirEntry[str]) -> bool:
    """Returns whether `entry` is a directory or a symlink to one."""
    try:
        return entry.is_dir()
    except OSError:  # a symlink to itself
        return False


def is_symlink_cycle(real_path: str, ancestors: tuple[str, ...]) -> bool:
    """Returns whether `real_path` contains any of `ancestors`, the real paths through which it was reached."""
    return any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors)


def walk_files(directory: str | Path, ancestors: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Yields the files under `directory`, recursively. Symlinks are followed unless they form a cycle."""
    real_path = os.path.realpath(directory)
    if is_symlink_cycle(real_path, ancestors):
        return
    for entry in list_entries(directory):
        if is_directory_entry(entry):
            yield from walk_files(entry.path, (*ancestors, real_path))
        elif os.path.isfile(entry.path) or not os.path.exists(entry.path):  # callers report broken symlinks
            yield entry
