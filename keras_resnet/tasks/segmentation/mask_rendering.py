"""Renders masks as color images. The report uses this module, so it must import without Keras."""

import colorsys

import numpy as np
from PIL import Image

from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX


def _compute_class_color(index: int) -> tuple[int, ...]:
    """Returns an RGB color. Successive hues are a golden angle apart, so that adjacent classes differ."""
    saturation, value = (0.9, 0.55)[index // 5 % 2], (1, 0.7)[index // 8 % 2]
    rgb = colorsys.hsv_to_rgb((index - 1) * 0.382 % 1, saturation, value)
    return tuple(round(255 * channel) for channel in rgb)


_CLASS_COLORS = [_compute_class_color(index) for index in range(1, IGNORE_INDEX)]
# RGB by mask value. Class 0 is black, and ignored pixels are white.
MASK_PALETTE = np.array([(0, 0, 0), *_CLASS_COLORS, (255, 255, 255)], np.uint8)


def to_palette_image(mask: np.ndarray) -> Image.Image:
    """Returns a uint8 mask as a palette image, whose pixel values remain the class indices."""
    image = Image.fromarray(mask)
    image.putpalette(MASK_PALETTE.tobytes())
    return image


def overlay_mask(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Returns the RGB `image` blended with the colors of `mask`, which is resized to fit."""
    colors = to_palette_image(mask).resize(image.size, Image.Resampling.NEAREST).convert("RGB")
    return Image.blend(image, colors, 0.5)


def resize_keeping_rare_classes(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns `mask` at the (width, height) `size`. Each pixel gets the rarest class that it covers.

    Unlike nearest-neighbor sampling, this keeps lines that are one pixel wide.
    """
    image = Image.fromarray(mask)
    classes_by_rank = np.argsort(image.histogram(), kind="stable")[::-1]
    ranks = np.asarray(image.point(np.argsort(classes_by_rank).tolist()))
    for axis, length in enumerate(reversed(size)):
        ranks = np.maximum.reduceat(ranks, np.arange(length) * mask.shape[axis] // length, axis)
    return classes_by_rank[ranks].astype(np.uint8)


def draw_ignored_pixels(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Returns the RGB `image` with diagonal stripes where `mask`, of the same size, is `IGNORE_INDEX`."""
    is_light = np.indices(mask.shape).sum(axis=0) % 8 < 5
    stripes = np.where(is_light, 255, 85).astype(np.uint8)
    return Image.composite(
        Image.fromarray(stripes).convert("RGB"), image, Image.fromarray(mask == IGNORE_INDEX)
    )


def get_css_color(class_index: int) -> str:
    """Returns a class's color as "#rrggbb"."""
    return "#" + MASK_PALETTE[class_index].tobytes().hex()
