"""Backward compatibility: the models, runs and exports of every earlier format must still load.

Each archive in tests/stored/ holds the files of one format version, and their outputs in `expected.json`.
An archive is never regenerated, so the paths and keys inside it are fixed.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, SMALL_MODEL_OPTIONS, TINY_RECIPE, read_run_history, require_precision

import keras_resnet as kr
from keras_resnet.cli import main

ARCHIVE_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
FORMAT_ARCHIVES = sorted(path.name for path in ARCHIVE_DIRECTORY.glob("format-?.tar.xz"))
FAST_FAMILIES = ["densenet", "resnet"]
SLOW_FAMILIES = ["highway", "iresnet", "preact", "res2net", "resnet-d-se", "resnext"]
# The runs of a user's model, a multi-label classifier, a regressor and a segmenter, which format 1 lacks.
TASK_RUNS = ["own", "labels", "numbers", "segmenter"]

parametrize_all_formats = pytest.mark.parametrize("archive_name", FORMAT_ARCHIVES)
parametrize_from_format_2 = pytest.mark.parametrize("archive_name", FORMAT_ARCHIVES[1:])


@pytest.fixture
def expected_outputs(archive_name, cached_directory_factory, tmp_path, monkeypatch):
    """Copies the contents of `archive_name` to a new working directory, and returns its `expected.json`."""

    def extract_archive(directory):
        with tarfile.open(ARCHIVE_DIRECTORY / archive_name) as archive:
            archive.extractall(directory, filter="data")

    shutil.copytree(cached_directory_factory(archive_name, extract_archive), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def load_stored_images():
    return np.load("pixels.npy").astype("float32")


@parametrize_all_formats
@pytest.mark.usefixtures("expected_outputs")
def test_archive_contains_stored_families():
    assert sorted(path.stem for path in Path("nets").iterdir()) == sorted(FAST_FAMILIES + SLOW_FAMILIES)


@parametrize_all_formats
@pytest.mark.parametrize(
    "family", [*FAST_FAMILIES, *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW_FAMILIES)]
)
def test_classifier_outputs_are_unchanged(family, expected_outputs):
    path = f"nets/{family}.keras"
    outputs = kr.load(path)(load_stored_images())
    np.testing.assert_allclose(outputs[0], expected_outputs[path], atol=1e-4)


@parametrize_all_formats
def test_detector_scores_are_unchanged(expected_outputs):
    scores = kr.load("detector.keras")(load_stored_images())["scores"]
    np.testing.assert_allclose(scores[0, :3], expected_outputs["detector"], atol=1e-4)


@parametrize_all_formats
@pytest.mark.parametrize("model_path", ["finished", "export"])
def test_classifier_predictions_are_unchanged(model_path, expected_outputs):
    (prediction,) = kr.predict(model_path, "photos/val/red/000.jpg")
    np.testing.assert_allclose(prediction["scores"], expected_outputs["scores"], atol=1e-4)


@parametrize_all_formats
@pytest.mark.usefixtures("expected_outputs")
def test_exported_backbone_matches_run_weights():
    backbone_weights = kr.load("backbone").get_weights()
    run_weights = kr.load("finished").get_weights()[: len(backbone_weights)]
    for actual, expected in zip(backbone_weights, run_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)


@parametrize_all_formats
@pytest.mark.parametrize("runs", [["finished"], ["finished", "paused"]], ids="+".join)
@pytest.mark.usefixtures("expected_outputs")
def test_report_reads_classifier_runs(runs):
    assert main.run_cli(["report", *runs, "--to", "report.html"]) == 0


@parametrize_from_format_2
@pytest.mark.parametrize("run", TASK_RUNS)
def test_task_run_predictions_are_unchanged(run, expected_outputs):
    (prediction,) = kr.predict(run, "road.png")
    for key, expected in expected_outputs["others"][run].items():
        np.testing.assert_allclose(prediction[key], expected, atol=2e-3)


@parametrize_from_format_2
@pytest.mark.parametrize("run", TASK_RUNS)
@pytest.mark.usefixtures("expected_outputs")
def test_report_reads_task_run(run):
    assert main.run_cli(["report", run, "--to", "report.html"]) == 0


@pytest.mark.slow
@parametrize_all_formats
@pytest.mark.usefixtures("expected_outputs")
def test_resumed_run_matches_finished_run(tmp_path):
    stored_history = read_run_history(tmp_path / "paused")
    overrides = {"model_options": SMALL_MODEL_OPTIONS, "epochs": 6, "mean_image": True, "optimizer.ema": 0.5}
    kr.train("photos", "paused", TINY_RECIPE.changed(overrides), precision="float32")
    assert read_run_history(tmp_path / "paused")[:3] == stored_history
    resumed_weights = kr.load("paused").get_weights()
    for actual, expected in zip(resumed_weights, kr.load("finished").get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("archive_name", "model_path"),
    [
        pytest.param("format-2-further-kinds.tar.xz", "detector", marks=pytest.mark.slow),
        pytest.param("format-2-further-kinds.tar.xz", "detector_export", marks=pytest.mark.slow),
        pytest.param("format-2-further-kinds.tar.xz", "detr.keras", marks=pytest.mark.slow),
        pytest.param("format-2-further-kinds.tar.xz", "deeplab.keras", marks=pytest.mark.slow),
        pytest.param("format-2-further-kinds.tar.xz", "segmenter_export", marks=pytest.mark.slow),
        pytest.param("format-2-further-kinds.tar.xz", "int8_export", marks=pytest.mark.slow),
        ("format-2-pooled.tar.xz", "pooled.keras"),
    ],
)
def test_format_2_model_outputs_are_unchanged(model_path, expected_outputs):
    require_precision("int8" if "int8" in model_path else "float32")
    expected = expected_outputs[model_path]
    (prediction,) = kr.predict(model_path, "photo.png", **expected["options"])
    assert prediction["classes"] == expected["classes"]
    values = prediction.get("scores") or prediction["shares"]
    np.testing.assert_allclose(values, expected["figures"], atol=5e-3)
    if "vector" in expected:
        embedding = kr.embed(model_path, "photo.png")["vectors"][0]
        np.testing.assert_allclose(embedding, expected["vector"], atol=5e-3)
