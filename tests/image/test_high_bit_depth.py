"""Tests for decoding 16-bit, signed and float images, in training and in an export."""

import numpy as np
import pytest
from image_samples import (
    BIT_DEPTH_SAMPLES,
    compute_max_error,
    decode_for_export,
    decode_for_training,
    encode_tiff,
    inspect_as_file,
)

from keras_resnet.image.graph_decode import get_rejection_reason

SUPPORTED_NAMES = [name for name, sample in BIT_DEPTH_SAMPLES.items() if sample.is_graph_decodable]
UNSUPPORTED_NAMES = [name for name, sample in BIT_DEPTH_SAMPLES.items() if not sample.is_graph_decodable]


@pytest.mark.parametrize("sample", BIT_DEPTH_SAMPLES.values(), ids=BIT_DEPTH_SAMPLES)
def test_bit_depth_is_reported(sample, tmp_path):
    info = inspect_as_file(sample.data, tmp_path / "image.tif")
    assert (info.problem, info.height, info.width, info.depth) == ("", 32, 48, sample.depth)


@pytest.mark.parametrize("sample", BIT_DEPTH_SAMPLES.values(), ids=BIT_DEPTH_SAMPLES)
def test_training_decoder_rescales_to_uint8(sample):
    assert compute_max_error(decode_for_training(sample.data), sample.expected) == 0


@pytest.mark.parametrize("name", SUPPORTED_NAMES)
def test_export_decoder_rescales_to_uint8(name):
    sample = BIT_DEPTH_SAMPLES[name]
    assert get_rejection_reason(sample.data) == ""
    assert compute_max_error(decode_for_export(sample.data), sample.expected) == 0


@pytest.mark.parametrize("name", UNSUPPORTED_NAMES)
def test_export_decoder_rejects_unsupported_encoding(name):
    assert get_rejection_reason(BIT_DEPTH_SAMPLES[name].data) != ""


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("planar_config", "shape"), [("contig", (8, 8, 13)), ("separate", (13, 8, 8))])
def test_multispectral_tiff_is_rejected_by_rgb_model(dtype, planar_config, shape, tmp_path):
    data = encode_tiff(np.ones(shape, dtype), photometric="minisblack", planarconfig=planar_config)
    assert "13 bands" in inspect_as_file(data, tmp_path / "image.tif").get_band_error(3)
    assert get_rejection_reason(data) != ""
