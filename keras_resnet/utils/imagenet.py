"""ImageNet's 1,000 classes (WordNet 3.0 IDs and names), and the two helper functions of `keras.applications`."""

import functools
from importlib import resources
from typing import Any

import numpy as np

from keras_resnet.utils.errors import InputError


@functools.cache
def load_imagenet_class_index() -> dict[str, str]:
    """Returns each class name by its WordNet ID, in the order of the models' outputs."""
    table = resources.files(__package__).joinpath("imagenet_classes.tsv").read_text("utf-8")
    return dict(line.split("\t") for line in table.splitlines())


def get_imagenet_class_names() -> tuple[str, ...]:
    """Returns the 1,000 class names in the order of the models' outputs."""
    return tuple(load_imagenet_class_index().values())


def preprocess_input(x: Any, data_format: str | None = None) -> Any:
    """Returns `x` unchanged, for compatibility with `keras.applications`.

    The models take RGB pixels in [0, 255] and normalize them in their first layer.

    Args:
        x: An image or a batch of images, with RGB values in [0, 255].
        data_format: Ignored.

    Returns:
        `x`.

    Example:

    ```python
    images = np.zeros((1, 224, 224, 3), "float32")
    assert keras_resnet.preprocess_input(images) is images
    ```
    """
    return x


def decode_predictions(preds: Any, top: int = 5) -> list[list[tuple[str, str, float]]]:
    """Returns the top ImageNet classes for each row of a model's predictions.

    Args:
        preds: Probabilities or logits of shape `(batch_size, 1000)`.
        top: The number of classes to return per image.

    Returns:
        For each image, a list of `(wordnet_id, class_name, score)` tuples in descending order of score.

    Raises:
        InputError: If `preds` has another shape.

    Example:

    ```python
    model = keras_resnet.ResNet18(weights="imagenet")
    image = keras.utils.load_img("photo.jpg", target_size=(224, 224))
    preds = model(keras.utils.img_to_array(image)[None])
    print(keras_resnet.decode_predictions(preds, top=3))
    ```
    """
    scores = np.asarray(preds)
    if scores.ndim != 2 or scores.shape[1] != 1000:
        raise InputError(f"preds must be ImageNet scores of shape (batch_size, 1000), not {scores.shape}.")
    ids, names = list(load_imagenet_class_index()), get_imagenet_class_names()
    return [
        [(ids[i], names[i], float(row[i])) for i in np.argsort(-row, kind="stable")[:top]] for row in scores
    ]
