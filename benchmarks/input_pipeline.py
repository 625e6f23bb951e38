"""Input pipeline benchmarks, from JPEG files to augmented batches."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import Case

BATCH = 8
RECIPES, RECIPE_BATCH = ("imagenet", "imagenet-modern", "imagenet-fast"), 256


def _iter_rounds(batches: Any, image_count: int) -> Iterator[int]:
    """Consumes `image_count` images per round, enough that prefetching between rounds is negligible."""
    iterator = iter(batches)
    while True:
        for _ in range(image_count // BATCH):
            next(iterator)
        yield image_count


def _open_repeated_split(directory: Path) -> Any:
    """Returns the directory's split repeated to 20,000 files, so that no epoch ends within the benchmark."""
    from keras_resnet.api.datasets import open_task_splits

    split = open_task_splits(directory, is_for_training=False).get_evaluation_split()
    repeat_count = 20_000 // len(split)
    return replace(split, paths=split.paths * repeat_count, labels=split.labels.repeat(repeat_count))


def run_keras_resnet(directory: Path, image_count: int) -> Iterator[int]:
    from keras_resnet import Augment, Preprocessing
    from keras_resnet.data.image_dataset import SamplerConfig
    from keras_resnet.tasks.image_level.input_pipeline import TrainingPipeline

    pipeline = TrainingPipeline(_open_repeated_split(directory), Augment("area"), Preprocessing())
    yield from _iter_rounds(pipeline.build_batches(SamplerConfig(0), BATCH), image_count)


def _build_recipe_batches(recipe: str, split: Any, size: int) -> tuple[Any, Any]:
    """Returns a recipe's pipeline and its batches at the end of training, when images are largest."""
    from keras_resnet import RECIPES, Preprocessing
    from keras_resnet.data.image_dataset import SamplerConfig
    from keras_resnet.tasks.image_level.input_pipeline import TrainingPipeline

    pipeline = TrainingPipeline(split, RECIPES[recipe].augment, Preprocessing())
    return pipeline, pipeline.build_batches(SamplerConfig(0), size, progress=0.99)


def measure_rate_per_core(
    recipe: str, directory: Path, size: int = RECIPE_BATCH
) -> Iterator[dict[str, float]]:
    """Yields images per second of CPU time, summed over all threads."""
    _, batches = _build_recipe_batches(recipe, _open_repeated_split(directory), size)
    iterator, count = iter(batches), 8
    # The timer keeps running between rounds, so that prefetching is counted.
    start = time.process_time()
    while True:
        for _ in range(count):
            next(iterator)
        end = time.process_time()
        yield {"rate": count * size / (end - start), "pixels": batches.element_spec["image"].shape[1]}
        start = end


def _measure_element_rate(dataset: Any, count: int) -> float:
    from keras_resnet.data.tf_options import with_pipeline_options

    # One element in `count` reaches Python, whose cost for each would hide that of a fast stage.
    iterator = iter(with_pipeline_options(dataset.shard(count, 0)))
    next(iterator)
    start = time.perf_counter()
    next(iterator)
    return count / (time.perf_counter() - start)


def measure_serial_stages(
    recipe: str, directory: Path, tfrecord_directory: Path, size: int = RECIPE_BATCH
) -> Iterator[dict[str, float]]:
    """Yields images per second for each serial stage of the pipeline, and their minimum as "rate"."""
    import tensorflow as tf

    from keras_resnet.api.datasets import open_task_splits
    from keras_resnet.data.image_dataset import SamplerConfig
    from keras_resnet.data.pipeline import BatchLoader
    from keras_resnet.tasks.image_level.input_pipeline import MAX_PARALLEL_BATCHES

    order, files = SamplerConfig(0), _open_repeated_split(directory)
    _write_records(directory, tfrecord_directory)
    shards = open_task_splits(tfrecord_directory).get_evaluation_split()
    pipeline, batches = _build_recipe_batches(recipe, files, size)
    image = tf.zeros(batches.element_spec["image"].shape[1:], tf.uint8)
    # Without decoding, this measures failure tracking and the copy into a batch.
    batching = BatchLoader().build_batches(
        files.read_examples(order), order, lambda content, label, seed: {"image": image, "label": label}, size
    )
    batch = next(iter(batching))
    loaded_batches = tf.data.Dataset.counter().map(
        lambda index: {**batch, "position": batch["position"] + index}
    )
    transformed_batches = pipeline.apply_batch_transforms(loaded_batches, order, parallel_calls=1)
    while True:
        stages = {
            "listing files": _measure_element_rate(files.read_examples(order).enumerate(), len(files)),
            "reading TFRecords": _measure_element_rate(
                shards.read_examples(order).enumerate(), 2 * len(shards)
            ),
            "batching": size * _measure_element_rate(batching, 32),
        }
        transform_rate = size * _measure_element_rate(transformed_batches, 32)
        slowest = min(*stages.values(), transform_rate * MAX_PARALLEL_BATCHES)
        yield {"rate": slowest, **stages, f"finishing, each of {MAX_PARALLEL_BATCHES} calls": transform_rate}


