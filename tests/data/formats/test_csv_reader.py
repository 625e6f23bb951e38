"""Tests for the detection of a table's encoding, delimiter, header and image column."""

import pytest
from layouts import (
    CLASSIFICATION_CSV,
    format_table,
    read_labels,
    read_labels_by_split,
    run_suggested_commands,
    write_table_dataset,
)

TABLE_VARIANTS = {
    "standard": CLASSIFICATION_CSV,
    "semicolons_cp1252": CLASSIFICATION_CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "tabs_utf_16": CLASSIFICATION_CSV.replace(",", "\t").encode("utf-16"),
    "byte_order_mark": CLASSIFICATION_CSV.encode("utf-8-sig"),
    "title_and_blank_rows": "Drinks of May,\n,\n" + CLASSIFICATION_CSV.replace("\n", "\n,\n\n"),
    "no_suffix": CLASSIFICATION_CSV.replace(".jpg", ""),
    "incorrect_suffix": CLASSIFICATION_CSV.replace(".jpg", ".png"),
    "spaces_without_header": CLASSIFICATION_CSV.replace(",", " ").partition("\n")[2],
    "windows_paths": CLASSIFICATION_CSV.replace("\n", "\nC:\\me\\images\\", 4),
    "index_columns": ",label,id,class_id\n0,café,00,5\n1,thé,01,9\n2,café,02,5\n3,thé,03,9",
    "one_hot": format_table("café,thé", "1,0", "0,1", "1,0", "0,1"),
}
TWO_IMAGE_COLUMNS_CSV = "left,right,label\n0.jpg,2.jpg,a\n1.jpg,3.jpg,b"


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_is_parsed(variant, tmp_path):
    table_path = write_table_dataset(tmp_path, TABLE_VARIANTS[variant])
    expected = ["café", "thé", "café", "thé"]
    assert read_labels(table_path) == expected
    assert read_labels(tmp_path) == expected


def test_ambiguous_image_column_suggests_a_command_per_column(tmp_path):
    assert len(run_suggested_commands(write_table_dataset(tmp_path, TWO_IMAGE_COLUMNS_CSV))) == 2


def test_image_column_option_selects_the_column(tmp_path):
    labels = read_labels_by_split(write_table_dataset(tmp_path, TWO_IMAGE_COLUMNS_CSV), image_column="right")
    assert list(labels["all"]) == ["images/2.jpg", "images/3.jpg"]
