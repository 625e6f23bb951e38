"""The metrics, the predictions and the report of a trained segmenter."""

import numpy as np
import pytest
from sklearn import metrics
from task_helpers import read_pixels

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir

pytestmark = pytest.mark.slow
IGNORED_LABEL = 255


@pytest.fixture(scope="module")
def prediction_rows(segmenter_run, segmentation_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("predictions")
    options = {"masks": output_directory / "masks", "draw": output_directory / "overlays"}
    return kr.predict(segmenter_run, segmentation_directory / "val" / "images", **options)


@pytest.fixture(scope="module")
def evaluation(segmenter_run, segmentation_directory):
    """The overall metrics and the per-class rows."""
    results = kr.evaluate(segmenter_run, segmentation_directory, per_class=True)
    class_rows = results.pop("per_class")
    return results, class_rows


def test_metrics_match_scikit_learn(prediction_rows, evaluation, segmentation_directory):
    mask_paths = sorted((segmentation_directory / "val" / "masks").iterdir())
    labels = np.concatenate([read_pixels(path).ravel() for path in mask_paths])
    predictions = np.concatenate([read_pixels(row["mask"]).ravel() for row in prediction_rows])
    is_scored = labels != IGNORED_LABEL
    labels, predictions = labels[is_scored], predictions[is_scored]
    results, class_rows = evaluation

    assert results == pytest.approx(
        {
            "miou": metrics.jaccard_score(labels, predictions, average="macro"),
            "dice": metrics.f1_score(labels, predictions, average="macro"),
            "pixel_accuracy": metrics.accuracy_score(labels, predictions),
            "examples": 4,
        }
    )
    expected_ious = metrics.jaccard_score(labels, predictions, average=None)
    assert [row["iou"] for row in class_rows] == pytest.approx(expected_ious)


def test_evaluate_reproduces_the_recorded_metrics(evaluation, segmenter_run):
    results, _ = evaluation
    assert results == RunDir(segmenter_run).read_metrics()


def test_segmenter_learns_the_dataset(segmenter_run):
    assert RunDir(segmenter_run).read_metrics()["miou"] > 0.8


def test_prediction_lists_the_largest_class_first(prediction_rows):
    assert prediction_rows[0]["classes"][0] == "field"


def test_overlay_has_the_size_of_the_mask(prediction_rows):
    row = prediction_rows[0]
    assert read_pixels(row["picture"]).shape[:2] == read_pixels(row["mask"]).shape


def test_report_shows_each_validation_prediction(segmenter_run):
    assert (segmenter_run / "report.html").read_text().count('alt="The prediction"') == 4


def test_report_escapes_class_names(segmenter_run):
    report = (segmenter_run / "report.html").read_text()
    assert "<b>pond" not in report
    assert "&lt;b&gt;pond" in report
