"""Distributed training: GPU detection, `tf.distribute` strategies, and collectives over replicas and workers."""

import collections
import contextlib
import functools
import glob
import json
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.layers.tf_kernels import is_cpu_only
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError, check_choice
from keras_resnet.utils.types import Dataset, Tensor


def _list_gpu_names() -> list[str]:
    devices = tf.config.get_visible_devices("GPU")
    return [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in devices]


def _has_nvidia_gpu() -> bool:
    if glob.glob("/dev/nvidia[0-9]*"):
        return True
    program = shutil.which("nvidia-smi")  # WSL has nvidia-smi but no device files
    return bool(program and subprocess.run([program, "-L"], capture_output=True).stdout.startswith(b"GPU"))


def _check_gpu_usable() -> None:
    """Raises InputError if TensorFlow would silently fall back to the CPU, as it does without NVIDIA's libraries."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if not is_hidden and not tf.config.list_physical_devices("GPU") and _has_nvidia_gpu():
        raise InputError(
            "This machine has an NVIDIA GPU that TensorFlow cannot use. Install NVIDIA's libraries with "
            'pip install ".[cuda]" in the clone (or pip install "tensorflow[and-cuda]"); if they are installed, '
            "TF_CPP_MIN_LOG_LEVEL=0 shows what is wrong. To train on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )


def _create_logical_cpus(count: int) -> list[str]:
    """Hides the GPUs, splits the CPU into `count` logical devices, and returns their names."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_visible_devices([], "GPU")
        if len(tf.config.get_logical_device_configuration(cpu) or [None]) < count:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    except RuntimeError as error:
        raise InputError(f"cpu_replicas={count} must be set before TensorFlow runs any op.") from error
    return [f"CPU:{index}" for index in range(count)]


@functools.cache
def _get_mirrored_strategy() -> Any:
    """Returns the process's strategy over all local devices.

    A second instance would reuse the first one's collective keys, and its all-reduce would fail on other shapes.
    """
    return tf.distribute.MirroredStrategy()


def _create_multi_worker_strategy() -> Any:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        task = config["task"]
        config["cluster"][task["type"]][task["index"]]  # raises if the cluster omits this task
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            "--strategy multi_worker needs TF_CONFIG, such as "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from error
    # With AUTO, TensorFlow sends even GPU gradients through the hosts over gRPC.
    backends = tf.distribute.experimental.CommunicationImplementation
    backend = backends.AUTO if is_cpu_only() else backends.NCCL
    options = tf.distribute.experimental.CommunicationOptions(implementation=backend)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the strategy makes workers ignore SIGTERM
    return strategy


