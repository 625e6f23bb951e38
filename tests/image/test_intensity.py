"""Tests for the intensity range that maps a high-bit-depth image to uint8, in training and in an export."""

import numpy as np
import pytest
from image_samples import (
    GRAY_PIXELS,
    build_decoder,
    compute_max_error,
    decode_for_export,
    decode_for_training,
    encode_png,
    encode_tiff,
)

from keras_resnet.image.decode import ensure_decodable
from keras_resnet.image.graph_decode import transcode_in_graph

KELVIN_RANGE = (280.0, 331.0)
DARK_PIXELS = GRAY_PIXELS // 4


@pytest.fixture(params=[decode_for_training, decode_for_export], ids=["training", "export"])
def decoder(request):
    return request.param


@pytest.fixture(scope="module", params=[ensure_decodable, transcode_in_graph], ids=["training", "export"])
def fixed_range_decoder(request):
    return build_decoder(request.param, KELVIN_RANGE)


def to_kelvin(pixels):
    """Maps 0-255 to `KELVIN_RANGE`."""
    return 280 + np.float32(pixels) / 5


def test_range_excludes_invalid_pixels(decoder):
    values, expected = to_kelvin(GRAY_PIXELS), GRAY_PIXELS.copy()
    values[5, 5], expected[5, 5] = 60_000, 255  # a hot pixel
    values[10:14], expected[10:14] = np.nan, 0
    values[14:18], expected[14:18] = -9999, 0  # common no-data values
    values[18:22], expected[18:22] = -3.4e38, 0
    values[22, 0], expected[22, 0] = np.inf, 0
    assert compute_max_error(decoder(encode_tiff(values)), expected) == 0


def test_all_nan_image_is_black(decoder):
    values = np.full(GRAY_PIXELS.shape, np.nan, np.float32)
    assert compute_max_error(decoder(encode_tiff(values)), np.zeros_like(GRAY_PIXELS)) == 0


def test_range_includes_small_object_on_uniform_background(decoder):
    expected = np.zeros((600, 600), np.uint8)
    expected[301, 301:303] = 100, 255
    assert compute_max_error(decoder(encode_png(np.uint16(expected) * 4 + 70)), expected) == 0


@pytest.mark.slow
def test_export_range_matches_training_range():
    rng = np.random.default_rng(0)
    for _ in range(20):
        data = encode_tiff(np.float32(rng.standard_cauchy((*rng.integers(1, 400, 2), 3))))
        assert compute_max_error(decode_for_training(data), decode_for_export(data)) <= 1


@pytest.mark.parametrize("offset", [0, 150])
@pytest.mark.slow
def test_fixed_range_preserves_absolute_intensity(offset, fixed_range_decoder):
    expected = DARK_PIXELS + offset
    assert compute_max_error(fixed_range_decoder(encode_tiff(to_kelvin(expected))), expected) == 0


@pytest.mark.parametrize("encode", [encode_png, encode_tiff])
@pytest.mark.slow
def test_fixed_range_does_not_rescale_uint8(encode, fixed_range_decoder):
    assert compute_max_error(fixed_range_decoder(encode(DARK_PIXELS)), DARK_PIXELS) == 0


@pytest.mark.parametrize("encode", [encode_png, encode_tiff])
def test_per_image_range_does_not_rescale_uint8(encode, decoder):
    assert compute_max_error(decoder(encode(DARK_PIXELS)), DARK_PIXELS) == 0
