"""Validation of paths and JSON files."""

import shutil
from pathlib import Path

import pytest
from data_helpers import open_train_val_splits
from stored_models import extract_format_1_files

import keras_resnet
from keras_resnet import InputError
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.report import write_report
from keras_resnet.storage.run_directory import RunDir


@pytest.mark.parametrize("url", ["gs://b/run", "gs:/b/run", "s3://b"])
def test_url_is_rejected_as_a_path(url, cached_directory_factory, image_directory, tmp_path, monkeypatch):
    stored_run = cached_directory_factory("format_1_files", extract_format_1_files) / "finished"
    run = RunDir(shutil.copytree(stored_run, tmp_path / "run"))
    monkeypatch.chdir(tmp_path)
    calls_by_argument = {
        "--run_dir": lambda: RunDir(url),
        "--data": lambda: open_task_splits(url),
        "--coco_results": lambda: keras_resnet.evaluate(run.path, image_directory, coco_results=url),
        "--to": lambda: write_report([run], Path(url, "page.html")),
        "The model": lambda: keras_resnet.load(url),
    }
    for argument_name, call in calls_by_argument.items():
        with pytest.raises(InputError, match=f"{argument_name} must be a local path"):
            call()
    assert list(tmp_path.iterdir()) == [run.path]


def test_deeply_nested_json_error_names_the_file(tmp_path):
    (tmp_path / "instances.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(InputError, match=r"instances\.json .* nested too deeply"):
        open_train_val_splits(tmp_path)
