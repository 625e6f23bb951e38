"""Tests of training and evaluation on several replicas and workers, and of device detection."""

import json
import shutil
import signal
import socket
import time
import tomllib

import pytest
import tensorflow as tf
from helpers import (
    REPOSITORY_ROOT,
    TINY_RECIPE,
    compute_max_weight_difference,
    read_run_history,
    start_python,
    wait_for_process,
)

import keras_resnet as kr
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.tasks.image_level.classification.evaluation import compute_classification_metrics
from keras_resnet.tasks.image_level.evaluation import TTAIterator
from keras_resnet.tasks.image_level.runner import build_classification_runner
from keras_resnet.training.strategy import Cluster

# Without random augmentation, the result does not depend on how a batch is sharded.
DETERMINISTIC_OPTIONS = {
    "augment.pad": 0,
    "augment.flip": False,
    "optimizer.clip_norm": 1.0,
    "optimizer.rate": 0.01,
    "precision": "float32",
    "epochs": 1,
    "batch_size": 16,
}
SYNC_NORM_OPTIONS = {**DETERMINISTIC_OPTIONS, "model_options.norm": "sync"}


@pytest.fixture(scope="module")
def single_device_run(image_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("single_device")
    kr.train(image_directory, run_directory, TINY_RECIPE, **DETERMINISTIC_OPTIONS)
    return run_directory


@pytest.fixture
def worker_launcher(image_directory):
    """Yields a function that starts two local workers, each with its run directory. Kills them at teardown."""
    workers = []

    def start_workers(run_directories, options):
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
        for index, run_directory in enumerate(run_directories):
            script = f"""
import keras_resnet as kr
from helpers import TINY_RECIPE

kr.train({str(image_directory)!r}, {str(run_directory)!r}, TINY_RECIPE, strategy="multi_worker", **{options!r})
"""
            tf_config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            workers.append(start_python("-c", script, TF_CONFIG=json.dumps(tf_config), no_proxy="127.0.0.1"))
        return workers

    yield start_workers
    for worker in workers:
        worker.kill()


@pytest.mark.slow
def test_two_replicas_match_a_single_device(single_device_run, image_directory, tmp_path):
    kr.train(image_directory, tmp_path, TINY_RECIPE, strategy="mirrored", cpu_replicas=2, **SYNC_NORM_OPTIONS)
    expected_loss = read_run_history(single_device_run)[0]["loss"]
    assert compute_max_weight_difference(tmp_path, single_device_run) < 1e-5
    assert read_run_history(tmp_path)[0]["loss"] == pytest.approx(expected_loss, abs=1e-5)


@pytest.mark.slow
def test_chief_alone_saves_weights_that_match_a_single_device(single_device_run, worker_launcher, tmp_path):
    chief_run, non_chief_run = tmp_path / "chief", tmp_path / "non_chief"
    for worker in worker_launcher([chief_run, non_chief_run], SYNC_NORM_OPTIONS):
        wait_for_process(worker)
    assert compute_max_weight_difference(chief_run, single_device_run) < 1e-5
    assert not non_chief_run.exists()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_signal_to_a_worker_stops_the_chief(signal_number, worker_launcher, tmp_path):
    chief, worker = worker_launcher([tmp_path] * 2, {"epochs": 5000, "augment.crop": "area"})
    while not (tmp_path / "checkpoint.safetensors").exists() and chief.poll() is None:
        time.sleep(0.05)
    assert chief.poll() is None, chief.communicate()[1]

    worker.send_signal(signal_number)
    _, stderr = chief.communicate(timeout=120)

    assert chief.returncode != 0
    if signal_number == signal.SIGTERM:
        assert "Saved a checkpoint." in stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "cluster_statement",
    [
        "cluster = Cluster('mirrored', 2)",
        "with tf.distribute.MirroredStrategy().scope(): cluster = Cluster()",
    ],
    ids=["mirrored", "user_scope"],
)
def test_distributed_iterator_can_be_deleted_while_prefetching(cluster_statement):
    script = f"""
import tensorflow as tf
from keras_resnet.data.tf_options import disable_autograph, with_pipeline_options
from keras_resnet.training.strategy import Cluster

{cluster_statement}

def build_expensive_batch(index):
    noise = tf.random.normal([600, 600])
    return {{"index": [index], "product": noise @ noise @ noise}}

for epoch in range(20):
    dataset = tf.data.Dataset.range(epoch, 1000).map(disable_autograph(build_expensive_batch))
    distributed = cluster.distribute_dataset(lambda _: with_pipeline_options(dataset))
    batch = cluster.strategy.experimental_local_results(next(iter(distributed)))[0]
    print(int(batch["index"][0]))
"""
    stdout, _ = wait_for_process(start_python("-c", script))
    assert stdout.split() == [str(epoch) for epoch in range(20)]


