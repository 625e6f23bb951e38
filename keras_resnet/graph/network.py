"""`Network`, the functional model that the builders return, and its metadata."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_resnet.graph import eager_tracing
from keras_resnet.image import perceptual_hash
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

MODEL_FORMAT_VERSION = 2
H5_SUFFIXES = (".h5", ".hdf5")


@contextlib.contextmanager
def raise_recursion_limit() -> Iterator[None]:
    """Raises Python's recursion limit temporarily. Keras's graph traversal exceeds it at about 1,000 layers."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 50_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def store_registered_name(model: keras.Model, filepath: Any) -> None:
    """Replaces the model's class name by its registered name in `filepath`, if that is an .h5 file.

    Keras writes the unqualified class name to an .h5 file, but looks it up among the registered names to load it.
    """
    if not (str(filepath).endswith(H5_SUFFIXES) and os.path.isfile(filepath)):
        return
    with h5py.File(filepath, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        if config["class_name"] == type(model).__name__:
            config["class_name"] = keras.saving.get_registered_name(type(model))
            file.attrs["model_config"] = json.dumps(config).encode()


@dataclass(frozen=True)
class ModelMetadata:
    """What a model stores in addition to its layers. The field names are keys in saved files.

    Attributes:
        architecture: The result of `Architecture.to_config`. Empty for a user's model.
        pyramid: The name of the output layer of each pyramid level, such as "P3". Empty for a user's model.
        class_names: The names of the classes, labels or targets.
        trained_on: Two hashes of the training data, which format 1 had instead of `Network.train_image_hashes`.
        task: The name of the task that the model was trained for.
        outputs: The output kind, such as "logits" or "probabilities", if training has determined it.
        preprocessing: The fields of a `Preprocessing`. They take precedence over those of a `Normalize` layer.
        sizing: How images are resized for a model that accepts any input size.
        format_version: The version of the file format.
    """

    architecture: dict[str, Any] = field(default_factory=dict)
    pyramid: dict[str, str] = field(default_factory=dict)
    class_names: list[str] | None = None
    trained_on: str = ""
    task: str | None = None
    outputs: str | None = None
    preprocessing: dict[str, Any] | None = None
    sizing: dict[str, Any] = field(default_factory=dict)
    format_version: int = MODEL_FORMAT_VERSION


def _list_layer_names(model: keras.Model) -> list[str]:
    return [layer.name for layer in model.layers]


@keras.saving.register_keras_serializable("keras_resnet")
class Network(internals.CloneTrackingModel):
    """A flat functional model whose class names and feature pyramid are preserved by saving, loading and cloning.

    Args:
        *args: The inputs and outputs, as for `keras.Model`.
        card: The model's metadata. The argument is named after its key in saved configs.
        **kwargs: The other arguments of `keras.Model`.
    """

    def __init__(self, *args: Any, card: ModelMetadata | dict[str, Any] | None = None, **kwargs: Any) -> None:
        with raise_recursion_limit():
            super().__init__(*args, **kwargs)
        original = getattr(self.outputs[0], "cloned_from", None)
        # A clone inherits the metadata, unless its layers differ from those that the metadata describes.
        if card is None and original and _list_layer_names(original) == _list_layer_names(self):
            card = original.resnet_metadata
        self.resnet_metadata = ModelMetadata(**card) if isinstance(card, dict) else card or ModelMetadata()
        self._traced_call = eager_tracing.TracedCall()
        # Saved as an asset, since the hashes are too large for the config.
        self.train_image_hashes = original.train_image_hashes if original else perceptual_hash.EMPTY_HASHES

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None, **kwargs: Any) -> Any:
        if not (training or kwargs) and mask is None and eager_tracing.can_trace_model(self, inputs):
            return self._traced_call(self, super().call, inputs)
        return super().call(inputs, training=training, mask=mask, **kwargs)

    @property
    def class_names(self) -> list[str] | None:
        """The name of each output class, or None if the model stores no names."""
        return self.resnet_metadata.class_names

    @property
    def pyramid_level_inputs(self) -> dict[str, str]:
        """The layer name of each pyramid level, such as "P3", as KerasCV expects of a backbone."""
        return dict(self.resnet_metadata.pyramid)

    @property
    def pyramid_outputs(self) -> dict[str, Tensor]:
        """The symbolic output of each pyramid level, such as "P3", as KerasHub expects of a backbone."""
        return {level: self.get_layer(name).output for level, name in self.resnet_metadata.pyramid.items()}

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().save(filepath, *args, **kwargs)
        store_registered_name(self, filepath)

    def save_assets(self, directory: str) -> None:
        perceptual_hash.write_training_hashes(Path(directory), self.train_image_hashes)

    def load_assets(self, directory: str | None) -> None:
        self.train_image_hashes = perceptual_hash.EMPTY_HASHES
        if directory:
            self.train_image_hashes = perceptual_hash.read_training_hashes(Path(directory))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for op, entry in zip(self.operations, config["layers"], strict=True):
            if not isinstance(op, keras.Layer):
                entry.setdefault("module", type(op).__module__)  # .h5 files need it for Res2Net's split op
        return {**config, "card": {**asdict(self.resnet_metadata), "format_version": MODEL_FORMAT_VERSION}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Network":
        if config["card"]["format_version"] > MODEL_FORMAT_VERSION:
            raise InputError("This model was saved by a newer keras_resnet. Upgrade the package to load it.")
        return super().from_config(dict(config), custom_objects)


def make_class_names(classes: int | Sequence[str]) -> list[str]:
    """Returns `classes` as a list of names. A class count gives the names "0", "1", ..."""
    return [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]


def get_model_metadata(model: keras.Model) -> ModelMetadata:
    """Returns the metadata of `model`, or an empty `ModelMetadata` if it has none (a user's model)."""
    return getattr(model, "resnet_metadata", None) or ModelMetadata()


def find_networks(model: keras.Model) -> list[Network]:
    """Returns the `Network` instances among `model` and its direct sublayers."""
    candidates = (model, *getattr(model, "layers", ()))
    return [layer for layer in candidates if hasattr(layer, "train_image_hashes")]


def get_training_hashes(model: keras.Model) -> perceptual_hash.TrainingHashes:
    """Returns the merged hashes of the images that `model` and its nested networks were trained on."""
    return perceptual_hash.merge_training_hashes(
        perceptual_hash.TrainingHashes(network.train_image_hashes, network.resnet_metadata.trained_on)
        for network in find_networks(model)
    )
