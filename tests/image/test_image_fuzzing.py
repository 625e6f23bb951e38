"""Fuzz tests of the image readers. KERAS_RESNET_FUZZ_ROUNDS sets the number of mutations of each seed file."""

import os

import numpy as np
import pytest
import tensorflow as tf
from helpers import encode_image, encode_with_orientation, make_image
from image_samples import (
    ASSET_DIRECTORY,
    BIT_DEPTH_SAMPLES,
    TRANSPARENT_SAMPLES,
    decode_for_export,
    inspect_as_file,
)

from keras_resnet.image import header, pillow_io
from keras_resnet.image.graph_decode import get_rejection_reason

ROUND_COUNT = int(os.environ.get("KERAS_RESNET_FUZZ_ROUNDS", "10"))
MAX_IMAGE_PIXELS = 10**6  # bounds the decoding time of a file with a mutated size
# A graph cannot catch the errors of these built-in ops.
DECODER_OPS = ("DecodeImage", "DecodeJpeg", "ExtractJpegShape")
IMAGE = make_image((48, 32))
SEED_FILES = [
    *(sample.data for sample in BIT_DEPTH_SAMPLES.values()),
    *TRANSPARENT_SAMPLES.values(),
    *(encode_with_orientation(IMAGE, 6, name) for name in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")),
    *(encode_image(IMAGE, name) for name in ("BMP", "PPM", "GIF")),
    encode_image(IMAGE, progressive=True),
    *((ASSET_DIRECTORY / name).read_bytes() for name in ("ten-bit.heic", "rotated.heic")),
]


def generate_mutated_files():
    """Yields the seed files with 1 to 3 overwritten spans, mostly in the header. 10% are also truncated."""
    rng = np.random.default_rng(0)
    for seed_file in SEED_FILES * ROUND_COUNT:
        data = bytearray(seed_file)
        for _ in range(rng.integers(1, 4)):
            offset = rng.integers(min(len(data), rng.choice([32, 300, len(data)])))
            replacements = [rng.bytes(1), rng.bytes(4), b"\0", b"\xff" * 4, bytes([rng.integers(9)])]
            replacement = replacements[rng.integers(len(replacements))]
            data[offset : offset + len(replacement)] = replacement
        yield bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.filterwarnings("ignore")
def test_inspection_returns_either_a_problem_or_a_size(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_io, "MAX_IMAGE_PIXELS", MAX_IMAGE_PIXELS)
    decoded_count = 0
    for data in generate_mutated_files():
        info = inspect_as_file(data, tmp_path / "image.jpg")
        has_size = info.height > 0 and info.width > 0
        assert bool(info.problem) != has_size, data
        if not info.problem and pillow_io.transcode_bytes(data, None):
            decoded_count += 1
    assert 0 < decoded_count < len(SEED_FILES) * ROUND_COUNT


@pytest.mark.slow
def test_export_decoder_fails_only_in_builtin_ops(monkeypatch, empty_trace_cache):
    monkeypatch.setattr(header, "MAX_IMAGE_PIXELS", MAX_IMAGE_PIXELS)
    decoded_count = 0
    for data in generate_mutated_files():
        try:
            if get_rejection_reason(data) == "":
                assert decode_for_export(data).shape[2] == 3
                decoded_count += 1
        except tf.errors.OpError as error:
            assert any(op_name in error.message for op_name in DECODER_OPS), data
    assert decoded_count > 0
