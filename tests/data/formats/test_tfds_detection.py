"""Tests for the detection datasets of TensorFlow Datasets."""

import io

import pytest
from helpers import encode_image, make_image, write_tfds_dataset

from keras_resnet.api.datasets import open_task_splits
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER
from keras_resnet.data.loading import DataOptions


def make_example(index, **object_features):
    from tensorflow_datasets.core.features import BBox

    return {
        "image": io.BytesIO(encode_image(make_image(seed=index))),
        "image/filename": f"{index}.jpg",
        "objects": [{"bbox": BBox(0.25, 0.125, 0.75, 0.5), **object_features}],
    }


def make_voc_example(index):
    example = make_example(index, label=7, pose=0, is_truncated=False, is_difficult=True)
    return example | {"labels": [], "labels_no_difficult": []}


def make_coco_example(index):
    return make_example(index, label=15, id=1, area=900, is_crowd=True) | {"image/id": index}


def load_train_val_splits(name, make_dataset_example, data_directory):
    """Writes 2 examples for each of train, validation and test, and opens the dataset."""
    indices_by_split = {"train": (0, 1), "validation": (2, 3), "test": (4, 5)}
    splits = {split: list(map(make_dataset_example, indices)) for split, indices in indices_by_split.items()}
    write_tfds_dataset(name, data_directory, splits)
    return open_task_splits(f"tfds:{name}", DataOptions(str(data_directory))).get_train_val_splits()


def read_sample_indices(split):
    return [int(index) for _, _, index in split.images.read_examples(SEQUENTIAL_ORDER)]


@pytest.mark.slow
def test_voc_is_converted(tmp_path):
    training, validation = load_train_val_splits("voc/2007", make_voc_example, tmp_path)
    assert (len(training), len(validation)) == (4, 2)
    assert read_sample_indices(training) == [0, 1, 2, 3]
    annotation = training.samples[0].objects[0]
    assert annotation.name == "cat"
    assert annotation.box == (11, 15, 48, 48)  # VOC is 1-based, so an xmin of 12 starts at 11
    assert (annotation.difficult, annotation.crowd) == (True, False)


def test_coco_is_converted(tmp_path):
    training, validation = load_train_val_splits("coco/2017", make_coco_example, tmp_path)
    assert (len(training), len(validation)) == (2, 2)
    assert read_sample_indices(training) == [0, 1]
    annotation = training.samples[0].objects[0]
    assert training.category_ids[annotation.name] == 17
    assert annotation.box == (12, 16, 48, 48)
    assert (annotation.difficult, annotation.crowd) == (False, True)
