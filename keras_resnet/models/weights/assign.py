"""Strict assignment of stored tensors to a model's variables, independent of the file format."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_resnet.image.bands import build_rgb_projection
from keras_resnet.layers.normalize import Normalize
from keras_resnet.utils.errors import InputError, format_truncated

CLASSIFIER_HEAD_NAME = "fc"
_MAX_REPEATED_CHANNELS = 6  # RGB with extra bands, or two RGB images
_STEM_LAYER_PATTERN = re.compile(r"conv[01](_0)?")
# (layer, index in `layer.weights`) -> the key of the stored tensor for that variable
WeightKeyFn = Callable[[Any, int], str]


def assign_layer_weights(
    layers: list[Any], tensors: Mapping[str, np.ndarray], get_key: WeightKeyFn, origin: object
) -> None:
    """Assigns a tensor to every variable of `layers`, or raises InputError and assigns none.

    Args:
        layers: The layers to load.
        tensors: The stored tensors, in Keras's layout. Each must be used exactly once.
        get_key: Returns the key in `tensors` for a layer's variable.
        origin: The file or model to name in the error message.
    """
    unused = dict(tensors)
    assignments, missing, mismatched = [], [], []
    for layer in layers:
        for index, variable in enumerate(layer.weights):
            key, shape = get_key(layer, index), tuple(variable.shape)
            if key not in unused:
                if not isinstance(layer, Normalize):  # a mean image is optional, and starts at zero
                    missing.append(key)
                continue
            value = _adapt_weight(unused.pop(key), layer, shape)
            if value.shape != shape:
                mismatched.append(f"{key} is {value.shape}, not {shape}")
            assignments.append((variable, value))
    errors = {"missing": missing, "unexpected": list(unused), "wrong shape": mismatched}
    if details := "; ".join(f"{kind}: {format_truncated(keys, 3)}" for kind, keys in errors.items() if keys):
        raise InputError(
            f"{origin} does not fit this model ({details}). Pass the model, options, classes and preprocessing "
            "that it was trained with, new_top=True for other classes, or weights=None."
        )
    for variable, value in assignments:
        variable.assign(value)


def _adapt_weight(value: np.ndarray, layer: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `value` adapted to `shape` if it is a stem kernel or a mean image, and unchanged otherwise."""
    if value.shape == shape:
        return value
    if _STEM_LAYER_PATTERN.fullmatch(layer.name) and value.ndim == len(shape) == 4:
        return _adapt_stem_kernel(value, shape[2])
    if isinstance(layer, Normalize) and value.ndim == 3:
        return _adapt_mean_image(value, shape)
    return value


def _repeat_channels(value: np.ndarray, channels: int) -> np.ndarray:
    return np.take(value, np.arange(channels), axis=2, mode="wrap")


def _adapt_stem_kernel(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Returns a kernel for `channels` input channels that has the same response to a grayscale image."""
    source_count = kernel.shape[2]
    if channels < source_count:
        return np.stack([kernel[:, :, index::channels].sum(axis=2) for index in range(channels)], axis=2)
    if source_count == 3 and channels > _MAX_REPEATED_CHANNELS:
        # Adjacent bands are correlated, so groups of them keep the spectral contrast that repetition averages out.
        return np.einsum("hwcf,bc->hwbf", kernel, build_rgb_projection(channels))
    # timm scales all copies alike, which unbalances the colors unless each is repeated equally often.
    repeat_counts = np.bincount(np.arange(channels) % source_count).astype(kernel.dtype)
    return _repeat_channels(kernel / repeat_counts[:, None], channels)


def _adapt_mean_image(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `image` with `shape`: channels as in `Preprocessing.with_channels`, and resized as in `Normalize`."""
    image = image.mean(axis=2, keepdims=True) if shape[2] == 1 else _repeat_channels(image, shape[2])
    resized = keras.ops.image.resize(image, shape[:2], data_format="channels_last")
    return keras.ops.convert_to_numpy(resized)
