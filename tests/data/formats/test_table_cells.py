"""Tests for the parsing of numbers, flags and label lists in table cells."""

import unicodedata

import numpy as np
import pytest
from layouts import format_table, read_labels, read_problems, write_table_dataset

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.formats.table_cells import parse_number_column, split_list_cells


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.250", "12.500,75"], [1250, 12500.75]),
        (["1,250", "12,500.75"], [1250, 12500.75]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["1.250", "2.375"], [1.25, 2.375]),
        (["1.125", "2"], [1.125, 2]),
        (["1.250", "1.000.000"], [1250, 1e6]),
        (["1\u202f250,5", "1'000", "\u22123", "(2,5)"], [1250.5, 1000, -3, -2.5]),
        (["$1,250.00", "-$3", "4"], [1250, -3, 4]),
        (["25%", "7.5 %", "0"], [25, 7.5, 0]),
        (["1e-3", ".5", "#DIV/0!", "1e999"], [0.001, 0.5, np.nan, np.nan]),
    ],
)
def test_number_format_is_determined_per_column(cells, expected):
    np.testing.assert_array_equal(parse_number_column(cells, cells), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["980", "1.250"], "point in 1.250"),
        (["1.5", "2,5", "1.250"], "point in 1.250"),
        (["25%", "0.3"], "different units"),
        (["$5", "€5"], "different units"),
    ],
)
def test_ambiguous_number_column_is_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        parse_number_column(cells, cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["12.5", "#DIV/0!", "45", "300"], [12.5, 45, 300]), (["25%", "50%", "75%", "50%"], [25, 50, 75, 50])],
)
def test_numbers_with_errors_or_percent_signs_are_regression_targets(cells, expected, tmp_path):
    assert read_labels(write_table_dataset(tmp_path, format_table("cover", *cells))) == [
        [x] for x in expected
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1,-1", "1,1", "-1,-1", "-1,1"], [{"sea"}, {"sea", "sun"}, set(), {"sun"}]),
        (["1,0", "1,1", "n/a,0", "0,1"], [{"sea"}, {"sea", "sun"}, {"sun"}]),
        (["1,0", "1,1", ",", "0,0"], [{"sea"}, {"sea", "sun"}, set()]),
        (["1,0", "0,1", ",", "1,0"], ["sea", "sun", "sea"]),
        (["x,", "x,x", ",", ",x"], [{"sea"}, {"sea", "sun"}, set(), {"sun"}]),
        (["1.0,-1.0", "1.0,1.0", "0.0,", ",1.0"], [{"sea"}, {"sea", "sun"}, set(), {"sun"}]),
    ],
    ids=["signed", "unknown", "blank_row", "one_hot_blank_row", "marks", "uncertain"],
)
def test_flags_are_parsed(rows, expected, tmp_path):
    assert read_labels(write_table_dataset(tmp_path, format_table("sea,sun", *rows))) == expected


def test_uncertain_flags_and_unlabeled_rows_are_reported(tmp_path):
    problems = read_problems(
        write_table_dataset(tmp_path, format_table("sea,sun", "1,0", "1,-1", ",", "0,1"))
    )
    assert "(uncertain) are read as negative: 1 cell" in problems
    assert "2.jpg: it has no label" in problems


def test_null_values_in_tag_lists_are_not_classes(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("tags", "sea", "sea;sun", "N/A", "sun;N/A"))
    assert read_labels(table_path) == [{"sea"}, {"sea", "sun"}, {"sun"}]


def test_decomposed_class_name_keeps_its_positives(tmp_path):
    name = unicodedata.normalize("NFD", "thé")
    table_path = write_table_dataset(tmp_path, format_table("tags", name, f"{name};sun", "sun", "sun"))
    assert read_labels(table_path) == [{"thé"}, {"thé", "sun"}, {"sun"}, {"sun"}]


@pytest.mark.parametrize("variant", ["red\xa0fox", "red  fox", "red fox.", "\uff52ed fox"])
def test_typed_variant_does_not_add_a_class(variant, tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("label", "red fox", variant, "red fox", "owl"))
    assert inspect_dataset(table_path)["classes"] == ["owl", "red fox"]


@pytest.mark.parametrize(
    ("cell", "separator", "expected"),
    [
        ("Portland, OR;Salem, OR", "[;|]", ["Portland, OR", "Salem, OR"]),
        ("['Portland, OR', \"it's\"]", ",", ["Portland, OR", "it's"]),
        ("['sea' 'red fox']", ",", ["sea", "red fox"]),
        ("[sea, red fox]", ",", ["sea", "red fox"]),
        ("sea red\xa0fox", " ", ["sea", "red\xa0fox"]),
    ],
)
def test_list_cell_is_split(cell, separator, expected):
    assert split_list_cells([cell], separator) == {cell: expected}
