"""Tests for the inspection of image files, and for their digests."""

import pytest
from helpers import make_image
from image_samples import ASSET_DIRECTORY, FORMAT_SAMPLES, INVALID_SAMPLES, RGB_IMAGE, inspect_as_file
from PIL import ImageOps

from keras_resnet.image import pillow_io


@pytest.mark.parametrize("sample", FORMAT_SAMPLES.values(), ids=FORMAT_SAMPLES)
def test_valid_file_is_accepted_regardless_of_suffix(sample, tmp_path):
    assert inspect_as_file(sample.data, tmp_path / "image.JPG").problem == ""
    size, _ = pillow_io.read_size_and_orientation(str(tmp_path / "image.JPG"))
    assert size == (128, 192)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("sample", INVALID_SAMPLES.values(), ids=INVALID_SAMPLES)
def test_invalid_file_is_reported(sample, tmp_path):
    assert sample.problem in inspect_as_file(sample.data, tmp_path / "image.jpg").problem


@pytest.mark.parametrize(
    ("sample_name", "expected_depth"),
    [
        ("jpeg_orientation_6", "8-bit RGB"),
        ("tiff_orientation_8", "8-bit RGB"),
        ("uint16_png", "16-bit grey"),
        ("gray_alpha_png", "8-bit grey with alpha"),
    ],
)
def test_image_info(sample_name, expected_depth, tmp_path):
    info = inspect_as_file(FORMAT_SAMPLES[sample_name].data, tmp_path / "image.jpg")
    assert (info.problem, info.height, info.width, info.depth) == ("", 128, 192, expected_depth)


@pytest.mark.parametrize(
    ("filename", "expected_depth"), [("rotated.heic", "8-bit RGB"), ("ten-bit.heic", "10-bit RGB")]
)
def test_heic_image_info(filename, expected_depth):
    info = pillow_io.inspect_image_file(str(ASSET_DIRECTORY / filename))
    assert (info.problem, info.height, info.width, info.depth) == ("", 64, 96, expected_depth)


def test_heic_with_non_ascii_item_type_is_reported(tmp_path):
    data = (ASSET_DIRECTORY / "rotated.heic").read_bytes().replace(b"Exif", b"\xe9xif", 1)
    assert "damaged" in inspect_as_file(data, tmp_path / "image.tif").problem


def test_only_colliding_digests_of_different_files_are_recomputed(tmp_path):
    """The digest samples a file's head and tail, which are equal in BMP files with equal borders."""
    borders = [(0, "black"), (1, "black"), (1, "black"), (2, "red"), (2, "red")]
    images = [*(ImageOps.expand(make_image(seed=seed), 32, color) for seed, color in borders), RGB_IMAGE]
    paths = [str(tmp_path / f"{index}.bmp") for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    sampled_digests = [pillow_io.inspect_image_file(path).digest for path in paths]
    assert sampled_digests[0] == sampled_digests[1]
    digests = pillow_io.resolve_digest_collisions(paths, sampled_digests).tolist()
    assert digests[0] != digests[1]
    assert digests[1] == digests[2]
    assert digests[3:] == sampled_digests[3:]
