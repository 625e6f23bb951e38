"""The convolution layer."""

import keras
from keras import ops

from keras_resnet.utils import internals
from keras_resnet.utils.types import Tensor


@keras.saving.register_keras_serializable("keras_resnet")
class Conv(keras.layers.Conv2D):
    """A square, channels-last `Conv2D` that is faster on CPUs and keeps XLA ops out of exports."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs)
        from keras_resnet.layers import norm_folding, tf_kernels

        # The training kernels speed up the weight gradient. A grouped convolution may need its training
        # kernel for the input gradient, even if it is frozen.
        training = bool(training) and (self.trainable or self.groups > 1)
        stride, padding, dilation = self.strides[0], self.padding.upper(), self.dilation_rate[0]

        def convolve(kernel: Tensor, bias: Tensor | None) -> Tensor:
            kernel = ops.cast(kernel, inputs.dtype)
            bias = None if bias is None else ops.cast(bias, inputs.dtype)
            y = tf_kernels.compute_conv2d(inputs, kernel, stride, padding, dilation, training)
            return tf_kernels.add_bias(y, bias, self.groups)

        with internals.disable_autocast():  # a batch norm is folded in before the weights are rounded
            weights = norm_folding.read_conv_weights(self)
        outputs = convolve(*weights)
        norm_folding.attach_conv_record(outputs, norm_folding.ConvRecord(self, convolve, weights))
        return self.activation(outputs)
