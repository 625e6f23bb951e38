"""Resolves a builder's `weights` argument: a checkpoint on the Hugging Face Hub, a file or another model."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras

from keras_resnet.config import pretrained_weights
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.pretrained_weights import CHECKPOINTS, Checkpoint
from keras_resnet.graph.network import ModelMetadata, Network, get_training_hashes
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models.weights import keras_formats, pytorch
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.utils import files, imagenet, internals
from keras_resnet.utils.errors import InputError, make_unknown_name_error

# Returns the options that must change for the weights of a checkpoint or model to fit the one being built.
ConflictFn = Callable[[Checkpoint | ModelMetadata], list[str]]
_CHECKPOINT_FILENAME = "model.safetensors"
_TIMM_CONFIG_SCHEMA = {
    "input_size": (int, int, int),
    "mean": [int | float],
    "std": [int | float],
    "crop_pct": int | float,
    "interpolation": str,
}


@dataclass(frozen=True)
class WeightSource:
    """Stored weights and their metadata. `load_weights` takes the new model and those of its layers to load."""

    load_weights: Callable[[Any, list[Any]], None]
    preprocessing: Preprocessing | None = None
    class_names: Sequence[str] = ()


def fetch_checkpoint(name: str) -> Path:
    """Returns the safetensors file of a checkpoint: from `KERAS_HOME`, from the Hub's cache, or downloaded."""
    keras_home = Path(os.environ.get("KERAS_HOME") or Path.home() / ".keras")
    local_path = keras_home / "models" / f"{name}.safetensors"
    if local_path.is_file():
        return local_path
    import huggingface_hub.constants

    # The client reads this variable on import, which may have happened before the variable was set.
    if os.environ.get("HF_HUB_DISABLE_TELEMETRY") == "1":
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    repository = CHECKPOINTS[name].repository
    revision = pretrained_weights.CHECKPOINT_REVISIONS.get(name, "main")
    if path := _find_cached_checkpoint(repository, revision):
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _CHECKPOINT_FILENAME, revision=revision))
    except Exception as error:  # the exceptions of the Hub client and its HTTP client share no base class
        if path := _find_cached_checkpoint(repository, "main"):
            warnings.warn(f"Could not download {name} at commit {revision}, so {path} is used.", stacklevel=2)
            return path
        raise InputError(
            f"Could not download the weights {name} ({type(error).__name__}). On a machine that is online, "
            f"fetch https://huggingface.co/{repository}/resolve/{revision}/{_CHECKPOINT_FILENAME} "
            f"and put it at {local_path}, or train from scratch with weights=None (--weights none)."
        ) from error


def _find_cached_checkpoint(repository: str, revision: str) -> Path | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, _CHECKPOINT_FILENAME, revision=revision)
    return Path(path) if isinstance(path, str) else None


def resolve_weight_source(
    weights: Any, model_name: str, find_conflicts: ConflictFn, classes: int | None
) -> WeightSource | None:
    """Returns the source that a builder's `weights` argument specifies, or None for random initialization.

    Args:
        weights: The builder's argument.
        model_name: The name of the architecture that is being built.
        find_conflicts: That architecture's `find_conflicting_options` method.
        classes: The number of classes if the stored classifier is loaded too, and None otherwise.
    """
    if isinstance(weights, keras.Model):
        return _resolve_model_weights(weights, find_conflicts)
    defaults = pretrained_weights.list_open_license_checkpoints(model_name)
    if weights is None or (weights == "auto" and not defaults):
        return None
    name = os.fspath(weights).removeprefix("timm/")
    if name in ("auto", "imagenet"):
        if not defaults:
            others = [f'weights="{item.name}"' for item in CHECKPOINTS.values() if item.model == model_name]
            remedy = " or ".join(["weights=None (--weights none)", *others])
            raise InputError(f"{model_name} has no openly licensed ImageNet weights. Pass {remedy}.")
        checkpoint = next((item for item in defaults if not find_conflicts(item)), defaults[0])
    elif name in CHECKPOINTS:
        checkpoint = CHECKPOINTS[name]
    else:
        return _resolve_file_weights(files.to_local_path(weights, "weights"), find_conflicts)
    if conflicts := find_conflicts(checkpoint):
        remedy = ", ".join(conflicts) if checkpoint.model == model_name else f"the model {checkpoint.model}"
        raise InputError(
            f"The weights {checkpoint.name} need {remedy}. Pass that, or weights=None (--weights none)."
        )
    return _resolve_checkpoint_weights(checkpoint, classes)


