"""TensorFlow Datasets: storage locations and file formats."""

import io
import json
import os
from unittest import mock

import numpy as np
import pytest
from helpers import encode_image, make_image, write_tfds_dataset

import keras_resnet
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.data.formats import tfds
from keras_resnet.data.loading import DataOptions


@pytest.mark.parametrize(
    ("data_dir", "environment_data_dir", "is_local"),
    [
        (None, "", True),
        ("/data", "gs://bucket", True),
        ("gs://bucket/data", "/data", False),
        (None, "gs://bucket", False),
    ],
)
def test_credential_lookup_is_disabled_only_for_local_data(data_dir, environment_data_dir, is_local):
    # TFDS is a mock, so no lookup happens while NO_GCE_CHECK is unset.
    with (
        mock.patch.object(tfds, "_import_tfds"),
        mock.patch.dict(os.environ, TFDS_DATA_DIR=environment_data_dir),
    ):
        del os.environ["NO_GCE_CHECK"]
        tfds.get_tfds_builder("cifar10", data_dir)
        assert ("NO_GCE_CHECK" in os.environ) == is_local


def test_array_record_format_is_rejected(tmp_path):
    example = {"id": "1", "image": np.asarray(make_image((32, 32))), "label": 1}
    write_tfds_dataset("cifar10", tmp_path, {"train": [example], "test": [example]})
    (info_path,) = tmp_path.rglob("dataset_info.json")
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {"fileFormat": "array_record"}))
    with pytest.raises(keras_resnet.InputError, match="holds array_record files"):
        open_task_splits("tfds:cifar10", DataOptions(str(tmp_path))).get_train_val_splits()


@pytest.mark.slow
def test_cifar10_recipe_reads_tfds_by_default(tmp_path):
    images = [io.BytesIO(encode_image(make_image((32, 32), seed), "PNG")) for seed in range(30)]
    rows = [{"id": str(index), "image": image, "label": index % 10} for index, image in enumerate(images)]
    write_tfds_dataset("cifar10", tmp_path, {"train": rows[:20], "test": rows[20:]})
    run = tmp_path / "run"
    metrics = keras_resnet.train(None, run, "cifar10", model="resnet8", epochs=1, data_dir=str(tmp_path))
    assert metrics["examples"] == 10
    assert len(keras_resnet.load(run).class_names) == 10
