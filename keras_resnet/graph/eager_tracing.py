"""Runs an eager inference call as a `tf.function`, since TensorFlow folds and fuses layers only in a graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_resnet.graph.pure_layers import DTYPE_AGNOSTIC_LAYERS, is_unmodified_layer
from keras_resnet.layers.conv import Conv
from keras_resnet.layers.normalize import Normalize
from keras_resnet.utils import internals

# The layers that the builders use. Any other layer may have Python side effects, which tracing would skip.
_TRACEABLE_LAYERS = (
    *DTYPE_AGNOSTIC_LAYERS,
    Conv,
    Normalize,
    layers.Activation,
    layers.Dense,
    layers.GlobalAveragePooling2D,
    layers.GlobalMaxPooling2D,
    layers.InputLayer,
)


def can_trace_model(model: keras.Model, inputs: Any) -> bool:
    """Returns whether this eager call of `model` on `inputs` can be replaced by a traced call."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    if not tf.executing_eagerly() or internals.is_tape_recording() or internals.in_stateless_scope():
        return False
    are_arrays = all(isinstance(x, tf.Tensor | np.ndarray) for x in keras.tree.flatten(inputs))
    return are_arrays and all(is_unmodified_layer(op, *_TRACEABLE_LAYERS) for op in model.operations)


class TracedCall:
    """Caches the `tf.function` of a model's call. It reads current weight values, and retraces if a layer changes."""

    def __init__(self) -> None:
        self._function: Any = None
        self._traced_state: list[Any] = []

    def __call__(self, model: keras.Model, call: Callable[[Any], Any], inputs: Any) -> Any:
        import tensorflow as tf

        state = _get_trace_state(model)
        if len(state) != len(self._traced_state) or any(map(operator.is_not, state, self._traced_state)):
            function = functools.partial(_call_with_logits, call)
            self._function = tf.function(function, autograph=False, reduce_retracing=True)
        outputs, logits = self._function(inputs)
        self._traced_state = _get_trace_state(model)  # a layer's first call sets more attributes
        for output, output_logits in zip(keras.tree.flatten(outputs), logits, strict=True):
            if output_logits is not None:
                internals.set_keras_logits(output, output_logits)
        return outputs


def _call_with_logits(call: Callable[[Any], Any], inputs: Any) -> tuple[Any, list[Any]]:
    """Returns `call(inputs)` and, for each output, the logits that Keras attached to it or None.

    Keras's losses use those logits, but a `tf.function` drops the attributes of its outputs.
    """
    outputs = call(inputs)
    tensors = keras.tree.flatten(outputs)
    logits = [internals.get_keras_logits(y) if internals.has_keras_logits(y) else None for y in tensors]
    return outputs, logits


def _get_trace_state(model: keras.Model) -> list[Any]:
    """Returns every layer's attributes, such as its activation and dtype policy, and every backend variable."""
    attributes = [value for op in model.operations for value in vars(op).values()]
    with internals.disable_autocast():
        return attributes + [weight.value for weight in model.weights]
