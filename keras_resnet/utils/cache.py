"""An on-disk cache of values derived from the user's data. Any entry may be missing or corrupt."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_resnet.utils import files

MAX_CACHE_BYTES = 8 * 10**9
# The "holdout" entries are small, and evicting one could move images from validation to training.
_EVICTABLE_KINDS = ("index", "records", "pixels")
# KERAS_RESNET_CACHE may name a directory that holds the user's files too, so evictable entries have this prefix.
_ENTRY_PREFIX = "keras_resnet-"
_ENTRY_NAME_PATTERN = re.compile(
    rf"({re.escape(files.TEMP_FILE_PREFIX)}\d+-)?{_ENTRY_PREFIX}[0-9a-f]{{40}}\.(json|npz)"
)
# The entries of 0.2.0 have no prefix, and are evicted only from the default directory.
_LEGACY_ENTRY_NAME_PATTERN = re.compile(r"(\.partial-\d+-)?[0-9a-f]{40}\.(json|npz)")


def _get_cache_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KERAS_RESNET_CACHE") or cache_home / "keras_resnet")


class CacheEntry:
    """One file of the cache.

    Args:
        kind: The subdirectory of the cache, which also determines whether the entry is evictable.
        key: Identifies the source data but not its version, so that a newer version overwrites the entry.
        suffix: The file extension, with its dot.
    """

    def __init__(self, kind: str, key: str, suffix: str) -> None:
        prefix = _ENTRY_PREFIX if kind in _EVICTABLE_KINDS else ""
        digest = hashlib.sha1(os.fsencode(key)).hexdigest()
        self.path = _get_cache_directory() / kind / f"{prefix}{digest}{suffix}"

    def read[T](self, load: Callable[[Path], T]) -> T | None:
        """Returns `load(path)`, or None if the file is missing or corrupt."""
        try:
            value = load(self.path)
        except Exception:  # NumPy, zipfile and json raise many exception types for a corrupt file
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # `trim_cache` treats the modification time as the last use
        return value

    def write(self, save: Callable[[Path], object]) -> None:
        """Writes the entry atomically with `save(path)`. Ignores a full or read-only disk, as the cache is optional."""
        with contextlib.suppress(OSError), files.write_atomically(self.path) as temp_path:
            save(temp_path)

    def read_json(self, schema: Any) -> Any:
        """Returns the JSON value, or None if it is missing, corrupt or does not match `schema`."""
        return self.read(lambda path: files.read_json(path, schema))

    def write_json(self, value: Any) -> None:
        """Writes `value` as JSON."""
        self.write(lambda path: path.write_text(json.dumps(value)))


def trim_cache() -> None:
    """Deletes the least recently used entries beyond `MAX_CACHE_BYTES`. Lists every entry: call once per dataset."""
    patterns = [_ENTRY_NAME_PATTERN]
    if not os.environ.get("KERAS_RESNET_CACHE"):
        patterns.append(_LEGACY_ENTRY_NAME_PATTERN)
    entries = []
    for kind in _EVICTABLE_KINDS:
        for path in (_get_cache_directory() / kind).glob("*"):
            if any(pattern.fullmatch(path.name) for pattern in patterns):
                with contextlib.suppress(OSError):  # another process may have deleted it
                    stat = path.stat()
                    entries.append((stat.st_mtime_ns, stat.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
