"""ImageNet-style TFRecord files."""

import json
import shutil

import numpy as np
import pytest
from data_helpers import open_train_val_splits, write_tfrecord
from helpers import TINY_RECIPE, encode_image, make_image, require_weights

import keras_resnet
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER


@pytest.fixture
def train_only_directory(tmp_path):
    rows = [(encode_image(make_image(seed=index)), 1 + index % 2, "") for index in range(40)]
    write_tfrecord(tmp_path / "train-00000-of-00001", rows)
    return tmp_path


def read_label_names(split):
    examples = split.read_examples(SEQUENTIAL_ORDER).as_numpy_iterator()
    return [split.class_names[label] for _, _, label in examples]


def test_validation_split_is_held_out_from_training_records(train_only_directory):
    train_split, validation_split = open_train_val_splits(train_only_directory)
    validation_labels = read_label_names(validation_split)
    assert len(read_label_names(train_split)) == len(train_split)
    assert len(validation_labels) == 40 - len(train_split)
    assert set(validation_labels) == {"1", "2"}


@pytest.mark.slow
def test_training_is_evaluated_on_the_held_out_records(train_only_directory):
    _, validation_split = open_train_val_splits(train_only_directory)
    metrics = keras_resnet.train(train_only_directory, train_only_directory / "run", TINY_RECIPE, epochs=1)
    assert metrics["examples"] == len(validation_split)


@pytest.mark.slow
def test_one_based_imagenet_records_match_class_directories(shared_directory, archive_extractor, tmp_path):
    require_weights("resnet18.a1_in1k")
    reference = json.loads((shared_directory / "data" / "imagenet-sample.json").read_text())
    sample_directory = archive_extractor("imagenet-sample")
    files, labels = reference["files"][1:33], reference["labels"][1:33]
    expected_top1 = np.mean(np.equal(labels, reference["models"]["resnet18.a1_in1k"]["indices"][1:33]))
    for file in files:
        shutil.copytree((sample_directory / file).parent, tmp_path / "directories" / file.split("/")[0])
    for name, has_synset in (("named", True), ("numbered", False)):
        (tmp_path / name).mkdir()
        rows = [
            ((sample_directory / file).read_bytes(), label + 1, file[:9] if has_synset else "")
            for file, label in zip(files, labels, strict=True)
        ]
        write_tfrecord(tmp_path / name / "validation-00000-of-00001", rows)
    model = keras_resnet.ResNet18()
    for name in ("directories", "named", "numbered"):
        assert keras_resnet.evaluate(model, tmp_path / name)["top1"] == expected_top1, name
