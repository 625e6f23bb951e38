"""Tests of finding, reading and scaling the bands of a TIFF, and of a dataset's band count."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from keras_resnet import InputError, Preprocessing
from keras_resnet.data.band_counts import resolve_channel_count
from keras_resnet.data.manifest import Manifest
from keras_resnet.image import bands, pillow_io

# By name: whether the bands are the first axis, and the options of `tifffile.imwrite`.
TIFF_LAYOUTS = {
    "interleaved": (False, {"photometric": "minisblack", "planarconfig": "contig"}),
    "tiled": (
        False,
        {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16), "compression": "zlib"},
    ),
    "planar": (True, {"photometric": "minisblack", "planarconfig": "separate"}),
    "imagej": (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "ome": (True, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    "array": (True, {"photometric": "minisblack"}),
    "channels_last_array": (False, {"photometric": "minisblack"}),
}


def make_noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(1, 120, shape).astype(dtype)


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def write_manifest(directory, files):
    paths = [directory / f"{index}.tif" for index in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    return Manifest(list(map(str, paths)), np.zeros(len(paths), int), ["a"]).validate_images(str(directory))


def encode_with_alpha_tag(last_band):
    return encode_tiff(
        np.dstack([make_noise(32, 32, 3), last_band]), photometric="rgb", extrasamples=["unassalpha"]
    )


def draw_soft_disc():
    image = Image.new("L", (32, 32))
    ImageDraw.Draw(image).ellipse((6, 6, 26, 26), 255)
    return np.asarray(image.filter(ImageFilter.BoxBlur(1)))


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
@pytest.mark.parametrize(
    ("band_count", "dtype"), [(2, np.uint8), (4, np.uint8), (13, np.uint16), (200, np.float32)]
)
def test_all_bands_are_read(layout, band_count, dtype):
    is_channels_first, options = TIFF_LAYOUTS[layout]
    values = make_noise(20, 20, band_count, dtype=dtype)
    data = encode_tiff(np.moveaxis(values, 2, 0) if is_channels_first else values, **options)
    info = pillow_io.inspect_image_bytes(data)
    assert (info.problem, info.height, info.width, info.band_count, info.frame_count) == (
        "",
        20,
        20,
        band_count,
        1,
    )
    assert not info.get_band_error(band_count)
    assert f"{band_count} bands, but the model takes 7" in info.get_band_error(7)
    np.testing.assert_array_equal(bands.read_bands(data), values)


def test_three_declared_pages_decode_as_rgb():
    values = make_noise(10, 20, 3)
    data = encode_tiff(np.moveaxis(values, 2, 0), imagej=True, metadata={"axes": "CYX"})
    assert pillow_io.count_frames(data) == 1
    np.testing.assert_array_equal(Image.open(io.BytesIO(pillow_io.transcode_bytes(data, None))), values)


def test_rgb_model_reads_the_first_page_of_an_unnamed_stack():
    pages = make_noise(5, 10, 20)
    data = encode_tiff(pages)
    assert (pillow_io.count_frames(data), pillow_io.inspect_image_bytes(data).get_band_error(3)) == (5, "")
    np.testing.assert_array_equal(
        np.asarray(Image.open(io.BytesIO(pillow_io.transcode_bytes(data, None))))[..., 0], pages[0]
    )


@pytest.mark.parametrize(("axes", "shape", "band_count"), [("ZYX", (6, 8, 8), 3), ("ZCYX", (6, 2, 8, 8), 2)])
def test_dropped_frames_are_reported(axes, shape, band_count, tmp_path, capsys):
    manifest = write_manifest(
        tmp_path, [encode_tiff(make_noise(*shape), imagej=True, metadata={"axes": axes})]
    )
    assert manifest.band_counts.tolist() == [band_count]
    assert "0.tif (6 frames)" in capsys.readouterr().err


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    values = make_noise(6, 9, 5)
    data = encode_tiff(values, **TIFF_LAYOUTS["interleaved"][1], extratags=[(274, "H", 1, orientation)])
    expected = Image.fromarray(values[..., 4])
    expected.getexif()[274] = orientation
    np.testing.assert_array_equal(bands.read_bands(data)[..., 4], ImageOps.exif_transpose(expected))


def test_each_band_is_scaled_by_its_range_and_no_data_is_black():
    values = np.array([[[0, -50], [1000, 50], [200, 32767]]], np.int16)
    data = encode_tiff(values, **TIFF_LAYOUTS["interleaved"][1], extratags=[(42113, "s", 0, "32767")])
    assert bands.decode_bands(data, ((0, 1000), (-50, 50))).tolist() == [[[0, 0], [255, 255], [51, 0]]]


@pytest.mark.parametrize(
    ("last_bands", "expected"),
    [
        ([np.full((32, 32), 255, np.uint8), np.full((32, 32), 128, np.uint8), draw_soft_disc()], 3),
        ([draw_soft_disc()] * 19 + [make_noise(32, 32)], 3),
        ([make_noise(32, 32), make_noise(32, 32, seed=1), np.full((32, 32), 255, np.uint8)], 4),
        ([np.zeros((32, 32), np.uint8)] * 2, 4),
    ],
)
def test_whole_split_decides_whether_alpha_is_data(last_bands, expected, tmp_path):
    manifest = write_manifest(tmp_path, list(map(encode_with_alpha_tag, last_bands)))
    assert set(manifest.band_counts) == {expected}
    assert resolve_channel_count([manifest]) == expected


def test_mixed_band_counts_are_rejected(tmp_path):
    files = [encode_tiff(make_noise(8, 8, count), **TIFF_LAYOUTS["interleaved"][1]) for count in (5, 5, 6, 3)]
    with pytest.raises(
        InputError, match=r"1 with 1 or 3 bands \(.*3\.tif\); 2 with 5 bands .* 1 with 6 bands \(.*2\.tif"
    ):
        resolve_channel_count([write_manifest(tmp_path, files)])


def test_preprocessing_has_a_range_for_each_band():
    assert Preprocessing(value_range=[0, 9]).value_range == (0, 9)
    assert Preprocessing(value_range=[0, 9]).with_channels(2).value_range == ((0, 9), (0, 9))
    assert Preprocessing((0, 0), (1, 1), value_range=[[0, 1], [2, 3]]).value_range == ((0, 1), (2, 3))
    with pytest.raises(InputError, match="2 ranges, for 3 channels"):
        Preprocessing(value_range=[[0, 1], [2, 3]])
