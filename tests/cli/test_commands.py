"""The subcommands' handling of invalid inputs."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from prediction_helpers import build_classifier, run_command


@pytest.mark.slow
def test_train_that_fails_to_start_removes_only_a_new_run_directory(image_directory, tmp_path):
    (tmp_path / "existing").mkdir()
    command = ["train", "--data", image_directory, "--model", "resnet8", "--accumulate", 70]
    for name in ("new", "existing"):
        assert run_command(*command, "--run_dir", tmp_path / name) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]


def test_predict_continues_after_unreadable_files(classifier_run, image_directory, tmp_path, capsys):
    shutil.copy(image_directory / "val/red/000.jpg", tmp_path / "valid [é].JPG")
    (tmp_path / "invalid.jpg").touch()
    (tmp_path / "notes.txt").touch()
    assert run_command("predict", classifier_run, tmp_path, tmp_path / "absent.jpg", "--json") == 1
    stdout, stderr = capsys.readouterr()
    row = json.loads(stdout)
    assert list(row) == ["file", "classes", "indices", "scores"]
    assert row["classes"][0] == "red"
    assert row["indices"][0] == 2
    assert "invalid.jpg: empty" in stderr
    assert "absent.jpg" in stderr
    assert "notes" not in stderr


@pytest.mark.parametrize(
    "command",
    [["predict", "--csv"], pytest.param(["embed", "--to=vectors.npz"], marks=pytest.mark.slow)],
    ids=["predict", "embed"],
)
def test_multi_frame_file_is_logged(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build_classifier().save("model.keras")
    tifffile.imwrite("stack.tif", np.zeros((5, 8, 8), np.uint16), photometric="minisblack")
    assert run_command(*command, "model.keras", "stack.tif") == 0
    assert "stack.tif (5 frames)" in capsys.readouterr().err
