"""Tests for the sparse form of multi-label matrices."""

import numpy as np

from keras_resnet.data import labels


def test_sparse_labels_equal_dense_labels(monkeypatch):
    index_sets, mask = [{0, 3}, set(), {3}], np.array([True, False, True])
    dense = labels.build_multi_hot(index_sets, 5)
    monkeypatch.setattr(labels, "_MAX_DENSE_CELL_COUNT", 0)
    sparse = labels.build_multi_hot(index_sets, 5)
    assert isinstance(sparse[mask], labels.SparseLabels)
    assert np.asarray(sparse[mask]).tobytes() == dense[mask].tobytes()
    np.testing.assert_array_equal(list(sparse), dense)
    np.testing.assert_array_equal(sparse[0], dense[0])
    np.testing.assert_array_equal(sparse.sum(axis=0), [1, 0, 0, 2, 0])
    np.testing.assert_array_equal(sparse.any(axis=1), mask)
