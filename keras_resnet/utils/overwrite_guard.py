"""Checks that an output file is replaced only if it has a marker showing that this package wrote it."""

import json
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError

# The reports of the first release have no generator tag, and are recognized by their first CSS rule.
_REPORT_MARKERS = (
    b'<meta name="generator" content="keras_resnet">',
    b"body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1100px;",
)
_REPORT_HEAD_BYTES, _TAIL_BYTES = 2**16, 64
# A COCO results file is a bare list with no field for its author, so this trailing whitespace is the marker.
# Every JSON parser skips it, and a program that rewrites the file drops it.
_COCO_RESULTS_MARKER = "\n \t  \t\t   \t\t\t\n"
MODEL_FILE_MARKER = "keras_resnet_version"  # a metadata key in models exported for other runtimes
EMBEDDINGS_MARKER = b"keras_resnet embed"  # the ZIP comment of an embeddings file


def check_model_overwrite(paths: Sequence[Path]) -> None:
    """Raises InputError if any of a model's files exists, unless the last of `paths` has the marker."""
    for path in paths:
        _check_overwrite(path, "--to", lambda _: _has_model_marker(paths[-1]))


def check_embeddings_overwrite(path: Path) -> None:
    """Raises InputError if `path` exists and is not an embeddings file of this package."""
    _check_overwrite(path, "--to", lambda path: _read_file_tail(path).endswith(EMBEDDINGS_MARKER))


def check_report_overwrite(path: Path, flag: str) -> None:
    """Raises InputError, naming `flag`, if `path` exists and is not an HTML report of this package."""
    _check_overwrite(path, flag, _has_report_marker)


def check_coco_results_overwrite(path: Path) -> None:
    """Raises InputError if `path` exists and is not a COCO results file of this package."""
    _check_overwrite(path, "--coco_results", _has_coco_results_marker)


def write_coco_results(path: Path, results: list[dict[str, Any]]) -> None:
    """Writes `results` to `path` as JSON with the marker, after checking that `path` may be replaced."""
    check_coco_results_overwrite(path)
    files.write_text_file(path, json.dumps(results, indent=1) + _COCO_RESULTS_MARKER)


def _check_overwrite(path: Path, flag: str, has_marker: Callable[[Path], bool]) -> None:
    if os.path.lexists(path) and not (path.is_file() and has_marker(path)):
        raise InputError(
            f"{path} exists and is not marked as written by keras_resnet, so it is not replaced. "
            f"Move it away, or choose another {flag}."
        )


def _has_report_marker(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_REPORT_HEAD_BYTES).partition(b"</head>")[0]
    return any(marker in head for marker in _REPORT_MARKERS)


def _has_model_marker(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):  # mmap rejects an empty file
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(MODEL_FILE_MARKER.encode()) >= 0


def _read_file_tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()


def _has_coco_results_marker(path: Path) -> bool:
    tail = _read_file_tail(path).replace(b"\r", b"")  # Windows writes CRLF line endings
    return tail.endswith(_COCO_RESULTS_MARKER.encode())
