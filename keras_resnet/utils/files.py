"""Path validation, atomic file writes, and JSON files with schema checks."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_resnet.utils.errors import InputError

# The prefix of temporary files and directories. It names the package, so that cleanup cannot match a user's file.
TEMP_FILE_PREFIX = ".partial-keras_resnet-"
# Path() turns gs://bucket into gs:/bucket. A single letter is a Windows drive.
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` starts with a URL scheme, such as gs://."""
    return _URL_PATTERN.match(Path(path).as_posix() + "/") is not None


def to_local_path(path: str | os.PathLike[str], flag: str) -> Path:
    """Returns `path` with ~ expanded. `flag` names the argument in the error message.

    Raises:
        InputError: If `path` is a URL, which would otherwise be treated as a directory such as "gs:".
    """
    if is_url(path):
        raise InputError(
            f"{flag} must be a local path, but {os.fspath(path)} is a URL. "
            "Mount the bucket, or use a local directory and copy the files."
        )
    return Path(os.path.expanduser(path))


def make_directory(path: Path) -> None:
    """Creates `path` and its parents if they are missing. Raises InputError if one of them is a file."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"Cannot create the directory {path}: it or a parent is a file.") from None


@contextlib.contextmanager
def _annotate_os_errors(path: Path) -> Iterator[None]:
    """Sets `path` as the filename of an OSError that has none, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


def write_new_file(path: Path, content: bytes) -> None:
    """Writes `content` to a new file, or raises FileExistsError if `path` exists. A failed write leaves no file."""
    file = path.open("xb")
    try:
        with _annotate_os_errors(path), file:
            file.write(content)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def sync_file(path: Path) -> None:
    """Flushes the contents of the file `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` if the context exits without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f"{TEMP_FILE_PREFIX}{os.getpid()}-{path.name}")
    try:
        with _annotate_os_errors(path):
            yield temp_path
            sync_file(temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def list_stale_temp_files(path: Path) -> list[Path]:
    """Returns the temporary files that `write_atomically(path)` left behind in killed processes."""
    prefix = re.escape(TEMP_FILE_PREFIX)
    if path.suffix == ".safetensors":  # the large checkpoint files of 0.2.0 had a shorter prefix
        prefix += r"|\.partial-"
    pattern = re.compile(rf"({prefix})\d+-{re.escape(path.name)}")
    return [file for file in path.parent.iterdir() if pattern.fullmatch(file.name) and file.is_file()]


def write_text_file(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def replace_non_finite(value: Any) -> Any:
    """Returns `value` with None for each NaN or infinity, which JSON cannot represent."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` atomically, as indented JSON."""
    write_text_file(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path, schema: Any = object, **options: Any) -> Any:
    """Returns the JSON value in `path`, validated by `check_json_schema`. `options` are passed to `json.loads`."""
    return parse_json(path.read_bytes(), path, schema, **options)


def parse_json(text: str | bytes, path: Path, schema: Any = object, **options: Any) -> Any:
    """Returns the JSON value in `text`, as `read_json` does. `path` names its source in error messages."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise InputError(f"{path} cannot be read: its JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path} is truncated or is not JSON: {error}.") from None
    check_json_schema(value, schema, path)
    return value


def check_json_schema(value: Any, schema: Any, path: Path) -> None:
    """Raises InputError unless `value`, which was read from `path`, matches `schema`.

    A schema is a type, or one of these combinations of schemas:

    - `[item]`: a list of any length.
    - `(first, second)`: a list of exactly these items.
    - `{"key": item}`: an object with at least these keys.
    - `{str: item}`: an object with any keys.
    """
    if not _has_schema(value, schema):
        raise InputError(f"{path} is JSON, but not of the form that keras_resnet expects in that file.")


def _has_schema(value: Any, schema: Any) -> bool:
    if isinstance(schema, list):
        return isinstance(value, list) and all(_has_schema(item, schema[0]) for item in value)
    if isinstance(schema, tuple):
        has_length = isinstance(value, list) and len(value) == len(schema)
        return has_length and all(map(_has_schema, value, schema))
    if not isinstance(schema, dict):
        return isinstance(value, schema)
    if not isinstance(value, dict):
        return False
    if str in schema:
        return all(_has_schema(item, schema[str]) for item in value.values())
    return all(key in value and _has_schema(value[key], item) for key, item in schema.items())
