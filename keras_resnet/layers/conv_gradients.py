"""Convolution gradients that run faster on a CPU than TensorFlow's built-in ones."""

from collections.abc import Callable

import tensorflow as tf

from keras_resnet.utils.internals import call_with_custom_gradient
from keras_resnet.utils.types import Tensor

# At this channel count and above, oneDNN takes longer to reorder a kernel than a matrix product takes.
MIN_MATMUL_CHANNELS = 256
IMAGES_PER_ROW = 16

# (x, dy, kernel_size, stride, padding) -> the gradient with respect to the kernel
KernelGradientFn = Callable[[Tensor, Tensor, int, int, str], Tensor]


def get_shape_list(x: Tensor) -> list[Tensor]:
    """Returns the shape of `x`, with an int for each static dimension and a tensor for each dynamic one."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def should_use_matmul(kernel: Tensor) -> bool:
    """Returns whether `kernel` is 1x1 and large enough that a matrix product beats a convolution."""
    kernel_size, _, channels, filters = kernel.shape
    return kernel_size == 1 and channels * filters >= MIN_MATMUL_CHANNELS**2


def compute_im2col_gradient(x: Tensor, dy: Tensor, kernel_size: int, stride: int, padding: str) -> Tensor:
    """Returns the kernel gradient, flattened to 2D, as one matrix product over the patches of `x`."""
    pad_width = [kernel_size // 2] * 2
    padded = tf.pad(x, [[0, 0], pad_width, pad_width, [0, 0]]) if padding == "SAME" and kernel_size > 1 else x
    _, height, width, channels = get_shape_list(padded)
    rows, columns = (tf.range(0, size - kernel_size + 1, stride) for size in (height, width))
    window = tf.reshape(tf.range(kernel_size)[:, None] * width + tf.range(kernel_size), [-1])
    pixel_indices = (rows[:, None] * width + columns)[:, :, None] + window
    patches = tf.gather(tf.reshape(padded, [-1, height * width, channels]), pixel_indices, axis=1)
    patches = tf.reshape(patches, [-1, kernel_size * kernel_size * channels])
    return tf.matmul(patches, tf.reshape(dy, [-1, dy.shape[-1]]), transpose_a=True)


def compute_conv3d_gradient(x: Tensor, dy: Tensor, kernel_size: int, stride: int, padding: str) -> Tensor:
    """Returns the kernel gradient, computed by a 3D convolution whose last spatial axis is a slice of the batch.

    oneDNN's inner loop runs along a row, which is short in a small feature map. Here a row holds one pixel of
    `IMAGES_PER_ROW` images.
    """

    def move_batch_to_rows(batch: Tensor) -> Tensor:
        return tf.transpose(tf.reshape(batch, [-1, IMAGES_PER_ROW, *batch.shape[1:]]), [0, 2, 3, 1, 4])

    return tf.raw_ops.Conv3DBackpropFilterV2(
        input=move_batch_to_rows(x),
        filter_sizes=[kernel_size, kernel_size, 1, x.shape[-1], dy.shape[-1]],
        out_backprop=move_batch_to_rows(dy),
        strides=[1, stride, stride, 1, 1],
        padding=padding,
    )


def convolve_with_kernel_gradient(
    gradient_fn: KernelGradientFn, x: Tensor, kernel: Tensor, stride: int, padding: str
) -> Tensor:
    """Returns `tf.nn.conv2d(x, kernel, stride, padding)`, whose kernel gradient `gradient_fn` computes."""
    kernel = tf.convert_to_tensor(kernel)

    def compute_outputs() -> list[Tensor]:
        return [tf.nn.conv2d(x, kernel, stride, padding)]

    def compute_gradients(dy: Tensor) -> list[Tensor]:
        strides = [1, stride, stride, 1]
        dx = tf.raw_ops.Conv2DBackpropInput(
            input_sizes=tf.shape(x), filter=kernel, out_backprop=dy, strides=strides, padding=padding
        )
        return [dx, tf.reshape(gradient_fn(x, dy, kernel.shape[0], stride, padding), kernel.shape)]

    return call_with_custom_gradient(compute_outputs, [x, kernel], compute_gradients)[0]


def convolve_with_summed_gradient(
    convolve: Callable[[Tensor], Tensor], x: Tensor, kernel: Tensor
) -> list[Tensor]:
    """Returns `convolve(x)`, a same-size convolution by `kernel`, and a copy of `x` for all other consumers.

    The gradient of `x` is then a forward convolution, which oneDNN fuses with the addition of `dx_rest`, the
    gradient from the other consumers.
    """
    _, _, channels, filters = kernel.shape

    def compute_gradients(dy: Tensor, dx_rest: Tensor) -> list[Tensor]:
        # TensorFlow fuses an addition only after a bias, and removes a bias that is a constant zero.
        zeros = tf.minimum(tf.abs(kernel[0, 0, :, 0]), 0)
        if should_use_matmul(kernel):
            matrix = tf.reshape(kernel, [channels, filters])
            rows = tf.matmul(tf.reshape(dy, [-1, filters]), matrix, transpose_b=True)
            rows = tf.nn.bias_add(rows, zeros) + tf.reshape(dx_rest, [-1, channels])
            return [dy, tf.reshape(rows, get_shape_list(dx_rest))]
        flipped = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
        return [dy, tf.nn.bias_add(tf.nn.conv2d(dy, flipped, 1, "SAME"), zeros) + dx_rest]

    # The gradient of `convolve` must reach the kernel, but must not reach `x` a second time.
    (detached_x,) = call_with_custom_gradient(lambda: [tf.identity(x)], [x], lambda _: [None])
    y = convolve(detached_x)
    return call_with_custom_gradient(lambda: [tf.identity(y), tf.identity(x)], [y, x], compute_gradients)
