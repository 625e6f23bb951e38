"""Tests for decoding, orienting and resizing images in the training pipeline."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import decode_with_pillow, encode_image, encode_with_orientation, make_image
from image_samples import (
    ASSET_DIRECTORY,
    ENCODED_IMAGE_SPEC,
    FORMAT_SAMPLES,
    RGB_IMAGE,
    compute_max_error,
    compute_mean_error,
    decode_for_training,
)
from PIL import Image, ImageOps

from keras_resnet import Preprocessing
from keras_resnet.image import pillow_io
from keras_resnet.image.decode import EncodedImage, ensure_decodable

XMP_ORIENTATION = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


@tf.function(input_signature=[ENCODED_IMAGE_SPEC], autograph=False)
def decode_crops(data):
    image = EncodedImage(ensure_decodable(data, (0, 2**16 - 1)))
    return {
        "center_crop": image.crop_center(Preprocessing(resize=72, crop=64, interpolation="bicubic")),
        "resized_crop": image.crop_and_resize(tf.constant([16, 40]), tf.constant([96, 112]), 48),
        "size": image.size,
    }


def move_exif_chunk_last(png):
    """Returns `png` with its eXIf chunk directly before IEND, and so after the pixel data."""
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


@pytest.mark.parametrize("sample", FORMAT_SAMPLES.values(), ids=FORMAT_SAMPLES)
def test_crops_match_pillow(sample):
    outputs = decode_crops(sample.data)
    image = sample.expected.convert("RGB")
    expected_center_crop = image.resize((108, 72), Image.BICUBIC).crop((22, 4, 86, 68))
    expected_resized_crop = image.crop((40, 16, 152, 112)).resize((48, 48), Image.BILINEAR)
    assert tuple(outputs["size"]) == (128, 192)
    assert compute_mean_error(outputs["center_crop"], expected_center_crop) < 2
    assert compute_mean_error(outputs["resized_crop"], expected_resized_crop) < 2.5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_matches_pillow_at_random_sizes(interpolation):
    rng = np.random.default_rng(0)
    resize = tf.function(lambda data, size: EncodedImage(data).resize(size, interpolation), autograph=False)
    for _ in range(20):
        image = Image.fromarray(rng.integers(60, 200, (*rng.integers(1, 90, 2), 3), np.uint8))
        size = rng.integers(1, 90, 2).astype(np.int32)
        expected = image.resize(size[::-1].tolist(), getattr(Image, interpolation.upper()))
        assert compute_max_error(resize(tf.constant(encode_image(image, "PNG")), size), expected) <= 2


@pytest.mark.slow
def test_real_exif_orientations_match_pillow(archive_extractor):
    paths = list(archive_extractor("exif").glob("*.jpg"))
    assert paths
    for path in paths:
        oriented_image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        expected = decode_crops(encode_image(oriented_image, "PNG"))["center_crop"]
        assert compute_mean_error(decode_crops(path.read_bytes())["center_crop"], expected) < 2, path


def test_corrupt_exif_is_ignored():
    data, rng = bytearray(encode_with_orientation(RGB_IMAGE, 1)), np.random.default_rng(0)
    start = data.index(b"Exif\0\0") + 6
    for _ in range(50):
        data[start + 4 : start + 26] = rng.integers(0, 256, 22, np.uint8).tobytes()
        assert tuple(decode_crops(bytes(data))["size"]) == (128, 192)


@pytest.mark.parametrize(
    "data",
    [
        encode_image(RGB_IMAGE, quality=95, xmp=XMP_ORIENTATION),
        encode_image(RGB_IMAGE, "WEBP", lossless=True, xmp=XMP_ORIENTATION),
        encode_image(RGB_IMAGE, "TIFF", tiffinfo={700: XMP_ORIENTATION}),
        move_exif_chunk_last(encode_with_orientation(RGB_IMAGE, 6, "PNG")),
    ],
    ids=["jpeg_xmp", "webp_xmp", "tiff_xmp", "png_trailing_exif"],
)
def test_all_readers_use_only_the_exif_orientation(data, tmp_path):
    (tmp_path / "image").write_bytes(data)
    size, _ = pillow_io.read_size_and_orientation(str(tmp_path / "image"))
    assert size == (128, 192)
    assert tuple(decode_crops(data)["size"]) == (128, 192)
    assert compute_mean_error(decode_with_pillow(data), RGB_IMAGE) < 2


@pytest.mark.parametrize("filename", ["rotated.heic", "ten-bit.heic"])
def test_heic_is_decoded(filename):
    pixels = decode_for_training((ASSET_DIRECTORY / filename).read_bytes())
    assert compute_mean_error(pixels, make_image()) < 4


@pytest.mark.slow
def test_200_megapixel_jpeg_is_decoded(tmp_path):
    path = tmp_path / "image.jpg"
    Image.new("L", (16_320, 12_240), 90).save(path)
    assert pillow_io.inspect_image_file(str(path)).problem == ""
    assert np.unique(decode_crops(path.read_bytes())["center_crop"]).tolist() == [90]
