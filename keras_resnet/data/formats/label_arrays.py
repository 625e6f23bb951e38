"""Task inference and label conversion for in-memory label arrays."""

from collections.abc import Sequence

import numpy as np

from keras_resnet.data.labels import ParsedLabels
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, check_choice, format_truncated

ClassNames = Sequence[str] | None
LabelsAndNames = tuple[np.ndarray, list[str]]


def _is_string_array(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "OSU"


def _is_binary_array(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all())


def resolve_class_names(class_names: ClassNames, class_count: int) -> list[str]:
    """Returns `class_names`, which must cover `class_count` classes, or else the class indices as names."""
    if class_names and len(class_names) < class_count:
        raise InputError(f"The labels need {class_count} class_names, and there are {len(class_names)}.")
    return [str(name) for name in class_names or range(class_count)]


def _to_class_indices(labels: np.ndarray, class_names: ClassNames) -> LabelsAndNames:
    """Converts class names, class indices or one-hot rows to int32 indices of shape (N,)."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if _is_string_array(labels):
        strings = [label.decode() if isinstance(label, bytes) else str(label) for label in labels.tolist()]
        names = list(class_names or sorted(set(strings)))
        if unknown_names := sorted(set(strings) - set(names)):
            raise InputError(f"Some labels are not among class_names: {format_truncated(unknown_names)}.")
        index_by_name = {name: index for index, name in enumerate(names)}
        return np.array([index_by_name[name] for name in strings], np.int32), names
    class_count = labels.shape[-1] if labels.ndim == 2 else int(labels.max()) + 1
    if labels.ndim == 2 and _is_binary_array(labels) and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or not np.all((labels >= 0) & (labels % 1 == 0)):
        raise InputError("Each label must be one class: a name, an index from 0, or a one-hot row.")
    return labels.astype(np.int32), resolve_class_names(class_names, class_count)


def _to_label_matrix(labels: np.ndarray, class_names: ClassNames) -> LabelsAndNames:
    rows = labels.reshape(len(labels), -1)
    width = rows.shape[1]
    if class_names and len(class_names) != width:
        raise InputError(f"Each label has {width} values, but the names are {format_truncated(class_names)}.")
    return rows, [str(name) for name in class_names or range(width)]


def _to_multi_hot(labels: np.ndarray, class_names: ClassNames) -> LabelsAndNames:
    if _is_string_array(labels) or not _is_binary_array(labels):
        raise InputError("For multi_label, each label must be a multi-hot row: a 0 or a 1 for every class.")
    return _to_label_matrix(labels.astype(bool), class_names)


def _to_regression_targets(labels: np.ndarray, class_names: ClassNames) -> LabelsAndNames:
    if _is_string_array(labels):
        raise InputError("For regression, the labels must be an array of numbers.")
    default_names = ["value"] if labels.size == len(labels) else None
    return _to_label_matrix(labels.astype(np.float64), class_names or default_names)


LABEL_CONVERTERS = {
    "classification": _to_class_indices,
    "multi_label": _to_multi_hot,
    "regression": _to_regression_targets,
}


def _infer_task_from_matrix(rows: np.ndarray) -> str:
    if _is_binary_array(rows):
        return "classification" if (rows.sum(1) == 1).all() else "multi_label"
    if rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-3):
        raise InputError(
            "Each row of labels sums to 1, as soft labels do, and those are not supported. "
            'Use one class per image, or pass task="regression" to predict the values.'
        )
    return "regression"


def _infer_task(labels: np.ndarray, class_names: ClassNames) -> str:
    if _is_string_array(labels):
        return "classification"
    if labels.size > len(labels):
        return _infer_task_from_matrix(labels)
    if (labels % 1 != 0).any():
        return "regression"
    if _is_binary_array(labels) or (class_names and len(class_names) > 1):
        return "classification"
    values = np.unique(labels)
    if labels.dtype.kind == "f" or values[0] < 0 or values[-1] >= 2 * len(values):
        raise InputError(
            f'The labels are integers from {values[0]:g} to {values[-1]:g}. Pass task="regression" if '
            'they are quantities, or task="classification" if they are class indices, counted from 0.'
        )
    console.log_info('The labels are read as class indices. If they are quantities, pass task="regression".')
    return "classification"


def parse_label_array(
    labels: np.ndarray, class_names: ClassNames = None, task: str | None = None
) -> ParsedLabels:
    """Converts an array of labels to the representation that its task uses.

    Args:
        labels: Shape (N,) or (N, K): class names, class indices, one-hot or multi-hot rows, or regression targets.
        class_names: The names of the classes or targets. Defaults to the sorted string labels, or to the indices.
        task: A key of `LABEL_CONVERTERS`, or None to infer it, in which case ambiguous labels are an error.

    Returns:
        The task, the names, and the labels: int32 (N,) for classification, bool (N, K) for multi_label, and
        float64 (N, K) for regression.
    """
    check_choice("task", task, (*LABEL_CONVERTERS, None))
    if labels.ndim > 2 or not labels.size:
        raise InputError(f"Each image needs one label or one row of labels, not shape {labels.shape[1:]}.")
    if not _is_string_array(labels) and not np.isfinite(labels).all():
        raise InputError("Some labels are NaN or infinite. Remove those images.")
    task = task or _infer_task(labels, class_names)
    return ParsedLabels(task, *LABEL_CONVERTERS[task](labels, class_names))
