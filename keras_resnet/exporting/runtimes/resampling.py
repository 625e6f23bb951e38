"""Antialiased resampling in ops that every runtime has, since no converter translates ScaleAndTranslate."""

from collections.abc import Callable

import tensorflow as tf

from keras_resnet.utils.types import Tensor

_KERNEL_RADII = {"bilinear": 1, "bicubic": 2}
ResampleFn = Callable[[Tensor, Tensor, Tensor, str], Tensor]  # the signature of `resample_images`


def compute_window_offset(scaled_length: Tensor, window_length: Tensor) -> Tensor:
    """Returns half of the margin, rounded half to even as in `EncodedImage.resize`."""
    margin = scaled_length - window_length
    return (margin + margin // 2 % 2) // 2


def has_spatial_size(images: Tensor, size: Tensor) -> Tensor:
    """Returns whether the height and width of NHWC `images` equal `size`."""
    shape = tf.shape(images)
    return tf.equal(shape[1], size[0]) & tf.equal(shape[2], size[1])


def cast_pixels(pixels: Tensor, dtype: tf.DType) -> Tensor:
    """Returns float32 `pixels` in `dtype`. For uint8 it rounds first, since the runtimes' casts differ."""
    if dtype != tf.uint8:
        return pixels
    return tf.cast(tf.minimum(tf.maximum(tf.floor(pixels + 0.5), 0.0), 255.0), tf.uint8)


def _evaluate_kernel(distances: Tensor, interpolation: str) -> Tensor:
    """Returns the triangle kernel, or Keys's cubic kernel with a = -0.5, at non-negative `distances`."""
    if interpolation == "bilinear":
        return tf.maximum(0.0, 1 - distances)
    inner, outer = tf.minimum(distances, 1.0), tf.minimum(tf.maximum(distances, 1.0), 2.0)
    return (1.5 * inner - 2.5) * inner * inner + 1 - 0.5 * (outer - 1) * (outer - 2) * (outer - 2)


def _compute_taps(
    source_length: Tensor, scaled_length: Tensor, window_length: Tensor, interpolation: str
) -> tuple[Tensor, Tensor]:
    """Returns the source indices and their weights, each of shape [window_length, tap_count].

    Coordinates are integers, in units of 1 / (2 * scaled_length) source pixels.
    They are non-negative where divided, because ONNX's integer division truncates.
    """
    offset = compute_window_offset(scaled_length, window_length)
    centers = (2 * (tf.range(window_length)[:, None] + offset) + 1) * source_length
    kernel_unit = 2 * tf.maximum(source_length, scaled_length)
    radius = _KERNEL_RADII[interpolation] * kernel_unit
    first_indices = tf.maximum(0, centers - radius + scaled_length) // (2 * scaled_length)
    indices = first_indices + tf.range((radius + scaled_length - 1) // scaled_length)
    distances = tf.abs(tf.cast((2 * indices + 1) * scaled_length - centers, tf.float32))
    weights = _evaluate_kernel(distances / tf.cast(kernel_unit, tf.float32), interpolation)
    weights *= tf.cast(tf.minimum(1, tf.maximum(0, source_length - indices)), tf.float32)
    return tf.minimum(indices, source_length - 1), weights / tf.reduce_sum(weights, 1, keepdims=True)


def _resample_and_transpose(
    images: Tensor, scaled_height: Tensor, window_height: Tensor, interpolation: str
) -> Tensor:
    """Resamples the height axis of NHWC `images`, and swaps it with the width axis."""
    shape, channel_count = tf.shape(images), images.shape[-1]
    indices, weights = _compute_taps(shape[1], scaled_height, window_height, interpolation)
    rows = tf.reshape(images, [shape[0], shape[1], shape[2] * channel_count])
    taps = tf.cast(tf.gather(rows, indices, axis=1), tf.float32)
    resampled = tf.matmul(tf.reshape(weights, [1, window_height, 1, -1]), taps)
    resampled = tf.reshape(resampled, [shape[0], window_height, shape[2], channel_count])
    return tf.transpose(resampled, [0, 2, 1, 3])


def resample_images(images: Tensor, scaled_size: Tensor, window_size: Tensor, interpolation: str) -> Tensor:
    """Scales NHWC `images` to `scaled_size` and returns the central `window_size`, in the same dtype.

    Images that already have `window_size` are returned unchanged.
    """

    def resample() -> Tensor:
        pixels = images
        for axis in range(2):
            pixels = _resample_and_transpose(pixels, scaled_size[axis], window_size[axis], interpolation)
        return cast_pixels(pixels, images.dtype)

    return tf.cond(has_spatial_size(images, window_size), lambda: images, resample)
