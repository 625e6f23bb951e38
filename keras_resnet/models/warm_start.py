"""Warm starts: reads the output layer of a trained model, and remaps its columns to a new list of classes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_resnet.data import class_matching
from keras_resnet.graph.steps import GraphStep, build_graph
from keras_resnet.utils.errors import InputError


class HeadWeights(NamedTuple):
    """An output layer's `kernel`, of shape (..., input_channels, columns), and `bias`, of shape (columns,)."""

    kernel: np.ndarray
    bias: np.ndarray


def _list_steps_from_head(model: keras.Model) -> list[GraphStep]:
    """Returns the last step that has weights and the steps after it, or [] if the model has no graph."""
    if not hasattr(model, "inputs") or len(model.inputs) != 1:
        return []
    graph = build_graph(model)
    steps = graph.slice_to(graph.outputs[0]).steps
    weighted_indices = [index for index, step in enumerate(steps) if getattr(step.op, "weights", None)]
    return list(steps[weighted_indices[-1] :]) if weighted_indices else []


def find_head_step(model: keras.Model) -> GraphStep | None:
    """Returns the step of the Dense or Conv2D layer that computes one column for each output, if there is one."""
    steps = _list_steps_from_head(model)
    if not steps or not isinstance(steps[0].op, keras.layers.Dense | keras.layers.Conv2D):
        return None
    layer = steps[0].op
    return steps[0] if layer.use_bias and layer.bias.shape[0] == model.outputs[0].shape[-1] else None


def _get_output_scaling(model: keras.Model) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and offset of the Rescaling layer that gives a regressor's outputs their units."""
    last_layer = _list_steps_from_head(model)[-1].op
    if isinstance(last_layer, keras.layers.Rescaling):
        return np.asarray(last_layer.scale), np.asarray(last_layer.offset)
    return np.ones(1), np.zeros(1)


def get_head_weights(model: keras.Model, class_count: int) -> HeadWeights | None:
    """Returns the head with `class_count` columns, in the units of the model's output.

    A single logit for two classes is expanded to the two logits (0, logit).
    """
    head = find_head_step(model)
    if head is None:
        return None
    scale, offset = _get_output_scaling(model)
    kernel, bias = head.op.get_weights()
    kernel, bias = kernel * scale, bias * scale + offset
    if (len(bias), class_count) == (1, 2):
        kernel, bias = (np.concatenate([np.zeros_like(values), values], axis=-1) for values in (kernel, bias))
    return HeadWeights(kernel, bias) if len(bias) == class_count else None


def set_head_weights(model: keras.Model, weights: HeadWeights) -> None:
    """Assigns `weights` to the model's head. It is the inverse of `get_head_weights`."""
    head = find_head_step(model)
    kernel, bias = weights
    if head is None or tuple(head.op.kernel.shape[:-1]) != kernel.shape[:-1]:
        raise InputError(
            f"The output layer of {model.name} cannot be resized to {len(bias)} columns. "
            "Replace that layer yourself, and pass the new model to train."
        )
    if (head.op.bias.shape[0], len(bias)) == (1, 2):
        kernel, bias = np.diff(kernel), np.diff(bias)
    scale, offset = _get_output_scaling(model)
    head.op.set_weights([np.float32(kernel / scale), np.float32((bias - offset) / scale)])


def remap_head_columns(
    weights: HeadWeights,
    source_indices: Sequence[int | None],
    columns_per_class: int = 1,
    shared_columns: int = 0,
) -> HeadWeights:
    """Returns the head for another list of classes.

    An added class gets the mean of the source classes' columns. Its logit is then never the largest,
    so adding it changes no prediction until it is trained.

    Args:
        weights: The source head.
        source_indices: For each class of the result, its index in the source, or None if it is added.
        columns_per_class: The number of consecutive columns that belong to one class.
        shared_columns: The number of leading columns that belong to no class, such as a background logit.
    """

    def remap(values: np.ndarray) -> np.ndarray:
        by_class = values[..., shared_columns:].reshape(*values.shape[:-1], -1, columns_per_class)
        mean = by_class.mean(axis=-2)
        columns = [mean if index is None else by_class[..., index, :] for index in source_indices]
        return np.concatenate([values[..., :shared_columns], *columns], axis=-1)

    return HeadWeights(remap(weights.kernel), remap(weights.bias))


@dataclass(frozen=True)
class WarmStart:
    """A trained model, with the state that must be read before training changes the model in place.

    Attributes:
        model: The source model.
        class_names: Its classes, labels or targets.
        head: Its output layer's weights, or None if that layer is hidden in a subclassed model.
        settings: The recipe values that reproduce its preprocessing and its structure.
        structure_keys: The keys of `settings` that cannot change while its weights are kept.
    """

    model: keras.Model
    class_names: Sequence[str]
    head: HeadWeights | None
    settings: dict[str, Any] = field(default_factory=dict)
    structure_keys: Sequence[str] = ()

    def match_classes(self, class_names: Sequence[str]) -> list[int | None]:
        """Returns each class's index in the source model, or None for a class that it lacks."""
        return class_matching.find_class_indices(class_names, self.class_names)

    def copy_head_to(self, model: keras.Model, class_names: Sequence[str]) -> None:
        """Copies the source's head to `model`, matching its columns to `class_names` by name."""
        if self.head is not None:
            set_head_weights(model, remap_head_columns(self.head, self.match_classes(class_names)))

    def compute_digest(self) -> str:
        """Returns a digest that differs between any two trained models."""
        trained_weights = self.head or self.model.get_weights()
        return hashlib.sha256(b"".join(array.tobytes() for array in trained_weights)).hexdigest()[:12]
