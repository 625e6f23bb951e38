"""Training-time data augmentation.

Images are uint8 in [0, 255]. A crop has the shape (image_size, image_size, channels), and a batch has the static
shape (batch, size, size, channels).
"""

import math

import numpy as np
import tensorflow as tf

from keras_resnet.data.rng import StatelessRng
from keras_resnet.image.decode import EncodedImage, round_to_uint8
from keras_resnet.utils.types import Tensor

# Principal components of ImageNet's pixels (Krizhevsky et al.; values from fb.resnet.torch).
_PCA_EIGENVECTORS = [[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]]
_PCA_EIGENVALUES = [255 * 0.2175, 255 * 0.0188, 255 * 0.0045]
_TINT_FRACTION = 0.25  # of the contrast jitter; more would harm classes that differ in color


def _crop_at_random_offset(image: EncodedImage, extent: Tensor, image_size: int, rng: StatelessRng) -> Tensor:
    extent = tf.clip_by_value(tf.cast(tf.round(extent), tf.int32), 1, image.size)
    offset = tf.cast(rng.sample_uniform(2) * tf.cast(image.size - extent + 1, tf.float32), tf.int32)
    return image.crop_and_resize(tf.minimum(offset, image.size - extent), extent, image_size)


def apply_scale_jitter_crop(image: EncodedImage, image_size: int, rng: StatelessRng) -> Tensor:
    """Returns the ResNet paper's crop: 224 pixels of the image resized to a shorter side in [256, 480)."""
    shorter_side = tf.cast(tf.reduce_min(image.size), tf.float32)
    crop_size = shorter_side * 224 / (256 + rng.sample_uniform() * (480 - 256))
    return _crop_at_random_offset(image, tf.fill([2], crop_size), image_size, rng)


def apply_random_resized_crop(
    image: EncodedImage, image_size: int, min_area: float, rng: StatelessRng
) -> Tensor:
    """Returns the Inception crop: the first of ten random boxes that fits, or else the largest square.

    A box covers from `min_area` to all of the image's area, with an aspect ratio from 3/4 to 4/3.
    """
    size = tf.cast(image.size, tf.float32)
    uniform = rng.sample_uniform(2, 10, 1)
    area = tf.reduce_prod(size) * (min_area + (1 - min_area) * uniform[0])
    extents = tf.sqrt(area) * tf.exp((uniform[1] - 0.5) * math.log(4 / 3) * [1.0, -1.0])
    extents = tf.concat([extents, tf.fill([1, 2], tf.reduce_min(size))], 0)
    first_fit = tf.where(tf.reduce_all(extents <= size, 1))[0, 0]
    return _crop_at_random_offset(image, extents[first_fit], image_size, rng)


def apply_stretched_crop(image: EncodedImage, image_size: int, min_area: float, rng: StatelessRng) -> Tensor:
    """Returns a crop of a random fraction of each side (1 in a third of draws), for stretch preprocessing."""
    min_fraction = math.sqrt(min_area)
    fractions = tf.minimum(1.0, min_fraction + rng.sample_uniform(2) * 1.5 * (1 - min_fraction))
    return _crop_at_random_offset(image, fractions * tf.cast(image.size, tf.float32), image_size, rng)


def apply_random_orientation(images: Tensor, rng: StatelessRng) -> Tensor:
    """Randomly transposes and vertically flips each image. A horizontal flip completes all 8 orientations."""
    batch_size = images.shape[0]
    for transform in (lambda x: tf.transpose(x, [0, 2, 1, 3]), lambda x: tf.reverse(x, [1])):
        indices = tf.range(batch_size) + batch_size * tf.cast(rng.sample_uniform(batch_size) < 0.5, tf.int32)
        images = tf.gather(tf.concat([images, transform(images)], 0), indices)
    return images


def apply_shift_and_flip(
    images: Tensor, padding: int, fill: tuple[float, ...], flip_mask: Tensor, rng: StatelessRng
) -> Tensor:
    """Pads a batch with the color `fill`, crops it at random, and flips horizontally by `flip_mask`."""
    batch_size, size, _, channels = images.shape
    color = np.uint8(np.round(fill))
    # uint8 arithmetic wraps around, so this pads with `color` without a cast.
    padded = tf.pad(images - color, [[0, 0], [padding, padding], [padding, padding], [0, 0]]) + color
    offsets = tf.cast(rng.sample_uniform(2, batch_size, 1) * (2 * padding + 1), tf.int32)
    rows, columns = tf.unstack(offsets + tf.range(size))
    columns = tf.where(flip_mask[:, None], columns[:, ::-1], columns)
    cropped = tf.gather(tf.gather(padded, rows, batch_dims=1), columns, batch_dims=1, axis=2)
    return tf.ensure_shape(cropped, [batch_size, size, size, channels])


def apply_pca_color_noise(image: Tensor, sigma: float, rng: StatelessRng) -> Tensor:
    """Adds AlexNet's lighting noise, of standard deviation `sigma`, to an image or a batch."""
    batch_shape, channels, seed = image.shape[:-3], image.shape[-1], rng.generate_seed()
    weights = tf.random.stateless_normal([*batch_shape, 1, 3], seed, stddev=sigma, alg="philox")
    shift = tf.matmul(weights * _PCA_EIGENVALUES, _PCA_EIGENVECTORS)
    if channels != 3:  # the components are those of RGB, so only their brightness applies to other bands
        shift = tf.repeat(tf.reduce_mean(shift, -1, keepdims=True), channels, -1)
    # Adding whole rows is several times faster than broadcasting over three channels.
    row_shift = tf.tile(shift, [1] * (shift.shape.rank - 1) + [image.shape[-2]])
    return round_to_uint8(tf.cast(image, tf.float32) + tf.reshape(row_shift, [*batch_shape, 1, -1, channels]))


