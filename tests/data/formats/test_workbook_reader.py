"""Tests for tables in Excel workbooks."""

import openpyxl
import pytest
from layouts import read_labels, read_labels_by_split, write_file, write_images

from keras_resnet import InputError

LABEL_ROWS = [("id", "label"), (0, 1), (1, 0), (2, 1), (3, 0)]


def build_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def workbook_path(tmp_path):
    write_images(tmp_path / "images")
    return tmp_path / "labels.xlsx"


def test_sheet_that_names_images_is_read(workbook_path):
    build_workbook(notes=[("Collected in May",)], empty=[], data=LABEL_ROWS).save(workbook_path)
    write_file(workbook_path.with_name("~$labels.xlsx"), "lock")
    assert read_labels(workbook_path) == read_labels(workbook_path.parent) == ["1", "0", "1", "0"]


def test_numeric_cells_are_exact_and_errors_are_skipped(workbook_path):
    rows = [("file", "kg"), ("0.jpg", 1.125), ("1.jpg", "#DIV/0!"), ("2.jpg", 1250)]
    build_workbook(data=rows).save(workbook_path)
    assert read_labels(workbook_path) == [[1.125], [1250]]


def test_merged_cells_share_their_value(workbook_path):
    workbook = build_workbook(
        data=[("file", "label"), ("0.jpg", "a"), ("1.jpg",), ("2.jpg", "b"), ("3.jpg", "b")]
    )
    workbook["data"].merge_cells("B2:B3")
    workbook.save(workbook_path)
    assert read_labels(workbook_path) == ["a", "a", "b", "b"]


def test_sheet_names_define_the_splits(workbook_path):
    build_workbook(Train=LABEL_ROWS[:4], Val=[LABEL_ROWS[0], LABEL_ROWS[4]]).save(workbook_path)
    assert read_labels_by_split(workbook_path)["validation"] == {"images/3.jpg": "0"}


def test_several_label_sheets_are_rejected_unless_hidden(workbook_path):
    workbook = build_workbook(may=LABEL_ROWS, june=LABEL_ROWS)
    workbook.save(workbook_path)
    with pytest.raises(InputError, match="sheets may, june"):
        read_labels(workbook_path)
    workbook["june"].sheet_state = "hidden"
    workbook.save(workbook_path)
    assert len(read_labels(workbook_path)) == 4


def test_oversized_sheet_is_rejected(workbook_path):
    workbook = build_workbook(data=LABEL_ROWS)
    workbook["data"]["AZ500000"] = 1
    workbook.save(workbook_path)
    with pytest.raises(InputError, match="spans over"):
        read_labels(workbook_path)


def test_corrupt_workbook_is_rejected(workbook_path):
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read_labels(write_file(workbook_path, "id,label"))
