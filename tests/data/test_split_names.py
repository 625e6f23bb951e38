"""Tests for the recognition of split names in file and directory names."""

import pytest

from keras_resnet.data.split_names import find_split_in_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Train", "train"),
        ("seg_test", "test"),
        ("valSet", "validation"),
        ("instances_val2017", "validation"),
        ("TESTING", "test"),
        ("train_test", None),
        ("invalid", None),
        ("contest", None),
    ],
)
def test_find_split_in_name(name, expected):
    assert find_split_in_name(name) == expected
