"""TIFF files that are sent to a multi-band export, which itself takes only arrays."""

import io

import numpy as np

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.image import bands, graph_bands, header, pillow_io, tiff, tiff_bands
from keras_resnet.server.protocol import RequestError


class TiffInput:
    """A TIFF that stays encoded while it is queued. Raises `RequestError` unless it has a band for each range.

    Attributes:
        shape: The `(height, width, bands)` of `decode_values`, from the file's header.
        nbytes: The size of the file, under the name that an array has for its size.
    """

    def __init__(self, data: bytes, band_ranges: BandRanges) -> None:
        self._data, self._band_ranges = data, band_ranges
        self.nbytes = len(data)
        try:
            image = tiff_bands.open_tiff_bands(io.BytesIO(data))
            height, width, band_count = image.shape
            is_transposed = image.orientation >= tiff.MIN_TRANSPOSED_ORIENTATION
        except Exception:  # tifffile raises many exception types
            raise RequestError(
                f"refused: not a valid TIFF; the model takes a TIFF of {len(band_ranges)} bands"
            ) from None
        if band_count != len(band_ranges):
            actual = pillow_io.describe_band_count(band_count)
            raise RequestError(f"refused: an image of {actual}, but the model takes {len(band_ranges)} bands")
        self.shape = (width, height, band_count) if is_transposed else (height, width, band_count)

    def decode_values(self) -> np.ndarray:
        """Returns float32 values that the export scales to the pixels that `predict` decodes from the file."""
        info = pillow_io.inspect_image_bytes(self._data)
        if error := info.problem or info.get_band_error(len(self._band_ranges)):
            raise RequestError(f"refused: {error}")
        try:
            pixels = bands.decode_bands(self._data, self._band_ranges)
        except OSError:
            raise RequestError(header.CORRUPT_FILE_ERROR) from None
        return graph_bands.to_raw_values(pixels, self._band_ranges)
