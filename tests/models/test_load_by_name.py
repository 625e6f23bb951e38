"""`load` of a name that is also a directory."""

import pytest

import keras_resnet


def test_directory_without_a_run_is_not_reported_as_an_unknown_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    with pytest.raises(keras_resnet.InputError, match="images is not a run"):
        keras_resnet.load("images")


def test_model_name_takes_precedence_over_a_directory_without_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet8").mkdir()
    assert keras_resnet.load("resnet8").name == "resnet8"
