"""The run directory. This is the only module that defines its file names."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from keras_resnet import migrations
from keras_resnet.utils import files, overwrite_guard
from keras_resnet.utils.errors import InputError

RUN_FORMAT_VERSION = 2

# The fields that readers require in each file, as schemas for `files.check_json_schema`.
_NUMBER_SCHEMA = int | float
_RUN_METADATA_SCHEMA = {"recipe": dict, "data": str, "setting": dict, "versions": dict}
_HISTORY_ROW_SCHEMA = {"epoch": int, "seconds": _NUMBER_SCHEMA}

NamedArrays = dict[str, np.ndarray]
CheckpointData = tuple[NamedArrays, dict[str, Any]]  # the arrays, and the JSON state saved with them


def _restore_nan(value: Any, schema: Any) -> Any:
    """Returns `value` with NaN for each None where `schema` (see `files.check_json_schema`) requires a float."""
    if isinstance(value, dict) and isinstance(schema, dict):
        return {key: _restore_nan(item, schema.get(key, schema.get(str))) for key, item in value.items()}
    if isinstance(value, list) and isinstance(schema, list | tuple):
        return [_restore_nan(item, item_schema) for item, item_schema in zip(value, itertools.cycle(schema))]
    return math.nan if value is None and schema in (float, _NUMBER_SCHEMA) else value


def _save_checkpoint_file(path: Path, arrays: NamedArrays, state: dict[str, Any]) -> None:
    with files.write_atomically(path) as temp_path:
        temp_path.write_bytes(safetensors.numpy.save(arrays, {"state": json.dumps(state)}))


def _load_checkpoint_file(path: Path) -> CheckpointData | None:
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["state"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt. Restore it, or choose another --run_dir.") from error


def _read_optional_json(path: Path, schema: Any) -> dict[str, Any]:
    return files.read_json(path, schema) if path.exists() else {}


class RunDir:
    """Reads and writes the files of one training run in the directory `path`."""

    def __init__(self, path: str | Path) -> None:
        self.path = files.to_local_path(path, "--run_dir")
        self.metadata_file = self.path / "run.json"
        self.model_file = self.path / "model.keras"
        self.metrics_file = self.path / "metrics.json"  # written last: it marks the run as finished
        self.evaluation_file = self.path / "evaluation.json"
        self.dataset_probe_file = self.path / "survey.json"
        self.report_file = self.path / "report.html"
        self.history_file = self.path / "history.jsonl"
        self.skipped_file = self.path / "left_out.json"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.best_weights_file = self.path / "best.safetensors"  # deleted when the run finishes
        self.tensorboard_dir = self.path / "tensorboard"
        self._output_paths = [value for value in vars(self).values() if value != self.path]  # all the above
        self._lock_file = self.path / ".lock"

    def has_metadata(self) -> bool:
        """Returns whether the directory has a run.json."""
        return self.metadata_file.is_file()

    def is_finished(self) -> bool:
        """Returns whether the run has written its final metrics."""
        return self.has_metadata() and self.metrics_file.is_file()

    def read_metadata(self) -> dict[str, Any]:
        """Returns the contents of run.json. Raises InputError if it is missing, corrupt or of an unknown format."""
        if not self.has_metadata():
            raise InputError(f"{self.path} is not a run: it has no run.json.")
        metadata: dict[str, Any] = files.read_json(self.metadata_file, dict)
        if metadata.get("format_version") not in range(1, RUN_FORMAT_VERSION + 1):
            raise InputError(
                f"{self.metadata_file} has an unsupported format_version, {metadata.get('format_version')!r}. "
                "If a newer keras_resnet wrote it, upgrade."
            )
        files.check_json_schema(metadata, _RUN_METADATA_SCHEMA, self.metadata_file)
        return migrations.upgrade_run_metadata(metadata)

    def get_model_file(self) -> Path:
        """Returns the path of the saved model. Raises InputError unless the run has one."""
        self.read_metadata()
        if not self.model_file.exists():
            raise InputError(f"The run {self.path} is not finished. Repeat its train command to resume it.")
        return self.model_file

    def read_history(self) -> list[dict[str, Any]]:
        """Returns one row of metrics per epoch. A value that was not finite is NaN."""
        lines = self.history_file.read_bytes().splitlines() if self.history_file.exists() else []
        rows = [files.parse_json(line, self.history_file, _HISTORY_ROW_SCHEMA) for line in lines]
        return _restore_nan(rows, [{str: float}])

    def read_metrics(self) -> dict[str, Any]:
        """Returns the final metrics of a finished run."""
        return files.read_json(self.metrics_file, {"examples": int})

    def read_evaluation_details(self, schema: Any = dict) -> dict[str, Any]:
        """Returns the per-class final evaluation, checked against the task's `schema`, or {} if there is none."""
        if not self.evaluation_file.exists():
            return {}
        details: dict[str, Any] = files.read_json(self.evaluation_file, {"metrics": dict, "per_class": list})
        details = _restore_nan(details, schema)
        files.check_json_schema(details, schema, self.evaluation_file)
        return migrations.upgrade_evaluation_details(details)

    def read_dataset_probe(self) -> dict[str, Any]:
        """Returns the dataset analysis behind the recipe's automatic values, or {} if there is none."""
        return _read_optional_json(self.dataset_probe_file, {"reasons": [str]})

    def read_skipped(self) -> dict[str, str]:
        """Returns the error of each skipped example, by name."""
        return _read_optional_json(self.skipped_file, {str: str})

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Creates and locks the directory, and deletes its stale temporary files.

        The OS releases the lock if the process dies. A new directory is removed on exit if the run never started.
        """
        is_new = not self.path.exists()
        files.make_directory(self.path)
        self._check_lock_file()
        try:
            lock = filelock.FileLock(self._lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another --run_dir."
            ) from None
        with lock:
            for output_path in self._output_paths:
                for temp_path in files.list_stale_temp_files(output_path):
                    temp_path.unlink()
            try:
                yield
            finally:
                if is_new and not self.has_metadata():
                    with contextlib.suppress(OSError):
                        self._lock_file.unlink(missing_ok=True)
                        self.path.rmdir()

    def _check_lock_file(self) -> None:
        """Raises InputError unless the lock file is absent or empty, because locking would truncate a user's file."""
        lock = self._lock_file
        if lock.is_symlink() or (lock.exists() and (not lock.is_file() or lock.stat().st_size)):
            raise InputError(f"{lock} is not keras_resnet's lock file. Move it, or choose another --run_dir.")

    def read_metadata_if_started(self) -> dict[str, Any] | None:
        """Returns the contents of run.json if the run has a checkpoint or a model, or else None."""
        has_weights = self.checkpoint_file.exists() or self.model_file.exists()
        return self.read_metadata() if self.has_metadata() and has_weights else None

    def check_overwrite(self) -> None:
        """Raises InputError if training in this directory would overwrite a file that the run did not write."""
        if not self.has_metadata():
            if conflicts := ", ".join(path.name for path in self._output_paths if os.path.lexists(path)):
                raise InputError(f"{self.path} is not a run but holds {conflicts}. Choose another --run_dir.")
            return
        self.read_metadata()
        if not self.is_finished():
            # These files are written last, and the user may have created them while the run was stopped.
            overwrite_guard.check_report_overwrite(self.report_file, "--run_dir")
            self.read_evaluation_details()

    def save_metadata(self, metadata: dict[str, Any]) -> None:
        """Writes run.json."""
        files.write_json(self.metadata_file, {"format_version": RUN_FORMAT_VERSION, **metadata})

    def save_dataset_probe(self, probe: dict[str, Any] | None) -> None:
        """Writes the dataset analysis, or deletes that of an earlier aborted start if `probe` is empty."""
        if probe:
            files.write_json(self.dataset_probe_file, probe)
        else:
            self.dataset_probe_file.unlink(missing_ok=True)

    def save_evaluation_details(self, details: dict[str, Any]) -> None:
        """Writes the per-class final evaluation."""
        files.write_json(self.evaluation_file, files.replace_non_finite(details))

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        """Writes the final metrics, which marks the run as finished."""
        files.write_json(self.metrics_file, files.replace_non_finite(metrics))

    def save_checkpoint(self, arrays: NamedArrays, state: dict[str, Any]) -> None:
        """Writes the checkpoint and its logs. `state` is a `TrainState` as a dict."""
        _save_checkpoint_file(self.checkpoint_file, arrays, state)
        self.save_logs(state)

    def save_logs(self, state: dict[str, Any]) -> None:
        """Writes the history and the skipped examples of `state` as JSON."""
        rows = files.replace_non_finite(state["history"])
        files.write_text_file(self.history_file, "".join(json.dumps(row) + "\n" for row in rows))
        if state["left_out"]:
            files.write_json(self.skipped_file, state["left_out"])

    def load_checkpoint(self) -> CheckpointData | None:
        """Returns the arrays and state of the checkpoint, or None if there is none."""
        return _load_checkpoint_file(self.checkpoint_file)

    def save_best_weights(self, arrays: NamedArrays, state: dict[str, Any]) -> None:
        """Writes the weights with the best validation score. `state` holds their epoch and that score."""
        _save_checkpoint_file(self.best_weights_file, arrays, state)

    def load_best_weights(self) -> CheckpointData | None:
        """Returns what `save_best_weights` wrote, or None if there is no such file."""
        return _load_checkpoint_file(self.best_weights_file)
