"""TrivialAugment Wide (Müller and Hutter, arXiv:2103.10158): one random operation at a random magnitude.

Images are uint8, with the static shape (size, size, channels).
"""

import math

import numpy as np
import tensorflow as tf

from keras_resnet.data.rng import StatelessRng
from keras_resnet.image.decode import convert_channels, round_to_uint8
from keras_resnet.utils.types import Tensor

_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _apply_affine(
    image: Tensor, matrix: list[list[Tensor]], shift: tuple[Tensor, Tensor] = (0.0, 0.0)
) -> Tensor:
    """Warps `image`. `matrix` (2x2) maps output to input pixels about the center; `shift` is (x, y)."""
    center = (image.shape[0] - 1) / 2
    (a, b), (c, d) = matrix
    transform = [a, b, center * (1 - a - b) + shift[0], c, d, center * (1 - c - d) + shift[1], 0.0, 0.0]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None],
        transforms=tf.stack(transform)[None],
        output_shape=image.shape[:2],
        fill_value=0.0,
        interpolation="BILINEAR",
    )[0]


def equalize_histogram(image: Tensor) -> Tensor:
    """Equalizes the histogram of each channel, like `PIL.ImageOps.equalize`."""
    channels = image.shape[-1]
    bins = tf.cast(image, tf.int32) + 256 * np.arange(channels, dtype=np.int32)
    counts = tf.reshape(tf.math.bincount(bins, minlength=256 * channels), [channels, 256])
    max_values = tf.reduce_max(tf.where(counts > 0, tf.range(256), 0), axis=1, keepdims=True)
    step = (image.shape[0] * image.shape[1] - tf.gather(counts, max_values, batch_dims=1)) // 255
    table = (tf.cumsum(counts, 1, exclusive=True) + step // 2) // tf.maximum(step, 1)
    table = tf.where(step > 0, tf.minimum(table, 255), tf.range(256))
    return tf.gather(tf.cast(tf.reshape(table, [-1]), tf.uint8), bins)


def apply_autocontrast(image: Tensor) -> Tensor:
    """Rescales each non-constant channel to the range [0, 255]."""
    pixels = tf.cast(image, tf.float32)
    low, high = tf.reduce_min(pixels, [0, 1]), tf.reduce_max(pixels, [0, 1])
    return round_to_uint8(tf.where(high > low, (pixels - low) * 255 / tf.maximum(high - low, 1), pixels))


def _smooth_image(image: Tensor) -> Tensor:
    kernel = np.tile(_SMOOTHING_KERNEL[:, :, None, None], (1, 1, image.shape[-1], 1))
    padded = tf.pad(tf.cast(image, tf.float32), [[1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    return tf.nn.depthwise_conv2d(padded[None], kernel, [1, 1, 1, 1], "VALID")[0]


def _convert_to_grayscale(image: Tensor) -> Tensor:
    if image.shape[-1] == 3:
        return convert_channels(image, 1)
    return tf.reduce_mean(tf.cast(image, tf.float32), -1, keepdims=True)


def apply_trivial_augment(image: Tensor, rng: StatelessRng) -> Tensor:
    """Applies one of 14 operations to `image`, with the operation and its magnitude drawn uniformly."""
    signed_magnitude = 2 * rng.sample_uniform() - 1
    magnitude = tf.abs(signed_magnitude)
    angle = signed_magnitude * math.radians(135)
    shift = signed_magnitude * 32 * image.shape[0] / 224

    def blend_with(degenerate: Tensor) -> Tensor:
        degenerate = tf.cast(degenerate, tf.float32)
        factor = 1 + 0.99 * signed_magnitude
        return round_to_uint8(degenerate + (tf.cast(image, tf.float32) - degenerate) * factor)

    operations = [
        lambda: image,
        lambda: _apply_affine(image, [[1.0, 0.99 * signed_magnitude], [0.0, 1.0]]),  # shear x
        lambda: _apply_affine(image, [[1.0, 0.0], [0.99 * signed_magnitude, 1.0]]),  # shear y
        lambda: _apply_affine(image, [[1.0, 0.0], [0.0, 1.0]], (shift, 0.0)),  # translate x
        lambda: _apply_affine(image, [[1.0, 0.0], [0.0, 1.0]], (0.0, shift)),  # translate y
        lambda: _apply_affine(image, [[tf.cos(angle), -tf.sin(angle)], [tf.sin(angle), tf.cos(angle)]]),
        lambda: blend_with(0),  # brightness
        lambda: blend_with(_convert_to_grayscale(image)),  # saturation
        lambda: blend_with(tf.reduce_mean(tf.cast(_convert_to_grayscale(image), tf.float32))),  # contrast
        lambda: blend_with(_smooth_image(image)),  # sharpness
        lambda: image & tf.cast(256 - 2 ** tf.round(6 * magnitude), tf.uint8),  # posterize
        lambda: tf.where(image >= tf.cast(255 * (1 - magnitude), tf.uint8), 255 - image, image),  # solarize
        lambda: apply_autocontrast(image),
        lambda: equalize_histogram(image),
    ]
    operation_index = tf.cast(rng.sample_uniform() * len(operations), tf.int32)
    return tf.ensure_shape(tf.switch_case(operation_index, operations), image.shape)
