"""A run records its data options, which `evaluate` and `export` then apply."""

import shutil

import pytest
from helpers import write_classification_dataset

import keras_resnet

pytestmark = pytest.mark.slow

IMAGE_PATTERN = "{split}/{class}-*.jpg"


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Returns a dataset in class directories, its copy with the classes in the file names, and a run on that."""
    root = tmp_path_factory.mktemp("recorded")
    nested = write_classification_dataset(root / "nested", (("train", 8), ("val", 3)), ("red", "green"))
    for path in nested.glob("*/*/*.jpg"):
        copy = root / "flat" / path.parts[-3] / f"{path.parent.name}-{path.name}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    settings = {"model": "resnet8", "weights": None, "image_size": 32, "epochs": 1}
    keras_resnet.train(root / "flat", root / "run", image_pattern=IMAGE_PATTERN, **settings)
    return nested, root / "flat", root / "run"


def test_evaluate_applies_the_pattern_of_the_run(directories, capsys):
    _, flat, run = directories
    assert keras_resnet.evaluate(run / "model.keras", flat)["examples"] == 6
    assert f"--image_pattern '{IMAGE_PATTERN}'" in capsys.readouterr().err


def test_evaluate_detects_data_in_another_layout(directories):
    nested, flat, run = directories
    assert keras_resnet.evaluate(run, nested)["top1"] == keras_resnet.evaluate(run, flat)["top1"]


def test_export_applies_the_pattern_of_the_run(directories, tmp_path):
    _, flat, run = directories
    version = keras_resnet.export(run, tmp_path / "export", data=flat)
    with pytest.raises(keras_resnet.InputError, match="--image_pattern"):
        keras_resnet.evaluate(version, flat)
