"""Loading a corrupt SavedModel."""

import json
import shutil

import pytest

import keras_resnet as kr
from keras_resnet.storage.export_directory import EXPORT_METADATA_PATH


def truncate_to_half(data):
    return data[: len(data) // 2]


def remove_classes_key(data):
    metadata = json.loads(data)
    del metadata["classes"]
    return json.dumps(metadata).encode()


def rename_crop_key(data):
    return data.replace(b'"crop"', b'"unknown"')


@pytest.mark.parametrize(
    ("relative_path", "corrupt_content"),
    [
        pytest.param(EXPORT_METADATA_PATH, truncate_to_half, id="truncated-metadata"),
        pytest.param(EXPORT_METADATA_PATH, remove_classes_key, id="missing-key"),
        pytest.param(EXPORT_METADATA_PATH, rename_crop_key, id="unknown-preprocessing-key"),
        pytest.param(EXPORT_METADATA_PATH, lambda _: b"[]", id="metadata-is-a-list"),
        pytest.param("saved_model.pb", truncate_to_half, id="truncated-graph"),
        pytest.param("saved_model.pb", lambda _: b"", id="empty-graph"),
    ],
)
def test_error_names_the_corrupt_file(
    relative_path, corrupt_content, classifier_saved_model, image_directory, tmp_path
):
    path = shutil.copytree(classifier_saved_model, tmp_path / "1") / relative_path
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(kr.InputError, match=str(path)):
        kr.predict(tmp_path, image_directory / "val")
