"""The predictions, the score threshold and the report of a trained detector."""

import numpy as np
import pytest
from helpers import encode_with_orientation
from PIL import Image

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.detection.error_analysis import TRUE_POSITIVE

pytestmark = pytest.mark.slow


def predict_scores(model, image_directory, **options):
    return [score for row in kr.predict(model, image_directory, **options) for score in row["scores"]]


def test_boxes_are_in_the_coordinates_of_the_displayed_image(detector_run, detection_directory, tmp_path):
    small_path, large_path = detection_directory / "JPEGImages" / "0.jpg", tmp_path / "large.jpg"
    large_path.write_bytes(encode_with_orientation(Image.open(small_path).resize((480, 320)), 6))

    small_row, large_row = kr.predict(
        detector_run, [small_path, large_path], min_score=0.7, draw=tmp_path / "out"
    )

    assert sorted(small_row["classes"]) == ["blue", "red"]
    assert sorted(large_row["classes"]) == ["blue", "red"]
    np.testing.assert_allclose(np.array(sorted(large_row["boxes"])) / 5, sorted(small_row["boxes"]), atol=3)
    assert Image.open(large_row["picture"]).size == (480, 320)


def test_evaluation_details_use_the_stored_score_threshold(detector_run):
    details = RunDir(detector_run).read_evaluation_details()
    assert details["threshold"] == kr.load(detector_run).score_threshold
    assert details["outcomes"][TRUE_POSITIVE] >= details["metrics"]["examples"]


def test_predict_defaults_to_the_stored_score_threshold(detector_run, detection_directory):
    model, image_directory = kr.load(detector_run), detection_directory / "JPEGImages"
    all_scores = predict_scores(model, image_directory, min_score=0)
    model.score_threshold = float(np.median(all_scores))

    scores = predict_scores(model, image_directory)

    assert scores == [score for score in all_scores if score >= model.score_threshold]
    assert scores != all_scores


def test_report_has_the_detection_sections(detector_run):
    report = (detector_run / "report.html").read_text()
    assert "score threshold was chosen" in report
    assert "Errors by type" in report
    assert "AP50, on" in report
