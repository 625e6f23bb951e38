"""Tracing and runtime options that all tf.data pipelines share."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_resnet.utils.types import Dataset

# More calls than cores, so that one slow image does not stall those after it.
PARALLEL_CALLS = 2 * (os.cpu_count() or 1)


def disable_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exempts `function` from AutoGraph, which is slow. It must have no Python control flow on tensors."""
    return tf.autograph.experimental.do_not_convert(function)


def with_pipeline_options(dataset: Dataset) -> Dataset:
    """Returns `dataset` without intra-op parallelism, autotuning, auto-sharding and graph optimizations."""
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    # Closing an iterator waits for the autotuner to wake, which can take as long as the pass itself.
    options.autotune.enabled = False
    # `SamplerConfig` does the sharding, and optimizing a pipeline takes longer than a small epoch.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
