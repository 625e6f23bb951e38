"""`predict` and `embed` on images whose band count is neither 1 nor 3."""

import numpy as np
import pytest
import tifffile
from helpers import encode_image, make_image
from multi_band_models import BAND_RANGES, build_band_model, make_band_image, write_band_tiff
from PIL import Image
from prediction_helpers import build_classifier

import keras_resnet as kr


@pytest.fixture(scope="module")
def predictor():
    return kr.Predictor(build_band_model("classification"))


@pytest.fixture(scope="module")
def rgb_predictor():
    return kr.Predictor(build_classifier())


def test_each_band_is_scaled_by_its_own_range(predictor):
    values = make_band_image(20, 20)
    lows, highs = np.transpose(BAND_RANGES)
    pixels = np.floor(255 * (values - lows) / (highs - lows) + 0.5).clip(0, 255)
    expected = build_band_model("classification")(np.float32(pixels[None, 2:18, 2:18]))[0]
    (row,) = predictor(values)
    np.testing.assert_allclose(row["scores"], np.array(expected)[row["indices"]], atol=1e-4)


def test_file_bytes_and_arrays_have_the_same_embedding(predictor, tmp_path):
    values = make_band_image()
    path = write_band_tiff(tmp_path / "scene.tif", values)
    changed_values = values.copy()
    changed_values[..., -1] = 0
    *vectors, changed_vector = predictor.embed(
        [path, path.read_bytes(), values, np.float32(values), changed_values]
    )
    np.testing.assert_allclose(vectors, [vectors[0]] * 4, atol=1e-6)
    assert np.abs(changed_vector - vectors[0]).max() > 1e-3


def test_other_band_counts_are_reported_with_both_counts(predictor, tmp_path):
    path = write_band_tiff(tmp_path / "five.tif", make_band_image()[..., :5])
    rows = predictor([path, encode_image(make_image()), make_image(), make_band_image()])
    assert rows[0] == {"file": str(path), "error": "an image of 5 bands, but the model takes 13 bands"}
    assert rows[1]["error"] == "an image of 1 or 3 bands, but the model takes 13 bands"
    assert "but the model takes 13 bands" in rows[2]["error"]
    assert "scores" in rows[3]
    with pytest.raises(kr.InputError, match=r"13 channels. Got uint16 \(30, 44, 4\)"):
        predictor(make_band_image()[..., :4])
    with pytest.raises(kr.InputError, match=r"five.tif cannot be used: an image of 5 bands"):
        predictor.embed(path)


@pytest.mark.slow
def test_rgb_model_never_drops_a_fourth_band_silently(rgb_predictor, tmp_path, capsys):
    values = np.random.default_rng(0).integers(0, 256, (20, 20, 4), np.uint8)
    tifffile.imwrite(tmp_path / "infrared.tif", values, photometric="rgb", extrasamples=["unspecified"])
    tifffile.imwrite(tmp_path / "tagged.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    infrared_row, tagged_row = rgb_predictor(tmp_path)
    assert infrared_row["error"] == "an image of 4 bands, but the model takes 1 or 3 bands"
    assert "tagged.tif is tagged as alpha" in capsys.readouterr().err
    assert tagged_row["scores"] == pytest.approx(rgb_predictor(values)[0]["scores"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_name", "option", "size"),
    [
        ("classification", "explain", (224, 224)),
        ("detection", "draw", (44, 30)),
        ("segmentation", "draw", (44, 30)),
    ],
)
def test_drawings_are_rgb(task_name, option, size, tmp_path):
    path = write_band_tiff(tmp_path / "scene.tif", make_band_image())
    (row,) = kr.predict(build_band_model(task_name), path, **{option: tmp_path / "drawings"})
    with Image.open(row["picture"]) as drawing:
        assert (drawing.mode, drawing.size) == ("RGB", size)
