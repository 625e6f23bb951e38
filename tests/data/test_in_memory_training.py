"""`train` on a user's `tf.data.Dataset`, which may shuffle, augment and carry class names."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY_RECIPE
from user_model_helpers import make_labeled_arrays

import keras_resnet as kr


@pytest.fixture(scope="module")
def shuffled_run(image_directory, tmp_path_factory):
    """Trains a built-in model on a shuffled dataset with one-hot labels, with a loss on logits."""
    keras.utils.set_random_seed(0)
    dataset = keras.utils.image_dataset_from_directory(
        image_directory / "train", label_mode="categorical", image_size=(16, 16), verbose=False
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    # A smaller batch would often have no example of some class.
    recipe = TINY_RECIPE.changed({"epochs": 10, "reference_batch": 20})
    directory = tmp_path_factory.mktemp("shuffled")
    metrics = kr.train(dataset, directory, recipe, loss=loss)
    return SimpleNamespace(dataset=dataset, loss=loss, recipe=recipe, directory=directory, metrics=metrics)


@pytest.mark.slow
def test_training_on_shuffled_dataset_converges(shuffled_run):
    assert shuffled_run.metrics["top1"] > 0.8


@pytest.mark.slow
def test_reshuffled_dataset_matches_finished_run(shuffled_run):
    metrics = kr.train(
        shuffled_run.dataset, shuffled_run.directory, shuffled_run.recipe, loss=shuffled_run.loss
    )
    assert metrics == shuffled_run.metrics


@pytest.mark.slow
def test_class_names_are_read_from_dataset(shuffled_run, image_directory):
    (prediction,) = kr.predict(shuffled_run.directory, image_directory / "val/red/000.jpg")
    assert prediction["classes"][0] == "red"


@pytest.mark.slow
def test_validation_classes_are_matched_by_name(image_directory, tmp_path):
    def load_dataset(split, class_names):
        return keras.utils.image_dataset_from_directory(
            image_directory / split, class_names=class_names, image_size=(16, 16)
        )

    train_dataset = load_dataset("train", ["blue", "green", "red"])
    val_dataset = load_dataset("val", ["red", "blue", "green"])
    # A smaller batch would often have no example of some class.
    recipe = TINY_RECIPE.changed({"epochs": 12, "reference_batch": 24})
    assert kr.train(train_dataset, tmp_path, recipe, validation_data=val_dataset)["top1"] > 0.9


def make_augmented_dataset():
    """Returns 48 grayscale images whose brightness changes on each read, and a list with one item per read."""
    reads = []

    def count_read():
        reads.append(1)
        return np.float32(len(reads))

    def scale_brightness(image, label):
        read_count = tf.reshape(tf.numpy_function(count_read, [], tf.float32), [])
        return tf.cast(image[..., 0], tf.float32) * (0.5 + read_count % 97 / 200), label

    return tf.data.Dataset.from_tensor_slices(make_labeled_arrays()).map(scale_brightness), reads


def test_augmented_dataset_requires_validation_data(tmp_path):
    dataset, _ = make_augmented_dataset()
    with pytest.raises(kr.InputError, match="Pass validation_data"):
        kr.train(dataset, tmp_path, TINY_RECIPE)


@pytest.mark.slow
def test_augmented_dataset_is_read_once_per_epoch(tmp_path):
    """An extra pass would reshuffle a shuffled dataset, and make a seeded run nondeterministic."""
    dataset, reads = make_augmented_dataset()
    read_counts = []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: read_counts.append(len(reads)))
    validation_data = make_labeled_arrays(9, seed=1)
    kr.train(dataset, tmp_path, TINY_RECIPE, validation_data=validation_data, epochs=3, callbacks=[callback])
    assert np.diff(read_counts).tolist() == [48, 48]
