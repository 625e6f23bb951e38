"""Decodes uncompressed, strip-based TIFF files with core ops, since TensorFlow has no TIFF decoder."""

import functools

import tensorflow as tf

from keras_resnet.image import header, tiff
from keras_resnet.image.graph_ifd import ImageFileDirectory
from keras_resnet.utils.types import Tensor

_UNSUPPORTED_TIFF_ERROR = "refused: a TIFF must be grayscale or RGB, uncompressed and in strips"
_CHANNEL_PAGES_ERROR = "refused: a TIFF whose bands are separate pages; save them as the samples of one page"
_TAG_DESCRIPTION = 270
# The descriptions in which ImageJ, OME and tifffile declare that the pages are the channels of one image.
_CHANNEL_PAGES_PATTERN = (
    r'\C*((\nchannels=|SizeC=")([2-9]|\d\d)|"axes": "[A-Z]*[CS]|"shape": \[(3, \d+, \d+|\d+, \d+, 3)\]\})\C*'
)
# The keys are (sample format, bits per sample).
_TIFF_DTYPES = {
    **{(tiff.SAMPLE_UINT, 8 * dtype.size): dtype for dtype in (tf.uint8, tf.uint16, tf.uint32)},
    **{(tiff.SAMPLE_INT, 8 * dtype.size): dtype for dtype in (tf.int8, tf.int16, tf.int32)},
    **{(tiff.SAMPLE_FLOAT, 8 * dtype.size): dtype for dtype in (tf.float16, tf.float32, tf.float64)},
}
_TAG_DEFAULTS = {
    tiff.TAG_HEIGHT: 0,
    tiff.TAG_WIDTH: 0,
    tiff.TAG_SAMPLES_PER_PIXEL: 1,
    tiff.TAG_BITS_PER_SAMPLE: 1,
    tiff.TAG_SAMPLE_FORMAT: tiff.SAMPLE_UINT,
    tiff.TAG_COMPRESSION: tiff.COMPRESSION_NONE,
    tiff.TAG_PHOTOMETRIC: tiff.BLACK_IS_ZERO,
    tiff.TAG_PLANAR_CONFIG: tiff.PLANAR_CONTIGUOUS,
    tiff.TAG_ROWS_PER_STRIP: 2**32 - 1,
    tiff.TAG_EXTRA_SAMPLES: 0,
    tiff.TAG_ORIENTATION: 1,
}