class Cluster:
    """A `tf.distribute` strategy with its replicas and workers.

    Args:
        strategy: "default" (one device), "mirrored" (all local GPUs) or "multi_worker" (configured by TF_CONFIG).
        cpu_replicas: The number of logical CPU devices to mirror over, instead of GPUs.

    Attributes:
        devices: The names of this worker's devices. Empty if there is only one replica.
        is_chief: Whether this is the worker that validates and writes files.
    """

    def __init__(self, strategy: str = "default", cpu_replicas: int | None = None) -> None:
        check_choice("strategy", strategy, ("default", "mirrored", "multi_worker"))
        if cpu_replicas is not None and (strategy == "multi_worker" or cpu_replicas < 1):
            raise InputError(f"--cpu_replicas={cpu_replicas} must be positive, with --strategy mirrored.")
        if not cpu_replicas:
            _check_gpu_usable()
        if strategy == "multi_worker":
            self.strategy = _create_multi_worker_strategy()
        elif cpu_replicas:
            devices = _create_logical_cpus(cpu_replicas)
            self.strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
        elif strategy == "mirrored":
            self.strategy = _get_mirrored_strategy()
        else:
            self.strategy = tf.distribute.get_strategy()
        with self.strategy.scope():
            self._is_default_strategy = not tf.distribute.has_strategy()
        self.replica_count: int = self.strategy.num_replicas_in_sync
        self.devices: Sequence[str] = self.strategy.extended.worker_devices if self.replica_count > 1 else ()
        self.worker_count = self.replica_count // max(1, len(self.devices))
        self.is_chief = self.worker_count == 1 or bool(self.strategy.extended.should_checkpoint)
        self._all_reduce_fn = tf.function(self._all_reduce, autograph=False)
        self._average_fns: dict[tuple[int, ...], Any] = {}

    def describe_devices(self) -> str:
        """Returns a description such as "2 x NVIDIA H100, replicas: 2"."""
        gpu_counts = collections.Counter(_list_gpu_names()[: max(1, len(self.devices))])
        hardware = " and ".join(f"{count} x {name}" for name, count in gpu_counts.items()) or "the CPU"
        workers = f" of each of {self.worker_count} workers" if self.worker_count > 1 else ""
        return f"{hardware}{workers}, replicas: {self.replica_count}"

    @contextlib.contextmanager
    def mirror_variables(self, model: keras.Model) -> Iterator[None]:
        """Temporarily mirrors, in place, the variables of a model that was built outside the strategy's scope.

        On exit the model gets its original variables back, with the trained values.
        """
        is_mirrored = self.strategy.extended.variable_created_in_scope
        variables = [variable for variable in model.variables if not is_mirrored(variable.value)]
        originals = [variable.value for variable in variables]
        values = [variable.numpy() for variable in variables]
        with self.strategy.scope():
            for variable, value in zip(variables, values, strict=True):
                internals.set_backend_variable(variable, value)
        # Traced functions capture the original variables, so they are removed and restored with them.
        traced_functions = model.predict_function, model.test_function
        model.predict_function = model.test_function = None
        try:
            yield
        finally:
            for variable, original in zip(variables, originals, strict=True):
                original.assign(variable.numpy())
                internals.set_backend_variable(variable, original)
            model.predict_function, model.test_function = traced_functions

    def distribute_dataset(self, dataset_fn: Callable[[Any], Dataset]) -> Any:
        """Returns a dataset with one batch per replica per step. `dataset_fn` takes a `tf.distribute.InputContext`."""
        options = tf.data.Options()
        if not self._is_default_strategy:
            # A strategy's iterator frees its dataset before it stops its prefetching thread, which then
            # crashes the process. After any graph rewrite, the pipeline owns a copy of the dataset.
            options.experimental_optimization.noop_elimination = True
        return self.strategy.distribute_datasets_from_function(
            lambda context: dataset_fn(context).with_options(options)
        )

    def sum_over_replicas(self, values: Any) -> Any:
        """Returns the all-reduced sum of a nested structure of tensors. Call it in a replica context."""
        if self.replica_count == 1:
            return values
        return tf.distribute.get_replica_context().all_reduce("SUM", values)

    def _all_reduce(self, values: Tensor) -> Tensor:
        sums = self.strategy.run(lambda: self.sum_over_replicas(tf.identity(values)))
        return self.strategy.experimental_local_results(sums)[0]

    def sum_over_workers(self, *values: float) -> list[float]:
        """Returns the sum of each value over the workers. Every worker must call this at the same point."""
        if self.worker_count == 1:
            return list(values)
        return (self._all_reduce_fn(tf.constant(values, tf.float64)).numpy() / len(self.devices)).tolist()

    def broadcast_from_chief(self, value: float) -> float:
        """Returns the chief's `value` on every worker. Every worker must call this at the same point."""
        return self.sum_over_workers(float(value) if self.is_chief else 0.0)[0]

    def is_equal_across_workers(self, *values: int) -> bool:
        """Returns whether all workers passed the same `values`. Every worker must call this at the same point."""
        means = np.array(self.sum_over_workers(*values)) / self.worker_count
        return not self.sum_over_workers(float(np.any(means != values)))[0]

    def average_variables(self, variables: Sequence[Any]) -> None:
        """Sets each replica's copy of `variables` to the mean of all. Keras lets batch norm statistics diverge."""
        if self.replica_count == 1 or not variables:
            return

        def assign_means() -> None:
            totals = self.sum_over_replicas([tf.identity(variable) for variable in variables])
            for variable, total in zip(variables, totals, strict=True):
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=total / self.replica_count)

        average_fn = tf.function(lambda: self.strategy.run(assign_means), autograph=False)
        self._average_fns.setdefault(tuple(map(id, variables)), average_fn)()  # traces once per variable list


def distribute_over_devices(function: Callable[..., Any], devices: Sequence[str]) -> Callable[..., Any]:
    """Returns a version of `function`, which takes one batch, that shards the batch over `devices`.

    Short shards are padded with the last image, because oneDNN fails on an empty batch. The padding's outputs
    are dropped.
    """

    def run_sharded(batch: Tensor) -> Any:
        batch_size = tf.shape(batch)[0]
        shard_size = -(-batch_size // len(devices))
        outputs = []
        for index, device in enumerate(devices):
            shard = tf.gather(batch, tf.minimum(index * shard_size + tf.range(shard_size), batch_size - 1))
            with tf.device(device):
                outputs.append(function(shard))
        return keras.tree.map_structure(lambda *shards: tf.concat(shards, 0)[:batch_size], *outputs)

    return run_sharded if len(devices) > 1 else function
