"""Tests for task inference from in-memory label arrays, and for the remapping of their columns."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import make_random_pixels

from keras_resnet import InputError
from keras_resnet.api.datasets import open_data
from keras_resnet.data.formats.label_arrays import parse_label_array
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER
from keras_resnet.data.loading import DataOptions


@pytest.mark.parametrize(
    ("labels", "task", "expected_task", "expected_values"),
    [
        ([[0, 1], [1, 0]], None, "classification", [1, 0]),
        ([[0.0], [1.0]], None, "classification", [0, 1]),
        ([[0, 1], [1, 1]], None, "multi_label", [[False, True], [True, True]]),
        ([[0, 1], [0, 0]], None, "multi_label", [[False, True], [False, False]]),
        ([[0, 1], [1, 0]], "multi_label", "multi_label", [[False, True], [True, False]]),
        ([0.5, -2.0], None, "regression", [[0.5], [-2.0]]),
        ([[3, 40], [2, 10]], None, "regression", [[3, 40], [2, 10]]),
        ([0, 1, 2], "regression", "regression", [[0], [1], [2]]),
        ([0.0, 1.0, 2.0], "classification", "classification", [0, 1, 2]),
    ],
)
def test_labels_are_converted_for_their_task(labels, task, expected_task, expected_values):
    parsed = parse_label_array(np.array(labels), task=task)
    assert parsed.task == expected_task
    assert parsed.values.tolist() == expected_values


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        ([23, 41, 67], None, 'task="regression"'),
        ([0.0, 1.0, 2.0], None, 'task="regression"'),
        ([[0.9, 0.1], [0.2, 0.8]], None, "soft labels"),
        ([0.5, np.nan], None, "NaN"),
        (["a", "b"], "regression", "numbers"),
        ([[0, 2], [1, 1]], "multi_label", "a 0 or a 1"),
        ([0, 1], "detection", "task"),
    ],
)
def test_unsupported_labels_are_rejected(labels, task, message):
    with pytest.raises(InputError, match=message):
        parse_label_array(np.array(labels), task=task)


def test_integer_labels_log_a_regression_hint(capsys):
    assert parse_label_array(np.arange(5)).task == "classification"
    assert 'task="regression"' in capsys.readouterr().err


@pytest.mark.parametrize("make_dataset", [tuple, tf.data.Dataset.from_tensor_slices])
@pytest.mark.parametrize(
    ("row", "expected"), [([1, 1, 0], [False, False, True, True]), ([0.5, 2, 3], [3, np.nan, 0.5, 2])]
)
def test_label_columns_are_remapped_by_name(make_dataset, row, expected):
    data = make_dataset((make_random_pixels(2, 4, 4, 3), np.array([row, row])))
    split = open_data(data, DataOptions(), class_names=["a", "b", "c"]).get_evaluation_split()
    examples = split.remap_labels(["c", "other", "a", "b"]).read_examples(SEQUENTIAL_ORDER)
    np.testing.assert_array_equal([label for _, _, label in examples.as_numpy_iterator()], [expected] * 2)
