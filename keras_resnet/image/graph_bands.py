"""The per-band scaling that a multi-band model's export embeds, and its inverse.

An export takes float32 values, so it cannot scale an image according to its dtype. It reads a band without a
stored range as 0-255, as `predict` reads a float array.
"""

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.image.graph_decode import is_valid_intensity
from keras_resnet.utils.types import Tensor


def _get_bounds(band_ranges: BandRanges) -> tuple[np.ndarray, np.ndarray]:
    lows, highs = np.array([band_range or (0, 255) for band_range in band_ranges], np.float32).T
    return lows, highs


def scale_raw_values(values: Tensor, band_ranges: BandRanges) -> Tensor:
    """Computes `bands.scale_bands` of float32 `[..., bands]`, with ops that every runtime has."""
    lows, highs = _get_bounds(band_ranges)
    scaled = (values - lows) * (255 / (highs - lows))
    levels = tf.floor(tf.where(is_valid_intensity(values), scaled, 0.0) + 0.5)
    return tf.cast(tf.minimum(tf.maximum(levels, 0.0), 255.0), tf.uint8)


def to_raw_values(pixels: np.ndarray, band_ranges: BandRanges) -> np.ndarray:
    """Returns the float32 values that `scale_raw_values` maps to the uint8 `pixels`, `[..., bands]`."""
    lows, highs = _get_bounds(band_ranges)
    values = pixels * ((highs - lows) / 255)
    values += lows
    return values
