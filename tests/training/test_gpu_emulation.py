"""Tests of the GPU code paths, on two logical CPUs that are reported as GPUs."""

import collections
import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import SMALL_DETECTOR_OVERRIDES, TINY_RECIPE, format_voc_xml, make_image, read_run_history

import keras_resnet as kr
from keras_resnet.models.detectors.faster_rcnn_forward import RcnnForward
from keras_resnet.tasks.detection import losses
from keras_resnet.tasks.image_level import learner as image_level_learner
from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner
from keras_resnet.tasks.image_level.evaluation import TTAIterator
from keras_resnet.training import gradient_accumulation, strategy
from keras_resnet.training.loop import TrainingLoop
from keras_resnet.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _fake_gpus(monkeypatch):
    """Makes TensorFlow report two GPUs that support float16 but not bfloat16."""
    details = {"compute_capability": (7, 5), "device_name": "Tesla T4"}
    monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda device_type=None: ["gpu"] * 2 if device_type == "GPU" else []
    )
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    monkeypatch.setattr(gradient_accumulation, "get_gpu_memory_limit", lambda: 15 * 10**9)


@pytest.fixture
def call_counts(monkeypatch):
    """Counts the traces of the training step, once per replica, and the host's reads of step results."""
    counts = collections.Counter()

    def count_calls(cls, method_name, key):
        original_method = getattr(cls, method_name)

        def call_method(*arguments):
            counts[key] += 1
            return original_method(*arguments)

        monkeypatch.setattr(cls, method_name, call_method)

    count_calls(Trainer, "_update_weights", "traces")
    count_calls(TrainingLoop, "_flush_step_results", "host_syncs")
    return counts


@pytest.mark.slow
def test_classifier_compiles_one_float16_xla_step_per_image_size(
    call_counts, image_directory, tmp_path, monkeypatch, capsys
):
    traces, validation_batch_sizes = [], set()
    original_build_objective = ClassificationLearner.build_objective

    def build_objective(learner, precision):
        def compute_objective(batch):
            is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
            batch_size, image_size = batch["image"].shape[:2]
            traces.append((precision, is_compiled, batch_size, image_size))
            return original_build_objective(learner, precision)(batch)

        return compute_objective

    def build_validation_iterator(*arguments, **options):
        validation_batch_sizes.add(options["batch_size"])
        return TTAIterator(*arguments, **options)

    monkeypatch.setattr(ClassificationLearner, "build_objective", build_objective)
    monkeypatch.setattr(image_level_learner, "TTAIterator", build_validation_iterator)
    overrides = {"epochs": 8, "augment.small_until": 0.5}
    metrics = kr.train(image_directory, tmp_path, TINY_RECIPE, cpu_replicas=2, **overrides)

    assert metrics["top1"] > 0.6
    assert "float16, on 2 x Tesla T4" in capsys.readouterr().err
    assert traces == [("float16", True, 4, 12)] * 2 + [("float16", True, 4, 16)] * 2  # one per replica
    assert call_counts == {"traces": 4, "host_syncs": 8 + 2}  # after each epoch, and at steps 16 and 32
    assert validation_batch_sizes == {2 * 256}


def write_varied_aspect_dataset(directory):
    """Writes a Pascal VOC dataset of 48 landscape and portrait images whose shorter side is 64 pixels."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(48):
        length = int(rng.integers(90, 200))
        size = (64, length) if index % 2 else (length, 64)
        make_image(size, index).save(directory / f"{index}.jpg")
        (directory / f"{index}.xml").write_text(format_voc_xml([("object", 5, 5, 40, 40)], size))
    return directory


@pytest.mark.slow
def test_detector_trains_on_bucketed_shapes_with_both_devices(call_counts, tmp_path, monkeypatch):
    data = write_varied_aspect_dataset(tmp_path / "data")
    batch_shapes, validation_devices = [], set()
    original_compute_losses, original_detect_objects = losses.compute_rcnn_losses, RcnnForward.detect_objects

    def compute_losses(forward, batch):
        tf.numpy_function(
            lambda shape: batch_shapes.append(tuple(shape[1:3])), [tf.shape(batch["image"])], []
        )
        return original_compute_losses(forward, batch)

    def detect_objects(forward, images):
        detections = original_detect_objects(forward, images)
        device = detections["count"].device
        tf.numpy_function(lambda: validation_devices.add(device[-len("CPU:0") :]), [], [])
        return detections

    monkeypatch.setattr(losses, "compute_rcnn_losses", compute_losses)
    monkeypatch.setattr(RcnnForward, "detect_objects", detect_objects)
    kr.train(data, tmp_path / "run", cpu_replicas=2, epochs=2, batch_size=4, **SMALL_DETECTOR_OVERRIDES)

    first_epoch, last_epoch = read_run_history(tmp_path / "run")
    assert last_epoch["loss"] < first_epoch["loss"]
    assert call_counts == {"traces": 2, "host_syncs": 2 + 1}  # after each epoch, and at step 16
    # A batch that mixes landscape and portrait images is padded beyond 64 pixels in both dimensions.
    bucket_shapes = [shape for shape in batch_shapes if min(shape) == 64]
    assert len(set(bucket_shapes)) <= 7
    assert len(bucket_shapes) > 0.8 * len(batch_shapes)
    assert validation_devices == {"CPU:0", "CPU:1"}


def test_multi_worker_strategy_uses_nccl(monkeypatch):
    tf_config = {"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", dict)  # opens no connection
    strategy_arguments = strategy._create_multi_worker_strategy()
    assert strategy_arguments["communication_options"].implementation.name == "NCCL"
