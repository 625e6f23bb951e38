"""Tests for alpha compositing in the training, export and Pillow decoders."""

import numpy as np
import pytest
from helpers import decode_with_pillow
from image_samples import (
    GRAY_PIXELS,
    PALETTE_INDICES,
    RGB_PIXELS,
    TRANSPARENT_SAMPLES,
    compute_max_error,
    decode_for_export,
    decode_for_training,
    encode_png,
)

from keras_resnet.image.graph_decode import get_rejection_reason


@pytest.mark.parametrize("name", TRANSPARENT_SAMPLES)
def test_transparent_pixels_are_composited_on_gray(name):
    data, expected = TRANSPARENT_SAMPLES[name], np.uint8([128, 0, 255])[PALETTE_INDICES]
    assert get_rejection_reason(data) == ""
    assert compute_max_error(decode_for_training(data), expected) == 0
    assert compute_max_error(decode_for_export(data), expected) == 0
    assert compute_max_error(decode_with_pillow(data), expected) == 0


def test_alpha_blending_matches_pillow():
    data = encode_png(np.dstack([RGB_PIXELS, GRAY_PIXELS[::-1]]))
    pixels = decode_for_export(data)
    assert compute_max_error(pixels, decode_with_pillow(data)) == 0
    assert compute_max_error(pixels, RGB_PIXELS) > 20
