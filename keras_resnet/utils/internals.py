"""Wrappers for every private API of Keras, TensorFlow and TFDS that the package uses. Each is pinned by a test.

No attribute is read with a default, so an upstream rename raises an error. TensorFlow is imported only inside
the functions that use it, because the model builders run without it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
from keras.src.models.functional import Functional as Functional
from keras.src.ops.numpy import Split as Split

from keras_resnet.utils.types import Tensor


def flatten_layers(model: keras.Model) -> list[Any]:
    """Returns `model` and all its layers, recursively."""
    return list(model._flatten_layers())


def get_functional_model(model: keras.Sequential) -> Any:
    """Returns the functional model inside `model`, or None until its input shape is known."""
    return model._functional


def list_sorted_nodes(function: keras.Function) -> list[Any]:
    """Returns the nodes of `function` in topological order."""
    by_depth = function._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def get_producer_node(tensor: Tensor) -> Any:
    """Returns the node that produced the symbolic `tensor`."""
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def has_training_arg(op: Any) -> bool:
    """Returns whether `op` is a layer whose `call` takes a `training` argument."""
    return isinstance(op, keras.layers.Layer) and op._call_has_training_arg


def get_keras_logits(probabilities: Tensor) -> Tensor:
    """Returns the logits that Keras's softmax or sigmoid attaches to its output on the TensorFlow backend."""
    return probabilities._keras_logits


def has_keras_logits(tensor: Tensor) -> bool:
    """Returns whether `tensor` has logits attached."""
    return "_keras_logits" in vars(tensor)


def set_keras_logits(probabilities: Tensor, logits: Tensor) -> None:
    """Attaches `logits` to `probabilities`, where Keras's cross-entropy losses look for them."""
    probabilities._keras_logits = logits


def disable_autocast() -> Any:
    """Returns a scope in which weights keep their own dtype under a mixed precision policy."""
    return AutocastScope(None)


@contextlib.contextmanager
def open_call_context(layers: Sequence[Any]) -> Iterator[None]:
    """Clears the losses of `layers`, which then accumulate over the context as in one call of a model.

    Outside such a context, each call of a layer clears that layer's losses.
    """
    for layer in layers:
        layer._clear_losses()
    entry_layer = keras.layers.Layer(name="entry")
    entry_layer._get_call_context()
    try:
        yield
    finally:
        entry_layer._maybe_reset_call_context()


class CloneTrackingModel(keras.Model):
    """A model that sets `cloned_from` on the outputs of its clones.

    `keras.models.clone_model` passes only inputs, outputs and a name to the constructor, which finds the
    original model through that attribute.
    """

    def _run_through_graph(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super()._run_through_graph(*args, **kwargs)
        if "operation_fn" in kwargs and "call_fn" in kwargs:  # only cloning passes both
            for output in keras.tree.flatten(outputs):
                output.cloned_from = self
        return outputs


def set_backend_variable(variable: keras.Variable, value: Any) -> None:
    """Backs `variable` with `value` if it is a `tf.Variable`, or with a new one in the current strategy's scope."""
    variable._initialize(value)


class NoSymbolicBuildModel(keras.Model):
    """A model whose `fit` skips the symbolic build.

    Under a strategy, that build averages the replicas' first batches, which fails with multiple workers.
    """

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        pass


def get_loss_weights(model: keras.Model) -> Any:
    """Returns the `loss_weights` argument of the model's `compile`, without serializing its other arguments."""
    return model._compile_config.config["loss_weights"]


def is_onednn_enabled() -> bool:
    """Returns whether TensorFlow runs CPU ops with oneDNN."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def is_tape_recording() -> bool:
    """Returns whether a gradient tape may be recording."""
    from tensorflow.python.eager import record

    return bool(record.could_possibly_record())


def call_with_custom_gradient(
    forward: Callable[[], list[Tensor]], inputs: list[Tensor], backward: Callable[..., list[Tensor]]
) -> list[Tensor]:
    """Returns `forward()`, with `backward` as its gradient on tapes. `tf.gradients` still differentiates its ops.

    `tf.custom_gradient` would leak `backward` and its whole graph into a registry that is never cleared.
    """
    from tensorflow.python.eager import record

    with record.stop_recording():
        outputs = forward()
    record.record_operation("keras_resnet", outputs, inputs, backward)
    return outputs


def apply_raw_op(op_type: str, **arguments: Any) -> Any:
    """Adds an op that has no Python wrapper to the graph, and returns it. `arguments` must set every attribute."""
    from tensorflow.python.framework import op_def_library

    return op_def_library._apply_op_helper(op_type, **arguments)[2]


def apply_onednn_convolution(**arguments: Any) -> Tensor:
    """Returns the output of oneDNN's fused NHWC convolution, which assumes that its kernel is constant."""
    import tensorflow as tf

    op_type = "_MklNativeFusedConv2D"  # the op that TensorFlow rewrites a fused convolution to
    layout = {"data_format": "NHWC", "filter_format": "HWIO"}
    unused = {"host_args": [], "use_cudnn_on_gpu": False, "epsilon": 0.0, "leakyrelu_alpha": 0.0}
    with tf.compat.v1.get_default_graph()._kernel_label_map({op_type: "MklNameChangeOp"}):
        op = apply_raw_op(op_type, name="conv", is_filter_const=True, **layout, **unused, **arguments)
    return op.outputs[0]


def create_autotrackable() -> Any:
    """Returns a trackable object whose `variables` and `trainable_variables` can be set, unlike a `tf.Module`'s."""
    import tensorflow as tf

    return tf.__internal__.tracking.AutoTrackable()


def disable_tfds_gcs() -> None:
    """Stops TFDS from contacting Google Cloud Storage."""
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
