"""Tests for segmentation labels in tables: run lengths and mask files."""

import numpy as np
import pytest
from layouts import (
    make_class_mask,
    read_labels_by_split,
    read_masks,
    write_file,
    write_images,
    write_mask,
    write_table_dataset,
)

from keras_resnet import InputError


def encode_runs(mask):
    boundaries = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False, append=False))
    return " ".join(f"{start + 1} {end - start}" for start, end in boundaries.reshape(-1, 2))


@pytest.mark.parametrize("separator", [",", "_"])
def test_run_lengths_are_decoded(separator, tmp_path):
    expected = [make_class_mask(0), make_class_mask(1, class_count=2), np.zeros((64, 96), np.uint8)]
    rows = [f"Image{separator}Label,EncodedPixels"]
    for index, mask in enumerate(expected):
        for class_index, name in enumerate(["open_sea", "sand"], 1):
            rows.append(f"{index}.jpg{separator}{name},{encode_runs(mask == class_index)}")
    class_names, masks = read_masks(write_table_dataset(tmp_path, "\n".join(rows)))
    assert class_names == ["background", "open_sea", "sand"]
    np.testing.assert_array_equal(masks, expected)


def test_long_run_length_cell_without_a_class_is_foreground(tmp_path):
    mask = np.indices((64, 96))[0] % 2
    cell = encode_runs(mask == 1).replace(" ", " " * 30)  # over the csv module's default field limit
    class_names, masks = read_masks(write_table_dataset(tmp_path, f"id,annotation\n0,{cell}\n1,-1"))
    assert class_names == ["background", "foreground"]
    np.testing.assert_array_equal(masks, [mask, 0 * mask])


@pytest.mark.parametrize("cell", ["1 2 3", "6000 500"])
def test_invalid_run_lengths_are_rejected(cell, tmp_path):
    with pytest.raises(InputError, match=r"labels\.csv, line 3"):
        read_masks(write_table_dataset(tmp_path, f"image,rle\n0.jpg,1 5\n1.jpg,{cell}"))


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("", "images/{}.jpg masks/{}.png"),
        ("image,mask", "{}.jpg,{}.png"),
        ("mask,image", "masks/{1}.png,{0}.jpg"),
    ],
)
def test_table_pairs_images_with_mask_files(header, row_template, tmp_path):
    write_images(tmp_path / "images")
    for index in range(4):
        write_mask(tmp_path / "masks" / f"{index}.png")
    write_file(
        tmp_path / "pairs.txt", "\n".join([header, *(row_template.format(i, 3 - i) for i in range(4))])
    )
    expected = {f"images/{index}.jpg": f"masks/{3 - index}.png" for index in range(4)}
    assert read_labels_by_split(tmp_path) == {"all": expected}


def test_missing_mask_file_is_rejected(tmp_path):
    write_mask(tmp_path / "drawn" / "a.png")
    with pytest.raises(InputError, match=r"line 3: there is no mask 'b\.png'"):
        read_masks(write_table_dataset(tmp_path, "image,mask\n0.jpg,a.png\n1.jpg,b.png"))
