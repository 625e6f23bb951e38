"""Synthetic data sets, small models and auto-configuration helpers that the tests of several tasks share."""

import keras
import numpy as np
from helpers import CLASS_COLORS, format_voc_xml, make_image
from keras import layers
from PIL import Image, ImageDraw

from keras_resnet.api.datasets import open_data, open_task_splits
from keras_resnet.data.loading import DataOptions
from keras_resnet.runs.recipe_resolution import apply_auto_values, resolve_recipe
from keras_resnet.tasks.registry import get_task
from keras_resnet.training.strategy import Cluster


def read_pixels(file):
    return np.asarray(Image.open(file))


def open_train_split(data_directory):
    return open_task_splits(data_directory).get_train_val_splits()[0]


def make_random_boxes(rng, count, max_position=100, max_size=60):
    """Returns float32 (count, 4) xyxy boxes."""
    corners = rng.uniform(0, max_position, (count, 2))
    return np.float32(np.c_[corners, corners + rng.uniform(2, max_size, (count, 2))])


def draw_rectangle(canvas, class_name, box):
    canvas.rectangle(box, CLASS_COLORS[class_name])


def write_shape_dataset(root, image_size, object_size, class_names, draw_object, image_count=24):
    """Writes a Pascal VOC data set with one object per class in each image, and returns its training split.

    `draw_object(canvas, class_name, box)` draws one object. Sizes are (width, height).
    """
    rng = np.random.default_rng(0)
    (image_width, image_height), (width, height) = image_size, object_size
    root.mkdir(exist_ok=True)
    for index in range(image_count):
        image, objects = make_image(image_size, index, noise=20), []
        for column, class_name in enumerate(rng.permutation(class_names)):
            column_left = column * image_width // len(class_names)
            x = column_left + int(rng.integers(image_width // len(class_names) - width))
            y = int(rng.integers(image_height - height))
            draw_object(ImageDraw.Draw(image), class_name, (x, y, x + width - 1, y + height - 1))
            objects.append((class_name, x + 1, y + 1, x + width, y + height))
        image.save(root / f"{index}.jpg")
        (root / f"{index}.xml").write_text(format_voc_xml(objects, image_size))
    return open_train_split(root)


def _draw_triangle(direction, rng):
    """Returns a triangle that points right (1) or left (-1), at a random position on a random background."""
    image = make_image((32, 32), int(rng.integers(10**6)), noise=30)
    x, y = rng.integers(9, 23, 2)
    ImageDraw.Draw(image).polygon([(x + 7, y), (x - 7, y - 6), (x - 7, y + 6)], "white")
    return np.asarray(image)[:, ::direction]


def make_flip_dataset(symmetric_class_count, has_mirrored_pair, class_size=14):
    """Returns images and labels of classes that differ in color.

    If `has_mirrored_pair`, two more classes follow, which a horizontal flip swaps.
    """
    rng, images = np.random.default_rng(0), []
    for color in rng.integers(40, 216, (symmetric_class_count, 3)):
        images += [make_image((32, 32), seed, color, 30) for seed in rng.integers(10**6, size=class_size)]
    if has_mirrored_pair:
        images += [_draw_triangle(direction, rng) for direction in (1, -1) for _ in range(class_size)]
    return np.stack(images), np.arange(len(images)) // class_size


def build_pretrained_norm():
    """Returns a batch norm whose moving variance is not 1, which makes its model count as pretrained."""
    return layers.BatchNormalization(moving_variance_initializer=keras.initializers.Constant(4000))


def build_pretrained_backbone():
    body = [layers.Conv2D(8, 3, 2), build_pretrained_norm(), layers.ReLU()]
    return keras.Sequential([keras.Input((32, 32, 3)), *body])


def resolve_auto_recipe(data, cluster=None, **overrides):
    """Returns the default recipe for `data`, with its `auto` values resolved as `train` resolves them."""
    dataset = open_data(data, DataOptions())
    task = get_task(dataset.task)
    train_split, val_split = dataset.get_train_val_splits()
    recipe, model_init = resolve_recipe(None, task, overrides)
    if not recipe.auto:
        return recipe
    cluster = cluster or Cluster()
    auto_config = task.resolve_auto_values(recipe, model_init, train_split, val_split, cluster, "float32")
    return apply_auto_values(recipe, model_init, auto_config.values)[0]


def make_color_dataset(task_name, image_count=64, seed=0):
    """Returns 16x16 images and their labels, for "multi_label" or "regression".

    Each of the three labels marks a bright channel. The two regression targets are linear in two channels, and their
    scales differ by eight orders of magnitude.
    """
    rng = np.random.default_rng(seed)
    if task_name == "multi_label":
        labels = rng.random((image_count, 3)) < 0.5
        colors = 60 + 130 * labels
    else:
        colors = rng.uniform(50, 200, (image_count, 3))
        labels = colors[:, :2] * [3000, 1e-5] + [2e6, 0]
    images = [make_image((16, 16), 1000 * seed + index, color, 30) for index, color in enumerate(colors)]
    return np.stack(images), labels


def build_user_model(output_count, activation=None):
    """Returns a plain Keras model for `make_color_dataset`, with the same initial weights on each call."""
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 64, -2), layers.Conv2D(8, 3), layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((16, 16, 3)), *body, layers.Dense(output_count, activation)])


def make_gaussian_features(class_sizes, distance, seed):
    """Returns Gaussian features whose class means are `distance` standard deviations apart, and their labels."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 128))
    return np.float32(noise + distance / np.sqrt(2) * np.eye(128)[labels]), labels
