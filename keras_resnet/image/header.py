"""Parses the format, size and orientation of an encoded image with core ops, so that exports can too.

In every function, `data` is a scalar string tensor and `image_format` is the result of `detect_image_format`.
"""

import tensorflow as tf

from keras_resnet.image import byte_ops, tiff
from keras_resnet.image.byte_ops import decode_little_endian, slice_bytes, slice_string, split_string
from keras_resnet.image.graph_ifd import ImageFileDirectory
from keras_resnet.image.pillow_io import MAX_IMAGE_PIXELS, STANDARD_HUFFMAN_TABLE, TOO_LARGE_MESSAGE, ZERO_RUN
from keras_resnet.utils.types import Tensor

FORMAT_JPEG, FORMAT_PNG, FORMAT_GIF, FORMAT_WEBP, FORMAT_OTHER = range(5)
TRUNCATED_FILE_ERROR = "refused: the file is truncated"
CORRUPT_FILE_ERROR = "refused: the file is damaged"
PIXEL_LIMIT_ERROR = f"refused: {TOO_LARGE_MESSAGE}"
_JPEG_START, _JPEG_SCAN_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_PNG_BIT_DEPTH_OFFSET, _PNG_COLOR_TYPE_OFFSET = 24, 25
_EXIF_MARKERS = [tiff.EXIF_PREFIX, b"eXIf", tiff.EXIF_PREFIX, b"EXIF", tiff.EXIF_PREFIX]  # indexed by format


def detect_image_format(data: Tensor) -> Tensor:
    """Returns the `FORMAT_*` constant that matches the file's signature, as an int32 scalar."""
    signatures = tf.strings.substr(tf.strings.substr(data, 0, 12) + "." * 12, [0, 0, 0, 8], [3, 4, 4, 4])
    matches = tf.equal(signatures, [_JPEG_START, b"\x89PNG", b"GIF8", b"WEBP"])
    return tf.reduce_min(tf.where(matches, [FORMAT_JPEG, FORMAT_PNG, FORMAT_GIF, FORMAT_WEBP], FORMAT_OTHER))


def parse_stored_size(data: Tensor, image_format: Tensor) -> Tensor:
    """Returns the int64 `(height, width)` before the orientation is applied."""

    def parse_jpeg_size() -> Tensor:
        return tf.image.extract_jpeg_shape(data, tf.int64)[:2]

    def parse_other_size() -> Tensor:
        head = slice_bytes(data, 0, 30)
        png = decode_little_endian(tf.reverse(tf.reshape(head[16:24], [2, 4]), [1]))
        gif = decode_little_endian(tf.reshape(head[6:10], [2, 2]))
        extended = decode_little_endian(tf.reshape(head[24:30], [2, 3])) + 1
        lossy = decode_little_endian(tf.reshape(head[26:30], [2, 2])) % 2**14
        lossless = decode_little_endian(head[21:25]) // [1, 2**14] % 2**14 + 1
        webp = tf.where(head[15] == ord("X"), extended, tf.where(head[15] == ord("L"), lossless, lossy))
        size = tf.where(image_format == FORMAT_PNG, png, tf.where(image_format == FORMAT_GIF, gif, webp))
        return size[::-1]  # these formats store the width first

    return tf.ensure_shape(tf.cond(image_format == FORMAT_JPEG, parse_jpeg_size, parse_other_size), [2])


def parse_orientation(data: Tensor, image_format: Tensor) -> Tensor:
    """Returns the EXIF orientation as an int32 scalar, from 1 (upright) to 8."""
    search_length = tf.where(image_format == FORMAT_JPEG, tiff.MAX_EXIF_BYTES, tf.int32.max)
    parts = split_string(tf.strings.substr(data, 0, search_length), tf.gather(_EXIF_MARKERS, image_format), 1)

    def parse_exif() -> Tensor:
        # In WebP, the chunk's length follows its name. In any format, the block may repeat the prefix.
        exif = slice_string(parts[1], tf.where(image_format == FORMAT_WEBP, 4, 0), tiff.MAX_EXIF_BYTES)
        prefix_length = len(tiff.EXIF_PREFIX)
        start = tf.where(slice_string(exif, 0, prefix_length) == tiff.EXIF_PREFIX, prefix_length, 0)
        return ImageFileDirectory(slice_string(exif, start, -1)).read_exif_orientation()

    return tf.cond(tf.size(parts) > 1, parse_exif, lambda: 1)