class TiffStripReader:
    """Validates and decodes the first image of a TIFF file, given as a scalar string tensor."""

    def __init__(self, data: Tensor) -> None:
        self._ifd = ImageFileDirectory(data)
        self._tags = tags = self._ifd.read_first_values(_TAG_DEFAULTS)
        height, width = tags[tiff.TAG_HEIGHT], tags[tiff.TAG_WIDTH]
        band_count = tags[tiff.TAG_SAMPLES_PER_PIXEL]
        self._shape = tf.stack([height, width, band_count])
        self._is_planar = tags[tiff.TAG_PLANAR_CONFIG] == tiff.PLANAR_SEPARATE
        self._has_alpha = (tags[tiff.TAG_EXTRA_SAMPLES] == tiff.ALPHA_UNASSOCIATED) & (band_count % 2 == 0)

        sample_format, bit_count = tags[tiff.TAG_SAMPLE_FORMAT], tags[tiff.TAG_BITS_PER_SAMPLE]
        self._dtype_mask = tf.reduce_all(tf.stack([sample_format, bit_count]) == list(_TIFF_DTYPES), 1)
        self.is_high_bit_depth = (bit_count != 8) | (sample_format != tiff.SAMPLE_UINT)
        self._sample_bytes = bit_count // 8
        self._expected_bytes = height * width * band_count * self._sample_bytes

        row_bytes = tf.where(self._is_planar, width, width * band_count) * self._sample_bytes
        max_strip_bytes = row_bytes * tf.minimum(tags[tiff.TAG_ROWS_PER_STRIP], height)
        self._strip_sizes = tf.minimum(self._ifd.read_tag_values(tiff.TAG_STRIP_BYTE_COUNTS), max_strip_bytes)
        self._strip_offsets = self._ifd.read_tag_values(tiff.TAG_STRIP_OFFSETS)

    def get_orientation(self) -> Tensor:
        """Returns the orientation as an int32 scalar from 1 to 8, which is 1 if the tag is invalid."""
        value = self._tags[tiff.TAG_ORIENTATION]
        return tf.cast(tf.where((value >= 1) & (value <= 8), value, 1), tf.int32)

    def get_rejection_reason(self) -> Tensor:
        """Returns the reason why `decode_pixels` must not run, or an empty string."""
        error = tf.where(self._is_complete(), "", header.TRUNCATED_FILE_ERROR)
        error = tf.where(header.is_within_pixel_limit(self._shape[:2]), error, header.PIXEL_LIMIT_ERROR)
        error = tf.where(self._is_supported(), error, _UNSUPPORTED_TIFF_ERROR)
        error = tf.where(self._has_channel_pages(), _CHANNEL_PAGES_ERROR, error)
        band_count = self._tags[tiff.TAG_SAMPLES_PER_PIXEL]
        color_band_count = band_count - tf.cast(self._has_alpha, tf.int64)
        band_count_error = tf.strings.join(
            [
                "refused: a TIFF of ",
                tf.strings.as_string(band_count),
                " bands, but the model takes 1 or 3 bands",
            ]
        )
        return tf.where((color_band_count == 1) | (color_band_count == 3), error, band_count_error)

    def _has_channel_pages(self) -> Tensor:
        is_declared = tf.strings.regex_full_match(
            self._ifd.read_text(_TAG_DESCRIPTION), _CHANNEL_PAGES_PATTERN
        )
        return is_declared & (self._tags[tiff.TAG_SAMPLES_PER_PIXEL] == 1) & self._ifd.has_next_directory()

    def _is_supported(self) -> Tensor:
        photometric = self._tags[tiff.TAG_PHOTOMETRIC]
        return (
            (self._tags[tiff.TAG_COMPRESSION] == tiff.COMPRESSION_NONE)
            & ((photometric == tiff.BLACK_IS_ZERO) | (photometric == tiff.RGB))
            & tf.reduce_any(self._dtype_mask)
            & (self._strip_offsets[0] > 0)  # a tiled TIFF has no strip offsets
        )

    def _is_complete(self) -> Tensor:
        offsets, sizes, file_size = self._strip_offsets, self._strip_sizes, self._ifd.file_size

        def has_all_strips() -> Tensor:
            total_bytes = tf.reduce_sum(sizes)
            is_within_file = tf.reduce_all(offsets + sizes <= file_size) & (total_bytes <= file_size)
            return is_within_file & (self._expected_bytes > 0) & (total_bytes >= self._expected_bytes)

        return tf.cond(tf.size(offsets) == tf.size(sizes), has_all_strips, lambda: False)

    def decode_pixels(self) -> Tensor:
        """Returns the unscaled samples as float32 `[height, width, bands]`. Any alpha is last, from 0 to 1."""
        strips = tf.strings.substr(self._ifd.data, self._strip_offsets, self._strip_sizes)
        byte_count = tf.cast(self._expected_bytes, tf.int32)
        raw = tf.io.decode_raw(tf.strings.reduce_join(strips, 0), tf.uint8, fixed_length=byte_count)
        raw = tf.reshape(raw, tf.stack([-1, self._sample_bytes]))
        raw = tf.cond(self._ifd.is_little_endian, lambda: raw, lambda: tf.reverse(raw, [1]))

        def decode_as(dtype: tf.DType) -> tuple[Tensor, Tensor]:
            values = tf.reshape(tf.bitcast(tf.reshape(raw, [-1, dtype.size]), dtype), [-1])
            return tf.cast(values, tf.float32), tf.constant(dtype.max if dtype.is_integer else 1, tf.float32)

        branches = [functools.partial(decode_as, dtype) for dtype in _TIFF_DTYPES.values()]
        dtype_index = tf.argmax(tf.cast(self._dtype_mask, tf.int32), output_type=tf.int32)
        values, max_alpha = tf.switch_case(dtype_index, branches)
        values = tf.cond(
            self._is_planar,
            lambda: tf.transpose(tf.reshape(values, tf.gather(self._shape, [2, 0, 1])), [1, 2, 0]),
            lambda: tf.reshape(values, self._shape),
        )

        def normalize_alpha() -> Tensor:
            return tf.concat([values[..., :-1], values[..., -1:] / max_alpha], 2)

        return tf.cond(self._has_alpha, normalize_alpha, lambda: values)
