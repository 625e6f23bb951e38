"""Reads a model's preprocessing, classes, feature maps and cost from its graph, so that any model is supported."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_resnet.config import pretrained_weights
from keras_resnet.config.preprocessing import (
    CIFAR_PREPROCESSING,
    IMAGENET_PREPROCESSING,
    Preprocessing,
    get_band_count,
)
from keras_resnet.graph.network import get_model_metadata
from keras_resnet.graph.steps import Graph, build_graph
from keras_resnet.layers.normalize import Normalize
from keras_resnet.utils import imagenet
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_CHECKPOINT_PREPROCESSINGS = [item.preprocessing for item in pretrained_weights.CHECKPOINTS.values()]
# The (resize, crop, interpolation) that a backbone has unless the user has overridden them.
_DEFAULT_CROP_SETTINGS = {
    (preprocessing.resize, preprocessing.crop, preprocessing.interpolation)
    for preprocessing in (IMAGENET_PREPROCESSING, CIFAR_PREPROCESSING, *_CHECKPOINT_PREPROCESSINGS)
}


def preprocessing_of(model: keras.Model) -> Preprocessing:
    """Returns the preprocessing that a model expects.

    If the model's input size is fixed, the crop has that size. A model with a custom head takes the entire image
    (`stretch=True`), and not the center crop of its backbone's checkpoint.

    Args:
        model: A model from a builder or from `train`, or a functional model that is built on one.

    Returns:
        A `keras_resnet.Preprocessing`.

    Raises:
        InputError: If `model` stores no preprocessing, or its input is not square.

    Example:

    ```python
    model = keras_resnet.ResNet18(weights=None)
    preprocessing = keras_resnet.preprocessing_of(model)
    print(preprocessing.crop, preprocessing.mean)
    ```
    """
    if stored := get_model_metadata(model).preprocessing:
        return Preprocessing(**stored)
    graph = build_graph(model)
    layers = graph.get_layers(Normalize)
    if not layers:
        raise InputError(
            f"{model.name} stores no preprocessing. "
            "Build it on a keras_resnet model with include_preprocessing=True, or use the model that train saves."
        )
    preprocessing = layers[0].preprocessing
    crop_settings = (preprocessing.resize, preprocessing.crop, preprocessing.interpolation)
    if crop_settings in _DEFAULT_CROP_SETTINGS and _has_custom_head(model, graph):
        preprocessing = replace(preprocessing, stretch=True)
    _, height, width, channels = model.inputs[0].shape
    if height != width:
        raise InputError(f"{model.name} needs a square or variable input size, not {height}x{width}.")
    if channels != len(preprocessing.mean):
        preprocessing = preprocessing.with_channels(channels)
    return replace(preprocessing.with_image_size(height or preprocessing.crop), mean_image=False)


def _has_custom_head(model: keras.Model, graph: Graph) -> bool:
    """Returns whether the model's last weights belong to a layer that the user added to a backbone."""
    metadata = get_model_metadata(model)
    if metadata.architecture or metadata.class_names:
        return False
    weighted_layers = [layer for layer in graph.get_layers() if layer.weights]
    if not weighted_layers:
        return False
    # A user's layer may be named "fc" too, but Keras's default initializer is not the builders'.
    head = weighted_layers[-1]
    initializer = getattr(head, "kernel_initializer", None)
    return not (head.name == "fc" and isinstance(initializer, keras.initializers.RandomUniform))


def update_preprocessing(model: keras.Model, **changes: Any) -> None:
    """Overrides fields of the model's stored preprocessing in place, as training on a new dataset requires."""
    for layer in build_graph(model).get_layers(Normalize):
        # A user's model may mix its bands into fewer channels before a backbone, whose layer cannot store them.
        if get_band_count(changes.get("value_range")) in (3, len(layer.preprocessing.mean)):
            layer.preprocessing = replace(layer.preprocessing, **changes)
    if stored := get_model_metadata(model).preprocessing:
        model.resnet_metadata = replace(model.resnet_metadata, preprocessing=stored | changes)


