"""Decodes, scales and draws multi-band images: those that a model takes with neither 1 nor 3 channels."""

import io

import numpy as np

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.image import intensity, tiff_bands


def scale_bands(values: np.ndarray, band_ranges: BandRanges) -> np.ndarray:
    """Returns `values`, `[height, width, bands]`, as uint8, with each band's range mapped to 0-255.

    A range applies to any dtype. Without one, a uint8 band is unchanged, and any other is scaled by its own range.
    """
    pixels = np.empty(values.shape, np.uint8)
    for index, (band, band_range) in enumerate(zip(np.moveaxis(values, 2, 0), band_ranges, strict=True)):
        if band.dtype == np.uint8 and band_range in (None, (0, 255)):
            pixels[..., index] = band
            continue
        band = intensity.cast_to_float32(band)
        band_range = band_range or intensity.compute_intensity_range(band)
        pixels[..., index] = intensity.rescale_intensity(band, band_range)
    return pixels


def read_bands(source: bytes | str) -> np.ndarray:
    """Returns the unscaled, oriented `[height, width, bands]` of a TIFF, given its bytes or its path.

    Raises:
        OSError: If the file is missing or corrupt.
    """
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            return tiff_bands.open_tiff_bands(file).read_bands()
        except Exception as error:  # tifffile and its codecs raise many exception types
            raise OSError(f"The TIFF failed to decode: {error}") from error


def decode_bands(source: bytes | str, band_ranges: BandRanges) -> np.ndarray:
    """Returns `scale_bands` of `read_bands`. The TIFF must have one band for each of `band_ranges`."""
    return scale_bands(read_bands(source), band_ranges)


def build_rgb_projection(band_count: int) -> np.ndarray:
    """Returns the float32 matrix, `[band_count, 3]`, that maps bands to the colors in which they are drawn.

    Two bands are green and magenta, and of four the first three are RGB. More are divided into three groups, which
    are blue, green and red, since sensors order their bands by wavelength.
    """
    if band_count == 2:
        return np.array([[0, 1, 0], [1, 0, 1]], np.float32)
    if band_count <= 4:
        return np.eye(band_count, 3, dtype=np.float32)
    is_in_group = np.eye(3, dtype=np.float32)[2 - np.arange(band_count) * 3 // band_count]
    return is_in_group / is_in_group.sum(0)


def render_bands_as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Returns a uint8 `[height, width, 3]` picture of uint8 `[height, width, bands]`, with 2 or more bands."""
    return np.rint(pixels @ build_rgb_projection(pixels.shape[-1])).astype(np.uint8)
