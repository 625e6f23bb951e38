"""The initial model of a training run: a built-in architecture or a user's model."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_resnet.config import pretrained_weights
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.warm_start import WarmStart
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError

# Config keys whose values differ between two builds of the same model, or are set by training.
_NON_STRUCTURAL_KEYS = ("name", "seed", "shared_object_id", "function", "dtype", "value_range")


@dataclass(frozen=True)
class ModelInit:
    """The initial model of a run: either `architecture` and `weights`, or `user_model`.

    Attributes:
        architecture: The architecture to build.
        weights: The `weights` argument to build `architecture` with.
        user_model: The user's model, which is trained in place.
        pretrained_count: The number of leading entries of `user_model.weights` that are pretrained.
        overrides: The recipe keys that the user has set explicitly.
        measurements: The dataset statistics from which the task resolved the recipe's "auto" values.
        class_weight: The user's loss weight for each class.
        warm_start: Set if the source model's head and preprocessing are reused too.
        band_count: The number of bands that the model takes: 3 for grayscale too.
    """

    architecture: Architecture | None = None
    weights: Any = None
    user_model: keras.Model | None = None
    pretrained_count: int = 0
    overrides: frozenset[str] = frozenset()
    measurements: Any = None
    class_weight: np.ndarray | None = None
    warm_start: WarmStart | None = None
    band_count: int = 3

    @property
    def is_pretrained(self) -> bool:
        """Whether any weight starts from a trained value."""
        return self.weights is not None or self.pretrained_count > 0

    def build_backbone(self) -> Any:
        """Returns a new model of `architecture` without its classifier, which takes `band_count` bands."""
        assert self.architecture
        build = functools.partial(self.architecture, include_top=False, weights=self.weights)
        if self.band_count == 3 and (backbone := build()).inputs[0].shape[-1] in (1, 3):
            return backbone  # weights that were trained on grayscale keep their single channel
        return build(input_shape=(None, None, self.band_count))

    def get_pretrained_weights(self) -> list[Any]:
        """Returns the pretrained variables of `user_model`, or an empty list if there is no such model."""
        return self.user_model.weights[: self.pretrained_count] if self.user_model else []

    @contextlib.contextmanager
    def freeze_batch_norms(self) -> Iterator[None]:
        """Freezes the pretrained batch norms of `user_model` for the duration of the context."""
        pretrained_ids = set(map(id, self.get_pretrained_weights()))
        layers = internals.flatten_layers(self.user_model) if self.user_model else []
        norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
        norms = [norm for norm in norms if norm.trainable and id(norm.moving_mean) in pretrained_ids]
        for layer in norms:
            layer.trainable = False
        try:
            yield
        finally:
            for layer in norms:
                layer.trainable = True


def select_fine_tuning_weights(model_init: ModelInit) -> tuple[ModelInit, str]:
    """Returns `model_init` with torchvision's weights if its architecture has them, and a sentence for the log.

    They are less accurate on ImageNet than the newer, heavily regularized default weights, but fine-tune faster.
    """
    if architecture := model_init.architecture:
        for checkpoint in pretrained_weights.list_open_license_checkpoints(architecture.name):
            if checkpoint.name.endswith(".tv_in1k") and not architecture.find_conflicting_options(checkpoint):
                reason = f"It starts from {checkpoint.name}, which fine-tunes fastest on new images."
                return replace(model_init, weights=checkpoint.name), reason
    return model_init, "It starts from the default ImageNet weights."


def check_model_trainable(model: keras.Model) -> None:
    """Raises InputError if `model` overrides `train_step` or `compute_loss`, which the training loop ignores."""
    for method in ("train_step", "compute_loss"):
        if inspect.getattr_static(type(model), method) is not inspect.getattr_static(keras.Model, method):
            raise InputError(
                f"{model.name} overrides {method}, which keras_resnet.train does not call. "
                "Pass your loss as loss=, or call the model's fit yourself."
            )


def count_pretrained_weights(model: keras.Model) -> int:
    """Returns the number of leading entries of `model.weights` that belong to a pretrained backbone.

    The backbone is taken to end at the last batch norm whose moving variance differs from its initial value.
    """
    for index, weight in reversed(list(enumerate(model.weights))):
        if weight.name == "moving_variance" and np.any(weight.numpy() != 1):
            return index + 1
    return 0


def check_model_serializable(model: keras.Model) -> None:
    """Raises InputError if `model` has no config, so that a run fails before training and not when it saves."""
    try:
        model.get_config()
    except NotImplementedError as error:
        reason = " ".join(str(error).partition("Example")[0].split())
        raise InputError(f"Keras cannot save {model.name}, so a run could not store it. {reason}") from None


def _normalize_config(config: Any, stretch: bool) -> Any:
    """Returns a layer's `config` without the values that may differ between equivalent models."""
    if isinstance(config, dict):
        config = {**config, "stretch": stretch} if "stretch" in config else config
        keys = [key for key in config if key not in _NON_STRUCTURAL_KEYS]
        return {key: _normalize_config(config[key], stretch) for key in keys}
    if isinstance(config, list | tuple):
        return [_normalize_config(value, stretch) for value in config]
    return config if isinstance(config, int | float | str) else None


def compute_structure_fingerprint(model: keras.Model, stretch: bool = False) -> str:
    """Returns a string that identifies a model in a run's metadata, by its layer configs and weight shapes.

    `stretch` replaces the preprocessing's value of that field, which training modifies.
    """
    layers = [layer for layer in internals.flatten_layers(model) if not isinstance(layer, keras.Model)]
    for layer in layers:
        check_model_serializable(layer)
    configs = [(type(layer).__name__, _normalize_config(layer.get_config(), stretch)) for layer in layers]
    weights = [(tuple(weight.shape), weight.trainable) for weight in model.weights]
    digest = hashlib.sha256(repr((configs, weights)).encode()).hexdigest()[:8]
    return f"{len(layers)} layers, {model.count_params():,} weights, structure {digest}"
