"""Detection of the command line, and its deferred import of TensorFlow."""

import json
import re
import sys

import pytest
from helpers import REPOSITORY_ROOT, start_python, wait_for_process
from stored_models import extract_stored_models

from keras_resnet.cli import startup


def run_with_import_log(*arguments):
    """Runs Python with `arguments`, and returns its standard output and the names of the imported modules."""
    stdout, stderr = wait_for_process(start_python("-X", "importtime", *arguments))
    return stdout, set(re.findall(r"\| +([\w.]+)$", stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("interpreter_arguments", "argv", "expected"),
    [
        ("/venv/bin/keras-resnet models", "/venv/bin/keras-resnet models", True),
        ("/venv/Scripts/keras-resnet.exe", "/venv/Scripts/keras-resnet.exe", True),
        ("-m keras_resnet", "-m", True),
        ("-I -m keras_resnet train --epochs 1", "-m train --epochs 1", True),
        ("-mkeras_resnet models", "-m models", True),
        ("recipes/imagenet.py --help", "recipes/imagenet.py --help", True),
        ("/checkout/recipes/cifar10_fast.py", "/checkout/recipes/cifar10_fast.py", True),
        ("train.py --epochs 1", "train.py --epochs 1", False),
        ("recipes/user_recipe.py", "recipes/user_recipe.py", False),
        ("/project/imagenet.py", "/project/imagenet.py", False),
        ("-m user_package keras_resnet", "-m keras_resnet", False),
        ("-c pass", "-c", False),
        ("", "", False),
    ],
)
def test_is_command_line_matches_only_the_entry_points(interpreter_arguments, argv, expected, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", *interpreter_arguments.split()])
    monkeypatch.setattr(sys, "argv", argv.split())
    assert startup.is_command_line() is expected


@pytest.mark.slow
def test_predict_process_succeeds_with_empty_stderr(classifier_run, image_directory, monkeypatch):
    for name in ("TF_CPP_MIN_LOG_LEVEL", "KERAS_BACKEND"):  # the command must set these itself
        monkeypatch.delenv(name)
    image_path = image_directory / "val" / "red" / "000.jpg"
    process = start_python("-m", "keras_resnet", "predict", classifier_run, image_path)
    stdout, stderr = wait_for_process(process)
    assert stdout.startswith(f"{image_path}: red ")
    assert stderr == ""


@pytest.mark.slow
def test_inspect_does_not_import_keras(image_directory, tmp_path):
    stdout, modules = run_with_import_log(
        "-m",
        "keras_resnet",
        "inspect",
        "--data",
        image_directory,
        "--json",
        "--preview",
        tmp_path / "page.html",
    )
    assert (tmp_path / "page.html").exists()
    summary = json.loads(stdout)
    assert summary["task"] == "classification"
    assert summary["classes"] == ["blue", "green", "red"]
    assert summary["splits"] == {"train": 48, "validation": 15}
    assert "numpy" in modules
    assert not {"keras", "tensorflow"} & modules


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [[REPOSITORY_ROOT / "recipes" / "imagenet.py"], ["-m", "keras_resnet"]],
    ids=["recipe", "module"],
)
def test_help_does_not_import_keras(program):
    _, modules = run_with_import_log(*program, "--help")
    assert "keras_resnet.cli.main" in modules
    assert not {"keras", "tensorflow"} & modules


@pytest.mark.slow
def test_model_list_does_not_import_keras():
    stdout, modules = run_with_import_log("-m", "keras_resnet", "models")
    assert re.search(r"resnet50 +224 +25,557,032 +4,089,184,256 +resnet50.a1_in1k", stdout)
    assert "keras_resnet.cli.main" in modules
    assert not {"keras", "tensorflow"} & modules


@pytest.mark.slow
def test_report_does_not_import_tensorflow_for_any_task(cached_directory_factory, tmp_path):
    run_directory = cached_directory_factory("stored_models", extract_stored_models) / "detector"
    script = """
import sys
sys.argv[0] = "keras-resnet"
from keras_resnet.cli import main
from keras_resnet.tasks import registry
assert main.run_cli(sys.argv[1:]) == 0
for name in registry.TASK_NAMES:
    registry.get_task_report({"task": name, "recipe": {}})
assert not {"keras", "tensorflow"} & sys.modules.keys()
"""
    wait_for_process(start_python("-c", script, "report", run_directory, "--to", tmp_path / "report.html"))
