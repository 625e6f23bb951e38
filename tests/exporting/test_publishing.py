"""An export that fails its check or its write is not published."""

import errno

import pytest
import tensorflow as tf
from helpers import build_small_model, require_precision

import keras_resnet as kr


@pytest.mark.slow
@pytest.mark.usefixtures("incorrect_folding")
def test_output_mismatch_publishes_nothing(classifier_run, tmp_path):
    with pytest.raises(kr.InputError, match="a probability differs"):
        kr.export(classifier_run, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("incorrect_folding")
def test_accuracy_drop_in_bfloat16_publishes_nothing(classifier_run, image_directory, tmp_path):
    require_precision("bfloat16")
    with pytest.raises(kr.InputError, match="top-1 falls from 100"):
        kr.export(classifier_run, tmp_path, "bfloat16", image_directory)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "error",
    [tf.errors.ResourceExhaustedError(None, None, "No space left"), OSError(errno.ENOSPC, "No space left")],
    ids=["OpError", "OSError"],
)
def test_full_disk_error_names_the_output_directory(error, tmp_path, monkeypatch):
    def raise_error(*_):
        raise error

    model = build_small_model("resnet", depths=(1, 1), input_shape=(16, 16, 3))
    monkeypatch.setattr(tf.saved_model, "save", raise_error)
    with pytest.raises(kr.InputError, match=f"{tmp_path}: .*No space left"):
        kr.export(model, tmp_path)
    assert not list(tmp_path.iterdir())
