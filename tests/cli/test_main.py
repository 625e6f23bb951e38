"""The entry point: exit statuses and error messages."""

import contextlib
import io
import runpy
import sys

import pytest
from helpers import REPOSITORY_ROOT
from prediction_helpers import run_command

from keras_resnet.cli import main
from keras_resnet.utils.errors import InputError, format_truncated

TRAIN = "train --data {images} --run_dir {output}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train"),
        ("train --data {images}", "--run_dir is missing"),
        ("train --data {images} --run-dir {output} --epoch 3", "Did you mean --epochs"),
        (f"{TRAIN} --epochs 0", "--epochs=0"),
        (f"{TRAIN} --model resnet5O", "Did you mean resnet5"),
        (f"{TRAIN} --recipe voc", "is not for data with one class an image"),
        (f"{TRAIN} --neck c4", "detector"),
        (f"{TRAIN} --set optimizer.lr=1", "optimizer.rate"),
        (f"{TRAIN} --set epochs=many", "epochs must be of type int"),
        pytest.param(
            f"{TRAIN} --model resnet8 --batch_size 8 --accumulate 9",
            "--accumulate must be from 1",
            marks=pytest.mark.slow,
        ),
        (f"{TRAIN} --strategy multi_worker", "needs TF_CONFIG"),
        ("train --data {images}/val/red --run_dir {output}", "no class directories"),
        ("train --data {images} --run_dir {run}/model.keras", "it or a parent is a file"),
        pytest.param(
            "export {run} --to {run}/model.keras/export", "it or a parent is a file", marks=pytest.mark.slow
        ),
        ("predict {images}/val/red/000.jpg {run}", "not a valid .keras file"),
        ("evaluate --data {images}", "An argument is missing"),
        ("evaluate {output}/none --data {images}", "does not exist"),
        ("evaluate resnet20 --data {images}", "no openly licensed weights"),
        ("evaluate {run} --data {boxes}", "is a classifier"),
        ("predict {run}/metrics.json {images}", "not a valid .keras file"),
        ("predict {run} {output}", "no images"),
        ("export {run} --to {output} --precision int8", "Give --data"),
        ("report {images} --to {output}/x.html", "is not a run"),
        ("report {run} --to {run}/model.keras", "must name an .html file"),
        ("experiment depth --data {images} --run_dir {output}", "degradation"),
    ],
)
def test_usage_error_is_reported(
    command, message, image_directory, detection_directory, classifier_run, tmp_path, capsys
):
    command = command.format(
        images=image_directory, boxes=detection_directory, run=classifier_run, output=tmp_path
    )
    assert run_command(*command.split()) == 1
    assert message in capsys.readouterr().err


def test_error_escapes_line_breaks_only_in_names(capsys, monkeypatch):
    name, escaped_name = "é\x1b[2J\nb\x9b", r"é\x1b[2J\nb\x9b"

    def raise_input_error(flags, argument):
        raise InputError(f"{argument} lacks:\n  {format_truncated(['x' + name])}")

    monkeypatch.setitem(main.COMMANDS, "report", main.COMMANDS["report"]._replace(run=raise_input_error))
    assert run_command("report", name) == 1
    assert capsys.readouterr().err == f"Error: {escaped_name} lacks:\n  x{escaped_name}\n"


def test_recipe_script_runs_when_stdout_is_not_a_file(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cifar10.py", "--help"])
    with contextlib.redirect_stdout(io.StringIO()) as stdout, pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(REPOSITORY_ROOT / "recipes" / "cifar10.py"), run_name="__main__")
    assert exit_info.value.code == 0
    assert "--strategy" in stdout.getvalue()
