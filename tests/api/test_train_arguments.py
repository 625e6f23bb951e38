"""The errors of `train` for invalid in-memory data, model objects, losses and callbacks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import TINY_RECIPE
from user_model_helpers import SubclassedCNN, build_small_cnn, compute_squared_error, make_labeled_arrays

import keras_resnet as kr

IMAGES, LABELS = make_labeled_arrays()


class UnserializableModel(SubclassedCNN):
    """Has no `get_config`, which Keras needs if a constructor argument is an array."""

    def __init__(self, array):
        super().__init__()


class CustomTrainStepModel(SubclassedCNN):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: (IMAGES / 255, LABELS), "must range from 0 to 255"),
        (lambda: (IMAGES, LABELS[:-1]), "N numeric images and N labels"),
        (lambda: (IMAGES.transpose(0, 3, 1, 2), LABELS), r"\(height, width, 3\)"),
        (lambda: (IMAGES, LABELS - 1), "class indices, counted from 0"),
        (lambda: tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).repeat(), "is infinite"),
        (lambda: tf.data.Dataset.from_tensor_slices(IMAGES), "pairs"),
    ],
    ids=["unit-range", "label-count", "channels-first", "negative-label", "infinite", "unlabeled"],
)
def test_invalid_data_is_rejected(make_data, message, tmp_path):
    with pytest.raises(kr.InputError, match=message):
        kr.train(make_data(), tmp_path, TINY_RECIPE)


@pytest.mark.parametrize(
    ("build_model", "options", "message"),
    [
        (lambda: UnserializableModel(np.zeros(2)), {}, "Keras cannot save"),
        (lambda: kr.ResNet8, {}, "Call it first"),
        (CustomTrainStepModel, {}, "overrides train_step"),
        (build_small_cnn, {"weights": "imagenet"}, "already built"),
        (build_small_cnn, {"image_size": 32}, "takes 16 pixels"),
    ],
    ids=["unserializable", "builder-function", "custom-train-step", "weights", "image-size"],
)
def test_invalid_model_is_rejected(build_model, options, message, tmp_path):
    with pytest.raises(kr.InputError, match=message):
        kr.train((IMAGES, LABELS), tmp_path, TINY_RECIPE, model=build_model(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ["one", "two"]}, "need 3 class_names"),
        ({"loss": "no such loss"}, "must be a Keras loss"),
        ({"loss": compute_squared_error, "label_smoothing": 0.1}, "do that in the loss"),
        ({"callbacks": [print]}, "Callback objects"),
    ],
    ids=["class-name-count", "unknown-loss", "label-smoothing-with-custom-loss", "callback-type"],
)
def test_invalid_option_is_rejected(options, message, tmp_path):
    with pytest.raises(kr.InputError, match=message):
        kr.train((IMAGES, LABELS), tmp_path, TINY_RECIPE, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param(
            {"callbacks": [keras.callbacks.EarlyStopping("val_accuracy")]},
            "the logs have .*val_top1",
            marks=pytest.mark.slow,
        ),
        ({"class_names": ["a", "a"]}, "a name twice"),
        ({"validation_data": "images"}, "not a path"),
        pytest.param(
            {"augment.layers": [{"class_name": "RandomSpin"}]}, "RandomSpin", marks=pytest.mark.slow
        ),
    ],
    ids=["unknown-monitor", "duplicate-class-name", "validation-path", "unknown-augmentation-layer"],
)
def test_invalid_option_is_rejected_with_float_images(options, message, tmp_path):
    # Bicubic resizing overshoots [0, 255] like this, so the pixel range must not be the error.
    images = np.random.default_rng(0).uniform(-10, 270, (24, 16, 16, 3))
    with pytest.raises(kr.InputError, match=message):
        kr.train((images, np.arange(24) % 2), tmp_path, TINY_RECIPE, epochs=1, **options)
