"""Tests for the detection of JPEG files that are partly overwritten with zeros."""

import numpy as np
import pytest
from helpers import encode_image
from image_samples import inspect_as_file
from PIL import Image

from keras_resnet.image import graph_decode, header

NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8))


def overwrite_with_zeros(data, start_fraction, end_fraction):
    """Returns `data` with zeros between the two fractions of its length. The end marker is preserved."""
    start = int(start_fraction * len(data))
    end = min(int(end_fraction * len(data)), len(data) - 2)
    return data[:start] + bytes(end - start) + data[end:]


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}], ids=["baseline", "optimized", "progressive"]
)
@pytest.mark.parametrize(
    ("start", "end", "thorough"), [(0.2, 1, False), (0.4, 0.6, False), (0.25, 0.3, True)]
)
def test_zeroed_scan_is_reported(start, end, thorough, options, tmp_path):
    data = overwrite_with_zeros(encode_image(NOISE_IMAGE, **options), start, end)
    assert "damaged" in inspect_as_file(data, tmp_path / "image.jpg", thorough=thorough).problem


def test_zeroed_baseline_scan_is_rejected_in_graph():
    data = overwrite_with_zeros(encode_image(NOISE_IMAGE), 0.25, 0.3)
    assert graph_decode.get_rejection_reason(data) == header.CORRUPT_FILE_ERROR


@pytest.mark.parametrize(
    "data",
    [
        encode_image(Image.new("RGB", (1024, 1024), "white"), optimize=True),
        encode_image(NOISE_IMAGE) + bytes(5000),
        encode_image(NOISE_IMAGE, icc_profile=bytes(5000)),
    ],
    ids=["uniform_image", "trailing_padding", "metadata_padding"],
)
def test_valid_zero_run_is_accepted(data, tmp_path):
    assert bytes(1000) in data
    assert inspect_as_file(data, tmp_path / "image.jpg", thorough=True).problem == ""
    assert graph_decode.get_rejection_reason(data) == ""
