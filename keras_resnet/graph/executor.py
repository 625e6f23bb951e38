"""Runs a float32 model in TensorFlow at any precision, with constant batch norms folded into convolutions.

The model is never modified, so the precision cannot leak into a saved file or the global dtype policy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_resnet.graph.fusion import FusedConv, find_fork_indices, fuse_convolutions
from keras_resnet.graph.precision import is_onednn_supported
from keras_resnet.graph.pure_layers import DTYPE_AGNOSTIC_LAYERS, is_unmodified_layer
from keras_resnet.graph.steps import Graph, GraphStep
from keras_resnet.layers.conv_gradients import convolve_with_summed_gradient
from keras_resnet.layers.tf_kernels import add_bias, compute_conv2d, is_cpu_only, merge_narrow_groups
from keras_resnet.utils import internals
from keras_resnet.utils.types import Tensor

type ValueCallback = Callable[[int, Any], None]  # takes a value's id and the value


class GraphExecutor:
    """A callable that runs `graph` in `dtype` on the model's current weights, and returns a list of outputs."""

    def __init__(self, graph: Graph, dtype: str = "float32", training: bool = False) -> None:
        self.graph = graph
        self.dtype = dtype
        self.training = training
        self.steps = fuse_convolutions(graph, training)
        sums_gradients = training and is_cpu_only() and internals.is_onednn_enabled()
        self._fork_indices = find_fork_indices(self.steps) if sums_gradients else set()

    def __call__(self, images: Tensor, callback: ValueCallback | None = None) -> list[Tensor]:
        """Returns the graph's outputs. `callback` receives each intermediate value as it is computed."""
        with internals.open_call_context(self.graph.get_layers()):
            return self._run_steps(images, callback)

    def prepare_input(self, images: Tensor) -> Any:
        """Returns the graph's input value: `images`, cast to float32 if they are integers."""
        return images if images.dtype.is_floating else tf.cast(images, tf.float32)

    def _run_steps(self, images: Tensor, callback: ValueCallback | None) -> list[Tensor]:
        values = {self.graph.input: self.prepare_input(images)}
        for index, step in enumerate(self.steps):
            inputs = [values[value_id] for value_id in step.inputs]
            if not isinstance(step, FusedConv):
                outputs = self.call_layer(step, inputs)
            elif index in self._fork_indices and inputs[0].dtype == self.dtype:
                outputs, values[step.inputs[0]] = self._run_forked_conv(step, *inputs)
            else:
                outputs = self.run_conv(step, *inputs)
            for value_id, value in zip(step.outputs, keras.tree.flatten(outputs), strict=True):
                values[value_id] = value
                if callback:
                    callback(value_id, value)
        return [values[value_id] for value_id in self.graph.outputs]

    def get_conv_weights(self, step: FusedConv) -> list[Tensor | None]:
        """Returns the folded kernel and bias of `step`, cast to `self.dtype`."""
        weights = step.get_folded_weights()
        return [None if weight is None else tf.cast(weight, self.dtype) for weight in weights]

    def run_conv(self, step: FusedConv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the output of the fused convolution `step`."""
        kernel, bias = self.get_conv_weights(step)
        x = tf.cast(x, self.dtype)
        conv, dilation = step.op, step.op.dilation_rate[0]
        padding, pad_widths = conv.padding.upper(), step.padding
        # ONNX Runtime does not support "same" padding together with dilation.
        if padding == "SAME" and dilation > 1 and not self.training:
            pad_width = dilation * (conv.kernel_size[0] // 2)
            padding, pad_widths = "VALID", ((pad_width, pad_width), (pad_width, pad_width))
        if pad_widths:
            x = tf.pad(x, [(0, 0), *pad_widths, (0, 0)])
        y = compute_conv2d(x, kernel, conv.strides[0], padding, dilation, self.training and conv.trainable)
        return self._apply_post_ops(step, y, bias, residual)

    def _run_forked_conv(self, step: FusedConv, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output of `step`, and the copy of `x` that later steps must read."""
        kernel, bias = self.get_conv_weights(step)
        convolve = partial(compute_conv2d, kernel=kernel, stride=1, padding="SAME", dilation=1, training=True)
        y, x = convolve_with_summed_gradient(convolve, x, kernel)
        return self._apply_post_ops(step, y, bias), x

    def _apply_post_ops(self, step: FusedConv, y: Tensor, bias: Any, residual: Any = None) -> Tensor:
        y = add_bias(y, bias, step.op.groups)
        if residual is not None:
            y += tf.cast(residual, self.dtype)
        return tf.nn.relu(y) if step.relu else y

    def call_layer(self, step: GraphStep, inputs: list[Tensor]) -> Any:
        """Returns the outputs of a step that is not a fused convolution."""
        op = step.op
        # Only a dtype-agnostic layer can bypass `Layer.__call__` and its cast. Any other runs in float32.
        is_direct_call = is_unmodified_layer(op, *DTYPE_AGNOSTIC_LAYERS) and inputs[0].shape.rank == 4
        dtype = self.dtype if is_direct_call else "float32"
        args, kwargs = step.bind_arguments([tf.cast(x, dtype) if x.dtype.is_floating else x for x in inputs])
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        # Keras propagates `training` to sublayers even if the `call` of their parent does not take it.
        if internals.has_training_arg(op) or (isinstance(op, keras.Layer) and not is_direct_call):
            kwargs["training"] = step.is_training(self.training)
        return (op.call if is_direct_call else op)(*args, **kwargs)


ExecutorFactory = Callable[..., GraphExecutor]  # takes the arguments of `GraphExecutor`


class FrozenExecutor(GraphExecutor):
    """An executor for inference in this process. It folds, casts and copies the weights once, when constructed."""

    def __init__(self, graph: Graph, dtype: str = "float32", training: bool = False) -> None:
        super().__init__(graph, dtype, training)
        self.uses_onednn = is_cpu_only() and is_onednn_supported(dtype)
        with tf.init_scope():
            convs = [step for step in self.steps if isinstance(step, FusedConv)]
            self.folded_weights = {step.outputs: self.fold_weights(step) for step in convs}
            self._weight_copies = {
                id(variable): self.store_weight(tf.convert_to_tensor(variable.numpy()))
                for step in self.steps
                if isinstance(step, GraphStep)
                for variable in getattr(step.op, "variables", [])
            }

    def store_weight(self, weight: Tensor) -> Tensor:
        """Returns the object that holds the executor's copy of `weight`."""
        return weight

    def fold_weights(self, step: FusedConv) -> list[Tensor]:
        """Returns the kernel and the bias to store for `step`."""
        kernel, bias = super().get_conv_weights(step)
        bias = tf.zeros(step.op.filters, self.dtype) if bias is None else bias
        return [self.store_weight(merge_narrow_groups(kernel, step.input_channels)), self.store_weight(bias)]

    def get_conv_weights(self, step: FusedConv) -> list[Tensor | None]:
        return [tf.convert_to_tensor(weight) for weight in self.folded_weights[step.outputs]]

    def run_conv(self, step: FusedConv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not self.uses_onednn or tf.executing_eagerly():
            return super().run_conv(step, x, residual)
        # Only oneDNN's raw op can cache its reordered kernel. In bfloat16 that saves a third of the time.
        kernel, bias = self.get_conv_weights(step)
        fused_ops, args = ["BiasAdd"], [bias]
        if residual is not None:
            fused_ops.append("Add")
            args.append(tf.cast(residual, self.dtype))
        if step.relu:
            fused_ops.append("Relu")
        x = tf.cast(x, self.dtype)
        y = internals.apply_onednn_convolution(
            input=x,
            filter=kernel,
            args=args,
            num_args=len(args),
            fused_ops=fused_ops,
            **step.get_conv_kwargs(),
        )
        return tf.ensure_shape(y, [x.shape[0], None, None, step.op.filters])

    def call_layer(self, step: GraphStep, inputs: list[Tensor]) -> Any:
        variables = getattr(step.op, "variables", [])
        with keras.StatelessScope([(variable, self._weight_copies[id(variable)]) for variable in variables]):
            return super().call_layer(step, inputs)


class ExportExecutor(FrozenExecutor):
    """A frozen executor for a SavedModel.

    Its weights are variables, since a server holds about ten copies of a graph's constants. It is traced once
    for each input shape, regardless of how many signatures call it.
    """

    def __init__(self, graph: Graph, dtype: str = "float32", training: bool = False) -> None:
        super().__init__(graph, dtype, training)
        self.uses_onednn = dtype == "bfloat16"  # float32 must run on any server
        self._traced_function = tf.function(self.compute_outputs, autograph=False)

    def store_weight(self, weight: Tensor) -> Tensor:
        return tf.Variable(weight, trainable=False)

    def compute_outputs(self, images: Tensor) -> list[Tensor]:
        """Returns the graph's outputs. `__call__` runs this method as a `tf.function`."""
        return super().__call__(images)

    def __call__(self, images: Tensor, callback: ValueCallback | None = None) -> list[Tensor]:
        return self._traced_function(images)
