"""Weight rounding for ONNX files, and the ONNX Runtime example in docs/other-runtimes.md."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from helpers import encode_with_orientation, make_image
from PIL import Image
from runtime_helpers import predict_probabilities, read_onnx_example_code

from keras_resnet.exporting.runtimes.onnx import round_to_7_bits


@pytest.mark.parametrize(("shape", "summed_axes"), [((8, 4, 3, 3), (2, 3)), ((8, 64, 1, 1), (1, 2, 3))])
def test_7_bit_rounding_errors_cancel(shape, summed_axes):
    kernel = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    errors = (round_to_7_bits(kernel) - kernel) * 64 / np.abs(kernel).max((1, 2, 3), keepdims=True)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(summed_axes)).max() <= 0.501


def encode_example_png(image_kind):
    rgb_8_bit = np.array(make_image((60, 41)))
    alpha = np.array(make_image((60, 41), seed=1, noise=250))[..., :1]
    rgb_16_bit = rgb_8_bit.astype(np.uint16) * 9 + 2000
    rgb_16_bit[0, 0] = 60_000  # a hot pixel
    if image_kind == "rotated 16-bit":
        return encode_with_orientation(Image.fromarray(rgb_16_bit[..., 0]), 6, "PNG")
    arrays = {
        "crop-sized": np.array(make_image((16, 16))),
        "transparent": np.dstack([rgb_8_bit, alpha]),
        "16-bit RGB": rgb_16_bit,
        "transparent 16-bit": np.dstack([rgb_16_bit, alpha.astype(np.uint16) * 257]),
    }
    return imagecodecs.png_encode(arrays[image_kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    "image_kind", ["crop-sized", "transparent", "16-bit RGB", "transparent 16-bit", "rotated 16-bit"]
)
def test_documented_example_matches_predict(image_kind, model_file_factory, tmp_path, monkeypatch):
    model, path = model_file_factory("onnx", "crop")
    monkeypatch.chdir(tmp_path)
    Path("net.onnx").symlink_to(path)
    Path("image.png").write_bytes(encode_example_png(image_kind))
    namespace = {}
    exec(read_onnx_example_code().replace("photo.jpg", "image.png"), namespace)
    expected = predict_probabilities(model, "image.png")
    np.testing.assert_allclose(namespace["probabilities"], expected, atol=5e-4)
