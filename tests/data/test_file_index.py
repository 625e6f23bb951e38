"""The cached index of image files."""

import errno
from unittest import mock

import pytest
from data_helpers import open_train_val_splits
from helpers import make_image, write_classification_dataset

from keras_resnet import InputError
from keras_resnet.data import file_index
from keras_resnet.image import pillow_io


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KERAS_RESNET_CACHE", str(tmp_path_factory.mktemp("cache")))


def index_files(*paths):
    return dict(file_index.iter_image_infos(paths, "split"))


@pytest.mark.parametrize("file_name", ["image.jpg", "image_without_suffix"])
def test_transient_read_error_is_not_cached(file_name, tmp_path):
    path = str(tmp_path / file_name)
    make_image().save(path, "JPEG")
    with mock.patch.object(pillow_io, "open", side_effect=OSError(errno.EIO, "I/O error"), create=True):
        assert index_files(path)[path].problem
    assert not index_files(path)[path].problem


def test_valid_image_is_inspected_only_once(tmp_path):
    valid_path, invalid_path = str(tmp_path / "valid.jpg"), str(tmp_path / "invalid.jpg")
    make_image().save(valid_path)
    (tmp_path / "invalid.jpg").touch()
    expected = index_files(valid_path, invalid_path)
    with mock.patch.object(
        pillow_io, "inspect_image_file", wraps=pillow_io.inspect_image_file
    ) as inspect_mock:
        assert index_files(valid_path, invalid_path) == expected
    assert inspect_mock.call_args_list == [mock.call(invalid_path)]


def test_modified_file_is_inspected_again(tmp_path):
    data = write_classification_dataset(tmp_path)
    train_split, _ = open_train_val_splits(data)
    assert not train_split.left_out
    (data / "train/red/000.jpg").write_bytes(b"")
    train_split, _ = open_train_val_splits(data)
    assert list(train_split.left_out.values()) == ["empty"]


def test_high_failure_rate_is_an_error(tmp_path):
    data = write_classification_dataset(tmp_path)
    for index in range(20):
        (data / "train" / "red" / f"empty{index}.jpg").touch()
    with pytest.raises(InputError, match="20 of 68 images cannot be used"):
        open_train_val_splits(data)
