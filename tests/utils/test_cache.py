"""Reuse, repair and eviction of cache entries."""

import os

import numpy as np
import pytest
from data_helpers import open_train_val_splits, write_tfrecord
from helpers import encode_image, make_image, write_classification_dataset

from keras_resnet import Preprocessing
from keras_resnet.data import center_crops
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER
from keras_resnet.utils import cache


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_RESNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(center_crops, "MIN_CACHED_CROP_COUNT", 1)
    return tmp_path / "cache"


def load_train_crops(data):
    train_split, _ = open_train_val_splits(data)
    loader = center_crops.CenterCropLoader(train_split, Preprocessing(resize=8, crop=8))
    return next(iter(loader.build_batches(SEQUENTIAL_ORDER, 100)))["image"].numpy()


def get_file_sizes(directory):
    return {path: path.stat().st_size for path in directory.iterdir()}


@pytest.mark.parametrize(
    "kind", [pytest.param("index", marks=pytest.mark.slow), "holdout", "pixels", "records"]
)
def test_truncated_entry_is_rebuilt(kind, cache_directory, tmp_path):
    data = tmp_path / "data"
    if kind == "records":
        data.mkdir()
        rows = [(encode_image(make_image(seed=index)), index % 2, "") for index in range(8)]
        write_tfrecord(data / "train.tfrecord", rows)
    else:
        write_classification_dataset(data, (("", 4),))
    expected = load_train_crops(data)
    sizes = get_file_sizes(cache_directory / kind)
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    np.testing.assert_array_equal(load_train_crops(data), expected)
    assert get_file_sizes(cache_directory / kind) == sizes


@pytest.mark.slow
def test_modified_image_replaces_the_cached_crops(cache_directory, tmp_path, monkeypatch):
    data = write_classification_dataset(tmp_path / "data", (("train", 2), ("val", 1)))
    load_train_crops(data)
    (data / "train" / "red" / "000.jpg").chmod(0o600)
    load_train_crops(data)
    make_image(color=(0, 0, 0), noise=1).save(data / "train" / "blue" / "000.jpg")
    modified_crops = load_train_crops(data)
    assert modified_crops[0].max() < 5
    assert len(list((cache_directory / "pixels").iterdir())) == 1
    monkeypatch.delattr(center_crops.CenterCropLoader, "_decode_all")  # a cache miss now raises
    np.testing.assert_array_equal(load_train_crops(data), modified_crops)


def test_trim_evicts_only_the_least_recently_used_evictable_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250)
    holdout = cache.CacheEntry("holdout", "oldest", ".npy")
    used, unused, newest = (cache.CacheEntry("index", key, ".json") for key in "abc")
    for age, entry in enumerate((newest, unused, used, holdout), 1):
        entry.write_json("x" * 100)
        os.utime(entry.path, (1000 - age, 1000 - age))
    user_path = cache_directory / "index" / "user.json"
    user_path.write_text("x" * 1000)
    assert used.read_json(str)
    cache.trim_cache()
    assert set(cache_directory.glob("*/*")) == {holdout.path, used.path, newest.path, user_path}


def test_trim_keeps_a_user_file_named_by_a_hash(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    path = cache_directory / "index" / f"{'0' * 40}.json"
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    cache.trim_cache()
    assert path.exists()
