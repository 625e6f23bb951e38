"""Reads the images that Pillow would truncate to 8 bits or cannot open: 16-bit PNG and PNM, and many TIFFs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import ValueRange
from keras_resnet.image import intensity, tiff, tiff_bands
from keras_resnet.image.file_metadata import InvalidImageError, read_orientation

_COLOR_NAMES_BY_BAND_COUNT = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
_SAMPLE_FORMAT_NAMES = {tiff.SAMPLE_INT: "signed ", tiff.SAMPLE_FLOAT: "float "}
_PNG_BAND_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}  # by color type

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # an invalid file is reported by `ImageInfo.problem`


@dataclass(frozen=True)
class Raster:
    """An opened image file whose pixels are not read yet.

    `height` and `width` are as stored. `read_pixels` returns `[height, width, bands]`, with any alpha last.
    If `is_multi_band`, those bands are not grayscale or RGB, and only `bands.read_bands` can use them.
    """

    format: str
    height: int
    width: int
    bit_depth: str
    read_pixels: Callable[[], np.ndarray]
    orientation: int = 1
    is_multi_band: bool = False


def _format_bit_depth(bit_count: int, band_count: int, sample_format: int = tiff.SAMPLE_UINT) -> str:
    format_name = _SAMPLE_FORMAT_NAMES.get(sample_format, "")
    return f"{bit_count}-bit {format_name}{_COLOR_NAMES_BY_BAND_COUNT[band_count]}"


def describe_bands(bands: tiff_bands.TiffBands) -> str:
    """Returns a description such as "16-bit 13-band"."""
    format_name = _SAMPLE_FORMAT_NAMES.get(bands.page.sampleformat, "")
    return f"{bands.page.bitspersample}-bit {format_name}{bands.shape[2]}-band"


def _open_band_raster(bands: tiff_bands.TiffBands) -> Raster:
    """Opens a TIFF that is not one grayscale or RGB page. Of pages that may be frames, it reads the first."""
    height, width, band_count = bands.shape
    is_first_frame = bands.may_be_frames and band_count != 3

    def read_pixels() -> np.ndarray:
        return bands.read_pixels()[..., : 1 if is_first_frame else None]

    is_multi_band = band_count != 3 and not is_first_frame
    return Raster("TIFF", height, width, describe_bands(bands), read_pixels, bands.orientation, is_multi_band)


def open_tiff_raster(file: IO[bytes]) -> Raster:
    """Opens the first image of a TIFF. Raises InvalidImageError if it is in a color space other than RGB."""
    bands = tiff_bands.open_tiff_bands(file)
    page, (height, width, band_count), has_alpha = bands.page, bands.shape, bands.has_alpha_tag
    is_gray_or_rgb = page.photometric in (tiff.WHITE_IS_ZERO, tiff.BLACK_IS_ZERO, tiff.RGB)
    if not is_gray_or_rgb or page.dtype.kind not in "uif":
        raise InvalidImageError("a TIFF that is neither grayscale nor RGB; convert it to one of them")
    is_padded_rgb = band_count == 4 and page.photometric == tiff.RGB
    if bands.is_multi_page or not (band_count in (1, 3) or has_alpha or is_padded_rgb):
        return _open_band_raster(bands)
    output_band_count = band_count if has_alpha else min(band_count, 3)
    max_value = 2**page.bitspersample - 1 if page.dtype.kind == "u" else 1

    def read_pixels() -> np.ndarray:
        values = bands.read_pixels()[..., :output_band_count]
        if page.photometric == tiff.WHITE_IS_ZERO:
            values[..., 0] = max_value - values[..., 0]
        if has_alpha and tiff.ALPHA_PREMULTIPLIED in page.extrasamples:
            alpha = values[..., -1:] / max_value
            values[..., :-1] = np.minimum(values[..., :-1], values[..., -1:]) / np.where(alpha > 0, alpha, 1)
        return values

    bit_depth = _format_bit_depth(page.bitspersample, output_band_count, page.sampleformat)
    return Raster("TIFF", height, width, bit_depth, read_pixels, bands.orientation)


def _is_pillow_compatible_tiff(image: Any, file: IO[bytes]) -> bool:
    """Returns whether Pillow decodes `image` losslessly. Of planar bands or pages, it may read only the first."""
    if image.is_animated and tiff_bands.open_tiff_bands(file).is_multi_page:
        return False
    tags = image.tag_v2
    band_count = tags.get(tiff.TAG_SAMPLES_PER_PIXEL, 1)
    has_all_bands = band_count == len(image.getbands()) or (band_count, image.mode) == (4, "RGB")
    is_unsigned = tags.get(tiff.TAG_SAMPLE_FORMAT, (tiff.SAMPLE_UINT,))[0] == tiff.SAMPLE_UINT
    is_8_bit = max(tags.get(tiff.TAG_BITS_PER_SAMPLE, (1,))) <= 8
    return has_all_bands and is_unsigned and (is_8_bit or image.mode == "CMYK")


def _open_png_raster(image: Image.Image, file: IO[bytes]) -> Raster | None:
    file.seek(24)
    bit_count, color_type = file.read(2)
    if bit_count != 16:
        return None

    def read_pixels() -> np.ndarray:
        import imagecodecs

        file.seek(0)
        return np.atleast_3d(imagecodecs.png_decode(file.read()))

    bit_depth = _format_bit_depth(bit_count, _PNG_BAND_COUNTS[color_type])
    return Raster("PNG", image.height, image.width, bit_depth, read_pixels, read_orientation(image, file))


def _open_pnm_raster(image: Any, file: IO[bytes]) -> Raster | None:
    height, width, band_count = image.height, image.width, len(image.getbands())
    if image.mode == "F":
        bit_depth = _format_bit_depth(32, 1, tiff.SAMPLE_FLOAT)
        return Raster("PPM", height, width, bit_depth, lambda: np.atleast_3d(image))
    tile = image.tile[0]
    if tile.codec_name == "raw" or image.mode == "1":
        max_value = 2**16 - 1 if image.mode == "I" else 255
    else:
        max_value = tile.args[-1]
    if max_value <= 255:
        return None

    def read_pixels() -> np.ndarray:
        file.seek(tile.offset)
        sample_count = height * width * band_count
        if tile.codec_name == "ppm_plain":
            values = np.array(file.read().split()[:sample_count], np.uint16)
        else:
            values = np.frombuffer(file.read(), ">u2", sample_count)
        return values.reshape(height, width, band_count)

    return Raster("PPM", height, width, _format_bit_depth(max_value.bit_length(), band_count), read_pixels)


def open_raster(image: Image.Image, file: IO[bytes]) -> Raster | None:
    """Returns a `Raster` for `image`, opened from `file`, or None if Pillow decodes it losslessly."""
    if image.format == "TIFF":
        return None if _is_pillow_compatible_tiff(image, file) else open_tiff_raster(file)
    if image.format == "PNG":
        return _open_png_raster(image, file)
    return _open_pnm_raster(image, file) if image.format == "PPM" else None


def split_color_and_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the gray or RGB bands as float32, with NaN where fully transparent, and any alpha as uint8."""
    values = intensity.cast_to_float32(samples)
    if values.shape[2] % 2:
        return values, None
    colors, alpha = values[..., :-1], values[..., -1:]
    colors[~(alpha[..., 0] > 0)] = np.nan
    max_alpha = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    return colors, intensity.rescale_intensity(alpha, (0, max_alpha))


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Returns uint8 `[height, width, bands]` as a PIL image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def rescale_to_image(samples: np.ndarray, value_range: ValueRange | None) -> tuple[Image.Image, ValueRange]:
    """Returns `samples`, `[height, width, bands]`, as an 8-bit image, and the range that was mapped to 0-255.

    That range is 0-255 for uint8, and otherwise `value_range` or, if that is None, the image's own range.
    """
    colors, alpha = split_color_and_alpha(samples)
    if samples.dtype == np.uint8:
        value_range = (0, 255)
    value_range = value_range or intensity.compute_intensity_range(colors)
    pixels = intensity.rescale_intensity(colors, value_range)
    return to_pil_image(pixels if alpha is None else np.dstack([pixels, alpha])), value_range
