"""Converts arrays and PIL images to the uint8 pixels that a file of the same image decodes to."""

import threading
from typing import Any

import numpy as np

from keras_resnet.config.preprocessing import BandRanges, ValueRange
from keras_resnet.image import bands, file_metadata, high_bit_depth, pillow_io
from keras_resnet.utils.errors import InputError

# A PIL image is decoded on first use, and two threads may share one.
_DECODE_LOCK = threading.Lock()
FILE_DTYPES = (np.uint8, np.uint16, np.int16)  # arrays of these are scaled as files are
_PIXEL_RANGE_TOLERANCE = 0.25  # resizing and augmentation may overshoot a range by this fraction of it


def is_pixel_range(low: float, high: float) -> bool:
    """Returns whether pixel values from `low` to `high` are plausibly on a scale of 0 to 255."""
    overshoot = 1 + _PIXEL_RANGE_TOLERANCE
    return bool(-_PIXEL_RANGE_TOLERANCE * high <= low <= high and overshoot < high <= 255 * overshoot)


def check_pixel_range(low: float, high: float) -> None:
    """Raises an InputError unless `is_pixel_range`."""
    if not is_pixel_range(low, high):
        raise InputError(
            f"Pixel values must range from 0 to 255, but these range from {low:g} to {high:g}. "
            "Rescale them. If your model needs another range, start it with a keras.layers.Rescaling."
        )


def split_image_array(array: np.ndarray, band_count: int = 3) -> list[np.ndarray]:
    """Returns the images in `array`, one image or a batch, each as `[height, width, channels]`.

    `band_count` is the model's. If it is 1 or 3, the images may be grayscale, RGB or RGBA.
    """
    channel_counts, expected = (
        ((1, 3, 4), "1, 3 or 4") if band_count in (1, 3) else ((band_count,), str(band_count))
    )
    images = np.atleast_3d(array)[None] if array.ndim in (2, 3) else array
    has_image_shape = images.ndim == 4 and images.shape[3] in channel_counts and 0 not in images.shape[1:]
    if array.dtype.kind not in "uif" or not has_image_shape:
        raise InputError(
            "An image array must be numeric, with shape (height, width), (height, width, channels) or "
            f"(batch, height, width, channels) and {expected} channels. Got {array.dtype} {array.shape}."
        )
    return list(images)


def _convert_array_to_rgb(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    if values.dtype == np.uint8:
        image = high_bit_depth.to_pil_image(values)
    else:
        image, _ = high_bit_depth.rescale_to_image(values, value_range)
    return np.asarray(pillow_io.to_oriented_rgb(image))


def _round_to_uint8(image: np.ndarray) -> np.ndarray:
    low, high = float(image.min()), float(image.max())
    if low or high:  # an all-zero image is valid on any scale
        check_pixel_range(low, high)
    return np.rint(image).clip(0, 255).astype(np.uint8)


def to_band_array(image: np.ndarray, band_ranges: BandRanges) -> np.ndarray:
    """Returns `bands.scale_bands` of `image`. Without ranges, an array that is not 16-bit must range from 0 to 255."""
    if not any(band_ranges) and image.dtype not in FILE_DTYPES:
        image = _round_to_uint8(image)
    return bands.scale_bands(image, band_ranges)


def to_rgb_array(image: Any, value_range: ValueRange | None) -> np.ndarray:
    """Returns a PIL image or a `[height, width, channels]` array as uint8 `[height, width, 3]`.

    16-bit arrays are rescaled like high-bit-depth files, as is any array but uint8 if `value_range` is given.
    Other arrays must range from 0 to 255, like the Keras model's input.
    """
    if not isinstance(image, np.ndarray):
        with _DECODE_LOCK:
            if image.mode[0] not in "IF":
                return np.asarray(pillow_io.to_oriented_rgb(image))
            values = np.atleast_3d(np.array(file_metadata.load_oriented_image(image)))
            return _convert_array_to_rgb(values, value_range)
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return image
    if not value_range and image.dtype not in FILE_DTYPES:
        image = _round_to_uint8(image)
    return _convert_array_to_rgb(image, value_range)
