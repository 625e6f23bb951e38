"""Tests for the conversion of outlines to run-length encodings."""

import pytest
from pycocotools import mask as coco_masks

from keras_resnet import InputError
from keras_resnet.data.formats.outlines import PixelRuns, encode_pixel_runs


@pytest.mark.parametrize(
    ("is_row_major", "expected"), [(False, [[0, 1, 0], [1, 0, 1]]), (True, [[0, 1, 1], [0, 0, 1]])]
)
def test_pixel_runs_start_at_one(is_row_major, expected):
    rle = encode_pixel_runs(PixelRuns([2, 2, 6, 1], is_row_major), 2, 3, "row 1")
    assert coco_masks.decode(rle).tolist() == expected


@pytest.mark.parametrize("values", [[0, 2], [6, 2], [1, 2, 3]])
def test_invalid_pixel_runs_are_rejected(values):
    with pytest.raises(InputError, match="row 1 has"):
        encode_pixel_runs(PixelRuns(values), 2, 3, "row 1")
