"""Loads a model from a run directory, a Keras file, a SavedModel or a model name."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
from keras import layers

from keras_resnet.config import pretrained_weights
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.graph.network import H5_SUFFIXES, Network, find_networks
from keras_resnet.image import perceptual_hash
from keras_resnet.models import zoo
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.weights import embedded_metadata, keras_formats
from keras_resnet.storage import export_directory
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError

_DETR_KEY = zoo.normalize_model_name(pretrained_weights.DETR_NAME)


def _is_model_name(model: str) -> bool:
    """Returns whether `model` is a name and not a path. An unrelated directory does not shadow a model name."""
    path = Path(model)
    if files.is_url(model) or len(path.parts) > 1 or path.suffix.lower() == ".keras" or path.is_file():
        return False
    if path.is_dir() and zoo.normalize_model_name(model) not in (*Architecture.registry, _DETR_KEY):
        return False
    return not (RunDir(path).has_metadata() or export_directory.find_latest_version(path))


def _is_architecture_name(model: str) -> bool:
    """Returns whether `model` names an architecture without specifying its weights."""
    is_detr = zoo.normalize_model_name(model) == _DETR_KEY
    has_weights = is_detr or model.removeprefix("timm/") in pretrained_weights.CHECKPOINTS
    return not has_weights and _is_model_name(model)


def load(model: str | os.PathLike[str]) -> keras.Model:
    """Loads a Keras model from a path or a name.

    Args:
        model: One of the following:

            - The directory of a training run.
            - A `.keras` or `.h5` file.
            - The directory of a float32 SavedModel that was exported with `backbone=True`.
            - A name from `keras_resnet.list_models()`. The model has ImageNet weights if openly licensed ones
              exist, and random weights otherwise.
            - A timm name such as `"resnet50.tv_in1k"`, or `"detr-resnet50"`.

    Returns:
        An uncompiled `keras.Model`.

    Raises:
        InputError: If `model` does not exist, is corrupt, or is an export that is frozen for serving.

    Example:

    ```python
    keras_resnet.ResNet8(class_names=["cat", "dog"]).save("model.keras")
    model = keras_resnet.load("model.keras")
    print(model.class_names)
    ```
    """
    name = os.fspath(model)
    if checkpoint := pretrained_weights.CHECKPOINTS.get(name.removeprefix("timm/")):
        return zoo.build(checkpoint.model, weights=checkpoint.name, **checkpoint.options)
    if _is_model_name(name):
        if zoo.normalize_model_name(name) != _DETR_KEY:
            return zoo.build(name)
        from keras_resnet.models.detectors import detr  # imports TensorFlow, which the builders must not

        return detr.load_pretrained_detr()
    path = files.to_local_path(name, "The model")
    run = RunDir(path)
    if run.has_metadata():
        path = run.get_model_file()
    elif version_dir := export_directory.find_latest_version(path):
        return _restore_backbone(version_dir)
    if not path.is_file():
        problem = "is not a run or a SavedModel" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Pass a run, a .keras file, a SavedModel or a model name.")
    if path.suffix not in (".keras", *H5_SUFFIXES):
        raise InputError(f"{path} is not a valid .keras file. Its suffix must be .keras, .h5 or .hdf5.")
    return embedded_metadata.attach_embedded_metadata(keras_formats.load_keras_file(path), path)


def _restore_backbone(version_dir: Path) -> Network:
    """Rebuilds the Keras model of a float32 backbone export from its metadata and its variables."""
    import tensorflow as tf

    metadata = export_directory.read_export_metadata(version_dir)
    if metadata["kind"] != "backbone" or metadata.get("precision") != "float32":
        raise InputError(
            f"{version_dir} is frozen for serving. Use its source run, or a float32 export with --backbone."
        )
    field_types = {"architecture": dict, "preprocessing": dict, "variables": list}
    export_directory.check_metadata_fields(version_dir, metadata, **field_types)
    preprocessing = Preprocessing(**metadata["preprocessing"])
    architecture = Architecture.from_config(metadata["architecture"])
    model = architecture(include_top=False, weights=None, preprocessing=preprocessing)
    indices = {path: index for index, path in enumerate(metadata["variables"])}
    variables_dir = version_dir / "variables"
    try:
        reader = tf.train.load_checkpoint(str(variables_dir / "variables"))
        for weight in model.weights:
            weight.assign(reader.get_tensor(f"variables/{indices[weight.path]}/.ATTRIBUTES/VARIABLE_VALUE"))
    except (LookupError, ValueError, tf.errors.OpError) as error:
        raise InputError(f"{variables_dir} is damaged. Copy it again, or export the model again.") from error
    assets_dir = version_dir / export_directory.EXPORT_METADATA_PATH.parent
    model.train_image_hashes = perceptual_hash.read_training_hashes(assets_dir)
    return model


def extract_backbone(model: keras.Model, **options: Any) -> Network:
    """Returns a copy of the built-in network that `model` is or contains, with no head and a variable input size."""
    architecture, network = _find_builtin_network(model)
    input_shape = (None, None, network.inputs[0].shape[-1])
    return architecture(include_top=False, weights=network, input_shape=input_shape, **options)


def _find_builtin_network(model: keras.Model) -> tuple[Architecture, Network]:
    for network in find_networks(model):
        if config := network.resnet_metadata.architecture:
            return Architecture.from_config(config), network
    raise InputError(f"{model.name} is not a keras_resnet architecture, and does not contain one.")


def load_trained_model(model: str | os.PathLike[str] | keras.Model) -> keras.Model:
    """Returns `load(model)`, or a Keras `model` itself. Raises InputError for a name without pretrained weights."""
    if isinstance(model, keras.Model):
        return model
    name = os.fspath(model)
    if _is_architecture_name(name):
        checkpoints = pretrained_weights.list_open_license_checkpoints(zoo.get_architecture(name).name)
        if not checkpoints:
            raise InputError(f"{name} has no openly licensed weights. Train it, and pass the run directory.")
    return load(name)


def resolve_trainable_model(model: str | os.PathLike[str] | keras.Model) -> Architecture | keras.Model:
    """Returns the architecture if `model` is an architecture name, and otherwise the Keras model to train."""
    resolved = model if isinstance(model, keras.Model) else _load_for_training(model)
    if reason := getattr(resolved, "untrainable_reason", None):
        raise InputError(reason)
    return resolved


def _load_for_training(model: str | os.PathLike[str]) -> Architecture | keras.Model:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a name, a path or a Keras model, not {model!r}. Call it first.")
    name = os.fspath(model)
    if _is_architecture_name(name):
        return zoo.get_architecture(name)
    loaded_model = load(name)
    if name.endswith(".keras") and (loss := keras_formats.read_compiled_loss(Path(name).expanduser())):
        loaded_model.compile(optimizer=None, loss=loss)
    return loaded_model


def is_unmodified_model(model: keras.Model) -> bool:
    """Returns whether `model` comes from a builder, and the user has not added or frozen layers or compiled it."""
    if not (isinstance(model, Network) and model.resnet_metadata.architecture) or model.compiled:
        return False
    kernel_layers = [layer for layer in model.layers if isinstance(layer, layers.Conv2D | layers.Dense)]
    has_frozen_layers = not all(layer.trainable for layer in kernel_layers)
    if has_frozen_layers and not model.resnet_metadata.architecture["frozen_stages"]:
        return False
    return re.fullmatch(r"normalize|conv[01](_0)?(_pad)?", model.layers[1].name) is not None


def extract_architecture(model: keras.Model) -> tuple[Architecture, Network]:
    """Returns the architecture, with nothing frozen, of the built-in network in `model`, and that network."""
    architecture, network = _find_builtin_network(model)
    return replace(architecture, norm="batch", frozen_stages=0), network
