"""Training and inference rates. Ours reads and augments real files; peers get batches from memory."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case

# Batch size, image size, steps per round, multiply-accumulates.
SIZES = {
    "resnet50": (16, 224, 4, 4.089e9),
    "resnet20": (128, 32, 30, 40.55e6),
    "resnet110": (128, 32, 6, 252.9e6),
}
TIMM_NAMES = {
    "preactresnet50": "resnetv2_50",
    "resnext50": "resnext50_32x4d",
    "densenet121": "densenet121",
    "res2net50": "res2net50_26w_4s",
    "iresnet50": "resnet50",  # timm has no iResNet; this has its parameters and 1% less work
    "resnet50": "resnet50",
}


def _get_batch_config(name: str) -> tuple[int, int, int]:
    return SIZES.get(name, (16, 224, 2))[:3]


def run_matmul() -> Iterator[float]:
    import torch

    matrix = torch.randn(2048, 2048).bfloat16()
    while True:
        for _ in range(5):
            matrix @ matrix
        yield 5 * 2 * 2048**3


def train_keras_resnet(name: str, data: Path, replicas: int | None = None) -> Iterator[int]:
    from keras_resnet.cli.startup import load_tensorflow

    load_tensorflow()
    from keras_resnet import RECIPES
    from keras_resnet.api.datasets import open_task_splits
    from keras_resnet.data.image_dataset import SamplerConfig
    from keras_resnet.models.initialization import ModelInit
    from keras_resnet.models.zoo import get_architecture
    from keras_resnet.storage.run_directory import RunDir
    from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner
    from keras_resnet.training.loop import TrainingLoop
    from keras_resnet.training.strategy import Cluster

    batch_size, image_size, steps = _get_batch_config(name)
    cluster = Cluster(cpu_replicas=replicas)
    directory = data / ("cifar10-jpeg" if image_size == 32 else "imagenet-sample")
    split = open_task_splits(directory, is_for_training=False).get_evaluation_split()
    recipe = RECIPES["cifar10" if image_size == 32 else "imagenet"].changed(
        {"batch_size": batch_size, "optimizer.rate": 0.01}
    )
    learner = ClassificationLearner(recipe, split, split, ModelInit(get_architecture(name)))
    loop = TrainingLoop(learner, RunDir(tempfile.gettempdir()), cluster, "auto", accumulate=1)
    batches = iter(
        cluster.distribute_dataset(
            lambda _: learner.build_train_dataset(
                SamplerConfig(0), batch_size // cluster.replica_count, 0, 1
            ).repeat()
        )
    )
    while True:
        for _ in range(steps):
            float(loop.trainer.take_step(batches, 1.0)[0]["loss"])
        yield batch_size * steps


def _build_stock_cifar_model(depth: int) -> Any:
    import keras
    from keras import layers

    def apply_conv_norm(x: Any, width: int, stride: int = 1) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(width, 3, stride, "same", use_bias=False)(x))

    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(apply_conv_norm(inputs, 16))
    for width in (width for width in (16, 32, 64) for _ in range((depth - 2) // 6)):
        added_channels = width - x.shape[-1]
        y = apply_conv_norm(layers.ReLU()(apply_conv_norm(x, width, 2 if added_channels else 1)), width)
        x = layers.ReLU()(
            y + (keras.ops.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, added_channels)]) if added_channels else x)
        )
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def train_stock_keras(name: str, policy: str) -> Iterator[int]:
    import keras
    import tensorflow as tf

    batch_size, image_size, steps = _get_batch_config(name)
    keras.config.set_dtype_policy(policy)
    model = (
        keras.applications.ResNet50(weights=None)
        if image_size == 224
        else _build_stock_cifar_model(int(name[6:]))
    )
    model.compile(keras.optimizers.SGD(0.001, 0.9), "sparse_categorical_crossentropy")
    batches = tf.data.Dataset.from_tensors(
        (tf.random.normal((batch_size, image_size, image_size, 3)), np.arange(batch_size) % 10)
    ).repeat(steps)
    options = tf.data.Options()
    options.autotune.enabled = False  # or each short `fit` ends by waiting for the autotuner
    batches = batches.with_options(options)
    while True:
        model.fit(batches, shuffle=False, verbose=0)
        yield batch_size * steps


def train_pytorch(name: str) -> Iterator[int]:
    import torch

    from benchmarks import torch_nets

    batch_size, image_size, steps = _get_batch_config(name)
    model = torch_nets.create_model(TIMM_NAMES.get(name, name))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=True)
    images, labels = torch.randn(batch_size, 3, image_size, image_size), torch.arange(batch_size) % 10
    while True:
        for _ in range(steps):
            torch_nets.train_step(model, optimizer, images, labels)
        yield batch_size * steps


def infer_keras_resnet(name: str) -> Iterator[int]:
    import keras_resnet
    from keras_resnet.api.model_loading import open_model

    runner = open_model(keras_resnet.build(name, weights=None)).build_runner("bfloat16")
    images = np.random.default_rng(0).integers(0, 256, (16, 224, 224, 3), np.uint8)
    while True:
        yield sum(len(runner.score_fn(images)) for _ in range(3))


def infer_timm(name: str) -> Iterator[int]:
    import torch

    from benchmarks import torch_nets

    model, images = torch_nets.create_model(TIMM_NAMES[name]).eval(), torch.randn(16, 3, 224, 224)
    with torch.inference_mode():
        while True:
            yield sum(len(torch_nets.forward(model, images)) for _ in range(3))


def build_training_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for name, (batch_size, _, _, macs) in SIZES.items():
        contenders = {
            "keras_resnet": partial(train_keras_resnet, name, data),
            "Stock Keras, float32": partial(train_stock_keras, name, "float32"),
            "Stock Keras, bfloat16": partial(train_stock_keras, name, "mixed_bfloat16"),
            "PyTorch, bfloat16": partial(train_pytorch, name),
        }
        if name != "resnet110":
            contenders["keras_resnet, two replicas"] = partial(train_keras_resnet, name, data, 2)
        yield Case(f"Training {name}, batch {batch_size}", contenders, flops=6 * macs)


def build_family_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for name in TIMM_NAMES:
        if name not in SIZES:
            yield Case(
                f"Training {name}",
                {
                    "keras_resnet": partial(train_keras_resnet, name, data),
                    "timm": partial(train_pytorch, name),
                },
            )
        yield Case(
            f"Inference {name}",
            {"keras_resnet": partial(infer_keras_resnet, name), "timm": partial(infer_timm, name)},
        )
