"""Tests for datasets that are labeled by CSV files."""

import pytest
from helpers import encode_image, make_image
from layouts import (
    CLASSIFICATION_CSV,
    DEFAULT_OBJECTS,
    format_table,
    read_labels,
    read_labels_by_split,
    write_file,
    write_images,
    write_table_dataset,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

# 3.jpg has no label, and 4.jpg does not exist.
SPLIT_COLUMN_CSV = format_table("label,set", "a,train", "b,Train", "a,val", ",train", "a,train")


def test_split_column_defines_the_splits(tmp_path):
    summary = inspect_dataset(write_table_dataset(tmp_path, SPLIT_COLUMN_CSV))
    assert summary["splits"] == {"train": 2, "validation": 1}


@pytest.mark.parametrize(
    ("column", "train_value", "validation_value"),
    [("is_train", "Y", "N"), ("is_valid", "0.0", "1.0"), ("split", "trainval", "val")],
)
def test_split_column_variant_is_parsed(column, train_value, validation_value, tmp_path):
    rows = [f"image,label,{column}"]
    for index, split_value in enumerate([train_value] * 6 + [validation_value] * 4):
        write_file(tmp_path / f"p{index}.jpg", encode_image(make_image(seed=index)))
        rows.append(f"p{index}.jpg,{'ab'[index % 2]},{split_value}")
    write_file(tmp_path / "labels.csv", "\n".join(rows))
    assert inspect_dataset(tmp_path)["splits"] == {"train": 6, "validation": 4}


def test_row_with_missing_image_is_reported(tmp_path):
    table_path = write_table_dataset(tmp_path, SPLIT_COLUMN_CSV)
    expected = f"Skipped {table_path}, line 6: there is no image '4.jpg'"
    assert expected in inspect_dataset(table_path)["problems"]


def test_unlabeled_kaggle_test_split_is_ignored(tmp_path):
    write_images(tmp_path / "train_images")
    write_images(tmp_path / "test_images")
    write_file(tmp_path / "train.csv", CLASSIFICATION_CSV.replace(".jpg", ""))
    write_file(tmp_path / "test.csv", "image\n0\n1\n2\n3")
    write_file(tmp_path / "sample_submission.csv", format_table("label", "a", "a", "a", "a"))
    labels = read_labels_by_split(tmp_path)
    assert list(labels) == ["train"]
    assert list(labels["train"]) == [f"train_images/{index}.jpg" for index in range(4)]


def test_table_without_labels_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"labels\.csv names images, but no column"):
        inspect_dataset(write_table_dataset(tmp_path, format_table("label", "", "", "")))


def test_box_columns_are_parsed(tmp_path):
    content = format_table("width,height,class,xmin,ymin,xmax,ymax", "96,64,cat,12,16,48,40")
    assert read_labels(write_table_dataset(tmp_path, content)) == [DEFAULT_OBJECTS]
