"""Looks up tasks and their reports by name. This module imports without Keras."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_resnet.utils.errors import InputError

if TYPE_CHECKING:
    from keras_resnet.report.sections import TaskReport
    from keras_resnet.tasks.base import Task
    from keras_resnet.tasks.preview import TaskPreview

# Each package has a `task.py`, a `report.py` and a `preview.py`.
# A model that stores no task gets the first that supports it.
TASK_PACKAGES = {
    "detection": "detection",
    "multi_label": "image_level.multi_label",
    "regression": "image_level.regression",
    "segmentation": "segmentation",
    "classification": "image_level.classification",
}
TASK_NAMES = tuple(TASK_PACKAGES)


def _import_task_module(task_name: str, module_name: str) -> Any:
    """Imports a task's module lazily, so that writing a report does not load TensorFlow."""
    if task_name not in TASK_NAMES:
        supported = ", ".join(sorted(TASK_NAMES))
        raise InputError(f"This version does not support the task {task_name}. Its tasks are {supported}.")
    return importlib.import_module(f"{__package__}.{TASK_PACKAGES[task_name]}.{module_name}")


def get_task(name: str) -> "Task":
    """Returns the task called `name`. Raises `InputError` if it is not in `TASK_NAMES`."""
    return _import_task_module(name, "task").TASK


def list_tasks() -> list["Task"]:
    """Returns all tasks, in the order of `TASK_NAMES`."""
    return [get_task(name) for name in TASK_NAMES]


def infer_model_task(model: Any) -> "Task":
    """Returns the task that `model` stores, or else the first task that supports it."""
    if hasattr(model, "resnet_metadata") and model.resnet_metadata.task:
        return get_task(model.resnet_metadata.task)
    return next(task for task in list_tasks() if task.supports_model(model))


def get_task_report(run_metadata: dict[str, Any]) -> "TaskReport":
    """Returns the report of the task that a run was trained for."""
    return _import_task_module(run_metadata["task"], "report").PART


def get_task_preview(name: str) -> "TaskPreview":
    """Returns the object that draws the labels of the task called `name`."""
    return _import_task_module(name, "preview").PREVIEW
