"""Tests for the label files of a flat ImageNet validation directory."""

import numpy as np
import pytest
import scipy.io
from layouts import read_labels_by_split, read_problems, write_class_directories, write_file, write_image

from keras_resnet.api.inspect import inspect_dataset

SYNSET_IDS = ["n01440764", "n02119789"]
VALIDATION_LABELS = {
    "ILSVRC2012_val_00000001": SYNSET_IDS[1],
    "ILSVRC2012_val_00000002": SYNSET_IDS[0],
    "ILSVRC2012_val_00000003": SYNSET_IDS[1],
}


@pytest.fixture
def imagenet_directory(tmp_path):
    write_class_directories(tmp_path / "train", SYNSET_IDS)
    for stem in VALIDATION_LABELS:
        write_image(tmp_path / f"val/images/{stem}.JPEG")
    return tmp_path


def write_label_list(root):
    rows = enumerate(VALIDATION_LABELS.items())
    lines = [f"{stem}.JPEG\t{synset_id}\t0\t{index}\t9\t9\n" for index, (stem, synset_id) in rows]
    write_file(root / "val/notes.txt", "".join(lines))


def write_kaggle_solution(root):
    lines = [f"{stem},{label} 1 2 30 40 {label} 5 6 7 8 \n" for stem, label in VALIDATION_LABELS.items()]
    write_file(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(lines))


def write_devkit_ground_truth(root):
    return write_file(root / "devkit/data/ILSVRC2012_validation_ground_truth.txt", "1\n449\n1\n")


def write_devkit(root):
    dtype = [("ILSVRC2012_ID", object), ("WNID", object)]
    synsets = np.array([(1, SYNSET_IDS[1]), (449, SYNSET_IDS[0])], dtype)
    scipy.io.savemat(write_devkit_ground_truth(root).with_name("meta.mat"), {"synsets": synsets})


@pytest.mark.parametrize("write_labels", [write_label_list, write_kaggle_solution, write_devkit])
def test_label_file_defines_the_validation_split(write_labels, imagenet_directory):
    write_labels(imagenet_directory)
    labels = read_labels_by_split(imagenet_directory)["validation"]
    assert list(labels.values()) == list(VALIDATION_LABELS.values())
    assert inspect_dataset(imagenet_directory)["splits"] == {"train": 8, "validation": 3}


def test_missing_devkit_metadata_is_reported(imagenet_directory):
    write_devkit_ground_truth(imagenet_directory)
    assert "meta.mat" in read_problems(imagenet_directory)
