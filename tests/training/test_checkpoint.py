"""Tests of when checkpoints are written, and of failed writes."""

import errno
from pathlib import Path

import pytest
from helpers import TINY_RECIPE, read_run_history

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training import checkpoint

pytestmark = pytest.mark.slow


def test_checkpoint_interval_applies_within_an_epoch(image_directory, tmp_path, monkeypatch):
    saved_steps = []
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        RunDir, "save_checkpoint", lambda run, arrays, state: saved_steps.append(state["step"])
    )
    kr.train(image_directory, tmp_path, TINY_RECIPE, epochs=1)
    assert saved_steps == [1, 2, 3, 4, 5, 6]


def test_full_disk_preserves_the_previous_checkpoint(image_directory, tmp_path, monkeypatch):
    original_write_bytes = Path.write_bytes

    def write_until_first_checkpoint(path, data):
        if (tmp_path / "checkpoint.safetensors").exists():
            original_write_bytes(path, data[:1000])
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_first_checkpoint)
        with pytest.raises(OSError, match="No space"):
            kr.train(image_directory, tmp_path, TINY_RECIPE)
    _, state = RunDir(tmp_path).load_checkpoint()
    assert state["step"] == 6

    kr.train(image_directory, tmp_path, TINY_RECIPE)
    assert [row["epoch"] for row in read_run_history(tmp_path)] == [1, 2]
