"""Data leakage: a model stores the hashes of its training images, and evaluation excludes their matches."""

import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import TINY_RECIPE, write_classification_dataset
from PIL import Image

import keras_resnet
from keras_resnet.runs import leakage


class HoldoutRun(NamedTuple):
    """A run on 42 images without splits, so that its validation images were held out."""

    data: Path
    path: Path
    metrics: dict
    model_copy: Path
    saved_model: Path


@pytest.fixture(scope="module")
def holdout_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("holdout_run")
    data, run = write_classification_dataset(directory / "data", (("", 14),)), directory / "run"
    metrics = keras_resnet.train(data, run, TINY_RECIPE, epochs=1)
    model_copy = shutil.copy(run / "model.keras", directory / "copy.keras")
    return HoldoutRun(data, run, metrics, model_copy, keras_resnet.export(run, directory / "export"))


@pytest.fixture
def leaky_directory(image_directory, tmp_path):
    """47 of the 48 training images and the 15 validation images, renamed and saved as PNG without splits."""
    directory = tmp_path / "leaky"
    for index, path in enumerate(sorted(image_directory.glob("*/*/*"))[1:]):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / path.parent.name / f"{index}.png")
    return directory


@pytest.fixture
def model_copy(classifier_run, tmp_path):
    """The classifier's model file, outside its run directory."""
    return shutil.copy(classifier_run / "model.keras", tmp_path / "copy.keras")


@pytest.mark.slow
@pytest.mark.parametrize(
    "get_model",
    [
        pytest.param(lambda run: run.path, id="run"),
        pytest.param(lambda run: run.path / "model.keras", id="file"),
        pytest.param(lambda run: run.model_copy, id="copied_file"),
        pytest.param(lambda run: keras_resnet.load(run.model_copy), id="keras_model"),
        pytest.param(lambda run: run.saved_model, id="export_version"),
        pytest.param(lambda run: run.saved_model.parent, id="export_root"),
    ],
)
def test_training_data_is_evaluated_on_its_holdout(get_model, holdout_run):
    assert keras_resnet.evaluate(get_model(holdout_run), holdout_run.data) == holdout_run.metrics


@pytest.mark.slow
def test_moved_training_data_is_evaluated_on_its_holdout(holdout_run, tmp_path):
    moved_data = shutil.copytree(holdout_run.data, tmp_path / "moved")
    assert keras_resnet.evaluate(holdout_run.model_copy, moved_data) == holdout_run.metrics


@pytest.mark.slow
def test_other_data_is_evaluated_in_full(holdout_run, tmp_path):
    data = write_classification_dataset(tmp_path / "other", (("", 4),), image_size=(48, 32))
    assert keras_resnet.evaluate(holdout_run.model_copy, data)["examples"] == 12


@pytest.mark.slow
def test_export_metadata_omits_the_data_path(holdout_run):
    metadata_path = holdout_run.saved_model / "assets.extra" / "keras_resnet.json"
    assert str(holdout_run.data) not in metadata_path.read_text()


@pytest.mark.slow
def test_split_all_overrides_the_holdout(holdout_run):
    assert keras_resnet.evaluate(holdout_run.path, holdout_run.data, split="all")["examples"] == 42
    assert holdout_run.metrics["examples"] < 42 / 3


def test_model_file_stores_12_bytes_per_training_image(model_copy):
    with zipfile.ZipFile(model_copy) as archive:
        assert archive.getinfo("assets/training_images.bin").file_size == 48 * 12


@pytest.mark.slow
def test_model_file_excludes_leaked_images(model_copy, leaky_directory):
    assert keras_resnet.evaluate(model_copy, leaky_directory)["examples"] == 15


@pytest.mark.slow
def test_export_excludes_leaked_images(model_copy, leaky_directory, tmp_path, capsys):
    saved_model = keras_resnet.export(model_copy, tmp_path / "export", data=leaky_directory)
    assert "Data leakage: excluded 47 of 62" in capsys.readouterr().err
    assert keras_resnet.evaluate(saved_model, leaky_directory)["examples"] == 15


@pytest.mark.slow
def test_ensemble_excludes_the_training_images_of_any_member(classifier_run, leaky_directory):
    trained_model = keras_resnet.load(classifier_run)
    untrained_model = keras_resnet.build("resnet8", weights=None, class_names=trained_model.class_names)
    assert keras_resnet.evaluate([untrained_model, trained_model], leaky_directory)["examples"] == 15


@pytest.mark.slow
def test_split_all_includes_leaked_images(model_copy, leaky_directory):
    assert keras_resnet.evaluate(model_copy, leaky_directory, split="all")["examples"] == 62


def test_fully_leaked_data_is_rejected(classifier_run, image_directory):
    with pytest.raises(keras_resnet.InputError, match="trained on all 48"):
        keras_resnet.evaluate(classifier_run, image_directory / "train")


def test_split_all_accepts_fully_leaked_data(classifier_run, image_directory):
    assert keras_resnet.evaluate(classifier_run, image_directory / "train", split="all")["examples"] == 48


@pytest.mark.slow
def test_fine_tuning_merges_background_hashes_with_the_backbone_hashes(
    classifier_run, leaky_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(leakage, "MAX_EAGER_HASH_COUNT", 0)
    data = write_classification_dataset(tmp_path / "data", (("train", 4), ("val", 2)), image_size=(48, 48))
    Image.open(data / "train/red/000.jpg").save(data / "val/red/copy.png")
    shutil.copy(data / "val/red/copy.png", leaky_directory / "red")
    backbone = keras_resnet.export(classifier_run, tmp_path / "backbone", backbone=True)
    run = tmp_path / "fine_tuned"
    metrics = keras_resnet.train(data, run, TINY_RECIPE, model=backbone, epochs=1, precision="float32")
    assert metrics["examples"] == 6
    assert keras_resnet.evaluate(run, leaky_directory)["examples"] == 15
