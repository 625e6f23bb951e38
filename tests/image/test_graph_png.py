"""Tests for the in-graph validation of PNG chunks."""

import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from helpers import encode_image, make_image

from keras_resnet.image import graph_png

is_valid_png = tf.function(
    graph_png.is_valid_png, input_signature=[tf.TensorSpec([], tf.string)], autograph=False
)


def encode_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def make_gray_png(image_size, chunk_size, extra_chunks=b""):
    """Returns a square PNG of noise, whose IDAT chunks have at most `chunk_size` bytes of data."""
    rows = np.random.default_rng(image_size).integers(0, 256, (image_size, image_size + 1), np.uint8)
    rows[:, 0] = 0  # the filter type
    stream = zlib.compress(rows.tobytes())
    offsets = range(0, len(stream), chunk_size)
    data_chunks = b"".join(encode_chunk(b"IDAT", stream[offset : offset + chunk_size]) for offset in offsets)
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", image_size, image_size, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + extra_chunks + data_chunks + encode_chunk(b"IEND", b"")


def assert_accepted(data):
    tf.io.decode_png(data)
    assert is_valid_png(data)


@pytest.mark.parametrize("image_size", [1, 2, 3, 7, 30, 65])
@pytest.mark.parametrize("chunk_size", [5, 64, 8192])
def test_any_chunk_size_is_accepted(image_size, chunk_size):
    assert_accepted(make_gray_png(image_size, chunk_size))


@pytest.mark.slow
def test_thousands_of_one_byte_chunks_are_accepted():
    assert_accepted(make_gray_png(130, 1))


@pytest.mark.parametrize("mode", ["RGB", "P", "LA"])
def test_pillow_png_is_accepted(mode):
    assert_accepted(encode_image(make_image((700, 500)).convert(mode), "PNG"))


def test_invalid_crc_of_ancillary_chunk_is_accepted():
    text_chunk = encode_chunk(b"tEXt", b"Comment\0hello")[:-4] + bytes(4)
    assert_accepted(make_gray_png(9, 50, text_chunk))


def test_trailing_data_is_accepted():
    assert_accepted(make_gray_png(9, 50) + b"appended")


@pytest.mark.parametrize("bit_mask", [0x01, 0x20, 0x80, 0xFF])
def test_png_accepted_after_bit_flip_is_decodable(bit_mask):
    data = make_gray_png(8, 30)
    for offset in range(len(data)):
        corrupt_data = data[:offset] + bytes([data[offset] ^ bit_mask]) + data[offset + 1 :]
        if is_valid_png(corrupt_data):
            tf.io.decode_png(corrupt_data)


def test_png_with_deleted_bytes_is_rejected():
    data = make_gray_png(30, 200)
    for offset in range(0, len(data) - 7, 11):
        assert not is_valid_png(data[:offset] + data[offset + 7 :]), offset
