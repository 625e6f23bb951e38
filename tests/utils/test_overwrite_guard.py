"""A command overwrites only the files that the package wrote."""

import json
import shutil

import pytest
from helpers import write_detection_dataset
from stored_models import extract_format_1_files

import keras_resnet
from keras_resnet import InputError
from keras_resnet.api.report import write_report
from keras_resnet.storage.run_directory import RunDir


@pytest.fixture
def format_1_directory(cached_directory_factory):
    return cached_directory_factory("format_1_files", extract_format_1_files)


@pytest.fixture
def finished_run(format_1_directory, tmp_path):
    return RunDir(shutil.copytree(format_1_directory / "finished", tmp_path / "finished"))


@pytest.mark.parametrize(
    "content",
    [
        {"images": [], "annotations": [], "categories": []},
        [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}],
    ],
    ids=["annotations", "results"],
)
def test_user_coco_file_is_rejected_before_the_model_is_loaded(content, tmp_path):
    path, text = tmp_path / "user.json", json.dumps(content, indent=1) + "\n"
    path.write_text(text)
    with pytest.raises(InputError, match=r"user\.json exists"):
        keras_resnet.evaluate(tmp_path / "missing_model", tmp_path, coco_results=path)
    assert path.read_text() == text


@pytest.mark.slow
def test_coco_results_are_overwritten_only_while_unmodified(format_1_directory, tmp_path):
    detector, path = keras_resnet.load(format_1_directory / "detector.keras"), tmp_path / "results.json"
    data = write_detection_dataset(tmp_path / "boxes", 2)
    for xml_path in data.glob("Annotations/*"):  # the stored detector's classes are "a" and "b"
        xml_path.write_text(xml_path.read_text().replace(">red<", ">a<").replace(">blue<", ">b<"))
    for _ in range(2):
        keras_resnet.evaluate(detector, data, coco_results=path)
    rows = json.loads(path.read_text())
    assert rows
    assert all(list(row) == ["image_id", "category_id", "bbox", "score"] for row in rows)
    path.write_text(json.dumps(rows[:1]))
    with pytest.raises(InputError, match="not replaced"):
        keras_resnet.evaluate(detector, data, coco_results=path)


def test_report_overwrites_a_report_of_any_release(finished_run):
    for title in ("Overwrites the format 1 report", "Overwrites the current report"):
        write_report([finished_run], finished_run.report_file, title)
        assert title in finished_run.report_file.read_text()


def test_report_does_not_overwrite_a_user_page(finished_run, tmp_path):
    path, text = tmp_path / "index.html", "<!doctype html><p>I use keras_resnet</p>"
    path.write_text(text)
    with pytest.raises(InputError, match=r"index\.html exists"):
        write_report([finished_run], path)
    assert path.read_text() == text
