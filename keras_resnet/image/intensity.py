"""Rescales the values of a high-bit-depth image (over 8 bits, signed or float) to uint8.

`graph_decode.py` does the same with core ops, and a test checks that the two agree.
"""

import numpy as np

from keras_resnet.config.preprocessing import ValueRange

# The no-data values of satellite and elevation rasters, besides NaN and the extremes of float32.
NO_DATA_VALUES = (-9999.0, -32768.0)
MAX_VALID_INTENSITY = 1e30
INTENSITY_SAMPLE_SIZE = 256
HOT_PIXEL_FRACTION = 0.005


def cast_to_float32(values: np.ndarray) -> np.ndarray:
    """Returns a float32 copy of `values`, in which those that overflow are infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32)


def is_valid_intensity(values: np.ndarray) -> np.ndarray:
    """Returns a boolean mask that is False for NaN, extreme values and `NO_DATA_VALUES`."""
    is_in_range = (values < MAX_VALID_INTENSITY) & (values > -MAX_VALID_INTENSITY)
    return is_in_range & (values != NO_DATA_VALUES[0]) & (values != NO_DATA_VALUES[1])


def compute_robust_range(values: np.ndarray, sample: np.ndarray, tail_fraction: float) -> ValueRange:
    """Returns the minimum and maximum of the valid `values` that are not outliers, or zeros if there are none.

    The trimmed range is that of `sample` without `tail_fraction` of it at each end. An outlier is further from
    that range than the range is wide. If its width is zero, the background is blank and nothing is an outlier.
    """
    is_inlier = is_valid_intensity(values)
    sample = np.sort(sample[is_valid_intensity(sample)])
    if len(sample):
        tail_count = int(tail_fraction * len(sample))
        low, high = sample[tail_count], sample[-1 - tail_count]
        if spread := high - low:
            is_inlier &= (values >= low - spread) & (values <= high + spread)
    if not is_inlier.any():
        return 0.0, 0.0
    min_value = values.min(where=is_inlier, initial=np.inf)
    return float(min_value), float(values.max(where=is_inlier, initial=-np.inf))


def compute_intensity_range(image: np.ndarray) -> ValueRange:
    """Returns one range for all bands of `image`, which preserves the color balance. Hot pixels are excluded."""
    row_stride, column_stride = (size // INTENSITY_SAMPLE_SIZE + 1 for size in image.shape[:2])
    return compute_robust_range(image, image[::row_stride, ::column_stride], HOT_PIXEL_FRACTION)


def compute_range_with_small_objects(image: np.ndarray) -> ValueRange:
    """Returns `compute_intensity_range`, widened to the extremes that fill 3x3 pixels, which are not hot pixels."""
    from scipy import ndimage

    is_valid = is_valid_intensity(image)

    def find_patch_maximum(values: np.ndarray) -> float:
        return float(ndimage.minimum_filter(np.where(is_valid, values, -np.inf), (3, 3, 1)).max())

    low, high = compute_intensity_range(image)
    return min(low, -find_patch_maximum(-image)), max(high, find_patch_maximum(image))


def rescale_intensity(image: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Returns `image` as uint8, with `value_range` mapped to 0-255 and invalid values to 0."""
    low, high = np.array(value_range, np.float32)
    if low == high:  # otherwise a white drawing on a transparent background would become black
        low = min(low, np.float32(0))
    pixels = np.where(is_valid_intensity(image), image, low).clip(low, high)
    pixels -= low
    pixels *= 255 / (high - low) if high > low else 0
    pixels += 0.5
    return pixels.astype(np.uint8)
