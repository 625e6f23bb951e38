"""Represents a functional model as a flat list of steps, with nested models inlined."""

import itertools
from dataclasses import dataclass
from typing import Any

import keras

from keras_resnet.graph.network import Network
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_DEFAULT_CALL_METHODS = (internals.Functional.call, keras.Sequential.call, Network.call)


@dataclass(frozen=True)
class GraphStep:
    """One call of a layer or op. Each tensor in the graph has an integer id; `inputs` and `outputs` hold ids."""

    node: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    training: bool | None = None  # set if the model fixes it, as in `backbone(x, training=False)`

    @property
    def op(self) -> Any:
        """The layer or Keras operation that the step calls."""
        return self.node.operation

    def is_training(self, model_is_training: bool) -> bool:
        """Returns the step's training mode when the model is called with `training=model_is_training`."""
        return model_is_training if self.training is None else self.training

    def bind_arguments(self, values: list[Tensor]) -> tuple[Any, dict[str, Any]]:
        """Returns the call's `(args, kwargs)`, with `values` substituted for its symbolic inputs."""
        return self.node.arguments.fill_in(dict(zip(map(id, self.node.input_tensors), values, strict=True)))


@dataclass(frozen=True)
class Graph:
    """The steps of a model in execution order, with the value ids of its outputs and its input."""

    steps: tuple[GraphStep, ...]
    outputs: tuple[int, ...]
    input: int = 0

    def get_layers(self, layer_type: Any = keras.layers.Layer) -> list[Any]:
        """Returns the layer of each step whose layer is an instance of `layer_type`."""
        return [step.op for step in self.steps if isinstance(step.op, layer_type)]

    def get_value_ids(self) -> set[int]:
        """Returns the ids of all values that the steps compute."""
        return {value_id for step in self.steps for value_id in step.outputs}

    def slice_to(self, *outputs: int) -> "Graph":
        """Returns the subgraph that computes the values with the ids `outputs`."""
        required_ids, steps = set(outputs), []
        for step in reversed(self.steps):
            if required_ids.intersection(step.outputs):
                required_ids.update(step.inputs)
                steps.append(step)
        return Graph(tuple(reversed(steps)), outputs, self.input)

    def slice_from(self, value_id: int) -> "Graph":
        """Returns the subgraph from `value_id` to the outputs, which must depend on no earlier value."""
        available_ids, steps = {value_id}, []
        for step in self.steps:
            if available_ids.issuperset(step.inputs):
                available_ids.update(step.outputs)
                steps.append(step)
        if not available_ids.issuperset(self.outputs):
            raise InputError("The model's head must depend only on its last feature map.")
        return Graph(tuple(steps), self.outputs, value_id)

    def get_output_id(self, layer_name: str) -> int:
        """Returns the id of the first output of the layer named `layer_name`."""
        return next(step.outputs[0] for step in self.steps if step.op.name == layer_name)

    def get_shape(self, value_id: int) -> tuple[int | None, ...]:
        """Returns the static shape of a value, including the batch axis."""
        step = next(step for step in self.steps if value_id in step.outputs)
        return tuple(step.node.outputs[step.outputs.index(value_id)].shape)


def _get_keras_function(op: Any) -> Any:
    function = internals.get_functional_model(op) if isinstance(op, keras.Sequential) else op
    return function if isinstance(function, keras.Function) else None


def _get_nested_function(node: Any) -> Any:
    """Returns the `keras.Function` of a nested model that can be inlined, or None for any other node."""
    function = _get_keras_function(node.operation)
    if function is None or len(function.inputs) != len(node.input_tensors):
        return None
    has_default_call = type(node.operation).call in _DEFAULT_CALL_METHODS
    return function if has_default_call and not node.operation.activity_regularizer else None


def build_graph(model: keras.Model) -> Graph:
    """Returns the graph of a functional or Sequential `model` with one input. Raises InputError for any other."""
    if _get_keras_function(model) is None or len(model.inputs) != 1:
        raise InputError(
            f"{model.name} must be a functional or Sequential model with one image input. "
            "Build it as keras.Model(inputs, outputs)."
        )
    steps: list[GraphStep] = []
    new_ids = itertools.count(1)

    def add_steps(function: Any, inputs: tuple[int, ...], outer_training: bool | None) -> tuple[int, ...]:
        value_ids = dict(zip(map(id, function.inputs), inputs, strict=True))
        for node in internals.list_sorted_nodes(function):
            if node.is_input or any(id(x) not in value_ids for x in node.input_tensors):
                continue
            input_ids = tuple(value_ids[id(x)] for x in node.input_tensors)
            training = node.arguments.kwargs.get("training")
            training = outer_training if training is None else training
            if (nested_function := _get_nested_function(node)) is not None:
                output_ids = add_steps(nested_function, input_ids, training)
            else:
                output_ids = tuple(next(new_ids) for _ in node.outputs)
                steps.append(GraphStep(node, input_ids, output_ids, training))
            value_ids.update(zip(map(id, node.outputs), output_ids, strict=True))
        return tuple(value_ids[id(x)] for x in function.outputs)

    outputs = add_steps(_get_keras_function(model), (0,), None)
    return Graph(tuple(steps), outputs)
