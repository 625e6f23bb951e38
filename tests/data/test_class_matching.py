"""Matching of a data set's classes to those of a model."""

import shutil

import pytest

import keras_resnet


@pytest.mark.slow
def test_classes_are_matched_by_case_insensitive_name(classifier_run, image_directory, tmp_path):
    shutil.copytree(image_directory / "val" / "red", tmp_path / "RED")
    metrics = keras_resnet.evaluate(classifier_run, tmp_path)
    assert metrics == {"top1": 1.0, "balanced_top1": 1.0, "top5": 1.0, "examples": 5}


def test_unknown_class_is_rejected(classifier_run, image_directory, tmp_path):
    for class_name in ("RED", "purple"):
        shutil.copytree(image_directory / "val" / "red", tmp_path / class_name)
    with pytest.raises(keras_resnet.InputError, match="classes that the model does not: purple"):
        keras_resnet.evaluate(classifier_run, tmp_path)
