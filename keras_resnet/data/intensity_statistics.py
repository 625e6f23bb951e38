"""The value ranges that a model stores, measured on a sample of images. Imports no TensorFlow."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.config.preprocessing import InputRange, ValueRange
from keras_resnet.data.band_relevance import compute_band_weights
from keras_resnet.image import bands, intensity, pillow_io
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated

SAMPLE_IMAGE_COUNT = 256
_PROBE_COUNT = 16  # if the first images of the sample are all 8-bit, the others are not read
_MAX_VALUE_COUNT = 2**27  # after this many values, no multi-band image beyond `_PROBE_COUNT` is read
_OUTLIER_IMAGE_FRACTION = 0.02
_MIN_INTENSITY_SPAN = 8  # an image that spans fewer of the 256 levels is nearly uniform
_PIXELS_PER_IMAGE = 512  # for the mean and the standard deviation of each band
_MIN_STD = 16.0  # on the scale 0-255; a smaller one would amplify a constant or sparse band too much

BandParser = Callable[[bytes], np.ndarray]
Example = tuple[bytes, Any]  # an image, and its image-level label or None


def measure_shared_range(encoded_images: Iterable[bytes]) -> ValueRange | None:
    """Returns the (low, high) of grayscale or RGB image files, or None if most of them are 8-bit."""
    range_iterator = map(pillow_io.measure_value_range, encoded_images)
    image_ranges = list(itertools.islice(range_iterator, _PROBE_COUNT))
    if not any(image_ranges):
        return None
    image_ranges.extend(range_iterator)
    bounds = np.array([image_range for image_range in image_ranges if image_range])
    low, high = intensity.compute_robust_range(bounds, bounds, _OUTLIER_IMAGE_FRACTION)
    if 2 * len(bounds) < len(image_ranges) or low == high:
        return None
    console.log_info(
        f"The images have more than 8 bits. The model maps {low:.6g} to black and {high:.6g} to white."
    )
    uniform_fraction = np.mean(255 * (bounds[:, 1] - bounds[:, 0]) / (high - low) < _MIN_INTENSITY_SPAN)
    if uniform_fraction > 0.1:
        console.log_info(
            f"In that value range, {uniform_fraction:.0%} of the images are nearly uniform. "
            "If their values are in different units, convert them to one."
        )
    return low, high


def _iter_parsed_images(examples: Iterable[Example], parse: BandParser) -> Iterator[tuple[np.ndarray, Any]]:
    value_count = 0
    for image_count, (data, label) in enumerate(examples, 1):
        try:
            image = parse(data)
        except OSError:  # training reports the file
            continue
        yield image, label
        value_count += image.size
        if image_count >= _PROBE_COUNT and value_count > _MAX_VALUE_COUNT:
            return


def _measure_band(band: np.ndarray) -> ValueRange:
    """Returns the range of one image's `band` without hot pixels, or NaNs if it has only no-data values."""
    if band.dtype == np.uint8:
        return 0.0, 255.0
    values = intensity.cast_to_float32(band)[..., None]
    if not intensity.is_valid_intensity(values).any():
        return np.nan, np.nan
    return intensity.compute_range_with_small_objects(values)


def _merge_ranges(image_ranges: np.ndarray) -> ValueRange:
    """Returns a non-empty range that covers `image_ranges`, of shape (images, 2), except for outliers."""
    low, high = intensity.compute_robust_range(image_ranges, image_ranges, _OUTLIER_IMAGE_FRACTION)
    return (low, high) if low < high else (low, low + max(1.0, abs(low)))


def measure_band_statistics(examples: Iterable[Example], parse: BandParser) -> dict[str, Any]:
    """Returns the `Preprocessing` fields "value_range", "mean" and "std" of multi-band images.

    With labels, each "std" is divided by the band's weight from `compute_band_weights`.
    """
    rng = np.random.default_rng(0)
    image_ranges, pixel_samples, labels = [], [], []
    for image, label in _iter_parsed_images(examples, parse):
        labels.append(label)
        image_ranges.append([_measure_band(band) for band in np.moveaxis(image, 2, 0)])
        rows, columns = rng.integers(image.shape[:2], size=(_PIXELS_PER_IMAGE, 2)).T
        pixel_samples.append(image[rows, columns])
    if not image_ranges:
        raise InputError("None of the images can be decoded. Check them with keras-resnet inspect.")
    band_ranges = tuple(map(_merge_ranges, np.swapaxes(image_ranges, 0, 1)))
    descriptions = format_truncated(f"{low:.6g} to {high:.6g}" for low, high in band_ranges)
    console.log_info(
        f"The model takes {len(band_ranges)} bands, and maps these ranges to 0-255: {descriptions}."
    )
    pixels = bands.scale_bands(np.array(pixel_samples), band_ranges)
    mean, std = pixels.mean((0, 1)), np.maximum(pixels.std((0, 1)), _MIN_STD)
    if labels[0] is not None:
        std /= compute_band_weights(pixels, np.array(labels))
    return {"value_range": band_ranges, "mean": mean.round(2).tolist(), "std": std.round(2).tolist()}


def estimate_file_value_range(paths: Sequence[str], band_count: int) -> InputRange:
    """Returns the value range that training on the image files `paths` would store, from the same sample."""
    indices = np.random.default_rng(0).permutation(len(paths))[:SAMPLE_IMAGE_COUNT]
    encoded_images = (Path(paths[index]).read_bytes() for index in indices)
    if band_count in (1, 3):
        return measure_shared_range(encoded_images)
    examples = ((data, None) for data in encoded_images)
    return measure_band_statistics(examples, bands.read_bands)["value_range"]