def apply_color_jitter(image: Tensor, strength: float, rng: StatelessRng) -> Tensor:
    """Randomly changes the contrast, brightness and tint of an image of shape (height, width, channels)."""
    contrast, brightness = tf.unstack((2 * rng.sample_uniform(2) - 1) * strength)
    tint = 1 + (2 * rng.sample_uniform(image.shape[-1]) - 1) * strength * _TINT_FRACTION
    gain, offset = (1 + contrast) * tint, (64 * brightness - 128 * contrast) * tint
    # Whole rows are several times faster than broadcasting over three channels.
    gain, offset = (tf.tile(values[None], [tf.shape(image)[1], 1]) for values in (gain, offset))
    return round_to_uint8(tf.cast(image, tf.float32) * gain + offset)


def sample_zoom_factor(zoom: float, rng: StatelessRng) -> Tensor:
    """Returns a scale-jitter factor that is log-uniform from 1 / (1 + `zoom`) to 1 + `zoom`."""
    return (1 + zoom) ** (2 * rng.sample_uniform() - 1)


def _compute_box_axis_masks(image_size: int, extent: Tensor, center: Tensor) -> Tensor:
    """Returns masks (..., 2, image_size) of the rows and columns inside boxes in normalized coordinates."""
    pixel_centers = (tf.range(image_size, dtype=tf.float32) + 0.5) / image_size
    return tf.abs(pixel_centers - center[..., None]) < extent[..., None] / 2


def apply_random_erasing(
    images: Tensor, probability: float, fill: tuple[float, ...], rng: StatelessRng
) -> Tensor:
    """With `probability`, sets a box of 2% to 33% of each image's area to the color `fill`."""
    batch_size, size, _, channels = images.shape
    is_erased = rng.sample_uniform(batch_size, 1) < probability
    area = tf.where(is_erased, 0.02 + 0.31 * rng.sample_uniform(batch_size, 1), 0.0)
    extent = tf.sqrt(area) * tf.exp((rng.sample_uniform(batch_size, 1) - 0.5) * math.log(3.3) * [1.0, -1.0])
    center = extent / 2 + rng.sample_uniform(batch_size, 2) * (1 - extent)
    row_masks, column_masks = tf.unstack(_compute_box_axis_masks(size, extent, center), axis=1)
    row_indices = tf.where(row_masks)  # (image, row) pairs; only these rows are rewritten
    # Bit masks over whole rows are many times faster than tf.where over three channels.
    bit_masks = tf.repeat(tf.cast(column_masks, tf.uint8) * 255, channels, axis=1)
    bit_masks = tf.reshape(tf.gather(bit_masks, row_indices[:, 0]), [-1, size, channels])
    fill_row = np.tile(np.uint8(np.round(fill)), (size, 1))
    erased_rows = (tf.gather_nd(images, row_indices) & ~bit_masks) | (bit_masks & fill_row)
    return tf.tensor_scatter_nd_update(images, row_indices, erased_rows)


def _apply_mixup(images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    def blend_pair(index: Tensor) -> Tensor:
        image, previous = tf.cast(images[index], tf.float32), tf.cast(images[index - 1], tf.float32)
        return tf.cast(image * weight + previous * (1 - weight) + 0.5, tf.uint8)

    # One image's floats fit in the CPU cache, and no float copy of the batch is allocated.
    indices = tf.range(images.shape[0])
    return tf.map_fn(blend_pair, indices, fn_output_signature=tf.uint8, parallel_iterations=1), weight


def _apply_cutmix(images: Tensor, weight: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mixed batch and the actual weight, which exceeds `weight` if the box is clipped."""
    size = images.shape[1]
    axis_masks = tf.cast(_compute_box_axis_masks(size, tf.fill([2], tf.sqrt(1 - weight)), center), tf.int32)
    top, left = tf.unstack(tf.argmax(axis_masks, 1, tf.int32))
    height, width = tf.unstack(tf.reduce_sum(axis_masks, 1))
    rows = images[:, top : top + height]
    patches = tf.roll(rows[:, :, left : left + width], 1, axis=0)
    rows = tf.concat([rows[:, :, :left], patches, rows[:, :, left + width :]], 2)
    mixed = tf.concat([images[:, :top], rows, images[:, top + height :]], 1)
    return mixed, 1 - tf.cast(height * width, tf.float32) / size**2


def apply_mixup_or_cutmix(
    images: Tensor, mixup_alpha: float, cutmix_alpha: float, rng: StatelessRng
) -> tuple[Tensor, Tensor]:
    """Mixes each image with its predecessor in the batch, by MixUp or CutMix.

    An alpha of 0 disables that method. If both are enabled, each is applied with probability 0.5.

    Returns:
        The mixed batch, and the scalar weight of each image's original label.
    """
    mixup_weight, cutmix_weight = rng.sample_beta(mixup_alpha or 1.0), rng.sample_beta(cutmix_alpha or 1.0)
    center = rng.sample_uniform(2)
    mixup_probability = 0.5 if mixup_alpha and cutmix_alpha else float(bool(mixup_alpha))
    mixed, weight = tf.cond(
        rng.sample_uniform() < mixup_probability,
        lambda: _apply_mixup(images, mixup_weight),
        lambda: _apply_cutmix(images, cutmix_weight, center),
    )
    return tf.ensure_shape(mixed, images.shape), weight
