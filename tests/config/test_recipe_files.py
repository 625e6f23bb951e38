"""Tests of recipe files, as scripts and as arguments of the `train` and `recipes` commands."""

import re
import runpy
from dataclasses import replace

import pytest
from helpers import REPOSITORY_ROOT, read_run_history, start_python, wait_for_process

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.storage.run_directory import RunDir

BUILTIN_RECIPE_FILES = [
    pytest.param(path, id=path.stem) for path in sorted(REPOSITORY_ROOT.glob("recipes/*.py"))
]


@pytest.mark.parametrize("recipe_file", BUILTIN_RECIPE_FILES)
def test_builtin_file_defines_the_recipe_of_its_name(recipe_file):
    name = recipe_file.stem.replace("_", "-")
    assert replace(runpy.run_path(str(recipe_file))["RECIPE"], name=name) == kr.RECIPES[name]


@pytest.mark.parametrize("recipe_file", BUILTIN_RECIPE_FILES)
def test_builtin_file_runs_the_train_command(recipe_file, monkeypatch):
    calls = []
    monkeypatch.setattr(main, "main", calls.append)
    monkeypatch.setattr("sys.argv", [recipe_file, "--epochs=1"])
    runpy.run_path(str(recipe_file), run_name="__main__")
    assert calls == [["train", f"--recipe={recipe_file}", "--epochs=1"]]


@pytest.mark.slow
def test_edited_recipe_script_is_equivalent_to_the_recipe_flag(image_directory, tmp_path, capsys):
    recipe_file, run_directory = tmp_path / "custom.py", tmp_path / "run"
    source = (REPOSITORY_ROOT / "recipes" / "cifar10.py").read_text()
    recipe_file.write_text(source.replace('"resnet20"', '"resnet8"').replace("iterations=64_000", "epochs=2"))
    flags = ["--data", str(image_directory), "--run_dir", str(run_directory)]

    wait_for_process(start_python(recipe_file, *flags))
    saved_recipe = RunDir(run_directory).read_metadata()["recipe"]
    assert saved_recipe["name"] == "custom"
    assert saved_recipe["model"] == "resnet8"
    assert len(read_run_history(run_directory)) == 2

    renamed_file = recipe_file.rename(tmp_path / "renamed.py")
    assert main.run_cli(["train", "--recipe", str(renamed_file), *flags]) == 0
    assert "already finished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1", "must define RECIPE"), ("RECIPE = (", "Cannot load the recipe"), (None, "no recipe file")],
)
def test_invalid_recipe_file_is_reported(source, message, tmp_path, capsys):
    recipe_file = tmp_path / "custom.py"
    if source:
        recipe_file.write_text(source)
    assert main.run_cli(["recipes", str(recipe_file)]) == 1
    assert message in capsys.readouterr().err


def run_recipes_command(capsys, *arguments):
    """Returns (first column, line) for each row that the command prints below its header."""
    assert main.run_cli(["recipes", *arguments]) == 0
    return [(line.split()[0], line) for line in capsys.readouterr().out.splitlines()[1:]]


def test_recipes_command_lists_the_builtin_recipes(capsys):
    assert [name for name, _ in run_recipes_command(capsys)] == list(kr.RECIPES)


def test_recipes_command_describes_every_settable_key(capsys):
    rows = dict(run_recipes_command(capsys, "voc"))
    recipe_keys = kr.RECIPES["voc"].to_flat_dict().keys()
    assert rows.keys() == (recipe_keys - {"model_options.frozen_stages", "segmenter"}) | {"model_options"}
    assert re.search(r"0\.02 +The learning rate", rows["optimizer.rate"])
