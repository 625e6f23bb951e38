"""Embeds a run's class names, preprocessing and training image hashes in the saved file of a user's model.

Keras ignores the extra entries, so the file still loads as the user's class where this package is not installed.
"""

import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_resnet.graph.network import H5_SUFFIXES, ModelMetadata, Network, find_networks
from keras_resnet.image import perceptual_hash

_METADATA_ENTRY = "keras_resnet_card.json"
_HASHES_ENTRY = "keras_resnet_training_images.bin"


def write_embedded_metadata(path: str | os.PathLike[str], network: Network) -> None:
    """Adds the metadata of `network` to the .keras or .h5 file `path`, which holds the same layers."""
    entries = {
        _METADATA_ENTRY: json.dumps(asdict(network.resnet_metadata)).encode(),
        _HASHES_ENTRY: network.train_image_hashes.tobytes(),
    }
    if not os.path.isfile(path):  # Keras can also save to a directory or a URL
        return
    if Path(path).suffix in H5_SUFFIXES:
        with h5py.File(path, "r+") as file:
            for name, content in entries.items():
                file[name] = np.frombuffer(content, np.uint8)
    else:
        with zipfile.ZipFile(path, "a") as archive:
            for name, content in entries.items():
                archive.writestr(name, content)


def _read_embedded_entries(path: Path) -> list[bytes]:
    if path.suffix in H5_SUFFIXES:
        with h5py.File(path, "r") as file:
            return [file[name][()].tobytes() for name in (_METADATA_ENTRY, _HASHES_ENTRY) if name in file]
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in (_METADATA_ENTRY, _HASHES_ENTRY) if name in archive.namelist()]


def attach_embedded_metadata(model: keras.Model, path: Path) -> keras.Model:
    """Returns `model`, loaded from `path`, with that file's embedded metadata. It may be wrapped in a `Network`."""
    entries = _read_embedded_entries(path)
    if not entries:
        return model
    metadata = ModelMetadata(**json.loads(entries[0]))
    describes_backbone = metadata.class_names is None  # a detector keeps its class names in its config
    if not (isinstance(model, Network) or describes_backbone):
        if hasattr(model, "inputs"):
            inputs, outputs = model.inputs[0], model.outputs[0]
        else:  # a subclassed model, for which `train` stores a fixed input size
            preprocessing = metadata.preprocessing or {}
            inputs = keras.Input((preprocessing["crop"], preprocessing["crop"], len(preprocessing["mean"])))
            outputs = model(inputs)
        model = Network(inputs, outputs, name=model.name)
    network = find_networks(model)[0]
    network.resnet_metadata = metadata
    network.train_image_hashes = np.frombuffer(entries[1], perceptual_hash.HASH_DTYPE)
    return model
