"""Gradient accumulation: splits a batch that does not fit in memory into micro-batches."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_resnet.layers.tf_kernels import is_cpu_only
from keras_resnet.utils import console
from keras_resnet.utils.types import Dataset

_MAX_CPU_ACTIVATION_BYTES = 1.5e9
# The remainder is for the weights, the gradients, the optimizer's slots and cuDNN's workspace.
_GPU_ACTIVATION_FRACTION = 0.5
_DEFAULT_GPU_MEMORY_BYTES = 12 * 10**9


class OutOfMemoryError(Exception):
    """A training step could not allocate its tensors, and did not update the trainable weights."""


def is_out_of_memory(error: tf.errors.OpError) -> bool:
    """Returns whether `error` reports a failed allocation. XLA's autotuner wraps one in another error type."""
    return isinstance(error, tf.errors.ResourceExhaustedError) or "out of memory" in error.message.lower()


def get_gpu_memory_limit() -> int:
    """Returns the smallest allocator limit of the visible GPUs in bytes, or a default if none is reported."""
    # No TensorFlow 2 function returns this limit. A session without a `config` uses the eager context's, and so
    # has the same visible devices, logical devices and memory growth.
    try:
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            devices = session.list_devices()
    except tf.errors.OpError:
        devices = []
    limits = [device.memory_limit_bytes for device in devices if device.device_type == "GPU"]
    if limits and min(limits) > 0:
        return min(limits)
    console.log_info(
        f"TensorFlow reports no GPU memory limit. Assuming {_DEFAULT_GPU_MEMORY_BYTES // 10**9} GB, "
        "unless --accumulate sets the gradient accumulation steps."
    )
    return _DEFAULT_GPU_MEMORY_BYTES


def get_max_activation_bytes() -> float:
    """Returns the memory budget for the activations of one micro-batch."""
    return _MAX_CPU_ACTIVATION_BYTES if is_cpu_only() else _GPU_ACTIVATION_FRACTION * get_gpu_memory_limit()


def compute_accumulation_steps(replica_batch_size: int, bytes_per_image: int, max_bytes: float) -> int:
    """Returns the smallest number of micro-batches per replica whose activations each fit in `max_bytes`."""
    max_micro_batch_size = max(1, int(max_bytes / bytes_per_image))
    return math.ceil(replica_batch_size / max_micro_batch_size)


def split_into_micro_batches(dataset_fn: Callable[[int], Dataset], batch_size: int, count: int) -> Dataset:
    """Returns a dataset in which every `count` consecutive micro-batches hold `batch_size` examples.

    Their sizes differ by at most 1. `dataset_fn` takes a batch size and returns a batched dataset.
    """
    divisor = math.gcd(batch_size, count)
    sizes = [len(indices) for indices in np.array_split(range(batch_size // divisor), count // divisor)]
    dataset = dataset_fn(sum(sizes))
    return dataset.rebatch(sizes) if len(sizes) > 1 else dataset
