"""Opens the `model` argument for inference: a Keras model, a model name, a run, a model file or a SavedModel."""

import os
from dataclasses import dataclass
from pathlib import Path

import keras

from keras_resnet.graph import network
from keras_resnet.graph.precision import resolve_precision
from keras_resnet.image.perceptual_hash import TrainingHashes, read_training_hashes
from keras_resnet.models import loading
from keras_resnet.storage import export_directory
from keras_resnet.tasks import registry
from keras_resnet.tasks.base import Runner, Task
from keras_resnet.utils.errors import InputError

type ModelLike = keras.Model | str | os.PathLike[str]

# The error message for each kind of export that has no task.
_TASKLESS_EXPORT_ERRORS = {
    "backbone": "is a backbone, which has no classes. Use it with `embed`, or fine-tune it with train --model.",
    "values": "returns raw values, and has no classes. If they are logits, export the model again with "
    "--outputs logits. Otherwise use it with `embed` or `serve`.",
}


@dataclass(frozen=True)
class ModelHandle:
    """A loaded model or a SavedModel version directory, with its task and its training image hashes."""

    source: keras.Model | Path
    task: Task
    training_hashes: TrainingHashes

    def build_runner(self, precision: str = "float32") -> Runner:
        """Returns the task's inference runner for the model."""
        if not isinstance(self.source, Path):
            return self.task.build_runner(self.source, resolve_precision(precision))
        check_exported_precision(self.source, precision)
        return self.task.load_export_runner(self.source)


def check_exported_precision(version: Path, precision: str) -> None:
    """Raises `InputError` unless `precision` is the default, since an export's precision is fixed."""
    if precision != "float32":
        raise InputError(f"{version} runs at the precision that it was exported in. Omit --precision.")


def find_export_version(model: ModelLike) -> Path | None:
    """Returns the latest version directory if `model` is the path of a SavedModel, or else None."""
    if isinstance(model, keras.Model):
        return None
    return export_directory.find_latest_version(Path(model).expanduser())


def open_model(model: ModelLike) -> ModelHandle:
    """Returns the handle of `model`. A SavedModel is not loaded until its runner is built."""
    if version := find_export_version(model):
        return _open_exported_model(version)
    model = loading.load_trained_model(model)
    return ModelHandle(model, registry.infer_model_task(model), network.get_training_hashes(model))


def _open_exported_model(version: Path) -> ModelHandle:
    metadata = export_directory.read_export_metadata(version)
    if reason := _TASKLESS_EXPORT_ERRORS.get(metadata["kind"]):
        raise InputError(f"{version} {reason}")
    for task in registry.list_tasks():
        if task.model_kind == metadata["kind"]:
            image_hashes = read_training_hashes(version / export_directory.EXPORT_METADATA_PATH.parent)
            return ModelHandle(version, task, TrainingHashes(image_hashes, metadata.get("trained_on") or ""))
    raise export_directory.make_corrupt_metadata_error(version, "kind")


def infer_model_name(model: str) -> str:
    """Returns the name of the run or export directory at the path `model`, or the file name without ".keras"."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    is_version = path.name.isdigit() and (path / "saved_model.pb").is_file()
    return path.parent.name if is_version or path.name == "model.keras" else path.name.removesuffix(".keras")
