"""Tests that a model trained on 16-bit or float images stores their value range, and applies it at inference."""

import shutil

import numpy as np
import pytest
from helpers import SMALL_DETECTOR_OVERRIDES, TINY_RECIPE, make_image, write_detection_dataset
from PIL import Image
from server_loader import SERVER_PYTHON, run_in_c_loader

import keras_resnet as kr
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.graph.introspection import preprocessing_of
from keras_resnet.storage.run_directory import RunDir

pytestmark = pytest.mark.slow


def compute_served_scores(saved_model, paths):
    encoded_images = np.array([path.read_bytes() for path in paths], object)
    request = SignatureRequest("serving_default", "image_bytes", encoded_images)
    if SERVER_PYTHON:
        return run_in_c_loader(saved_model, [request], SERVER_PYTHON)[0]["scores"]
    with open_serving_session(saved_model) as session:
        return session(request)["scores"]


@pytest.fixture(scope="module")
def thermal_data(cached_directory_factory):
    """Returns a dataset of float TIFFs in kelvin, whose two classes differ only by a constant offset."""

    def write_dataset(directory):
        for class_name, kelvin in (("cold", 280), ("warm", 300)):
            (directory / class_name).mkdir()
            for index in range(20):
                texture = np.float32(make_image((24, 24), seed=kelvin + index).convert("L")) / 50
                Image.fromarray(kelvin + texture).save(directory / class_name / f"{index}.tif")

    return cached_directory_factory("thermal_data", write_dataset)


@pytest.fixture(scope="module")
def thermal_run(thermal_data, directory_copy_factory):
    def train(run_directory):
        kr.train(thermal_data, run_directory, TINY_RECIPE, epochs=8, precision="float32")

    return directory_copy_factory("thermal_run", train)


@pytest.fixture
def thermal_paths(thermal_data, tmp_path):
    """Returns a cold float TIFF, a cold 16-bit PNG and a warm float TIFF."""
    Image.new("I;16", (24, 24), 282).save(tmp_path / "cold.png")
    return [thermal_data / "cold/0.tif", tmp_path / "cold.png", thermal_data / "warm/0.tif"]


def test_classifier_learns_absolute_intensity(thermal_run):
    assert RunDir(thermal_run).read_metrics()["top1"] == 1


def test_classifier_stores_the_value_range(thermal_run):
    assert preprocessing_of(kr.load(thermal_run)).value_range == pytest.approx((280.5, 304.5), abs=0.5)


def test_ten_crop_evaluation_applies_the_value_range(thermal_run, thermal_data):
    assert kr.evaluate(thermal_run, thermal_data, "ten_crop")["top1"] == 1


def test_classifier_prediction_applies_the_value_range(thermal_run, thermal_paths, tmp_path):
    rows = kr.predict(thermal_run, thermal_paths, explain=tmp_path / "grad_cam")
    assert [row["classes"][0] for row in rows] == ["cold", "cold", "warm"]


def test_classifier_export_applies_the_value_range(thermal_run, thermal_data, thermal_paths, tmp_path):
    expected_scores = [row["scores"] for row in kr.predict(thermal_run, thermal_paths)]
    saved_model = kr.export(thermal_run, tmp_path / "export", data=thermal_data)
    np.testing.assert_allclose(compute_served_scores(saved_model, thermal_paths), expected_scores, atol=1e-4)


@pytest.fixture(scope="module")
def uint16_detection_data(cached_directory_factory):
    def write_dataset(directory):
        write_detection_dataset(directory, image_count=8)
        for path in list(directory.glob("JPEGImages/*")):
            Image.fromarray(np.uint16(Image.open(path).convert("L")) * 16).save(path.with_suffix(".png"))
            path.unlink()

    return cached_directory_factory("uint16_detection_data", write_dataset)


@pytest.fixture(scope="module")
def uint16_detector_run(uint16_detection_data, directory_copy_factory):
    def train(run_directory):
        kr.train(
            uint16_detection_data, run_directory, epochs=1, precision="float32", **SMALL_DETECTOR_OVERRIDES
        )

    return directory_copy_factory("uint16_detector_run", train)


@pytest.fixture
def equivalent_paths(uint16_detector_run, tmp_path):
    """Returns a 16-bit and an 8-bit image, which are equal after scaling by the detector's value range."""
    low, high = kr.load(uint16_detector_run).value_range
    paths = [tmp_path / "uint16.png", tmp_path / "uint8.png"]
    Image.new("I;16", (96, 64), round(0.75 * low + 0.25 * high)).save(paths[0])
    Image.new("L", (96, 64), 64).save(paths[1])
    return paths


def test_detector_evaluation_excludes_its_training_images(
    uint16_detector_run, uint16_detection_data, tmp_path
):
    holdout_count = RunDir(uint16_detector_run).read_metrics()["examples"]
    moved_data = shutil.copytree(uint16_detection_data, tmp_path / "moved")
    assert holdout_count < 8
    assert kr.evaluate(uint16_detector_run, moved_data)["examples"] == holdout_count


def test_detector_prediction_applies_the_value_range(uint16_detector_run, equivalent_paths, tmp_path):
    uint16_row, uint8_row = kr.predict(
        uint16_detector_run, equivalent_paths, min_score=0, draw=tmp_path / "drawn"
    )
    assert uint8_row["scores"] != []
    assert uint16_row["scores"] == uint8_row["scores"]
    np.testing.assert_array_equal(Image.open(uint16_row["picture"]), Image.open(uint8_row["picture"]))


def test_detector_export_applies_the_value_range(uint16_detector_run, equivalent_paths, tmp_path):
    saved_model = kr.export(uint16_detector_run, tmp_path / "export")
    uint16_scores, uint8_scores = compute_served_scores(saved_model, equivalent_paths)
    np.testing.assert_array_equal(uint16_scores, uint8_scores)
