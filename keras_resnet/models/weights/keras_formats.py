"""Loads weights from a Keras model, a .keras file or an .h5 file. Layers are matched by name."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import ml_dtypes
import numpy as np

from keras_resnet.graph.network import H5_SUFFIXES
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models.weights import assign
from keras_resnet.utils.errors import InputError, format_truncated

WeightsByLayer = dict[str, list[np.ndarray]]
_STAGE_PATTERN = re.compile(r"(layer|denseblock|transition)\d+_")


def _is_valid_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile and its decompressors raise many exception types
        return False


def load_keras_file(path: Path) -> keras.Model:
    """Returns the uncompiled model in a .keras or .h5 file. Raises InputError if it cannot be loaded."""
    # Keras seeks within a .keras archive, which skips the checksums, so corrupt weights would load.
    if path.suffix not in H5_SUFFIXES and not _is_valid_zip(path):
        raise InputError(f"{path} is not a valid .keras file. Restore it, or copy it again.")
    try:
        return keras.saving.load_model(path, compile=False)
    except Exception as error:  # Keras, json and h5py raise many exception types
        raise InputError(f"Keras cannot load {path} as a model: {str(error)[:400]}") from error


def read_compiled_loss(path: Path) -> Any:
    """Returns the loss that the model in a .keras file was compiled with, or None."""
    with zipfile.ZipFile(path) as archive:
        compile_config = json.loads(archive.read("config.json")).get("compile_config") or {}
    try:
        return keras.saving.deserialize_keras_object(compile_config.get("loss"))
    except (TypeError, ValueError) as error:
        raise InputError(f"Keras cannot load the loss of {path}. Pass a loaded model to train.") from error


def copy_layer_weights(source: keras.Model, layers: list[Any]) -> None:
    """Copies weights to `layers` from a `source` of the same architecture. Its other layers are ignored."""
    target_names = {layer.name for layer in layers if layer.weights}
    by_layer = {layer.name: layer.get_weights() for layer in source.layers if layer.name in target_names}
    _assign_by_layer_name(layers, by_layer, source.name)


def copy_backbone_weights(source: keras.Model, layers: list[Any]) -> None:
    """Copies weights to `layers` from a `source` that was built on a backbone's output and stores no architecture.

    Every layer in the stages of `source` must have a counterpart in `layers`. Its other layers are ignored.
    """
    target_names = {layer.name for layer in layers}
    source_layers = [
        layer for layer in source.layers if layer.name in target_names or _STAGE_PATTERN.match(layer.name)
    ]
    _assign_by_layer_name(layers, {layer.name: layer.get_weights() for layer in source_layers}, source.name)
    # `output_stride` only removes strides, whereas `stride_in` moves them to other layers.
    source_strided, target_strided = _find_strided_layers(source_layers), _find_strided_layers(layers)
    if source_strided - target_strided and target_strided - source_strided:
        layer_names = format_truncated(sorted(source_strided - target_strided), 3)
        raise InputError(
            f"{source.name} has its strides in other layers ({layer_names}). "
            "Pass the stride_in that it was built with, or weights=None."
        )


def _find_strided_layers(layers: list[Any]) -> set[str]:
    return {layer.name for layer in layers if layer.weights and max(getattr(layer, "strides", [1])) > 1}


def load_h5_weights(path: Path, model: keras.Model, layers: list[Any]) -> None:
    """Loads `layers` of `model` from an .h5 file. Only the file's classifier and mean image may be unused."""
    by_layer = _read_h5_weights(path)
    if not any(layer.name == assign.CLASSIFIER_HEAD_NAME for layer in layers):
        by_layer.pop(assign.CLASSIFIER_HEAD_NAME, None)
    if not any(isinstance(layer, Normalize) for layer in layers):
        by_layer.pop("normalize", None)
    # The file holds the entire model, including the layers that precede an `input_tensor`.
    target_names = {layer.name for layer in layers}
    upstream = [layer for layer in model.layers if layer.name in by_layer and layer.name not in target_names]
    _assign_by_layer_name([*upstream, *layers], by_layer, path)


def _assign_by_layer_name(layers: list[Any], by_layer: WeightsByLayer, origin: object) -> None:
    tensors = {f"{name}/{index}": array for name in by_layer for index, array in enumerate(by_layer[name])}
    assign.assign_layer_weights(layers, tensors, lambda layer, index: f"{layer.name}/{index}", origin)


def _read_h5_weights(path: Path) -> WeightsByLayer:
    try:
        with h5py.File(path, "r") as file:
            if "layers" in file:
                return _read_h5_layers(file["layers"])
            return _read_legacy_h5_layers(file.get("model_weights", file))
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is not a valid Keras weights file ({error}).") from error


def _read_h5_layers(layers: h5py.Group) -> WeightsByLayer:
    """Reads the layout of `save_weights`, in which a group is named by class and stores the layer's name."""
    groups = [layer["vars"] for layer in layers.values() if len(layer.get("vars", ()))]
    return {
        group.attrs["name"]: [_read_h5_array(group[str(index)]) for index in range(len(group))]
        for group in groups
    }


def _read_legacy_h5_layers(layers: h5py.Group) -> WeightsByLayer:
    """Reads the layout of `save("model.h5")`."""
    return {
        name: [_read_h5_array(layers[name][key]) for key in layers[name].attrs["weight_names"]]
        for name in layers.attrs["layer_names"]
    }


def _read_h5_array(dataset: h5py.Dataset) -> np.ndarray:
    values = np.asarray(dataset)
    if dataset.attrs.get("dtype") == "bfloat16":  # HDF5 stores it as opaque bytes
        return values.view(ml_dtypes.bfloat16).astype(np.float32)
    return values
