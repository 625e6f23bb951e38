"""Tests of batching detection images by aspect ratio."""

import numpy as np
import pytest
import tensorflow as tf

from keras_resnet.data.image_dataset import RecordSplit, SamplerConfig
from keras_resnet.tasks.detection.input_pipeline import compute_aspect_buckets

IMAGE_COUNT, BATCH_SIZE = 403, 4


def make_image_sizes(seed):
    """Returns landscape and portrait sizes near three common aspect ratios."""
    rng = np.random.default_rng(seed)
    aspects = rng.choice([4 / 3, 3 / 2, 16 / 9], IMAGE_COUNT) * rng.uniform(0.97, 1.03, IMAGE_COUNT)
    landscape_sizes = np.int32([np.full(IMAGE_COUNT, 800), np.minimum(800 * aspects, 1333)]).T
    return rng.permuted(landscape_sizes, axis=1)


def sample_file_indices(sampler):
    return sampler.build_indices(IMAGE_COUNT)


def sample_record_indices(sampler):
    indices = np.arange(IMAGE_COUNT)
    split = RecordSplit(
        class_names=(),
        read_fn=lambda _: tf.data.Dataset.from_tensor_slices((indices, indices, indices)),
        file_count=1,
        example_count=IMAGE_COUNT,
        source_id="",
        label_map=indices,
    )
    return split.read_examples(sampler).map(lambda name, content, label: label)


@pytest.mark.parametrize("seed", range(5))
def test_buckets_fit_all_images_with_little_padding(seed):
    image_sizes = make_image_sizes(seed)
    bucket_sizes, bucket_ids = compute_aspect_buckets(image_sizes)
    padded_sizes = bucket_sizes[bucket_ids]
    assert len(bucket_sizes) <= 7
    assert (padded_sizes >= image_sizes).all()
    assert padded_sizes.prod(axis=1).sum() < 1.12 * image_sizes.prod(axis=1).sum()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sample_indices", [sample_file_indices, sample_record_indices])
def test_epoch_is_a_permutation_grouped_by_bucket(sample_indices, seed):
    _, bucket_ids = compute_aspect_buckets(make_image_sizes(seed))
    dataset = sample_indices(SamplerConfig(seed, group_ids=bucket_ids, run_length=BATCH_SIZE))
    indices = next(iter(dataset.batch(IMAGE_COUNT))).numpy()
    full_batches = indices[: IMAGE_COUNT - IMAGE_COUNT % BATCH_SIZE].reshape(-1, BATCH_SIZE)
    mixed_batch_count = np.count_nonzero(np.ptp(bucket_ids[full_batches], axis=1))
    assert sorted(indices) == list(range(IMAGE_COUNT))
    assert mixed_batch_count <= 6
