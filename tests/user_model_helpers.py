"""Plain Keras models, a custom loss and in-memory data, as a user would pass them to `train`."""

import keras
import numpy as np
from helpers import CLASS_COLORS, build_small_model, make_image
from keras import layers

import keras_resnet as kr

SHORT_RUN_OVERRIDES = {"precision": "float32", "epochs": 2, "batch_size": 16}
# Full-batch SGD on `make_labeled_arrays()`, without weight decay or augmentation.
PLAIN_SGD_RECIPE = kr.Recipe(
    epochs=1,
    reference_batch=48,
    optimizer=kr.Optimizer(rate=0.1, weight_decay=0),
    schedule=kr.Schedule("steps"),
    augment=kr.Augment("centre", flip=False),
)


def make_labeled_arrays(image_count=48, seed=0):
    """Returns uint8 images of shape (image_count, 16, 16, 3), and their indices into `CLASS_COLORS`."""
    labels = np.arange(image_count) % 3
    colors = list(CLASS_COLORS.values())
    images = [
        make_image((16, 16), 1000 * seed + index, colors[label], 40) for index, label in enumerate(labels)
    ]
    return np.stack(images), labels


def build_small_cnn(units=3, activation="softmax", **dense_options):
    """Returns a Sequential classifier whose initial weights are the same on each call."""
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Rescaling(1 / 64, -2),
            layers.Conv2D(8, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(units, activation, **dense_options),
        ]
    )


def build_resnet_with_custom_head(units=3):
    backbone = build_small_model("resnet", include_top=False, pooling="avg")
    head = [layers.Dense(8, "relu", name="hidden"), layers.Dropout(0.1), layers.Dense(units, name="logits")]
    return keras.Sequential([keras.Input((16, 16, 3)), backbone, *head])


@keras.saving.register_keras_serializable("tests")
class SubclassedCNN(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv = layers.Conv2D(8, 3, activation="relu")
        self.dense = layers.Dense(3, "softmax")

    def call(self, images):
        return self.dense(keras.ops.mean(self.conv(images / 64 - 2), (1, 2)))


def compute_squared_error(targets, scores):
    return keras.ops.sum(keras.ops.square(targets - scores), -1)
