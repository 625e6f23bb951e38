"""A model and data on which `keras_resnet.train` and Keras's `fit` take the same steps."""

import keras
import numpy as np
from helpers import CLASS_COLORS, make_image
from keras import layers

import keras_resnet as kr

IMAGE_COUNT, LEARNING_RATE = 24, 0.1
# An epoch is one batch, so the order of the images has no effect.
FULL_BATCH_RECIPE = kr.Recipe(
    epochs=3,
    reference_batch=IMAGE_COUNT,
    optimizer=kr.Optimizer(rate=LEARNING_RATE, weight_decay=0),
    schedule=kr.Schedule("steps"),
    augment=kr.Augment("centre", flip=False),
)


def _make_arrays(image_count, seed):
    labels, colors = np.arange(image_count) % 3, list(CLASS_COLORS.values())
    images = [make_image((16, 16), 1000 * seed + index, colors[label]) for index, label in enumerate(labels)]
    return np.stack(images), labels


TRAIN_DATA = _make_arrays(IMAGE_COUNT, seed=0)
# The last three labels are incorrect, so the validation loss increases and triggers the callbacks.
VALIDATION_DATA = _make_arrays(9, seed=1)[0], np.array([0, 1, 2, 0, 1, 2, 1, 2, 0])


def build_compiled_model(loss="sparse_categorical_crossentropy", **compile_options):
    """Returns a small classifier, which has the same initial weights on every call."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Rescaling(1 / 64, -2),
            layers.Conv2D(8, 3, activation="relu", kernel_regularizer=keras.regularizers.L2(0.01)),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, "softmax", name="scores"),
        ]
    )
    model.compile(keras.optimizers.SGD(LEARNING_RATE, 0.9), loss, **compile_options)
    return model


def run_train(model, run_directory, **options):
    """Trains `model` in place with `keras_resnet.train`."""
    options |= {"validation_data": VALIDATION_DATA, "class_names": list(CLASS_COLORS), "precision": "float32"}
    return kr.train(TRAIN_DATA, run_directory, FULL_BATCH_RECIPE, model=model, **options)


def run_keras_fit(model, epochs=FULL_BATCH_RECIPE.epochs, **options):
    """Trains `model` with Keras's `fit`, and returns the per-epoch values of each log key."""
    options |= {"batch_size": IMAGE_COUNT, "epochs": epochs, "validation_data": VALIDATION_DATA}
    return model.fit(*TRAIN_DATA, verbose=0, **options).history


def assert_same_weights(actual_model, expected_model):
    for actual, expected in zip(actual_model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
