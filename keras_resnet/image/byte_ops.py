"""Reads bytes and integers from a scalar string tensor with core ops. Reading past the end is not an error."""

import tensorflow as tf

from keras_resnet.utils.types import Tensor


def slice_string(data: Tensor, start: Tensor, length: Tensor) -> Tensor:
    """Returns up to `length` bytes of `data` from offset `start`. A `length` of -1 reads to the end."""
    return tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), length)


def slice_bytes(data: Tensor, start: Tensor, length: int) -> Tensor:
    """Returns the byte values from offset `start` as int64 `[length]`, zero-padded past the end of `data`."""
    values = tf.io.decode_raw(slice_string(data, start, length), tf.uint8, fixed_length=length)
    return tf.cast(tf.reshape(values, [length]), tf.int64)


def decode_little_endian(byte_values: Tensor) -> Tensor:
    """Returns the unsigned integers whose bytes are on the last axis of `byte_values`, lowest byte first."""
    return tf.reduce_sum(byte_values * [256**index for index in range(byte_values.shape[-1])], axis=-1)


def split_string(data: Tensor, separator: Tensor, max_splits: int = -1) -> Tensor:
    """Returns the parts of `data` as a string vector, like `bytes.split`."""
    return tf.raw_ops.StringSplitV2(input=[data], sep=separator, maxsplit=max_splits).values


def contains_substring(data: Tensor, substring: Tensor) -> Tensor:
    """Returns whether `substring` occurs in `data`."""
    return tf.size(split_string(data, substring, 1)) > 1
