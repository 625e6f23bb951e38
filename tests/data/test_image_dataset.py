"""Sharding of a split among workers."""

import io

import pytest
from data_helpers import open_train_val_splits, write_tfrecord
from helpers import encode_image, make_image, write_tfds_dataset

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.data.loading import DataOptions


def test_worker_shards_cover_an_epoch_without_overlap(image_directory):
    train_split, _ = open_train_val_splits(image_directory)
    shards = [train_split.read_examples(SamplerConfig(7, 0, worker, 2)).take(24) for worker in (0, 1)]
    assert len({name for shard in shards for name, _, _ in shard.as_numpy_iterator()}) == 48


@pytest.mark.slow
@pytest.mark.parametrize("data_format", ["tfrecord", "tfds"])
def test_many_record_files_are_sharded_by_file(data_format, tmp_path):
    images = [encode_image(make_image((32, 32), seed), "PNG") for seed in range(64)]
    if data_format == "tfds":
        rows = [{"id": "", "image": io.BytesIO(image), "label": 0} for image in images]
        write_tfds_dataset("cifar10", tmp_path, {"train": rows}, shard_count=32)
        dataset = open_task_splits("tfds:cifar10", DataOptions(str(tmp_path)))
    else:
        for file_index in range(32):
            rows = [(image, 1, "") for image in images[2 * file_index : 2 * file_index + 2]]
            write_tfrecord(tmp_path / f"train-{file_index:05}-of-00032", rows)
        dataset = open_task_splits(tmp_path)
    split = dataset.get_evaluation_split("train")

    def read_image_indices(worker, skip_count=0):
        examples = split.read_examples(SamplerConfig(7, skip_count, worker, 2)).take(32 - skip_count // 2)
        return [images.index(data) for _, data, _ in examples.as_numpy_iterator()]

    first_shard, second_shard = read_image_indices(0), read_image_indices(1)
    assert sorted(first_shard + second_shard) == list(range(64))
    first_files, second_files = ({index // 2 for index in shard} for shard in (first_shard, second_shard))
    assert first_files.isdisjoint(second_files)
    assert read_image_indices(1, skip_count=20) == second_shard[10:]
