"""Image-level labels: class indices of shape (N,), or boolean or float rows of shape (N, len(names))."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_DENSE_CELL_COUNT = 10**7


class ParsedLabels(NamedTuple):
    """A task with its labels, in the form of `Manifest.labels`, and its class or target names."""

    task: str
    values: np.ndarray
    names: Sequence[str]


class SparseLabels:
    """Boolean rows of shape (N, class count) in a SciPy CSR array. Indexes by row like a NumPy array.

    `np.asarray` returns the dense form.
    """

    ndim = 2
    dtype = np.dtype(bool)

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix
        self.shape = matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        selection = self._matrix[rows]
        return SparseLabels(selection) if selection.ndim == 2 else selection.toarray()

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), 1024):
            yield from self._matrix[start : start + 1024].toarray()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._matrix.toarray(), dtype)

    def sum(self, axis: int | None = None) -> np.ndarray:
        """Returns the number of positives along `axis`."""
        return self._matrix.sum(axis=axis)

    def any(self, axis: int | None = None) -> np.ndarray:
        """Returns whether there is a positive along `axis`."""
        return self.sum(axis) > 0


def build_multi_hot(index_sets: Collection[Collection[int]], class_count: int) -> Any:
    """Returns a boolean row for each set of class indices: an array, or `SparseLabels` if it would be large."""
    shape = len(index_sets), class_count
    rows = np.repeat(np.arange(len(index_sets)), [len(indices) for indices in index_sets])
    columns = np.fromiter(itertools.chain.from_iterable(index_sets), np.int64)
    if shape[0] * shape[1] > _MAX_DENSE_CELL_COUNT:
        import scipy.sparse  # slow to import

        return SparseLabels(scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape))
    multi_hot = np.zeros(shape, bool)
    multi_hot[rows, columns] = True
    return multi_hot


def get_missing_label_value(dtype: np.dtype) -> bool | float:
    """Returns the fill value of a column that the data lacks: False for a label, NaN for a target."""
    return False if dtype.kind == "b" else np.nan


def compute_source_columns(index_map: np.ndarray, class_count: int) -> np.ndarray:
    """Inverts `index_map`: returns each new column's old index, or `len(index_map)` if it has none."""
    columns = np.full(class_count, len(index_map))
    columns[index_map] = np.arange(len(index_map))
    return columns


def remap_label_array(labels: np.ndarray, index_map: np.ndarray, class_count: int) -> np.ndarray:
    """Returns `labels` for `class_count` new classes, where old class `i` becomes `index_map[i]`."""
    if labels.ndim == 1:
        return index_map[labels]
    padded = np.pad(labels, [(0, 0), (0, 1)], constant_values=get_missing_label_value(labels.dtype))
    return padded[:, compute_source_columns(index_map, class_count)]
