"""Tests that non-finite and extreme metrics give valid charts, reports and JSON files."""

import itertools
import json
import math
import re
import shutil
import sys
from dataclasses import replace

import pytest
from helpers import TINY_RECIPE

import keras_resnet as kr
from keras_resnet.api.report import write_report
from keras_resnet.report.charts import ChartLine, render_chart
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner

EXTREME_VALUES = [math.inf, -math.inf, math.nan, sys.float_info.max, -sys.float_info.max, 5e-324]


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not valid JSON"))


def render_loss_chart(points, from_zero=True):
    return render_chart("Loss", "epoch", [ChartLine("", points, 0)], from_zero)


@pytest.fixture
def run_copy(classifier_run, tmp_path):
    return RunDir(shutil.copytree(classifier_run, tmp_path / "run"))


@pytest.fixture(params=EXTREME_VALUES)
def extreme_history_run(request, run_copy):
    """Returns a run in which every metric of the last epoch has an extreme value."""
    history = run_copy.read_history()
    metric_names = history[-1].keys() - {"epoch", "step", "seconds"}
    history[-1] |= dict.fromkeys(metric_names, request.param)
    run_copy.save_logs({"history": history, "left_out": {}})
    return run_copy


@pytest.fixture
def nan_metrics_run(run_copy):
    """Returns a run whose final top-1 accuracy is NaN, overall and for one class."""
    details = run_copy.read_evaluation_details()
    details["metrics"]["top1"] = details["per_class"][0]["top1"] = math.nan
    run_copy.save_evaluation_details(details)
    run_copy.save_metrics(details["metrics"])
    return run_copy


@pytest.mark.slow
def test_run_with_an_infinite_validation_loss_finishes(image_directory, tmp_path, monkeypatch):
    original_evaluate = ClassificationLearner.evaluate

    def evaluate_with_infinite_loss(*arguments, **options):
        return replace(original_evaluate(*arguments, **options), loss=math.inf)

    monkeypatch.setattr(ClassificationLearner, "evaluate", evaluate_with_infinite_loss)
    kr.train(image_directory, tmp_path, TINY_RECIPE, epochs=1, precision="float32")
    assert RunDir(tmp_path).is_finished()
    assert parse_strict_json((tmp_path / "history.jsonl").read_text())["val_loss"] is None


@pytest.mark.parametrize("from_zero", [True, False])
def test_chart_coordinates_are_finite(from_zero):
    values = [*EXTREME_VALUES, 0.0, 1.0, 1e16, 1e16 + 2]  # the last two are adjacent floats
    for first, second in itertools.product(values, repeat=2):
        svg = render_loss_chart([(1, first), (2, second)], from_zero)
        assert not re.search(r"\b(nan|inf)\b", svg), (first, second)


def test_chart_omits_only_the_non_finite_points():
    assert render_loss_chart([(1, 2.0), (2, math.nan), (3, 1.0)]) == render_loss_chart([(1, 2.0), (3, 1.0)])


def test_extreme_history_is_saved_as_valid_json(extreme_history_run):
    for line in extreme_history_run.history_file.read_text().splitlines():
        parse_strict_json(line)


def test_report_is_written_for_an_extreme_history(extreme_history_run, classifier_run, tmp_path):
    write_report([extreme_history_run], tmp_path / "single.html")
    write_report([extreme_history_run, RunDir(classifier_run)], tmp_path / "comparison.html")
    assert (tmp_path / "single.html").is_file()
    assert (tmp_path / "comparison.html").is_file()


def test_nan_final_metrics_are_saved_as_null(nan_metrics_run):
    assert parse_strict_json(nan_metrics_run.metrics_file.read_text())["top1"] is None
    assert parse_strict_json(nan_metrics_run.evaluation_file.read_text())["metrics"]["top1"] is None


def test_report_is_written_for_nan_final_metrics(nan_metrics_run, tmp_path):
    write_report([nan_metrics_run], tmp_path / "report.html")
    assert (tmp_path / "report.html").is_file()
