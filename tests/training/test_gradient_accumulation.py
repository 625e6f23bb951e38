"""Tests of gradient accumulation over micro-batches."""

import itertools
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf
from helpers import TINY_RECIPE, compute_max_weight_difference

import keras_resnet as kr
from keras_resnet.training import gradient_accumulation
from keras_resnet.training.gradient_accumulation import compute_accumulation_steps, split_into_micro_batches
from keras_resnet.training.trainer import Trainer


@pytest.mark.parametrize(("batch_size", "expected_steps"), [(16, 1), (256, 8), (53, 2)])
def test_accumulation_steps_are_the_minimum_that_fits_in_memory(batch_size, expected_steps):
    assert (
        compute_accumulation_steps(batch_size, bytes_per_image=44_000_000, max_bytes=1.5e9) == expected_steps
    )


@pytest.mark.parametrize(("gigabytes", "expected_steps"), [(4, 6), (8, 3), (24, 1), (80, 1)])
def test_accumulation_steps_depend_on_gpu_memory(gigabytes, expected_steps, monkeypatch):
    monkeypatch.setattr(gradient_accumulation, "is_cpu_only", lambda: False)
    monkeypatch.setattr(gradient_accumulation, "get_gpu_memory_limit", lambda: gigabytes * 10**9)
    max_bytes = gradient_accumulation.get_max_activation_bytes()
    assert compute_accumulation_steps(256, 44_000_000, max_bytes) == expected_steps


@pytest.mark.parametrize(
    ("limits", "expected_bytes"), [([8 * 10**9, 4 * 10**9], 4 * 10**9), ([0], 12 * 10**9), ([], 12 * 10**9)]
)
def test_gpu_memory_limit_is_the_minimum_or_the_default(limits, expected_bytes, monkeypatch):
    list_devices = tf.compat.v1.Session.list_devices
    gpus = [SimpleNamespace(device_type="GPU", memory_limit_bytes=limit) for limit in limits]
    monkeypatch.setattr(tf.compat.v1.Session, "list_devices", lambda session: list_devices(session) + gpus)
    assert gradient_accumulation.get_gpu_memory_limit() == expected_bytes


def test_gpu_memory_limit_is_the_default_after_a_session_error(monkeypatch, capsys):
    error = tf.errors.InternalError(None, None, "failed to create a device")
    monkeypatch.setattr(tf.compat.v1, "Session", mock.Mock(side_effect=error))
    assert gradient_accumulation.get_gpu_memory_limit() == 12 * 10**9
    assert "Assuming 12 GB" in capsys.readouterr().err


def test_micro_batch_sizes_differ_by_at_most_one():
    micro_batches = split_into_micro_batches(tf.data.Dataset.range(106).batch, batch_size=53, count=2)
    assert [len(batch) for batch in micro_batches] == [27, 26, 27, 26]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_size", "accumulation_steps", "mixup"),
    [(16, 4, 0.0), (13, 3, 1.0), (7, 1, 1.0)],  # a batch that divides evenly is mixed per micro-batch
)
def test_micro_batches_match_the_full_batch(batch_size, accumulation_steps, mixup, image_directory, tmp_path):
    options = {
        "augment.pad": 0,
        "augment.flip": False,
        "augment.mixup": mixup,
        "optimizer.clip_norm": 1.0,
        "optimizer.rate": 0.01,
        "model_options.norm": "frozen",
        "precision": "float32",
        "epochs": 1,
        "batch_size": batch_size,
    }
    expected_run, accumulated_run = tmp_path / "full_batch", tmp_path / "accumulated"
    kr.train(image_directory, expected_run, TINY_RECIPE, **options)
    options |= {"cpu_replicas": 2, "accumulate": accumulation_steps}
    kr.train(image_directory, accumulated_run, TINY_RECIPE, **options)
    assert compute_max_weight_difference(expected_run, accumulated_run) < 1e-5


def simulate_out_of_memory(monkeypatch, failing_calls):
    """Makes the `failing_calls` of `Trainer.take_step`, counted from 1, fail before the weight update."""
    take_step, call_counter = Trainer.take_step, itertools.count(1)

    def take_step_or_fail(trainer, iterator, lr_factor):
        if next(call_counter) not in failing_calls:
            return take_step(trainer, iterator, lr_factor)
        if trainer.accumulation_steps > 1:
            trainer._accumulate_fn(iterator)
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(Trainer, "take_step", take_step_or_fail)


@pytest.mark.slow
def test_step_that_runs_out_of_memory_is_repeated(image_directory, tmp_path, monkeypatch, capsys):
    options = {
        "augment.pad": 0,
        "augment.flip": False,
        "optimizer.rate": 0.01,
        "model_options.norm": "frozen",
    }
    options |= {"precision": "float32", "epochs": 1, "cpu_replicas": 2}
    kr.train(image_directory, tmp_path / "expected", TINY_RECIPE, **options)
    simulate_out_of_memory(monkeypatch, failing_calls={1, 4})
    kr.train(image_directory, tmp_path / "recovered", TINY_RECIPE, **options)
    assert re.findall(r"Continuing with (\d) gradient", capsys.readouterr().err) == ["2", "4"]
    assert compute_max_weight_difference(tmp_path / "expected", tmp_path / "recovered") < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [({"accumulate": 1}, "--accumulate above 1"), ({"batch_size": 1}, "one image per micro-batch")],
)
def test_unrecoverable_out_of_memory_names_the_remedy(
    options, message, image_directory, tmp_path, monkeypatch
):
    simulate_out_of_memory(monkeypatch, failing_calls={1})
    with pytest.raises(kr.InputError, match=message):
        kr.train(image_directory, tmp_path, TINY_RECIPE, **options)
