"""Parses the image file directory (IFD) of a TIFF file or an EXIF block with core ops."""

import tensorflow as tf

from keras_resnet.image import tiff
from keras_resnet.image.byte_ops import decode_little_endian, slice_bytes, slice_string
from keras_resnet.utils.types import Tensor


def is_tiff(data: Tensor) -> Tensor:
    """Returns whether `data` starts with a TIFF signature, not counting BigTIFF's."""
    return tf.reduce_any(slice_string(data, 0, 4) == list(tiff.BYTE_ORDER_BY_SIGNATURE))


class ImageFileDirectory:
    """The tags of the first image in `data`, a scalar string tensor. No op fails on malformed data."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self.file_size = tf.cast(tf.strings.length(data), tf.int64)
        self.is_little_endian = slice_string(data, 0, 2) == b"II"
        start = tf.minimum(self._decode_uint(slice_bytes(data, 4, 4)), self.file_size)
        table = slice_bytes(data, tf.cast(start, tf.int32), 2 + tiff.ENTRY_BYTES * tiff.MAX_ENTRY_COUNT)
        entry_count = self._decode_uint(table[:2])
        entries = tf.reshape(table[2:], [tiff.MAX_ENTRY_COUNT, tiff.ENTRY_BYTES])
        indices = tf.range(tiff.MAX_ENTRY_COUNT, dtype=tf.int64)

        self._tags = tf.where(indices < entry_count, self._decode_uint(entries[:, :2]), -1)
        is_long = self._decode_uint(entries[:, 2:4]) == tiff.FIELD_TYPE_LONG
        self._value_widths = tf.where(is_long, tf.constant(4, tf.int64), 2)
        self._value_counts = self._decode_uint(entries[:, 4:8])
        self._value_fields = entries[:, 8:]
        is_inline = self._value_counts * self._value_widths <= 4
        inline_offsets = start + 2 + tiff.ENTRY_BYTES * indices + 8
        self._value_offsets = tf.where(is_inline, inline_offsets, self._decode_uint(self._value_fields))
        self._end_offset = start + 2 + tiff.ENTRY_BYTES * entry_count

    def _decode_uint(self, byte_values: Tensor) -> Tensor:
        ordered = tf.where(self.is_little_endian, byte_values, tf.reverse(byte_values, [-1]))
        return decode_little_endian(ordered)

    def _decode_fields(self, fields: Tensor, widths: Tensor) -> Tensor:
        """Returns the integer of `widths` bytes (2 or 4) at the start of each row of `fields`, `[n, 4]`."""
        return tf.where(widths == 4, self._decode_uint(fields), self._decode_uint(fields[:, :2]))

    def _read_uints(self, offsets: Tensor, widths: Tensor) -> Tensor:
        strings = tf.strings.substr(self.data, tf.minimum(offsets, self.file_size), offsets * 0 + 4)
        fields = tf.reshape(tf.io.decode_raw(strings, tf.uint8, fixed_length=4), [-1, 4])
        return self._decode_fields(tf.cast(fields, tf.int64), widths)

    def _find_tags(self, tags: list[int]) -> tuple[Tensor, Tensor]:
        """Returns the entry index of each tag, and whether the tag is present."""
        matches = self._tags == tf.constant(tags, tf.int64)[:, None]
        return tf.argmax(tf.cast(matches, tf.int32), 1), tf.reduce_any(matches, 1)

    def read_exif_orientation(self) -> Tensor:
        """Computes `tiff.parse_exif_orientation`, which ignores the tag's value count, as an int32 scalar."""
        values = self._decode_fields(self._value_fields, self._value_widths)
        is_valid = (self._tags == tiff.TAG_ORIENTATION) & (values >= 1) & (values <= 8) & is_tiff(self.data)
        return tf.reduce_max(tf.where(is_valid, tf.cast(values, tf.int32), 1))

    def read_first_values(self, defaults: dict[int, int]) -> dict[int, Tensor]:
        """Returns the first value of each tag in `defaults`, or its default if it is missing, as int64 scalars."""
        indices, is_present = self._find_tags(list(defaults))
        offsets, widths = tf.gather(self._value_offsets, indices), tf.gather(self._value_widths, indices)
        default_values = tf.constant(list(defaults.values()), tf.int64)
        values = tf.where(is_present, self._read_uints(offsets, widths), default_values)
        return dict(zip(defaults, tf.unstack(values, len(defaults)), strict=True))

    def has_next_directory(self) -> Tensor:
        """Returns whether the file has another page."""
        offset = tf.cast(tf.minimum(self._end_offset, self.file_size), tf.int32)
        return tf.reduce_any(slice_bytes(self.data, offset, 4) != 0)

    def read_text(self, tag: int) -> Tensor:
        """Returns the text of `tag`, which must be over four bytes long, or an empty string if it is missing."""
        indices, is_present = self._find_tags([tag])
        offset = tf.minimum(self._value_offsets[indices[0]], self.file_size)
        return tf.where(
            is_present[0], tf.strings.substr(self.data, offset, self._value_counts[indices[0]]), ""
        )

    def read_tag_values(self, tag: int) -> Tensor:
        """Returns all values of `tag` as an int64 vector, or `[0]` if it is missing."""
        indices, is_present = self._find_tags([tag])
        index = indices[0]
        width = self._value_widths[index]
        count = tf.minimum(self._value_counts[index], self.file_size // width)
        count = tf.where(is_present[0], tf.maximum(count, 1), 1)
        offsets = self._value_offsets[index] + width * tf.range(count)
        return tf.where(is_present, self._read_uints(offsets, width), 0)
