"""Overwrite protection, cleanup and validation of a run directory."""

import json
import re
import shutil

import pytest
from helpers import TINY_RECIPE
from stored_models import extract_format_1_files

import keras_resnet
from keras_resnet import InputError
from keras_resnet.api.report import write_report
from keras_resnet.storage.run_directory import RUN_FORMAT_VERSION, RunDir
from keras_resnet.utils import files

JSON_CORRUPTIONS = {
    "truncated": lambda text: text[: len(text) // 2].rstrip("}\n"),
    "deeply_nested": lambda text: "[" * 100_000 + "]" * 100_000,
    "wrong_type": lambda text: "[1]",
    "wrong_keys": lambda text: '{"format_version": 1, "metrics": {}}',
}


@pytest.fixture
def format_1_directory(cached_directory_factory):
    return cached_directory_factory("format_1_files", extract_format_1_files)


@pytest.fixture
def finished_run(format_1_directory, tmp_path):
    return RunDir(shutil.copytree(format_1_directory / "finished", tmp_path / "finished"))


@pytest.mark.parametrize(
    "name", ["evaluation.json", "left_out.json", "report.html", "run.json", "tensorboard/events", ".lock"]
)
def test_train_rejects_a_user_file_with_a_reserved_name(name, image_directory, tmp_path):
    path, text = tmp_path / name, '{"format_version": 1}'
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(InputError, match=re.escape(name.partition("/")[0])):
        keras_resnet.train(image_directory, tmp_path, TINY_RECIPE)
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["evaluation.json", "report.html"])
def test_user_file_in_a_paused_run_prevents_resuming(name, format_1_directory, tmp_path):
    run = RunDir(shutil.copytree(format_1_directory / "paused", tmp_path / "paused"))
    run.check_overwrite()
    (run.path / name).write_text('{"user": 1}')
    with pytest.raises(InputError, match=name):
        run.check_overwrite()


def test_lock_removes_only_legacy_temp_files_of_the_run(tmp_path):
    user_names = {".partial-notes.txt", ".partial-12-notes.txt"}
    for name in (*user_names, ".partial-12-checkpoint.safetensors"):
        (tmp_path / name).write_text("x")
    with RunDir(tmp_path).acquire_lock():
        assert {path.name for path in tmp_path.glob(".partial-*")} == user_names


def test_lock_keeps_a_user_file_named_like_a_temp_file(tmp_path):
    path = tmp_path / ".partial-2024-report.html"
    path.write_text("user content")
    with RunDir(tmp_path).acquire_lock():
        assert path.exists()


def test_lock_removes_the_temp_file_of_a_killed_write(tmp_path):
    run = RunDir(tmp_path)
    with files.write_atomically(run.report_file) as temp_path:
        temp_path.touch()
    temp_path.touch()
    with run.acquire_lock():
        assert not temp_path.exists()


@pytest.mark.parametrize("corruption", JSON_CORRUPTIONS)
@pytest.mark.parametrize(
    "name", ["run.json", "history.jsonl", "evaluation.json", "left_out.json", "metrics.json"]
)
def test_corrupt_file_is_named_in_the_error(name, corruption, finished_run):
    finished_run.skipped_file.write_text('{"a.jpg": "empty"}')
    path = finished_run.path / name
    path.write_text(JSON_CORRUPTIONS[corruption](path.read_text()))
    with pytest.raises(InputError, match=re.escape(str(path))):
        write_report([finished_run], finished_run.report_file)
        finished_run.read_metrics()  # the only file that the report does not read


def test_every_supported_format_version_is_readable(finished_run):
    metadata = finished_run.read_metadata()
    assert metadata["format_version"] == 1
    finished_run.save_metadata({**metadata, "format_version": RUN_FORMAT_VERSION})
    assert finished_run.read_metadata()["recipe"] == metadata["recipe"]
    assert finished_run.read_metrics() == json.loads(finished_run.metrics_file.read_text())


def test_newer_format_version_is_rejected(finished_run):
    finished_run.save_metadata({**finished_run.read_metadata(), "format_version": RUN_FORMAT_VERSION + 1})
    with pytest.raises(InputError, match="upgrade"):
        finished_run.read_metadata()