def _resolve_checkpoint_weights(checkpoint: Checkpoint, classes: int | None) -> WeightSource:
    name = checkpoint.name
    if checkpoint.detector_repository and classes is not None:
        raise InputError(f"The weights {name} have no classifier. Pass include_top=False or new_top=True.")
    if classes not in (None, 1000):
        raise InputError(
            f"The weights {name} have 1000 classes, not {classes}. "
            "Pass new_top=True to load only their backbone, include_top=False, or weights=None."
        )
    if not checkpoint.has_open_license:
        warnings.warn(f"The license of {name} is {checkpoint.license}.", stacklevel=4)
    path = fetch_checkpoint(name)
    prefix = "model.backbone." if checkpoint.detector_repository else ""
    return WeightSource(
        lambda _, layers: pytorch.load_torch_weights(path, layers, prefix),
        checkpoint.preprocessing,
        imagenet.get_imagenet_class_names(),
    )


def _find_nested_network(model: keras.Model, find_conflicts: ConflictFn) -> Network | None:
    """Returns the builder's network that `model` is or nests and whose weights fit, or None if it has none.

    Raises InputError if it has such networks and none fits.
    """
    networks = [layer for layer in internals.flatten_layers(model) if isinstance(layer, Network)]
    networks = [network for network in networks if network.resnet_metadata.architecture]
    for network in networks:
        if not find_conflicts(network.resnet_metadata):
            return network
    if networks:
        options = ", ".join(find_conflicts(networks[0].resnet_metadata))
        raise InputError(f"The weights of {model.name} need {options}. Pass that, or weights=None.")
    return None


def _resolve_model_weights(source_model: keras.Model, find_conflicts: ConflictFn) -> WeightSource:
    """Returns the weights of a model that is a built-in network, contains one, or was built on the output of one."""
    network = _find_nested_network(source_model, find_conflicts)
    source = network or source_model
    preprocessing = next((item.preprocessing for item in source.layers if isinstance(item, Normalize)), None)

    def load_weights(model: Network, layers: list[Any]) -> None:
        if network:
            keras_formats.copy_layer_weights(network, layers)
        else:
            keras_formats.copy_backbone_weights(source_model, layers)
        training_hashes = get_training_hashes(source_model)
        model.train_image_hashes = training_hashes.image_hashes
        model.resnet_metadata = replace(model.resnet_metadata, trained_on=training_hashes.data_hashes)

    class_names = getattr(source_model, "class_names", None) or getattr(source, "class_names", None)
    return WeightSource(load_weights, preprocessing, class_names or ())


def _resolve_file_weights(path: Path, find_conflicts: ConflictFn) -> WeightSource:
    if (run := RunDir(path)).has_metadata():
        path = run.get_model_file()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix in (".safetensors", ".keras", ".h5") or len(path.parts) > 1:
            raise InputError(f"There is no weights file {path}.")
        raise make_unknown_name_error("weights", str(path), ["imagenet", *CHECKPOINTS])
    if suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(
            f"{path} is a pickle, which can execute code when loaded. "
            "Convert it with safetensors.torch.save_file(state_dict, 'model.safetensors')."
        )
    if suffix == ".keras":
        return _resolve_model_weights(keras_formats.load_keras_file(path), find_conflicts)
    if suffix == ".h5":
        return WeightSource(lambda model, layers: keras_formats.load_h5_weights(path, model, layers))
    preprocessing = _read_timm_preprocessing(path)
    return WeightSource(lambda _, layers: pytorch.load_torch_weights(path, layers), preprocessing)


def _read_timm_preprocessing(path: Path) -> Preprocessing | None:
    """Returns the preprocessing in the config.json that timm saves next to its weights, or None."""
    config_path = path.with_name("config.json")
    config = files.read_json(config_path, dict).get("pretrained_cfg") if config_path.is_file() else None
    if not config:
        return None
    files.check_json_schema(config, _TIMM_CONFIG_SCHEMA, config_path)
    crop = config["input_size"][-1]
    mean, std = (tuple(255 * value for value in config[key]) for key in ("mean", "std"))
    return Preprocessing(mean, std, int(crop / config["crop_pct"]), crop, config["interpolation"])
