"""Infers from a model's graph whether it returns probabilities, logits or regression values."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_resnet.graph.network import get_model_metadata
from keras_resnet.graph.steps import Graph, GraphStep, build_graph
from keras_resnet.utils.errors import InputError, check_choice

OUTPUT_KINDS = ("probabilities", "logits", "values")

# Keras's ops have no public classes, so they are matched by name.
_IDENTITY_OPS = ("Identity", "Cast", "Copy", "StopGradient", "Dropout", "GaussianDropout", "AlphaDropout")
_RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "ExpandDims")
_AVERAGE_POOL_OPS = ("GlobalAveragePooling1D", "GlobalAveragePooling2D", "AveragePooling2D")
_PROBABILITY_ACTIVATIONS = (keras.activations.softmax, keras.activations.sigmoid)


def infer_output_kind(
    model: keras.Model, stated: str | None = None, class_names: Sequence[str] | None = None
) -> str:
    """Returns the member of `OUTPUT_KINDS` that describes the output of `model`.

    The graph can prove that outputs are probabilities, but only the user can distinguish logits from values.

    Args:
        model: A functional or Sequential model with one output.
        stated: The kind that the user specified, or None.
        class_names: The names that the user specified. Class names imply logits if the last layer is a linear
            Dense layer.

    Raises:
        InputError: If the kind is ambiguous, or the arguments contradict the graph or each other.
    """
    check_choice("outputs", stated, (*OUTPUT_KINDS, None))
    graph = build_graph(model)
    if len(graph.outputs) != 1:
        raise InputError(
            f"{model.name} has {len(graph.outputs)} outputs. Build a keras.Model with a single output, "
            "or export its feature pyramid with --backbone."
        )
    if stated == "values":
        if class_names:
            raise InputError('outputs="values" cannot be combined with class_names. Omit one of them.')
        return "values"
    if len(model.outputs[0].shape) != 2:
        if stated or class_names:
            raise InputError(f"{model.name} is not a classifier: it must return one row of scores per image.")
        return "values"
    if _is_probability_value(graph, graph.outputs[0]):
        if stated == "logits":
            raise InputError(f"{model.name} already ends in a softmax or sigmoid. Omit --outputs logits.")
        return "probabilities"
    if kind := stated or get_model_metadata(model).outputs:
        return kind
    if not (class_names or getattr(model, "class_names", None)):
        return "values"
    if find_linear_head(graph):
        return "logits"
    raise InputError(
        f"{model.name} has class names, but does not end in a softmax, a sigmoid or a linear Dense layer. "
        'Specify its output kind when you export it: outputs="logits" or "probabilities" (--outputs).'
    )


def has_probability_output(model: keras.Model) -> bool:
    """Returns whether the graph of `model` proves that its first output holds probabilities."""
    graph = build_graph(model)
    return _is_probability_value(graph, graph.outputs[0])


def find_last_dense(graph: Graph) -> GraphStep | None:
    """Returns the step of the Dense layer that computes the output, if at most an activation follows it."""
    step = _find_producer_step(graph, graph.outputs[0])
    if step and _get_builtin_op_name(step.op) in ("Activation", "Softmax", "Sigmoid"):
        step = _find_producer_step(graph, step.inputs[0])
    return step if step and isinstance(step.op, layers.Dense) else None


def find_linear_head(graph: Graph) -> GraphStep | None:
    """Returns the step of the Dense layer that computes the output, if no activation is applied to its result."""
    step = _find_producer_step(graph, graph.outputs[0])
    return step if step and isinstance(step.op, layers.Dense) and _has_linear_activation(step.op) else None


def has_softmax_output(graph: Graph) -> bool:
    """Returns whether a softmax computes the graph's first output."""
    step = _find_producer_step(graph, graph.outputs[0])
    if step is None:
        return False
    return _get_builtin_op_name(step.op) == "Softmax" or _get_activation(step.op) is keras.activations.softmax


def has_output_activation(graph: Graph) -> bool:
    """Returns whether the last step's `activation` is Keras's softmax or sigmoid. No identity op is skipped."""
    last_op = next(step.op for step in graph.steps if graph.outputs[0] in step.outputs)
    return _get_activation(last_op) in _PROBABILITY_ACTIVATIONS


def _get_activation(op: Any) -> Any:
    return getattr(op, "activation", None)


def _has_linear_activation(op: Any) -> bool:
    return _get_activation(op) is keras.activations.linear


def _get_builtin_op_name(op: Any) -> str:
    """Returns the class name of a built-in `op`, or "" for a custom one, whose name implies nothing."""
    return type(op).__name__ if type(op).__module__.startswith("keras.") else ""


def _is_last_axis_preserved(step: GraphStep) -> bool:
    return bool(step.node.input_tensors[0].shape[-1:] == step.node.outputs[0].shape[-1:])


def _find_producer_step(graph: Graph, value_id: int) -> GraphStep | None:
    """Returns the step that computed the value, skipping steps that are the identity at inference."""
    step = next((step for step in graph.steps if value_id in step.outputs), None)
    if step is None:
        return None
    name = _get_builtin_op_name(step.op)
    is_copy = name in _IDENTITY_OPS and keras.backend.is_float_dtype(step.node.outputs[0].dtype)
    is_linear = name == "Activation" and _has_linear_activation(step.op)
    if is_copy or is_linear or (name in _RESHAPE_OPS and _is_last_axis_preserved(step)):
        return _find_producer_step(graph, step.inputs[0])
    return step


def _is_probability_value(graph: Graph, value_id: int) -> bool:
    step = _find_producer_step(graph, value_id)
    if step is None:
        return False
    op, name = step.op, _get_builtin_op_name(step.op)
    if name == "Sigmoid":
        return True
    if name == "Softmax":
        return op.axis in (-1, len(step.node.outputs[0].shape) - 1)
    if name == "Activation" or isinstance(op, layers.Dense | layers.Conv2D):
        return _get_activation(op) in _PROBABILITY_ACTIVATIONS
    # An ensemble may stack the outputs of its models before it takes their mean.
    is_average = name in ("Average", "Mean", "Stack", *_AVERAGE_POOL_OPS) and _is_last_axis_preserved(step)
    return is_average and all(_is_probability_value(graph, input_id) for input_id in step.inputs)
