"""Training, resuming, prediction and export on real GPUs. Run them with `pytest -m gpu`."""

import json
import re
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODEL_FAMILIES,
    SMALL_DETECTOR_OVERRIDES,
    SMALL_SEGMENTER_RECIPE,
    TINY_RECIPE,
    build_small_model,
    compute_max_weight_difference,
    interrupt_after_steps,
    read_run_history,
    start_python,
    wait_for_process,
)
from task_helpers import make_color_dataset

import keras_resnet as kr
from keras_resnet.training import gradient_accumulation
from keras_resnet.training.strategy import Cluster

pytestmark = pytest.mark.gpu

STRATEGIES = ("default", "mirrored")
PREDICT_SCRIPT = """
import json, sys, keras_resnet
print(json.dumps(keras_resnet.predict(sys.argv[1], sys.argv[2])))
"""


@pytest.fixture(scope="session", autouse=True)
def _gpu_requirement():
    Cluster()  # raises InputError if there is a GPU that TensorFlow cannot use
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs an NVIDIA GPU and `pytest -m gpu`")


def assert_export_agrees_on_cpu(run_directory, image_file, keys):
    """Exports a run, and compares its GPU prediction's `keys` with those of the export in a process without GPUs."""
    [expected] = kr.predict(run_directory, image_file)
    export_directory = kr.export(run_directory, run_directory.parent / "export")
    process = start_python("-c", PREDICT_SCRIPT, export_directory, image_file, CUDA_VISIBLE_DEVICES="-1")
    [actual] = json.loads(wait_for_process(process)[0])
    for key in keys:
        np.testing.assert_allclose(actual[key][0], expected[key][0], rtol=0.02, atol=0.01)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_classifier(precision, strategy, image_directory, tmp_path):
    run_directory = tmp_path / "run"
    metrics = kr.train(
        image_directory, run_directory, TINY_RECIPE, epochs=12, precision=precision, strategy=strategy
    )
    assert metrics["top1"] > 0.8
    assert kr.evaluate(run_directory, image_directory)["top1"] == metrics["top1"]
    assert_export_agrees_on_cpu(run_directory, image_directory / "val/red/000.jpg", ["indices", "scores"])


@pytest.mark.parametrize(("task", "key"), [("multi_label", "scores"), ("regression", "values")])
def test_image_level_task(task, key, image_directory, tmp_path):
    kr.train(make_color_dataset(task), tmp_path / "run", TINY_RECIPE, epochs=6, **{"optimizer.rate": 0.01})
    first_epoch, *_, last_epoch = read_run_history(tmp_path / "run")
    assert last_epoch["loss"] < first_epoch["loss"]
    assert_export_agrees_on_cpu(tmp_path / "run", image_directory / "val/red/000.jpg", [key])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_detector(strategy, detection_directory, tmp_path):
    run_directory = tmp_path / "run"
    metrics = kr.train(
        detection_directory, run_directory, epochs=20, strategy=strategy, **SMALL_DETECTOR_OVERRIDES
    )
    assert metrics["ap50"] > 0.8
    assert kr.evaluate(run_directory, detection_directory)["ap50"] > 0.8
    assert_export_agrees_on_cpu(run_directory, detection_directory / "JPEGImages/0.jpg", ["scores"])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_segmenter(strategy, segmentation_directory, tmp_path):
    run_directory = tmp_path / "run"
    metrics = kr.train(
        segmentation_directory, run_directory, SMALL_SEGMENTER_RECIPE, epochs=8, strategy=strategy
    )
    assert metrics["miou"] > 0.6
    assert kr.evaluate(run_directory, segmentation_directory)["miou"] == pytest.approx(
        metrics["miou"], abs=0.01
    )
    assert_export_agrees_on_cpu(run_directory, segmentation_directory / "val/images/12.png", ["shares"])


def test_resumed_run_matches_an_uninterrupted_run(image_directory, tmp_path, monkeypatch):
    options = {"strategy": "mirrored", "precision": "float32", "optimizer.rate": 0.01, "optimizer.ema": 0.9}
    kr.train(image_directory, tmp_path / "expected", TINY_RECIPE, **options)
    interrupt_after_steps(monkeypatch, {1: signal.SIGINT})
    with pytest.raises(KeyboardInterrupt):
        kr.train(image_directory, tmp_path / "resumed", TINY_RECIPE, **options)
    kr.train(image_directory, tmp_path / "resumed", TINY_RECIPE, **options)
    # cuDNN's gradients are not deterministic.
    assert compute_max_weight_difference(tmp_path / "expected", tmp_path / "resumed") < 0.01


def test_replicas_with_synchronized_batch_norm_match_one_device(image_directory, tmp_path):
    options = {
        "precision": "float32",
        "optimizer.rate": 0.01,
        "augment.pad": 0,
        "augment.flip": False,
        "epochs": 1,
    }
    kr.train(image_directory, tmp_path / "expected", TINY_RECIPE, **options)
    options |= {"strategy": "mirrored", "model_options.norm": "sync"}
    kr.train(image_directory, tmp_path / "mirrored", TINY_RECIPE, **options)
    assert compute_max_weight_difference(tmp_path / "expected", tmp_path / "mirrored") < 0.01


def train_with_large_batch(image_directory, run_directory, **options):
    """Trains on batches whose activations exceed the `GPU_MEMORY_LIMIT_MB` of conftest.py."""
    options |= {
        "image_size": 448,
        "batch_size": 48,
        "epochs": 3,
        "precision": "float32",
        "optimizer.rate": 0.01,
    }
    kr.train(image_directory, run_directory, TINY_RECIPE, **options)
    first_epoch, *_, last_epoch = read_run_history(run_directory)
    assert last_epoch["loss"] < first_epoch["loss"]


def test_accumulation_steps_fit_the_memory_limit(image_directory, tmp_path, capsys):
    train_with_large_batch(image_directory, tmp_path)
    log = capsys.readouterr().err
    assert re.search(r"batch 48 in \d+ gradient accumulation steps", log)
    assert "Out of memory" not in log


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_recovers_from_out_of_memory(strategy, image_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gradient_accumulation, "get_gpu_memory_limit", lambda: 10**12)
    train_with_large_batch(image_directory, tmp_path, strategy=strategy)
    assert "Out of memory. Continuing with 2" in capsys.readouterr().err


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_keras_fit_in_mixed_precision(family):
    images, labels = make_color_dataset("multi_label")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = build_small_model(family, classes=2, input_shape=(16, 16, 3))
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    finally:
        keras.config.set_dtype_policy("float32")
    losses = model.fit(images, np.int32(labels[:, 0]), epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert np.isfinite(model.predict(images, verbose=0)).all()
