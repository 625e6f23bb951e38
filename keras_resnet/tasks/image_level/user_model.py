"""Adapts a user's Keras model to the output count of the data. Its layers are shared, never copied."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import keras
import numpy as np

from keras_resnet.config.preprocessing import IMAGENET_PREPROCESSING, Preprocessing
from keras_resnet.data import arrays
from keras_resnet.data.image_dataset import Split
from keras_resnet.graph.introspection import preprocessing_of
from keras_resnet.graph.network import ModelMetadata, Network
from keras_resnet.graph.outputs import find_last_dense
from keras_resnet.graph.steps import build_graph
from keras_resnet.layers.normalize import Normalize
from keras_resnet.utils import console, internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

# For a model without a `Normalize` layer: no crop margin and no scaling. The mean is only the padding color.
_RAW_PREPROCESSING = replace(IMAGENET_PREPROCESSING, std=(1.0,) * 3, resize=IMAGENET_PREPROCESSING.crop)


def _has_symbolic_inputs(model: keras.Model) -> bool:
    """Returns False for a subclassed model, and for a `Sequential` without an input shape."""
    return hasattr(model, "inputs")


def has_fixed_image_size(model: keras.Model) -> bool:
    """Returns whether the input shape of `model` has a fixed height."""
    return _has_symbolic_inputs(model) and bool(model.inputs[0].shape[1])


def infer_user_preprocessing(model: keras.Model, image_size: int | None, train_split: Split) -> Preprocessing:
    """Returns the preprocessing of the model's `Normalize` layer, or else one that passes raw pixels.

    A fixed input shape takes precedence over `image_size`, and that over the size of in-memory images.
    """
    channels = train_split.band_count
    if isinstance(train_split, arrays.InMemorySplit):
        image_size, channels = image_size or train_split.image_size, train_split.channels
    if _has_symbolic_inputs(model):
        shape = model.inputs[0].shape
        if len(model.inputs) != 1 or len(shape) != 4 or shape[1] != shape[2]:
            raise InputError(
                f"{model.name} must have one input, of square or free size: (size, size, channels), not {shape[1:]}."
            )
        image_size, channels = shape[1] or image_size, shape[3] or channels
    layers = [layer for layer in internals.flatten_layers(model) if isinstance(layer, Normalize)]
    preprocessing = replace(layers[0].preprocessing, mean_image=False) if layers else _RAW_PREPROCESSING
    return preprocessing.with_image_size(image_size or preprocessing.crop).with_channels(channels)


def get_input_and_output(model: keras.Model, preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """Returns the symbolic input and output of `model`, and builds it if necessary."""
    if _has_symbolic_inputs(model):
        inputs, outputs = model.inputs[0], model.outputs
    else:
        shape = (preprocessing.crop, preprocessing.crop, len(preprocessing.mean))
        inputs = keras.Input(shape)
        try:
            outputs = keras.tree.flatten(model(inputs))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{model.name} does not take images of {shape}. Pass its image_size.") from error
    if len(outputs) != 1:
        raise InputError(f"{model.name} must have one output, of one row for each image, not {len(outputs)}.")
    return inputs, outputs[0]


def wrap_user_model(
    model: keras.Model,
    class_names: Sequence[str],
    preprocessing: Preprocessing,
    supports_output_count: Callable[[int], bool],
    activation: str | None,
) -> tuple[Network, bool]:
    """Returns `model` as a `Network` with metadata, and whether it got a new head with `activation`.

    The head is replaced unless `supports_output_count` accepts the width of the model's output.
    """
    inputs, output = get_input_and_output(model, preprocessing)
    needs_new_head = len(output.shape) != 2 or not supports_output_count(output.shape[-1])
    if needs_new_head:
        output = _attach_new_head(keras.Model(inputs, output), len(class_names), activation)
        console.log_info(
            f"{model.name} does not have the {len(class_names)} outputs that the data needs, "
            "so the saved model has a new last layer."
        )
    base = model.resnet_metadata if isinstance(model, Network) else ModelMetadata()
    metadata = replace(base, class_names=list(class_names), preprocessing=asdict(preprocessing), outputs=None)
    return Network(inputs, output, name=model.name, card=metadata), needs_new_head


def _attach_new_head(model: keras.Model, output_count: int, activation: str | None) -> Tensor:
    """Returns the output of a new Dense layer that replaces the model's last one, or else follows its output."""
    head, features = find_last_dense(build_graph(model)), model.outputs[0]
    if head and head.op in model.layers:
        features = head.node.input_tensors[0]
    elif head or len(features.shape) not in (2, 4):
        raise InputError(
            f"{model.name} returns {features.shape[1:]}, and the data needs {output_count} outputs. Make them agree."
        )
    if len(features.shape) == 4:
        features = keras.layers.GlobalAveragePooling2D(name="new_pool")(features)
    name = head.op.name if head else "new_head"
    return keras.layers.Dense(output_count, activation, dtype="float32", name=name)(features)


def predict_on_noise(model: Network) -> np.ndarray:
    """Returns the (4, outputs) output for random images, whose range reveals the activation of an opaque layer."""
    preprocessing = preprocessing_of(model)
    shape = (4, preprocessing.crop, preprocessing.crop, len(preprocessing.mean))
    return np.asarray(model(np.random.default_rng(0).uniform(0, 255, shape)), np.float32)


def make_ambiguous_output_error(model: keras.Model) -> InputError:
    """Returns the error for a model whose output could be either logits or probabilities."""
    return InputError(
        f"{model.name} may return a logit or a probability. Say which, with "
        "loss=keras.losses.BinaryCrossentropy(from_logits=...)."
    )
