"""Finds and reads the bands of a TIFF: the samples of each pixel, or the pages that its metadata declares."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from keras_resnet.image import tiff
from keras_resnet.image.file_metadata import InvalidImageError

_TAG_GDAL_NO_DATA = 42113
_UNNAMED_AXES = "QYX"  # tifffile's axes for a 3-D array that was saved without axis names
_MAX_EDGE_WIDTH = 4  # in pixels, of the partly transparent border between opaque and transparent regions


@dataclass(frozen=True)
class TiffBands:
    """The first image of a TIFF, whose pixels are not read yet.

    Attributes:
        source: The tifffile page or series that holds the pixels.
        axes: A letter for each axis of `source`: Y, X, C or S for bands, and any other for frames.
        page: The first page.
    """

    source: Any
    axes: str
    page: Any

    def _get_axis_size(self, letters: str) -> int:
        return math.prod(
            size for axis, size in zip(self.axes, self.source.shape, strict=True) if axis in letters
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The stored `(height, width, band_count)`."""
        return self._get_axis_size("Y"), self._get_axis_size("X"), self._get_axis_size("CS")

    @property
    def orientation(self) -> int:
        return tiff.sanitize_orientation(self.page.tags.valueof(tiff.TAG_ORIENTATION))

    @property
    def is_multi_page(self) -> bool:
        """Whether the bands span several pages."""
        return self.source is not self.page

    @property
    def may_be_frames(self) -> bool:
        """Whether each band is a page of an array without axis names, which could also be a time series."""
        return self.is_multi_page and self.source.axes == _UNNAMED_AXES and self.axes == "CYX"

    @property
    def has_alpha_tag(self) -> bool:
        """Whether the image is tagged as grayscale or RGB with alpha, as many writers tag any 2 or 4 bands."""
        if self.is_multi_page or self.shape[2] not in (2, 4):
            return False
        if not self.page.extrasamples:  # OpenCV omits the tag, and Pillow then reads 8-bit RGBA
            return self.page.photometric == tiff.RGB and self.page.bitspersample == 8
        return self.page.extrasamples[0] in (tiff.ALPHA_UNASSOCIATED, tiff.ALPHA_PREMULTIPLIED)

    def count_frames(self) -> int:
        """Counts the file's pages and volume slices, but not bands, thumbnails, pyramid levels or masks."""
        pages = [page.aspage() for page in self.page.parent.pages]
        page_count = sum(page.imagedepth for page in pages if not (page.is_reduced or page.is_mask))
        return max(1, page_count * self.page.size // self.page.imagedepth // math.prod(self.shape))

    def read_pixels(self) -> np.ndarray:
        """Returns the stored values of the first frame, as `[height, width, band_count]`."""
        values = self.source.asarray(maxworkers=1)
        values = values[tuple(slice(None) if axis in "YXCS" else 0 for axis in self.axes)]
        axes = [axis for axis in self.axes if axis in "YXCS"]
        return np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1]).reshape(self.shape)

    def read_bands(self) -> np.ndarray:
        """Returns `read_pixels` with the orientation applied, and NaN for the file's no-data value."""
        values = self.read_pixels()
        # `page.nodata` is 0 for some valid values, such as 32767 in an int16 file.
        no_data = self.page.tags.valueof(_TAG_GDAL_NO_DATA)
        if no_data and values.dtype != np.uint8:
            values = np.where(values == float(no_data.replace(",", ".")), np.float32("nan"), values)
        if self.orientation >= tiff.MIN_TRANSPOSED_ORIENTATION:
            values = values.swapaxes(0, 1)
        return np.flip(values, [(), (1,), (0, 1), (0,)][(self.orientation - 1) % 4])

    def is_last_band_data(self) -> bool:
        """Returns False if the last of 2 or 4 bands is plausibly transparency, or constant padding after RGB."""
        if self.has_alpha_tag:
            return not _is_opacity(self.read_pixels()[..., -1], self.page.bitspersample)
        if not self.is_multi_page and self.shape[2] == 4 and self.page.photometric == tiff.RGB:
            last_band = self.read_pixels()[..., -1]
            return bool(last_band.min() != last_band.max())
        return True


def _is_opacity(band: np.ndarray, bit_count: int) -> bool:
    """Returns whether `band` is a positive constant, or is opaque or transparent except along edges."""
    if band.min() == band.max():
        return bool(band.max() > 0)
    opaque_value = 1 if band.dtype.kind == "f" else 2 ** (bit_count - (band.dtype.kind == "i")) - 1
    is_opaque = band == opaque_value
    is_partial = ~is_opaque & (band != 0)
    if not is_partial.any():
        return True
    if not is_opaque.any():
        return False
    from scipy import ndimage

    is_near_opaque = ndimage.maximum_filter(is_opaque, 2 * _MAX_EDGE_WIDTH + 1)
    is_near_transparent = ndimage.maximum_filter(band == 0, 2 * _MAX_EDGE_WIDTH + 1)
    is_edge = is_near_opaque & is_near_transparent
    return bool(is_partial.mean() < 0.5 and is_edge[is_partial].mean() > 0.5)


def _infer_array_axes(shape: tuple[int, ...]) -> str:
    """Returns "CYX" or "YXC" for a 3-D array: the one that makes the image square, or else has fewer bands."""
    first, middle, last = shape
    if middle in (first, last):
        return "CYX" if middle == last else "YXC"
    return "CYX" if first <= last else "YXC"


def open_tiff_bands(file: IO[bytes]) -> TiffBands:
    """Parses the header of the TIFF `file`, which must stay open until the pixels are read."""
    import tifffile

    file.seek(0)
    tiff_file: Any = tifffile.TiffFile(file, name="image")
    page = tiff_file.pages.first
    if page.dtype is None or page.dtype.kind not in "buif":
        raise InvalidImageError(
            "a TIFF whose samples are not real numbers; convert them to integers or floats"
        )
    is_grayscale = page.photometric == tiff.BLACK_IS_ZERO and page.samplesperpixel == 1
    if is_grayscale and (page.is_shaped or page.is_imagej or page.is_ome):
        series = tiff_file.series[0]
        axes = _infer_array_axes(series.shape) if series.axes == _UNNAMED_AXES else series.axes
        if {"Y", "X"} <= set(axes) and {"C", "S"} & set(axes) and series.size > page.size:
            return TiffBands(series, axes, page)
    return TiffBands(page, page.axes, page)