def is_16_bit_png(data: Tensor, image_format: Tensor) -> Tensor:
    """Returns whether `data` is a PNG with 16 bits per sample."""
    return (image_format == FORMAT_PNG) & (slice_string(data, _PNG_BIT_DEPTH_OFFSET, 1) == bytes([16]))


def has_png_transparency(data: Tensor) -> Tensor:
    """Returns whether a PNG has an alpha channel or a tRNS chunk."""
    has_alpha = slice_bytes(data, _PNG_COLOR_TYPE_OFFSET, 1)[0] >= 4
    return has_alpha | byte_ops.contains_substring(split_string(data, b"IDAT", 1)[0], b"tRNS")


def is_animated_webp(data: Tensor, image_format: Tensor) -> Tensor:
    """Returns whether `data` is an animated WebP.

    Before TensorFlow 2.22, and therefore in TF Serving, decoding one corrupts the process's memory.
    """
    head = slice_bytes(data, 0, 21)
    return (image_format == FORMAT_WEBP) & (head[15] == ord("X")) & (head[20] // 2 % 2 == 1)


def is_within_pixel_limit(size: Tensor) -> Tensor:
    """Returns whether an image of `size`, `(height, width)`, has 1 to `MAX_IMAGE_PIXELS` pixels."""
    pixel_count = tf.reduce_prod(tf.cast(size, tf.float64))
    return (pixel_count > 0) & (pixel_count <= MAX_IMAGE_PIXELS)


def _is_zeroed_jpeg(data: Tensor) -> Tensor:
    """Returns whether the last scan has a run of zeros. Elsewhere, zeros are common as padding."""

    def search_last_scan() -> Tensor:
        last_image = split_string(data, _JPEG_START)[-1]
        scan = split_string(split_string(last_image, _JPEG_SCAN_START)[-1], _JPEG_END, 1)[0]
        has_standard_table = byte_ops.contains_substring(last_image, STANDARD_HUFFMAN_TABLE)
        return has_standard_table & byte_ops.contains_substring(scan, ZERO_RUN)

    return tf.cond(byte_ops.contains_substring(data, ZERO_RUN), search_last_scan, lambda: False)


def _is_complete(data: Tensor, image_format: Tensor) -> Tensor:
    """Returns whether the file has its end marker or its declared length. A GIF is not checked."""

    def count_markers(marker: bytes) -> Tensor:
        return tf.size(split_string(data, marker)) - 1

    def is_complete_jpeg() -> Tensor:
        # Phones append data after the end marker, and an embedded thumbnail has its own markers.
        has_end = tf.strings.substr(data, -2, 2) == _JPEG_END
        return tf.cond(has_end, lambda: True, lambda: count_markers(_JPEG_END) >= count_markers(_JPEG_START))

    def is_complete_other() -> Tensor:
        webp_length = decode_little_endian(slice_bytes(data, 4, 4)) + 8
        has_length = webp_length <= tf.cast(tf.strings.length(data), tf.int64)
        has_iend = count_markers(b"IEND") > 0
        return tf.where(image_format == FORMAT_PNG, has_iend, (image_format == FORMAT_GIF) | has_length)

    return tf.cond(image_format == FORMAT_JPEG, is_complete_jpeg, is_complete_other)


def get_header_error(data: Tensor) -> Tensor:
    """Returns the reason why `data` must not be passed to TensorFlow's decoders, or an empty string."""
    image_format = detect_image_format(data)

    def get_content_error() -> Tensor:
        is_zeroed = tf.cond(image_format == FORMAT_JPEG, lambda: _is_zeroed_jpeg(data), lambda: False)
        has_valid_size = is_within_pixel_limit(parse_stored_size(data, image_format))
        return tf.where(has_valid_size, tf.where(is_zeroed, CORRUPT_FILE_ERROR, ""), PIXEL_LIMIT_ERROR)

    is_parsable = _is_complete(data, image_format) & (image_format != FORMAT_OTHER)
    error = tf.cond(is_parsable, get_content_error, lambda: tf.constant(TRUNCATED_FILE_ERROR))
    error = tf.where(is_animated_webp(data, image_format), "refused: an animated WebP", error)
    return tf.where(image_format == FORMAT_OTHER, "refused: not a JPEG, PNG, GIF, WebP or TIFF image", error)
