"""Decodes 16-bit PNG, uncompressed TIFF and transparent GIF with core ops, since an export has no Pillow."""

import math

import tensorflow as tf

from keras_resnet.config.preprocessing import ValueRange
from keras_resnet.image import graph_png, header, intensity
from keras_resnet.image.byte_ops import slice_bytes, slice_string, split_string
from keras_resnet.image.decode import apply_orientation, round_to_uint8, trace_once
from keras_resnet.image.graph_ifd import is_tiff
from keras_resnet.image.graph_tiff import TiffStripReader
from keras_resnet.image.pillow_io import BACKGROUND_GRAY
from keras_resnet.utils.types import Tensor

_GIF_HEADER_BYTES = 13
_GIF_CONTROL_MARKER = b"\x21\xf9\x04"
_GIF_PALETTE_BYTES = [6 << size_code for size_code in range(8)]


def is_valid_intensity(values: Tensor) -> Tensor:
    """Computes `intensity.is_valid_intensity` with core ops."""
    is_no_data = (values == intensity.NO_DATA_VALUES[0]) | (values == intensity.NO_DATA_VALUES[1])
    return (tf.abs(values) < intensity.MAX_VALID_INTENSITY) & ~is_no_data


def _compute_intensity_range(image: Tensor) -> Tensor:
    """Computes `intensity.compute_intensity_range` with core ops."""
    strides = tf.shape(image) // intensity.INTENSITY_SAMPLE_SIZE + 1
    sample = tf.reshape(image[:: strides[0], :: strides[1]], [-1])
    sample = tf.gather(sample, tf.where(is_valid_intensity(sample))[:, 0])
    tail_count = tf.minimum(tf.size(sample), 1 + tf.size(sample) // round(1 / intensity.HOT_PIXEL_FRACTION))
    high = tf.reduce_min(tf.math.top_k(sample, tail_count).values)
    low = -tf.reduce_min(tf.math.top_k(-sample, tail_count).values)
    spread = high - low
    is_blank = (tail_count == 0) | (spread <= 0)
    is_inlier = is_blank | ((image >= low - spread) & (image <= high + spread))
    is_inlier &= is_valid_intensity(image)
    min_value = tf.reduce_min(tf.where(is_inlier, image, math.inf))
    max_value = tf.reduce_max(tf.where(is_inlier, image, -math.inf))
    return tf.where(min_value <= max_value, tf.stack([min_value, max_value]), 0.0)


def _rescale_intensity(image: Tensor, value_range: Tensor) -> Tensor:
    """Computes `intensity.rescale_intensity` with core ops."""
    low, high = value_range[0], value_range[1]
    low = tf.where(low == high, tf.minimum(low, 0.0), low)
    scaled = (image - low) * tf.math.divide_no_nan(255.0, high - low)
    return round_to_uint8(tf.where(is_valid_intensity(image), scaled, 0.0))


def _replace_bytes(data: Tensor, start: Tensor, content: bytes) -> Tensor:
    suffix = slice_string(data, start + len(content), -1)
    return tf.strings.join([slice_string(data, 0, start), content, suffix])


def _remove_gif_transparency(data: Tensor) -> Tensor:
    """Sets the first frame's transparent palette entry to the background gray, since the decoder has no alpha."""
    flags = tf.cast(slice_bytes(data, 10, 1)[0], tf.int32)
    palette_end = _GIF_HEADER_BYTES + tf.where(flags >= 128, tf.gather(_GIF_PALETTE_BYTES, flags % 8), 0)
    before_control = split_string(slice_string(data, palette_end, -1), _GIF_CONTROL_MARKER, 1)[0]
    control_offset = palette_end + tf.strings.length(before_control)
    # The graphic control block has 8 bytes, and the image descriptor that follows it has 10.
    fields = tf.cast(slice_bytes(data, control_offset, 18), tf.int32)
    has_local_palette = (fields[8] == ord(",")) & (fields[17] >= 128)
    color_offset = tf.where(has_local_palette, control_offset + 18, _GIF_HEADER_BYTES) + 3 * fields[6]
    is_transparent = (fields[3] % 2 == 1) & (has_local_palette | (color_offset < palette_end))

    def make_opaque() -> Tensor:
        recolored = _replace_bytes(data, color_offset, bytes([BACKGROUND_GRAY] * 3))
        return _replace_bytes(recolored, control_offset + 3, b"\0")

    return tf.cond(is_transparent, make_opaque, lambda: data)


def _decode_16_bit_png(data: Tensor) -> Tensor:
    def decode(channel_count: int) -> Tensor:
        image = tf.io.decode_image(data, channel_count, tf.uint16, expand_animations=False)
        return tf.cast(image, tf.float32)

    has_alpha = header.has_png_transparency(data)
    return tf.cond(has_alpha, lambda: decode(4) / [1, 1, 1, 2**16 - 1], lambda: decode(3))


def _rescale_to_uint8(values: Tensor, is_high_bit_depth: Tensor, value_range: ValueRange | None) -> Tensor:
    """Rescales float32 `[height, width, bands]`: gray or RGB, and optionally an alpha from 0 to 1."""
    values = tf.ensure_shape(values, [None, None, None])
    has_alpha = tf.shape(values)[2] % 2 == 0
    alpha = values[..., -1:]
    colors = tf.cond(has_alpha, lambda: tf.where(alpha > 0, values[..., :-1], math.nan), lambda: values)
    color_range = tf.where(is_high_bit_depth, value_range or _compute_intensity_range(colors), [0.0, 255.0])
    x = _rescale_intensity(colors, color_range)
    return tf.cond(has_alpha, lambda: tf.concat([x, _rescale_intensity(alpha, [0.0, 1.0])], 2), lambda: x)


@trace_once
def get_rejection_reason(data: Tensor) -> Tensor:
    """Returns the reason why an export must not decode `data`, a scalar string, or an empty string."""
    error = tf.cond(
        is_tiff(data),
        lambda: TiffStripReader(data).get_rejection_reason(),
        lambda: header.get_header_error(data),
    )

    def get_png_error() -> Tensor:
        return tf.where(graph_png.is_valid_png(data), "", header.CORRUPT_FILE_ERROR)

    is_png = header.detect_image_format(data) == header.FORMAT_PNG
    return tf.cond((error == "") & is_png, get_png_error, lambda: error)


@trace_once
def transcode_in_graph(data: Tensor, value_range: ValueRange | None) -> Tensor:
    """Computes `decode.ensure_decodable` with core ops, for an image that has no rejection reason."""
    image_format = header.detect_image_format(data)
    is_tiff_file = is_tiff(data)

    def decode_tiff() -> tuple[Tensor, Tensor, Tensor]:
        reader = TiffStripReader(data)
        return reader.decode_pixels(), reader.get_orientation(), reader.is_high_bit_depth

    def decode_png() -> tuple[Tensor, Tensor, Tensor]:
        return _decode_16_bit_png(data), header.parse_orientation(data, image_format), tf.constant(True)

    def convert_to_8_bit_png() -> Tensor:
        values, orientation, is_high_bit_depth = tf.cond(is_tiff_file, decode_tiff, decode_png)
        image = _rescale_to_uint8(values, is_high_bit_depth, value_range)
        return tf.io.encode_png(apply_orientation(image, orientation), compression=0)

    def patch_if_gif() -> Tensor:
        is_gif = image_format == header.FORMAT_GIF
        return tf.cond(is_gif, lambda: _remove_gif_transparency(data), lambda: data)

    needs_conversion = is_tiff_file | header.is_16_bit_png(data, image_format)
    return tf.cond(needs_conversion, convert_to_8_bit_png, patch_if_gif)
