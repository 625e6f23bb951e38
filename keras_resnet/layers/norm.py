"""The batch normalization layer."""

from typing import Any

import keras
from keras import ops

from keras_resnet.utils.types import Tensor


def _read_float32_weights(norm: keras.layers.BatchNormalization) -> list[Tensor]:
    weights = (norm.gamma, norm.beta, norm.moving_mean, norm.moving_variance)
    return [ops.cast(weight, "float32") for weight in weights]


def compute_scale_and_offset(norm: keras.layers.BatchNormalization) -> tuple[Tensor, Tensor]:
    """Returns the float32 `scale` and `offset` with which `norm` computes `x * scale + offset` at inference."""
    gamma, beta, mean, variance = _read_float32_weights(norm)
    scale = ops.rsqrt(variance + norm.epsilon) * gamma
    return scale, beta - mean * scale


@keras.saving.register_keras_serializable("keras_resnet")
class BatchNorm(keras.layers.BatchNormalization):
    """Batch normalization of channels-last images, as one fused op on TensorFlow.

    The moving variance is the unbiased estimate, as in PyTorch.

    Args:
        frozen: Whether the layer stays a constant scale and offset, even if `trainable` is set later.
        **kwargs: The arguments of `keras.layers.BatchNormalization`.
    """

    def __init__(self, frozen: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "trainable": kwargs.get("trainable", True) and not frozen})
        self.frozen = frozen

    @keras.layers.Layer.trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value and not self.frozen)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.gamma.trainable = self.beta.trainable = self.trainable

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        training = bool(training) and self.trainable
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        can_fuse = keras.backend.backend() == "tensorflow" and dtype != "float64"
        if can_fuse and not (training and self.synchronized):
            from keras_resnet.layers import norm_folding, tf_kernels

            conv = norm_folding.find_foldable_conv(inputs, self, training)
            if conv is not None:
                return norm_folding.apply_folded_conv(conv, inputs, *compute_scale_and_offset(self))
            outputs, mean, variance = tf_kernels.apply_fused_batch_norm(
                inputs, _read_float32_weights(self), self.epsilon, self.momentum, training
            )
        elif training:
            outputs, mean, variance = self._call_unfused(inputs)
        else:
            return super().call(inputs, training=False)
        if training:
            if dtype == "float16":
                # Loss scaling skips a step that overflows, so the moving statistics must skip it too.
                is_finite = ops.all(ops.isfinite(variance))
                mean = ops.where(is_finite, mean, self.moving_mean)
                variance = ops.where(is_finite, variance, self.moving_variance)
            self.moving_mean.assign(mean)
            self.moving_variance.assign(variance)
        return outputs

    def _call_unfused(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the training outputs and the updated moving mean and variance, on any backend."""
        dtype = keras.backend.result_type(inputs.dtype, "float32")
        x, gamma, beta = (ops.cast(tensor, dtype) for tensor in (inputs, self.gamma, self.beta))
        if self.synchronized:
            mean, variance = ops.moments(x, (0, 1, 2), synchronized=True)
        else:
            # XLA takes both means in one pass over the activations; `moments` needs two.
            mean = ops.mean(x, (0, 1, 2))
            variance = ops.maximum(ops.mean(x * x, (0, 1, 2)) - mean * mean, 0)
        outputs = ops.batch_normalization(x, mean, variance, -1, beta, gamma, self.epsilon)
        count = ops.cast(ops.size(x) // x.shape[-1], dtype)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            count *= tf.distribute.get_strategy().num_replicas_in_sync
        variance *= count / ops.maximum(count - 1, 1)
        mean = ops.cast(self.moving_mean, dtype) * self.momentum + mean * (1 - self.momentum)
        variance = ops.cast(self.moving_variance, dtype) * self.momentum + variance * (1 - self.momentum)
        return ops.cast(outputs, inputs.dtype), mean, variance

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "frozen": self.frozen}