def _write_records(directory: Path, tfrecord_directory: Path) -> None:
    """Writes 16 TFRecord shards, each with all the images of `directory`."""
    import tensorflow as tf

    tfrecord_directory.mkdir()
    first, *others = (tfrecord_directory / f"train-{index:05}-of-00016" for index in range(16))
    with tf.io.TFRecordWriter(str(first)) as writer:
        for label, path in enumerate(sorted(directory.glob("*/*"))):
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(path.read_bytes())
            example.features.feature["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    for other in others:
        other.hardlink_to(first)


def run_decoding_only(directory: Path, image_count: int) -> Iterator[int]:
    """Measures the upper bound: reading files and decoding random crops, with no further processing."""
    import tensorflow as tf

    def decode(path: Any) -> Any:
        data, draws = tf.io.read_file(path), tf.random.uniform([3])
        size = tf.cast(tf.image.extract_jpeg_shape(data)[:2], tf.float32)
        extent = size * tf.sqrt(0.08 + 0.72 * draws[0])
        window = tf.cast(tf.concat([draws[1:] * (size - extent), extent], 0), tf.int32)
        return tf.size(tf.io.decode_and_crop_jpeg(data, window, 3))

    paths = tf.data.Dataset.from_tensor_slices(list(map(str, directory.glob("*/*")))).repeat()
    yield from _iter_rounds(paths.map(decode, 2 * os.cpu_count()).batch(BATCH).prefetch(2), image_count)


def run_stock_keras(directory: Path, image_count: int) -> Iterator[int]:
    import keras
    import tensorflow as tf

    crop, flip = keras.layers.RandomCrop(224, 224), keras.layers.RandomFlip("horizontal")
    files = keras.utils.image_dataset_from_directory(
        directory, batch_size=BATCH, image_size=(256, 256), verbose=False
    )
    yield from _iter_rounds(
        files.repeat().map(lambda x, y: (flip(crop(x)), y), tf.data.AUTOTUNE).prefetch(2), image_count
    )


def run_torchvision_loader(directory: Path, image_count: int) -> Iterator[int]:
    import torch
    import torchvision
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    files = torchvision.datasets.ImageFolder(
        directory, augment, loader=partial(torchvision.io.decode_image, mode="RGB")
    )
    sampler = torch.utils.data.RandomSampler(files, num_samples=10**7)
    workers = len(os.sched_getaffinity(0))
    yield from _iter_rounds(
        torch.utils.data.DataLoader(
            files, BATCH, sampler=sampler, num_workers=workers, multiprocessing_context="fork"
        ),
        image_count,
    )


def build_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    loaders = {"keras_resnet": run_keras_resnet, "torchvision, uint8 tensors": run_torchvision_loader}
    directory = data / "imagenet-sample"
    others = {"image_dataset_from_directory": run_stock_keras, "JPEG decoding alone": run_decoding_only}
    yield Case(
        "ImageNet files",
        {name: partial(loader, directory, 4000) for name, loader in (loaders | others).items()},
    )
    yield Case(
        "ImageNet recipes, one core",
        {recipe: partial(measure_rate_per_core, recipe, directory) for recipe in RECIPES},
        unit="Images/CPU-second",
    )
    yield Case(
        "ImageNet recipes, slowest serial stage",
        {
            recipe: partial(measure_serial_stages, recipe, directory, temp_directory / recipe)
            for recipe in RECIPES
        },
    )
    large_image_directory = temp_directory / "large"
    for index, path in enumerate(sorted(directory.glob("*/*"))[:16]):
        (large_image_directory / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.open(path).convert("RGB").resize((4000, 3000)).save(
            large_image_directory / str(index % 2) / f"{index}.jpg", quality=92
        )
    yield Case(
        "12-megapixel photos",
        {name: partial(loader, large_image_directory, 400) for name, loader in loaders.items()},
    )
