"""The export directory: numbered SavedModel versions, in the layout that TF Serving polls."""

import contextlib
import errno
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError

EXPORT_FORMAT_VERSION = 2
EXPORT_METADATA_PATH = Path("assets.extra", "keras_resnet.json")
_TEMP_DIRECTORY_PATTERN = re.compile(rf"{re.escape(files.TEMP_FILE_PREFIX)}[0-9a-f]{{32}}")


def _list_versions(base: Path) -> dict[int, Path]:
    children = base.iterdir() if base.is_dir() else ()
    return {int(child.name): child for child in children if child.name.isascii() and child.name.isdigit()}


def find_latest_version(path: Path) -> Path | None:
    """Returns `path` if it is a SavedModel, or else its highest version that is one, or else None."""
    versions = _list_versions(path)
    candidates = [path, *(versions[number] for number in sorted(versions, reverse=True))]
    return next((directory for directory in candidates if (directory / "saved_model.pb").is_file()), None)


def make_corrupt_metadata_error(version: Path, field: str) -> InputError:
    """Returns the error for a missing or invalid `field` in the metadata of the SavedModel `version`."""
    path = version / EXPORT_METADATA_PATH
    return InputError(f"{path} is corrupt: it has no valid {field}. Export the model again.")


def read_export_metadata(version: Path) -> dict[str, Any]:
    """Returns the metadata of the SavedModel `version`. Raises InputError if it is missing, corrupt or too new."""
    if not (version / EXPORT_METADATA_PATH).is_file():
        raise InputError(f"{version} was not exported by keras_resnet: it has no {EXPORT_METADATA_PATH}.")
    metadata: dict[str, Any] = files.read_json(version / EXPORT_METADATA_PATH)
    check_metadata_fields(version, metadata, format_version=int)
    if metadata["format_version"] > EXPORT_FORMAT_VERSION:
        raise InputError(f"{version} was exported by a newer keras_resnet. Upgrade to open it.")
    check_metadata_fields(version, metadata, kind=str)
    return metadata


def check_metadata_fields(version: Path, metadata: Any, **field_types: type) -> None:
    """Raises InputError unless `metadata` is a dict in which each named field has the given type."""
    for name, field_type in field_types.items():
        if not isinstance(metadata, dict) or not isinstance(metadata.get(name), field_type):
            raise make_corrupt_metadata_error(version, name)


@contextlib.contextmanager
def _lock_temp_directory(directory: Path) -> Iterator[None]:
    """Locks a temporary directory, and deletes it on exit. The OS releases the lock if the process dies."""
    lock_file = directory.with_name(f"{directory.name}.lock")
    with filelock.FileLock(lock_file, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            lock_file.unlink(missing_ok=True)


def _remove_stale_temp_directories(base: Path) -> None:
    for path in list(base.iterdir()):
        if _TEMP_DIRECTORY_PATTERN.fullmatch(path.name) and path.is_dir():
            # Skips a directory that is locked by a running export or owned by another user.
            with contextlib.suppress(filelock.Timeout, OSError), _lock_temp_directory(path):
                pass


@contextlib.contextmanager
def create_temp_directory(base: Path) -> Iterator[Path]:
    """Yields a hidden directory in `base` that is deleted on exit, or by the next export after a crash."""
    files.make_directory(base)
    _remove_stale_temp_directories(base)
    directory = base / f"{files.TEMP_FILE_PREFIX}{uuid.uuid4().hex}"
    with _lock_temp_directory(directory):
        directory.mkdir()  # only after locking, or a concurrent export could delete it as stale
        yield directory


@contextlib.contextmanager
def create_staging_path(base: Path) -> Iterator[Path]:
    """Yields a temporary path in `base` for a new SavedModel, which TF Serving ignores until it is published."""
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel version. Export to its parent directory.")
    with create_temp_directory(base) as directory:
        yield directory / "model"


def publish_version(staging_path: Path, base: Path, metadata: dict[str, Any]) -> Path:
    """Adds `metadata` to the SavedModel in `staging_path`, renames it to the next version, and returns its path.

    The rename is atomic and cannot replace a non-empty directory, so concurrent exports get distinct versions.
    """
    metadata = {"format_version": EXPORT_FORMAT_VERSION, **metadata}
    files.write_json(staging_path / EXPORT_METADATA_PATH, metadata)
    for path in filter(Path.is_file, staging_path.rglob("*")):
        files.sync_file(path)
    while True:
        try:
            return staging_path.rename(base / str(max(_list_versions(base), default=0) + 1))
        except OSError as error:
            # These two errors mean that a concurrent export has taken the version number.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
