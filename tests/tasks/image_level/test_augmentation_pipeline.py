"""Determinism and parallelism of augmentation in the training pipeline."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from data_helpers import open_train_val_splits

from keras_resnet import RECIPES, Augment, Preprocessing
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.tasks.image_level.input_pipeline import TrainingPipeline


def build_pipeline(data, augment):
    train_split, _ = open_train_val_splits(data)
    return TrainingPipeline(train_split, augment, Preprocessing(resize=16, crop=16))


def stack_images(batches, batch_count):
    return np.stack([batch["image"] for batch in batches.take(batch_count)])


def list_parallel_call_counts(dataset):
    """Returns `num_parallel_calls` of each map that computes new images, in pipeline order."""
    counts = [count for source in dataset._inputs() for count in list_parallel_call_counts(source)]
    if hasattr(dataset, "_map_func"):
        ops = dataset._map_func.function.graph.get_operations()
        image_op_types = {op.type for op in ops if any(output.dtype == tf.uint8 for output in op.outputs)}
        if image_op_types - {"Placeholder", "Identity", "GatherV2"}:
            counts.append(int(getattr(dataset, "_num_parallel_calls", 1)))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("crop", ["centre", "area"])
def test_seed_determines_batches_with_every_augmentation(crop, image_directory):
    options = {"trivial": True, "erase": 0.5, "mixup": 0.2, "cutmix": 1.0, "colour_noise": 0.1}
    augment = Augment(crop, pad=2, layers=(keras.layers.RandomRotation(0.2),), **options)
    pipeline = build_pipeline(image_directory, augment)
    images, same_seed_images, other_seed_images = (
        stack_images(pipeline.build_batches(SamplerConfig(seed), 16), 5) for seed in (1, 1, 2)
    )
    assert images.dtype == np.uint8
    np.testing.assert_array_equal(images, same_seed_images)
    assert (images != other_seed_images).any()


@pytest.mark.parametrize(
    "augment",
    [
        pytest.param(RECIPES["imagenet-modern"].augment, id="imagenet-modern"),
        pytest.param(
            Augment("centre", pad=2, colour_noise=0.1, erase=0.5), id="center", marks=pytest.mark.slow
        ),
        pytest.param(Augment("area", layers=(keras.layers.RandomRotation(0.2),)), id="keras-layer"),
    ],
)
def test_augmentation_has_bounded_parallelism(augment, image_directory):
    batches = build_pipeline(image_directory, augment).build_batches(SamplerConfig(0), 8)
    *earlier_counts, batch_call_count = list_parallel_call_counts(batches)
    assert earlier_counts
    assert min(earlier_counts) > 1
    assert 1 < batch_call_count <= 8


@pytest.mark.slow
def test_keras_layer_is_seeded_by_batch_position(image_directory):
    augment = Augment("centre", flip=False, layers=(keras.layers.RandomBrightness(0.3),))

    def load_images(augment, sampler, batch_count):
        return stack_images(build_pipeline(image_directory, augment).build_batches(sampler, 8), batch_count)

    images = load_images(augment, SamplerConfig(1), 4)
    resumed_images = load_images(augment, SamplerConfig(1, skip_count=16), 2)
    np.testing.assert_array_equal(resumed_images, images[2:])
    unaugmented_images = load_images(replace(augment, layers=()), SamplerConfig(1), 4)
    brightness_offsets = (np.float32(images) - unaugmented_images).mean((2, 3, 4))
    assert np.abs(brightness_offsets[0] - brightness_offsets[1]).max() > 30


@pytest.mark.slow
def test_keras_layer_without_a_seed_generator_runs_sequentially(image_directory):
    augment = Augment("area", layers=(keras.layers.Rescaling(0.5),))
    batches = build_pipeline(image_directory, augment).build_batches(SamplerConfig(0), 8)
    assert list_parallel_call_counts(batches)[-1] == 1
    assert next(iter(batches))["image"].numpy().max() <= 128