def get_model_class_names(model: keras.Model, class_names: Sequence[str] | None = None) -> list[str]:
    """Returns `class_names`, or else the names that the classifier `model` stores, or else "0", "1", ...

    A model with a single output has two classes.
    """
    if len(model.outputs) != 1 or len(model.outputs[0].shape) != 2:
        raise InputError(
            f"{model.name} is not a classifier: it must return one row of scores per image. "
            "To export a backbone, pass --backbone."
        )
    class_count = max(2, model.outputs[0].shape[-1])
    names = list(class_names or getattr(model, "class_names", None) or map(str, range(class_count)))
    if len(names) != class_count:
        raise InputError(f"{model.name} outputs {class_count} classes, but has {len(names)} class_names.")
    return names


def get_display_names(class_names: Sequence[str]) -> list[str]:
    """Returns `class_names` with WordNet ids replaced by ImageNet labels. Models store the ids, to match datasets."""
    display_names = imagenet.load_imagenet_class_index()
    return [display_names.get(name, name) for name in class_names]


def find_feature_maps(graph: Graph) -> list[int]:
    """Returns the ids of the 4D values that the graph's first output depends on, in execution order."""
    return [
        value_id
        for step in graph.slice_to(graph.outputs[0]).steps
        for value_id, tensor in zip(step.outputs, step.node.outputs, strict=True)
        if len(tensor.shape) == 4
    ]


def find_last_feature_map(graph: Graph) -> int:
    """Returns the id of the feature map that a classifier's head pools or flattens."""
    if value_ids := find_feature_maps(graph):
        return value_ids[-1]
    raise InputError("This option needs a feature map, but no layer of the model has a 4D output. Omit it.")


def count_parameters(model: keras.Model) -> int:
    """Returns the number of trainable parameters of a model.

    Unlike `model.count_params()`, it excludes frozen weights and the moving statistics of batch norms.

    Args:
        model: A built Keras model.

    Returns:
        The total number of elements in `model.trainable_weights`.

    Example:

    ```python
    model = keras_resnet.ResNet20()
    print(keras_resnet.count_parameters(model))
    ```
    """
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def _iter_layer_output_shapes(model: keras.Model) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yields each convolution and dense layer with its output shape for one image."""
    for step in build_graph(model).steps:
        if isinstance(step.op, keras.layers.Conv2D | keras.layers.Dense):
            shape = step.node.outputs[0].shape[1:]
            if None in shape:
                raise InputError("Counting needs a fixed size, such as input_shape=(224, 224, 3).")
            yield step.op, shape


def count_macs(model: keras.Model) -> int:
    """Returns the number of multiply-accumulate operations (MACs) for one image.

    Only convolutions and dense layers are counted. Papers often report this number as FLOPs.

    Args:
        model: A functional or Sequential model with one image input of fixed size.

    Returns:
        The number of MACs in one forward pass.

    Raises:
        InputError: If the input size of `model` is not fixed.

    Example:

    ```python
    model = keras_resnet.ResNet20(input_shape=(32, 32, 3))
    print(f"{keras_resnet.count_macs(model) / 1e6:.1f} million MACs")
    ```
    """
    layer_shapes = _iter_layer_output_shapes(model)
    return sum(math.prod(layer.kernel.shape) * math.prod(shape[:-1]) for layer, shape in layer_shapes)


def count_activations(model: keras.Model) -> int:
    """Returns an estimate of the activations that training stores per image: twice each layer's output size."""
    return sum(2 * math.prod(shape) for _, shape in _iter_layer_output_shapes(model))


def pool_embeddings(features: Tensor) -> Tensor:
    """Returns float32 embeddings of shape (batch, channels), L2-normalized so that a dot product is a cosine.

    `features` is (batch, channels), or (batch, height, width, channels), which is average-pooled first.
    """
    import tensorflow as tf  # the public functions of this module must import without TensorFlow

    features = tf.cast(features, tf.float32)
    return tf.math.l2_normalize(tf.reduce_mean(features, [1, 2]) if features.shape.rank == 4 else features, 1)
