"""Strict import of timm, torchvision and transformers safetensors files."""

import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
import safetensors.numpy

from keras_resnet.models.weights import assign
from keras_resnet.utils.errors import InputError

# Layer names follow timm's ResNet keys. These substitutions convert other key layouts to that one.
_TORCH_KEY_RENAMES: tuple[tuple[str, Any], ...] = (
    (r"^model\.(backbone\.conv_encoder\.model\.)?", ""),
    (r"^(module\.|_orig_mod\.|resnet\.|features\.)+", ""),
    (r"^classifier(\.1)?\.", "fc."),
    (r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2"),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
)
_TORCH_KEY_SUFFIXES = {
    "kernel": "weight",
    "gamma": "weight",
    "bias": "bias",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def _read_state_dict(path: Path, prefix: str) -> dict[str, np.ndarray]:
    """Returns the tensors whose keys start with `prefix`, under timm's keys with underscores for dots."""
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a valid safetensors file ({error}). Download it again.") from error
    state_dict = {}
    for key, tensor in tensors.items():
        if not key.startswith(prefix):
            continue
        for pattern, replacement in _TORCH_KEY_RENAMES:
            key = re.sub(pattern, replacement, key)
        name = key.replace(".", "_")
        if name in state_dict:
            raise InputError(f"{path} holds two tensors for {key}.")
        if not key.endswith("num_batches_tracked"):
            state_dict[name] = tensor
    return state_dict


def _to_keras_layout(tensor: np.ndarray) -> np.ndarray:
    tensor = tensor.astype(np.float32, copy=False)
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T


def _get_torch_key(layer: Any, index: int) -> str:
    name = layer.weights[index].name
    return f"{layer.name}_{_TORCH_KEY_SUFFIXES.get(name, name)}"


def load_torch_weights(path: Path, layers: list[Any], prefix: str = "") -> None:
    """Loads `layers` from the tensors in `path` whose keys start with `prefix`. Only a classifier may be unused."""
    has_head = any(layer.name == assign.CLASSIFIER_HEAD_NAME for layer in layers)
    tensors = {
        key: _to_keras_layout(tensor)
        for key, tensor in _read_state_dict(path, prefix).items()
        if has_head or not key.startswith(f"{assign.CLASSIFIER_HEAD_NAME}_")
    }
    assign.assign_layer_weights(layers, tensors, _get_torch_key, path)
