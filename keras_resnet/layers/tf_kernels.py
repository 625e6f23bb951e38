"""TensorFlow convolution and batch norm, dispatched to the fastest implementation that needs no XLA."""

import math
from collections.abc import Sequence

import tensorflow as tf

from keras_resnet.layers import conv_gradients
from keras_resnet.utils.internals import is_onednn_enabled, is_tape_recording
from keras_resnet.utils.types import Tensor

# For wider feature maps, transposing the batch axis inward costs more than it saves.
MAX_SHORT_ROW_WIDTH = 9
# oneDNN has no fast bfloat16 kernel for narrower groups.
MIN_GROUP_WIDTH = 8
MIN_SPLIT_GROUP_WIDTH = 32  # applies where each group is a separate op
# oneDNN's batch norm is ten times slower unless the channels fill complete blocks of this size.
_ONEDNN_BLOCK_BYTES = 32


def is_cpu_only() -> bool:
    """Returns whether TensorFlow has no visible GPU."""
    return not tf.config.get_visible_devices("GPU")


def merge_narrow_groups(kernel: Tensor, channels: int, min_width: int = MIN_GROUP_WIDTH) -> Tensor:
    """Returns an equivalent block-diagonal kernel in which narrow groups are merged into wider ones.

    Args:
        kernel: A kernel of shape (height, width, channels / groups, filters).
        channels: The number of input channels.
        min_width: The group width, in input channels, to reach where the number of groups allows it.
    """
    width, filters = kernel.shape[2:]
    groups = channels // width
    merge_factor = math.gcd(groups, min_width // math.gcd(width, min_width))
    if merge_factor == 1 or width >= min_width:
        return kernel
    group_index = (tf.range(filters) // (filters // groups)) % merge_factor
    mask = tf.cast(tf.range(merge_factor * width)[:, None] // width == group_index, kernel.dtype)
    return tf.tile(kernel, [1, 1, merge_factor, 1]) * mask


def compute_conv2d(
    x: Tensor, kernel: Tensor, stride: int, padding: str, dilation: int, training: bool
) -> Tensor:
    """Returns `tf.nn.conv2d`, grouped or not. `training` selects the implementation with the fastest gradient."""
    is_grouped = kernel.shape[2] != x.shape[-1]
    needs_gradient = training or is_tape_recording()
    if (is_grouped or dilation > 1) and needs_gradient and is_cpu_only() and not is_onednn_enabled():
        return _convolve_per_group(x, kernel, stride, padding, dilation)
    if is_grouped:
        kernel = merge_narrow_groups(kernel, x.shape[-1])
    if is_grouped or not (training and is_cpu_only()):
        return tf.nn.conv2d(x, kernel, stride, padding, dilations=dilation)
    _, _, channels, filters = kernel.shape
    if stride == 1 and conv_gradients.should_use_matmul(kernel):
        rows = tf.matmul(tf.reshape(x, [-1, channels]), tf.reshape(kernel, [channels, filters]))
        return tf.reshape(rows, [*conv_gradients.get_shape_list(x)[:3], filters])
    gradient_fn = _select_kernel_gradient(x, kernel, stride)
    if gradient_fn and dilation == 1 and (padding == "VALID" or stride == 1):
        return conv_gradients.convolve_with_kernel_gradient(gradient_fn, x, kernel, stride, padding)
    return tf.nn.conv2d(x, kernel, stride, padding, dilations=dilation)


def _select_kernel_gradient(x: Tensor, kernel: Tensor, stride: int) -> conv_gradients.KernelGradientFn | None:
    if min(kernel.shape[2:]) >= conv_gradients.MIN_MATMUL_CHANNELS:
        return conv_gradients.compute_im2col_gradient
    return conv_gradients.compute_conv3d_gradient if _has_short_rows(x, kernel.shape[0], stride) else None


def _convolve_per_group(x: Tensor, kernel: Tensor, stride: int, padding: str, dilation: int) -> Tensor:
    """Convolves each group separately, with `tf.nn.convolution`, which rewrites dilation as space-to-batch.

    Without oneDNN, the CPU has no gradient kernel for groups or for dilation.
    """
    kernel = merge_narrow_groups(kernel, x.shape[-1], MIN_SPLIT_GROUP_WIDTH)
    groups = x.shape[-1] // kernel.shape[2]
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.nn.convolution(*pair, stride, padding, dilations=dilation) for pair in pairs], -1)


def add_bias(y: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Returns `y + bias`, or `y` if `bias` is None. `groups` is that of the convolution that computed `y`."""
    if bias is None:
        return y
    # Without oneDNN, TensorFlow fuses BiasAdd into a kernel that does not support groups.
    return y + bias if groups > 1 else tf.nn.bias_add(y, bias)


def _has_short_rows(x: Tensor, kernel_size: int, stride: int) -> bool:
    is_static_bfloat16 = x.dtype == tf.bfloat16 and x.shape.is_fully_defined()
    if not (is_onednn_enabled() and kernel_size > 1 and is_static_bfloat16):
        return False
    batch_size, _, width, _ = x.shape
    return batch_size % (4 * conv_gradients.IMAGES_PER_ROW) == 0 and width // stride <= MAX_SHORT_ROW_WIDTH


def apply_fused_batch_norm(
    x: Tensor, weights: Sequence[Tensor], epsilon: float, momentum: float, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the normalized `x` and the updated moving mean and variance.

    `weights` are gamma, beta, the moving mean and the moving variance. The op requires them in float32.
    """
    channels = x.shape[-1]
    padding = 0
    # float32 inference is not padded, so that converters and servers can fold it.
    if is_cpu_only() and is_onednn_enabled() and (training or x.dtype == tf.bfloat16):
        padding = -channels % (_ONEDNN_BLOCK_BYTES // x.dtype.size)
    if padding:
        x = tf.pad(x, [(0, 0), (0, 0), (0, 0), (0, padding)])
        weights = [tf.pad(weight, [(0, padding)]) for weight in weights]
    update_factor = 1 - momentum if training else 1.0
    y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
        x, *weights, epsilon=epsilon, is_training=training, exponential_avg_factor=update_factor
    )
    if not padding:
        return y, mean, variance
    return tf.slice(y, [0, 0, 0, 0], [-1, -1, -1, channels]), mean[:channels], variance[:channels]
