"""The HTML report of a run."""

import json
import shutil

import pytest
from helpers import TINY_RECIPE, write_classification_dataset
from html_page import HtmlPage

import keras_resnet
from keras_resnet.api.report import write_report
from keras_resnet.storage.run_directory import RunDir

CLASS_NAMES = ("<script>", "$x$ & {{y}}", "猫")
RUN_NAME = "<b>"


@pytest.fixture(scope="module")
def report_page(tmp_path_factory):
    """The report of a run whose name, class names and file names contain markup."""
    directory = tmp_path_factory.mktemp("report")
    data = write_classification_dataset(directory / "data", class_names=CLASS_NAMES)
    shutil.copy(data / "val" / "猫" / "000.jpg", data / "val" / "<script>" / '"><img src=x>.jpg')
    keras_resnet.train(data, directory / RUN_NAME, TINY_RECIPE, epochs=5)
    return HtmlPage(directory / RUN_NAME / "report.html")


@pytest.mark.slow
def test_report_escapes_markup_in_names(report_page):
    assert {*CLASS_NAMES, RUN_NAME} <= set(report_page.texts)
    assert "script" not in report_page.tags


@pytest.mark.slow
def test_report_is_self_contained(report_page):
    assert report_page.tags.count("svg") == 5
    assert report_page.urls
    assert all(url.startswith("data:") for url in report_page.urls)


def test_report_of_1000_classes_is_under_400_kb(classifier_run, tmp_path):
    run = RunDir(shutil.copytree(classifier_run, tmp_path / "run"))
    names = [f"class {index}" for index in range(1000)]
    details = json.loads(run.evaluation_file.read_text()) | {"classes": names}
    details["confusion"] = [
        [label, (label + offset) % 1000, 40 - 10 * offset] for label in range(1000) for offset in range(3)
    ]
    details["per_class"] = [{"class": name, "examples": 90, "top1": 0.4, "precision": 0.4} for name in names]
    run.evaluation_file.write_text(json.dumps(details))
    path = tmp_path / "page.html"
    write_report([run], path)
    assert "class 999" in HtmlPage(path).texts
    assert path.stat().st_size < 400_000
