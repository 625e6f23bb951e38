"""Validates a PNG's chunks and their CRC-32 with core ops, since a graph cannot catch the decoder's error."""

import functools
import zlib

import numpy as np
import tensorflow as tf

from keras_resnet.utils.types import Tensor

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_OVERHEAD_BYTES = 12  # a chunk has a length (4), a type (4), its data, and a CRC of type and data (4)
# Finding the chunks is the only serial step. Later chunks (beyond 100 MB, with common encoders) are not verified.
_MAX_VERIFIED_CHUNKS = 2**14
_BIG_ENDIAN_WEIGHTS = [2**24, 2**16, 2**8, 1]
_CRC_FOLD_LEVELS = 29  # enough for 2 GB, the largest request that a server accepts
_LOOP_STATE_SHAPES = (tf.TensorShape([None]), tf.TensorShape([]))  # a vector of varying length, and a scalar


def is_valid_png(data: Tensor) -> Tensor:
    """Returns whether the chunks run from the signature to IEND, and the critical chunks match their CRCs."""
    offsets, is_well_formed = _find_chunk_offsets(data)
    is_well_formed &= tf.strings.substr(data, 0, len(_PNG_SIGNATURE)) == _PNG_SIGNATURE
    return tf.cond(is_well_formed, lambda: _has_valid_crcs(data, offsets[:-1], offsets[1:]), lambda: False)


def _read_four_bytes(data: Tensor, starts: Tensor) -> Tensor:
    fields = tf.strings.substr(data, starts, tf.fill(tf.shape(starts), 4))
    return tf.cast(tf.io.decode_raw(fields, tf.uint8, fixed_length=4), tf.int32)


def _find_chunk_offsets(data: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each chunk's start followed by the last chunk's end, and whether all lie within the file."""
    file_size = tf.strings.length(data)

    def has_next_chunk(offsets: Tensor, start: Tensor, has_iend: Tensor) -> Tensor:
        return ~has_iend & (start <= file_size - _CHUNK_OVERHEAD_BYTES)

    def read_chunk(offsets: Tensor, start: Tensor, has_iend: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        length_field = tf.io.decode_raw(tf.strings.substr(data, start, 4), tf.uint8, fixed_length=4)
        length = tf.reduce_sum(tf.cast(length_field, tf.int64) * _BIG_ENDIAN_WEIGHTS)
        length = tf.minimum(length, tf.cast(file_size - start, tf.int64))
        end = start + _CHUNK_OVERHEAD_BYTES + tf.cast(length, tf.int32)
        return tf.concat([offsets, [end]], 0), end, tf.strings.substr(data, start + 4, 4) == b"IEND"

    first_offset = tf.constant(len(_PNG_SIGNATURE))
    state = (first_offset[None], first_offset, tf.constant(False))
    state_shapes = (*_LOOP_STATE_SHAPES, tf.TensorShape([]))
    offsets, end, has_iend = tf.while_loop(
        has_next_chunk, read_chunk, state, state_shapes, maximum_iterations=_MAX_VERIFIED_CHUNKS
    )
    return offsets, (end <= file_size) & (has_iend | (tf.size(offsets) > _MAX_VERIFIED_CHUNKS))


def _has_valid_crcs(data: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Returns whether all chunk types are letters and all critical chunks match their CRCs.

    With its type and its CRC inverted, and the CRC in little-endian order, a valid chunk is a multiple of the
    CRC polynomial. So is a concatenation of valid chunks, which lets one division test them all.
    """
    types = _read_four_bytes(data, starts + 4)
    is_letter = (types // 64 == 1) & (types % 32 >= 1) & (types % 32 <= 26)
    # A lowercase first letter marks an ancillary chunk, whose CRC the decoder ignores.
    # That letter may itself be corrupt, so the other three are compared too.
    letter_matches = types[:, None, 1:] == [list(name[1:]) for name in (b"IHDR", b"PLTE", b"IDAT")]
    is_critical = (types[:, 0] < ord("a")) | tf.reduce_any(tf.reduce_all(letter_matches, 2), 1)
    indices = tf.where(is_critical)[:, 0]
    starts, ends, types = (tf.gather(column, indices) for column in (starts, ends, types))
    inverted_bytes = tf.constant([bytes([255 - byte]) for byte in range(256)])
    parts = [
        tf.gather(inverted_bytes, types),
        tf.strings.substr(data, starts + 8, ends - starts - _CHUNK_OVERHEAD_BYTES)[:, None],
        tf.gather(inverted_bytes, _read_four_bytes(data, ends - 4)[:, ::-1]),
    ]
    message = tf.strings.reduce_join(tf.reshape(tf.concat(parts, 1), [-1]), 0)
    return tf.reduce_all(is_letter) & _has_zero_crc_remainder(message)


def _has_zero_crc_remainder(message: Tensor) -> Tensor:
    """Returns whether `message` is a multiple of the CRC-32 polynomial.

    The first half is folded onto the second half until one 32-bit word remains.
    """
    word_count = tf.strings.length(message) // 4 + 1
    words = tf.reshape(tf.io.decode_raw(message, tf.int32, fixed_length=4 * word_count), [-1])
    tables = tf.constant(_build_crc_shift_tables())
    distances = tf.constant(2 ** np.arange(_CRC_FOLD_LEVELS), tf.int32)

    def fold_words(words: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        distance, table = distances[level], tables[level]
        overlap = tf.size(words) - distance
        head, tail = words[:overlap], words[distance:]
        for byte_index in range(4):
            byte = tf.bitwise.bitwise_and(tf.bitwise.right_shift(head, 8 * byte_index), 255)
            tail = tf.bitwise.bitwise_xor(tail, tf.gather(table[byte_index], byte))
        return tf.concat([words[overlap:distance], tail], 0), level - 1

    max_level = tf.reduce_sum(tf.cast(distances < word_count, tf.int32)) - 1
    words, _ = tf.while_loop(lambda _, level: level >= 0, fold_words, (words, max_level), _LOOP_STATE_SHAPES)
    return words[0] == 0


@functools.cache
def _build_crc_shift_tables() -> np.ndarray:
    """Returns int32 `[level, byte_index, byte]`: what that byte of a register becomes after 2**level zero words."""
    mask = 0xFFFFFFFF  # zlib inverts the register on input and on output
    registers = [[byte << 8 * index for byte in range(256)] for index in range(4)]
    tables = [np.array([[zlib.crc32(bytes(4), value ^ mask) ^ mask for value in row] for row in registers])]
    while len(tables) < _CRC_FOLD_LEVELS:
        table = tables[-1]
        tables.append(np.bitwise_xor.reduce([table[index][(table >> 8 * index) & 255] for index in range(4)]))
    return np.array(tables).astype(np.uint32).view(np.int32)
