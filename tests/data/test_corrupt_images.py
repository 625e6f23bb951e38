"""Training on images that are corrupt, or that are deleted during the run."""

import json
import shutil

import pytest
from helpers import TINY_RECIPE, encode_image, make_image, write_classification_dataset

import keras_resnet
from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner

pytestmark = pytest.mark.slow


def write_corrupt_png(path):
    """Writes a PNG with a valid header and trailer, so that only decoding detects the corruption."""
    data = bytearray(encode_image(make_image(seed=len(str(path))), "PNG"))
    data[100:400] = bytes(300)
    path.write_bytes(data)


@pytest.mark.parametrize("crop", ["centre", "area"])
def test_corrupt_images_are_skipped(crop, tmp_path, capsys):
    data = write_classification_dataset(tmp_path / "data")
    empty_path = data / "train/red/empty.jpg"
    corrupt_paths = [data / "train/red/corrupt.png", data / "val/red/corrupt.png"]
    empty_path.touch()
    for path in corrupt_paths:
        write_corrupt_png(path)
    metrics = keras_resnet.train(data, tmp_path / "run", TINY_RECIPE, **{"augment.crop": crop})
    expected_paths = {str(path) for path in (empty_path, *corrupt_paths)}
    assert metrics["examples"] == 15
    assert set(json.loads((tmp_path / "run" / "left_out.json").read_text())) == expected_paths
    stderr = capsys.readouterr().err
    for path in expected_paths:
        assert stderr.count(f"Skipped {path}") == 1


def test_deleted_dataset_raises_instead_of_hanging(tmp_path, monkeypatch):
    data = write_classification_dataset(tmp_path / "data")
    monkeypatch.setattr(ClassificationLearner, "initialize_from_data", lambda *_: shutil.rmtree(data))
    with pytest.raises(keras_resnet.InputError, match="can no longer be read"):
        keras_resnet.train(data, tmp_path / "run", TINY_RECIPE, **{"augment.crop": "area"})
