"""Tests for tables that hold boxes or points."""

import pytest
from layouts import (
    DEFAULT_BOX,
    DEFAULT_OBJECTS,
    format_table,
    read_labels,
    write_file,
    write_images,
    write_table_dataset,
)

from keras_resnet import InputError
from keras_resnet.data.formats.candidates import DataOptions, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.tables import find_candidates


@pytest.mark.parametrize(
    "content",
    [
        "images/0.jpg,12,16,48,40,cat\nimages/1.jpg,,,,,",
        "0.jpg,cat,12,16,48,40\n1.jpg,,,,,",
        format_table("x0,y0,x1,y1,label", "12,16,48,40,cat", "NA,NA,NA,NA,"),
        format_table("left,top,right,bottom,label", "12,16,48,40,cat", ",,,,"),
    ],
)
def test_box_table_variant_is_parsed(content, tmp_path):
    assert read_labels(write_table_dataset(tmp_path, content)) == [DEFAULT_OBJECTS, []]


def test_boxes_without_a_class_column_have_one_class(tmp_path):
    table_path = write_table_dataset(tmp_path, format_table("xmin,ymin,xmax,ymax", "12,16,48,40"))
    assert read_labels(table_path) == [[("object", DEFAULT_BOX)]]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x,y,w,h", "30,20,8,9"),
        ("left,top,width,height", "30,20,8,9"),
        ("nose_x,nose_y", "30,20"),
        ("x1,y1,x2,y2,x3,y3", "5,5,30,5,30,20"),
        ("region", '"[30, 20, 8, 9]"'),
        ("outline", "30 20 8 9 4 4"),
        ("center", '"(30, 20)"'),
        ("shape", '"{""cx"":30,""cy"":20}"'),
    ],
)
def test_table_with_coordinates_is_not_read_as_classes(header, cells, tmp_path):
    content = format_table(f"label,{header}", *(f"{name},{cells}" for name in "abab"))
    table_path = write_table_dataset(tmp_path, content)
    with pytest.raises(InputError, match="xmin, ymin, xmax"):
        read_labels(table_path)
    assert read_labels(table_path, task="classification") == list("abab")


def test_headerless_boxes_that_are_not_corners_are_rejected(tmp_path):
    with pytest.raises(InputError, match="xmin, ymin, xmax"):
        read_labels(write_table_dataset(tmp_path, "0.jpg,30,20,8,9,cat\n0.jpg,40,20,8,9,dog"))


def test_box_list_is_not_a_table(tmp_path):
    write_images(tmp_path)
    write_file(tmp_path / "boxes.txt", "0.jpg 1,2,30,40,0\n1.jpg 1,2,30,40,1 5,6,70,50,0")
    assert not find_candidates(ScanContext(DirectoryTree(tmp_path), DataOptions()))