@pytest.mark.slow
def test_float16_converges_on_two_replicas(image_directory, tmp_path):
    metrics = kr.train(image_directory, tmp_path, TINY_RECIPE, cpu_replicas=2, precision="float16", epochs=5)
    assert metrics["top1"] > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_evaluation_on_two_devices_matches_a_single_device(batch_size, classifier_run, image_directory):
    model = kr.load(classifier_run)
    _, validation_split = open_task_splits(image_directory).get_train_val_splits()
    single_iterator = TTAIterator(build_classification_runner(model), validation_split)
    sharded_runner = build_classification_runner(model, devices=["CPU:0", "CPU:1"])
    sharded_iterator = TTAIterator(sharded_runner, validation_split, batch_size=batch_size)

    expected = compute_classification_metrics(single_iterator, single_iterator)
    actual = compute_classification_metrics(sharded_iterator, sharded_iterator)

    assert actual.metrics == expected.metrics
    assert actual.details["confusion"] == expected.details["confusion"]


@pytest.fixture(scope="module")
def three_replica_logs(image_directory, cached_directory_factory):
    """Returns the stdout and stderr of a process that starts like a command and trains on three replicas."""

    def run_training(directory):
        data = shutil.copytree(image_directory, directory / "data")
        shutil.copytree(data / "train" / "red", data / "train" / "crimson")  # 64 training images in total
        script = f"""
import os
from keras_resnet.cli.startup import load_tensorflow

load_tensorflow()
from keras_resnet.api.quickstart import QUICKSTART_RECIPE
from keras_resnet.api.train import train

train({str(data)!r}, {str(directory / "run")!r}, QUICKSTART_RECIPE, cpu_replicas=3, epochs=1)
print(os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
"""
        stdout, stderr = wait_for_process(start_python("-c", script))
        (directory / "logs.json").write_text(json.dumps({"stdout": stdout, "stderr": stderr}))

    directory = cached_directory_factory("three_replicas", run_training)
    return json.loads((directory / "logs.json").read_text())


@pytest.mark.slow
def test_batch_size_need_not_be_a_multiple_of_the_replica_count(three_replica_logs):
    assert "batch 64" in three_replica_logs["stderr"]
    assert "on the CPU, replicas: 3" in three_replica_logs["stderr"]


@pytest.mark.slow
def test_command_enables_gpu_memory_growth(three_replica_logs):
    assert three_replica_logs["stdout"] == "true\n"


@pytest.fixture
def fake_nvidia_smi(tmp_path, monkeypatch):
    """Puts an nvidia-smi that lists one GPU on PATH."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A10G'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@pytest.mark.usefixtures("fake_nvidia_smi")
def test_gpu_hidden_by_cuda_visible_devices_is_ignored(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "the CPU" in Cluster("mirrored").describe_devices()


@pytest.mark.usefixtures("fake_nvidia_smi")
def test_unusable_gpu_error_has_the_install_command(image_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(kr.InputError, match=r"pip install \".\[cuda\]\""):
        kr.train(image_directory, tmp_path / "run", TINY_RECIPE, strategy="mirrored")


def test_cuda_extra_installs_the_nvidia_libraries():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["cuda"] == ["tensorflow[and-cuda]"]


def test_readme_documents_the_cuda_extra():
    assert ".[cuda]" in (REPOSITORY_ROOT / "README.md").read_text()


def test_successive_mirrored_clusters_all_reduce_different_shapes():
    for size in (2, 3):
        cluster = Cluster("mirrored")
        with cluster.strategy.scope():
            variable = tf.Variable(tf.ones(size))
        cluster.average_variables([variable])
        assert variable.numpy().tolist() == [1] * size
