"""Tests of the check that a repeated run has the settings, data and loss in its run.json."""

import functools
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SMALL_SEGMENTER_RECIPE, TINY_RECIPE, make_image, write_classification_dataset
from PIL import Image

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir


def make_arrays(image_count=16, seed=0):
    images = np.stack([make_image((16, 16), 100 * seed + index) for index in range(image_count)])
    return images, np.arange(image_count) % 2


def copy_run_with_recipe_values(run_directory, destination, values):
    """Returns a copy of the run whose run.json has `values` in its recipe."""
    metadata_file = shutil.copytree(run_directory, destination) / "run.json"
    metadata = json.loads(metadata_file.read_text())
    metadata["recipe"] |= values
    metadata_file.write_text(json.dumps(metadata))
    return destination


def test_added_images_are_rejected(classifier_run, tmp_path):
    data = write_classification_dataset(tmp_path, (("train", 17), ("val", 5)))
    with pytest.raises(kr.InputError, match=r"data: '48 \+ 15 images.* -> '51 \+ 15"):
        kr.train(data, classifier_run, TINY_RECIPE, epochs=8)


@pytest.mark.slow
def test_flipped_mask_with_the_same_pixel_counts_is_rejected(segmentation_directory, tmp_path):
    data = shutil.copytree(segmentation_directory, tmp_path / "data")
    mask_file, mask = data / "train/masks/0.png", np.zeros((47, 61), np.uint8)
    mask[10:20, 10:20] = 1
    Image.fromarray(mask).save(mask_file)
    recipe = SMALL_SEGMENTER_RECIPE.changed({"iterations": 1})
    metrics = kr.train(data, tmp_path / "run", recipe)
    assert kr.train(data, tmp_path / "run", recipe) == metrics

    Image.fromarray(mask[:, ::-1]).save(mask_file)
    with pytest.raises(kr.InputError, match="the images or the labels have changed, for training"):
        kr.train(data, tmp_path / "run", recipe)


@pytest.mark.slow
def test_changed_loss_with_the_same_name_is_rejected(tmp_path):
    def make_loss(power):
        return lambda y_true, y_pred: keras.ops.sum(keras.ops.abs(y_true - y_pred) ** power, -1)

    train = functools.partial(kr.train, make_arrays(), tmp_path, TINY_RECIPE, epochs=1)
    metrics = train(loss=make_loss(2))
    assert train(loss=make_loss(2)) == metrics
    with pytest.raises(kr.InputError, match="loss: '<lambda>' now computes other values"):
        train(loss=make_loss(3))


@pytest.mark.slow
def test_tf_dataset_is_compared_by_content_regardless_of_order(tmp_path):
    def train(images, labels):
        dataset = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(16).batch(4)
        return kr.train(dataset, tmp_path, TINY_RECIPE, validation_data=make_arrays(4, seed=1), epochs=1)

    images, labels = make_arrays()
    metrics = train(images, labels)
    assert train(images[::-1], labels[::-1]) == metrics
    for changed_arrays in ((images, 1 - labels), make_arrays(seed=2)):
        with pytest.raises(kr.InputError, match=r"(?s)have changed, for training.*keras_resnet.train\(data"):
            train(*changed_arrays)


@pytest.mark.slow
def test_edit_in_the_middle_of_an_uncompressed_image_is_rejected(tmp_path):
    data = tmp_path / "data"
    for index in range(8):
        class_directory = data / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        make_image((400, 400), index).save(class_directory / f"{index}.bmp")
    kr.train(data, tmp_path / "run", TINY_RECIPE, epochs=1)

    image = Image.open(data / "a/0.bmp").copy()
    image.paste((0, 0, 0), (180, 180, 220, 220))
    image.save(data / "a/0.bmp")
    with pytest.raises(kr.InputError, match="the images or the labels have changed"):
        kr.train(data, tmp_path / "run", TINY_RECIPE, epochs=1)


@pytest.mark.parametrize(
    ("saved_values", "overrides"),
    [
        pytest.param({"iterations": 64_000, "augment.least_area": 0.5}, {}, id="unused_values"),
        pytest.param({}, {"model_options.shortcut": "A"}, id="default_model_option"),
        pytest.param(
            {"head_scale": 1, "label_smoothing": 0}, {"label_smoothing": 0}, id="integers_for_floats"
        ),
    ],
)
def test_equivalent_recipe_is_accepted(saved_values, overrides, classifier_run, image_directory, tmp_path):
    run_directory = copy_run_with_recipe_values(classifier_run, tmp_path / "run", saved_values)
    metrics = kr.train(
        image_directory, run_directory, TINY_RECIPE, epochs=8, precision="float32", **overrides
    )
    assert metrics == RunDir(classifier_run).read_metrics()


def test_changed_model_option_is_rejected(classifier_run, image_directory):
    with pytest.raises(kr.InputError, match="shortcut: 'A' -> 'B'"):
        kr.train(image_directory, classifier_run, TINY_RECIPE, epochs=8, **{"model_options.shortcut": "B"})
