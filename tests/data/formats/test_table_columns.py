"""Tests for the inference of the task and the labels from a table's columns."""

import pytest
from layouts import (
    format_table,
    read_labels,
    read_problems,
    run_suggested_commands,
    write_file,
    write_images,
    write_table_dataset,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

TWO_LABEL_COLUMNS_CSV = format_table("kind,kg", "a,1.5", "b,2.5", "a,3.5", "b,4.5")


@pytest.mark.parametrize(
    "content",
    [
        format_table("tags", "sea", "sea sun", "", "sun"),
        format_table("what", "sea", "sea|sun", "", "sun"),
        format_table("labels", "['sea']", "\"['sea', 'sun']\"", "[]", "['sun']"),
        format_table("sea,sun", "1,0", "1,1", "0,0", "0,1"),
    ],
    ids=["spaces", "pipes", "python_lists", "multi_hot"],
)
def test_multi_label_columns_are_parsed(content, tmp_path):
    assert read_labels(write_table_dataset(tmp_path, content)) == [{"sea"}, {"sea", "sun"}, set(), {"sun"}]


def test_class_names_with_spaces_are_not_split(tmp_path):
    class_names = ["red apple", "green apple", "red pear", "green pear"]
    assert read_labels(write_table_dataset(tmp_path, format_table("label", *class_names))) == class_names


def test_decimal_commas_are_parsed(tmp_path):
    content = format_table("kg", "1,5", "2", "n/a", "-1.204,25", delimiter=";")
    assert read_labels(write_table_dataset(tmp_path, content)) == [[1.5], [2], [-1204.25]]


def test_ambiguous_comma_is_rejected(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("kg", "1,250", "2,500", delimiter=";"))
    with pytest.raises(InputError, match="line 2: the comma in 1,250"):
        read_labels(table_path)


def test_float_columns_are_regression_targets(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("x,y", "0.5,1.5", "2.5,3"))
    assert read_labels(table_path) == [[0.5, 1.5], [2.5, 3]]


@pytest.mark.parametrize(
    ("task", "expected"), [(None, ["0", "1", "2", "1"]), ("regression", [[0], [1], [2], [1]])]
)
def test_integer_column_is_categorical_unless_task_is_regression(task, expected, tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("grade", 0, 1, 2, 1))
    assert read_labels(table_path, task=task) == expected


@pytest.mark.parametrize("data", ["labels.csv", "."])
def test_ambiguous_label_column_suggests_a_command_per_column(data, tmp_path):
    write_table_dataset(tmp_path, TWO_LABEL_COLUMNS_CSV)
    candidates = [
        (summary["task"], summary["classes"]) for summary in run_suggested_commands(tmp_path / data)
    ]
    assert candidates == [("classification", ["a", "b"]), ("regression", ["kg"])]


def test_unknown_label_column_suggests_the_closest_name(tmp_path):
    with pytest.raises(InputError, match="Did you mean kind"):
        inspect_dataset(write_table_dataset(tmp_path, TWO_LABEL_COLUMNS_CSV), label_column="kinds")


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("label,is_blurry", ["0,0", "1,0", "0,1", "1,1"], ["0", "1", "0", "1"]),
        ("target,age", ["0.5,31", "1.5,48", "2.5,22", "3.5,60"], [[0.5], [1.5], [2.5], [3.5]]),
    ],
)
def test_label_header_takes_precedence_and_other_columns_are_reported(header, rows, expected, tmp_path):
    table_path = write_table_dataset(tmp_path, format_table(header, *rows))
    assert read_labels(table_path) == expected
    assert f"Columns that are not read: {header.split(',')[1]}." in read_problems(table_path)


def test_height_without_width_is_a_target(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("height,weight", "1.5,60", "1.75,80"))
    assert read_labels(table_path) == [[1.5, 60], [1.75, 80]]


@pytest.mark.parametrize("task", [None, "multi_label"])
def test_long_format_labels_are_not_split(task, tmp_path):
    content = "image,label\n0.jpg,traffic light\n0.jpg,car\n1.jpg,car\n1.jpg,stop sign\n2.jpg,traffic light"
    expected = [{"traffic light", "car"}, {"car", "stop sign"}, {"traffic light"}]
    assert read_labels(write_table_dataset(tmp_path, content), task=task) == expected


def test_class_names_with_commas_are_not_split(tmp_path):
    class_names = ["Portland, OR", "Salem, OR", "Portland, OR", "Salem, OR"]
    content = format_table("city", *(f'"{name}"' for name in class_names))
    assert read_labels(write_table_dataset(tmp_path, content)) == class_names


def test_lists_of_class_ids_are_multi_label(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("target", "0", "0 5 16 25", "5", "16 25"))
    assert read_labels(table_path)[1] == {"0", "5", "16", "25"}


def test_flag_vectors_are_not_lists_of_classes(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("label", "[0 1 0]", "[1 0 1]"))
    with pytest.raises(InputError, match=r"line 2: \[0 1 0\] is a vector of flags"):
        read_labels(table_path)


def test_timestamp_column_is_not_a_label(tmp_path):
    write_images(tmp_path, 12)
    rows = [f"{'ab'[index % 2]},2020-01-{10 + index} 10:20:30" for index in range(12)]
    assert read_labels(write_file(tmp_path / "labels.csv", format_table("kind,taken", *rows))) == list(
        "ab" * 6
    )


def test_image_with_contradictory_flags_is_skipped(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("sea,sun", "1,0", "1,1", "0,1") + "\n0.jpg,1,1")
    assert read_labels(table_path) == [{"sea", "sun"}, {"sun"}]
    assert "line 5 contradict an earlier row" in read_problems(table_path)


def test_mostly_blank_text_column_is_not_a_flag(tmp_path):
    write_images(tmp_path, 12)
    rows = ["1,1,blurred", *["1,0,", "0,1,"] * 5]
    with pytest.raises(InputError, match="--label_column sea,sun"):
        read_labels(write_file(tmp_path / "labels.csv", format_table("sea,sun,remark", *rows)))
