"""Multi-label classification and regression from a CSV table: training, evaluation, commands and export."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY_RECIPE, require_precision, start_python, wait_for_process
from sklearn import metrics
from task_helpers import make_color_dataset

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.exporting.target import RUNTIMES

pytestmark = pytest.mark.slow

COLUMN_NAMES = {"multi_label": ["red", "<b>green</b>", "blue"], "regression": ["price", "<b>depth</b>"]}
METRIC_NAMES = {"multi_label": "map", "regression": "r2"}
TRAIN_COUNT, VAL_COUNT = 64, 24


class TableRun(NamedTuple):
    """A finished run on a CSV table, and the table's validation examples."""

    task_name: str
    data_directory: Path
    directory: Path
    val_files: list[str]
    val_images: np.ndarray
    val_labels: np.ndarray

    @property
    def column_names(self):
        return COLUMN_NAMES[self.task_name]

    def read_metrics(self):
        return json.loads((self.directory / "metrics.json").read_text())


@pytest.fixture(scope="module", params=COLUMN_NAMES)
def run(request, cached_directory_factory, directory_copy_factory):
    task_name = request.param
    images, labels = make_color_dataset(task_name, TRAIN_COUNT + VAL_COUNT)
    recipe = TINY_RECIPE.changed({"optimizer.rate": 0.03, "reference_batch": 32, "epochs": 14})

    def write_table(directory):
        rows = [["image", "split", *COLUMN_NAMES[task_name]]]
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            keras.utils.save_img(directory / f"{index}.png", image, scale=False)
            cells = (label.astype(int) if task_name == "multi_label" else label).tolist()
            rows.append([f"{index}.png", "train" if index < TRAIN_COUNT else "val", *cells])
        with (directory / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    def train(run_directory):
        kr.train(data_directory, run_directory, recipe, precision="float32", cpu_replicas=2)

    data_directory = cached_directory_factory(f"{task_name}_table", write_table)
    run_directory = directory_copy_factory(f"{task_name}_table_run", train)
    val_files = [str(data_directory / f"{index}.png") for index in range(TRAIN_COUNT, len(images))]
    return TableRun(
        task_name, data_directory, run_directory, val_files, images[TRAIN_COUNT:], labels[TRAIN_COUNT:]
    )


@pytest.fixture(scope="module")
def val_predictions(run):
    """The (images, columns) outputs of `predict`, in the table's column order."""
    rows = kr.predict(run.directory, run.val_files)
    if run.task_name == "regression":
        return np.array([row["values"] for row in rows])
    return np.array([np.array(row["scores"])[np.argsort(row["indices"])] for row in rows])


@pytest.fixture
def scikit_learn_metrics(run, val_predictions):
    if run.task_name == "regression":
        return {
            "mae": metrics.mean_absolute_error(run.val_labels, val_predictions),
            "r2": metrics.r2_score(run.val_labels, val_predictions),
            "examples": VAL_COUNT,
        }
    return {
        "map": metrics.average_precision_score(run.val_labels, val_predictions),
        "f1": metrics.f1_score(run.val_labels, val_predictions >= 0.5, average="macro"),
        "examples": VAL_COUNT,
    }


def test_model_learns_the_table(run, scikit_learn_metrics):
    min_score = {"multi_label": 0.9, "regression": 0.5}[run.task_name]
    assert scikit_learn_metrics[METRIC_NAMES[run.task_name]] > min_score


def test_recorded_metrics_match_scikit_learn(run, scikit_learn_metrics):
    assert run.read_metrics() == pytest.approx(scikit_learn_metrics, rel=1e-3)


def test_ensemble_metrics_match_scikit_learn(run, scikit_learn_metrics):
    results = kr.evaluate([run.directory, run.directory], run.data_directory, per_class=True)
    row_names = [next(iter(row.values())) for row in results.pop("per_class")]
    assert row_names == run.column_names
    assert results == pytest.approx(scikit_learn_metrics, rel=1e-3)


def test_keras_file_reproduces_the_predictions(run, val_predictions):
    model = keras.saving.load_model(run.directory / "model.keras")
    assert model.resnet_metadata.task == run.task_name
    assert model.class_names == run.column_names
    np.testing.assert_allclose(model(np.float32(run.val_images)), val_predictions, rtol=1e-3, atol=1e-6)


def test_evaluate_excludes_training_images(run):
    all_examples = make_color_dataset(run.task_name, TRAIN_COUNT + VAL_COUNT)
    assert kr.evaluate(run.directory, all_examples)["examples"] == VAL_COUNT


def test_evaluate_rejects_a_classification_dataset(run, image_directory):
    with pytest.raises(kr.InputError, match="read as data for classification"):
        kr.evaluate(run.directory, image_directory)


def test_predict_command_prints_the_nonzero_columns(run, capsys):
    index = np.flatnonzero(run.val_labels.any(1))[0]
    assert main.run_cli(["predict", str(run.directory), run.val_files[index]]) == 0
    output = capsys.readouterr().out
    assert [name in output for name in run.column_names] == (run.val_labels[index] != 0).tolist()


def test_predict_command_writes_each_column_to_csv(run, val_predictions, capsys):
    assert main.run_cli(["predict", str(run.directory), run.val_files[0], "--csv"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    expected = val_predictions[0]
    assert [float(row[name]) for name in run.column_names] == pytest.approx(expected, rel=1e-5)
    if run.task_name == "multi_label":
        assert set(filter(None, row["labels"].split("|"))) == set(np.array(run.column_names)[expected >= 0.5])


def test_evaluate_command_prints_column_names(run, capsys):
    assert (
        main.run_cli(["evaluate", str(run.directory), "--data", str(run.data_directory), "--per_class"]) == 0
    )
    assert run.column_names[1] in capsys.readouterr().out


@pytest.fixture(scope="module")
def report_command_output(run, tmp_path_factory):
    """The HTML that the `report` command writes, and the import log of its process."""
    report_path = tmp_path_factory.mktemp("report") / "report.html"
    process = start_python(
        "-X", "importtime", "-m", "keras_resnet", "report", run.directory, "--to", report_path
    )
    _, import_log = wait_for_process(process)
    return report_path.read_text(), import_log


def test_report_command_does_not_import_keras(report_command_output):
    _, import_log = report_command_output
    assert " keras\n" not in import_log
    assert " jinja2\n" in import_log


def test_report_escapes_column_names(run, report_command_output):
    report, _ = report_command_output
    assert "&lt;b&gt;" in report
    assert run.column_names[1] not in report


def test_report_shows_mean_absolute_error_only_for_regression(run, report_command_output):
    report, _ = report_command_output
    assert ("Mean absolute error" in report) == (run.task_name == "regression")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_saved_model_matches_its_run(run, precision, tmp_path):
    require_precision(precision)
    saved_model = kr.export(run.directory, tmp_path, precision, run.data_directory)

    metric_name, tolerance = METRIC_NAMES[run.task_name], 1e-4 if precision == "float32" else 0.05
    export_metrics = kr.evaluate(saved_model, run.data_directory)
    assert export_metrics[metric_name] == pytest.approx(run.read_metrics()[metric_name], abs=tolerance)

    files, output_name = run.val_files[:2], "scores" if run.task_name == "multi_label" else "values"
    module = tf.saved_model.load(str(saved_model))
    response = module.signatures["serving_default"](tf.stack([*map(tf.io.read_file, files), b"no image"]))
    expected = [row[output_name] for row in kr.predict(saved_model, files)]
    np.testing.assert_allclose(response[output_name][:2], expected, rtol=0.02)
    assert not response[output_name][2].numpy().any()


def test_onnx_export_outputs_each_column(run, val_predictions, tmp_path):
    pytest.importorskip("tf2onnx")
    onnx_path = kr.export(run.directory, tmp_path / "model.onnx")
    predict_batch = RUNTIMES["onnx"].load_model(onnx_path, "float32")
    assert predict_batch(run.val_images[:1])[0] == pytest.approx(val_predictions[0], rel=1e-3)
