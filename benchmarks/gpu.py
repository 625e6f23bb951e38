"""ResNet-50 training on the local GPUs: the `imagenet` recipe from JPEG files, against Keras's own training step."""

import io
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import Case

BATCH_SIZE, IMAGE_SHAPE, CLASS_COUNT = 256, (224, 224, 3), 10
ACTIVATIONS_PER_IMAGE = 22_000_000
EPOCH_SIZE, TIMED_EPOCHS = 76_800, 3
STEPS_PER_ROUND = 60


def _generate_jpeg(seed: int) -> bytes:
    """Returns a 500x375 JPEG of about 100 kB, which is typical of ImageNet."""
    pixels = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_dataset(jpegs: list[bytes], directory: Path) -> None:
    """Writes a fifth of `jpegs` as validation images, and hard-links the others into `EPOCH_SIZE` training images."""
    val_count = len(jpegs) // 5
    for index, jpeg in enumerate(jpegs):
        is_train = index >= val_count
        path = directory / ("train" if is_train else "val") / f"class{index % CLASS_COUNT}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
        for link_index in range(1, EPOCH_SIZE // (len(jpegs) - val_count) if is_train else 0):
            os.link(path, path.with_stem(f"{index}-{link_index}"))


def train_recipe(data: Path, run_directory: Path) -> Iterator[dict[str, float]]:
    """Runs the recipe once, and yields the rate of each epoch after the first, which includes compilation."""
    import keras_resnet

    keras_resnet.train(data, run_directory, "imagenet", strategy="mirrored", epochs=1 + TIMED_EPOCHS)
    for line in (run_directory / "history.jsonl").read_text().splitlines()[1:]:
        yield {"rate": json.loads(line)["images_per_second"]}


def _build_model_and_batch(use_keras_resnet: bool) -> tuple[Any, tuple[np.ndarray, np.ndarray]]:
    """Returns a compiled ResNet-50 in the recipe's precision, and one replica's micro-batch."""
    import keras
    import tensorflow as tf

    import keras_resnet
    from keras_resnet.graph.precision import resolve_precision
    from keras_resnet.training import gradient_accumulation

    precision = resolve_precision("auto")
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    # keras.applications also strides in the first convolution, so both models have the same FLOPs.
    builder = (
        partial(keras_resnet.ResNet50, stride_in="1x1") if use_keras_resnet else keras.applications.ResNet50
    )
    model = builder(weights=None, classes=CLASS_COUNT, input_shape=IMAGE_SHAPE)
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy")

    replica_batch_size = BATCH_SIZE // model.distribute_strategy.num_replicas_in_sync
    bytes_per_image = ACTIVATIONS_PER_IMAGE * tf.as_dtype(precision).size
    max_bytes = gradient_accumulation.get_max_activation_bytes()
    step_count = gradient_accumulation.compute_accumulation_steps(
        replica_batch_size, bytes_per_image, max_bytes
    )
    images = np.random.default_rng(0).integers(
        0, 256, (replica_batch_size // step_count, *IMAGE_SHAPE), np.uint8
    )
    return model, (images, np.arange(len(images)) % CLASS_COUNT)


def _measure_rates(run_steps: Callable[[int], Any], batch_size: int) -> Iterator[dict[str, float]]:
    """Yields the rate of `run_steps(step_count)`, which must block until its steps finish, after a warmup."""
    run_steps(5)
    while True:
        start = time.perf_counter()
        run_steps(STEPS_PER_ROUND)
        yield {"rate": STEPS_PER_ROUND * batch_size / (time.perf_counter() - start)}


def train_on_device_batch(use_keras_resnet: bool) -> Iterator[dict[str, float]]:
    """Yields the rate of Keras's XLA-compiled step on one GPU, with no input pipeline and no copies."""
    import tensorflow as tf

    model, arrays = _build_model_and_batch(use_keras_resnet)
    batch = tuple(tf.identity(array) for array in arrays)
    model.make_train_function()

    def run_steps(step_count: int) -> None:
        logs = [model.train_function([batch]) for _ in range(step_count)]
        float(logs[-1]["loss"])

    yield from _measure_rates(run_steps, len(arrays[0]))


def fit_stock_mirrored() -> Iterator[dict[str, float]]:
    """Yields the rate of keras.applications' `fit` under MirroredStrategy, on a batch in host memory."""
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model, batch = _build_model_and_batch(use_keras_resnet=False)
    options = tf.data.Options()
    options.autotune.enabled = False  # or each `fit` ends by waiting for the autotuner
    batches = tf.data.Dataset.from_tensors(batch).repeat().with_options(options)
    dataset = strategy.distribute_datasets_from_function(lambda _: batches)

    def run_steps(step_count: int) -> None:
        model.fit(dataset, steps_per_epoch=step_count, shuffle=False, verbose=0)

    yield from _measure_rates(run_steps, len(batch[0]) * strategy.num_replicas_in_sync)


def build_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    if not shutil.which("nvidia-smi"):
        print("Skipping the group gpu: nvidia-smi is not on PATH.", file=sys.stderr)
        return
    sample_jpegs = [path.read_bytes() for path in sorted((data / "imagenet-sample").rglob("*.JPEG"))]
    write_dataset(sample_jpegs or [_generate_jpeg(seed) for seed in range(250)], temp_directory / "data")
    recipe_name = f"The imagenet recipe, from {'ImageNet' if sample_jpegs else 'synthetic'} JPEG files"
    contenders = {
        recipe_name: partial(train_recipe, temp_directory / "data", temp_directory / "run"),
        "Its model, XLA, batch on one GPU": partial(train_on_device_batch, True),
        "keras.applications, XLA, batch on one GPU": partial(train_on_device_batch, False),
        "keras.applications, fit under MirroredStrategy": fit_stock_mirrored,
    }
    yield Case("Training ResNet-50", contenders, is_sequential=True, max_rounds={recipe_name: TIMED_EPOCHS})
