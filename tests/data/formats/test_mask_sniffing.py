"""Tests for the heuristics that distinguish masks from other images."""

import numpy as np
import pytest
from helpers import make_image
from layouts import MASK_COLORS, make_class_mask
from PIL import Image, ImageDraw, ImageFilter

from keras_resnet.data.formats.mask_sniffing import is_mask_like


def draw_strokes(background, ink):
    image = Image.new("L", (96, 64), background)
    ImageDraw.Draw(image).ellipse((10, 10, 80, 50), outline=ink, width=2)
    return image


def draw_textured_object():
    noise = np.random.default_rng(0).integers(60, 200, (64, 96), np.uint8)
    return Image.fromarray(noise * make_class_mask(0, 2))


IMAGES = {
    "indices.png": (Image.fromarray(make_class_mask(0)), True),
    "blurred.png": (
        Image.fromarray(MASK_COLORS[make_class_mask(0)]).filter(ImageFilter.GaussianBlur(0.7)),
        True,
    ),
    "compressed.jpg": (Image.fromarray(255 * make_class_mask(0, 2)), True),
    "thin.png": (draw_strokes(0, 255), True),
    "drawing.png": (draw_strokes(255, 0), False),
    "scan.jpg": (draw_strokes(245, 30), False),
    "object_on_black.png": (draw_textured_object(), False),
    "photo.jpg": (make_image(), False),
}


@pytest.mark.parametrize("filename", IMAGES)
def test_only_masks_are_mask_like(filename, tmp_path):
    image, expected = IMAGES[filename]
    image.save(tmp_path / filename)
    assert is_mask_like(str(tmp_path / filename)) == expected
