"""Compares our backbone with keras.applications' under a custom head, in plain `fit` and `predict`."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case

BATCH = 16
SIZES = ((224, 224), (192, 256))
POLICIES = ("float32", "mixed_bfloat16")
STEPS_PER_ROUND = {"fit": 2, "frozen fit": 5, "predict": 5}


def build_classifier(package: Any, size: tuple[int, int], frozen: bool, flat: bool) -> Any:
    import keras

    backbone = package.ResNet50(include_top=False, weights=None, input_shape=(*size, 3))
    backbone.trainable = not frozen
    images = backbone.input if flat else keras.Input((*size, 3))
    features = backbone.output if flat else backbone(images)
    pooled = keras.layers.GlobalAveragePooling2D()(features)
    model = keras.Model(images, keras.layers.Dense(10, dtype="float32")(pooled))
    # XLA is off for both, as it is by default on a CPU.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-6, 0.9), loss, jit_compile=False)
    return model


def run_job(
    use_keras_resnet: bool, job: str, policy: str, size: tuple[int, int], flat: bool = False
) -> Iterator[int]:
    import keras
    import tensorflow as tf

    import keras_resnet

    keras.config.set_dtype_policy(policy)
    model = build_classifier(
        keras_resnet if use_keras_resnet else keras.applications, size, job == "frozen fit", flat
    )
    images = tf.random.uniform((BATCH, *size, 3), 0, 255)
    batches = tf.data.Dataset.from_tensors((images, np.arange(BATCH) % 10)).repeat(STEPS_PER_ROUND[job])
    options = tf.data.Options()
    options.autotune.enabled = False  # or each short round ends by waiting for the autotuner
    batches = batches.with_options(options)
    while True:
        if job == "predict":
            model.predict(batches, verbose=0)
        else:
            model.fit(batches, shuffle=False, verbose=0)
        yield BATCH * STEPS_PER_ROUND[job]


def build_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for policy, job, size in itertools.product(POLICIES, STEPS_PER_ROUND, SIZES):
        contenders = {
            "keras_resnet": partial(run_job, True, job, policy, size),
            "keras.applications": partial(run_job, False, job, policy, size),
        }
        if job == "predict" and size == SIZES[0]:
            contenders["keras_resnet, built flat"] = partial(run_job, True, job, policy, size, flat=True)
        yield Case(f"{policy}, {job}, {size[0]}x{size[1]}", contenders)
