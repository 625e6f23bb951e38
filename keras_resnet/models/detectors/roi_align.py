"""RoIAlign, with half-pixel alignment."""

from collections.abc import Sequence

import tensorflow as tf

from keras_resnet.models.detectors.box_ops import compute_box_area
from keras_resnet.utils.types import Tensor

_ROI_CHUNK_SIZE = 16  # boxes


def roi_align(
    features: Tensor,
    boxes: Tensor,
    image_indices: Tensor,
    stride: int,
    output_size: int,
    samples: int,
    training: bool = True,
) -> Tensor:
    """Returns the float32 features of `boxes`, of shape (N, output_size, output_size, channels).

    Args:
        features: A feature map of shape (batch, height, width, channels).
        boxes: (N, 4), as (x0, y0, x1, y1) in image pixels.
        image_indices: (N,), the batch index of each box.
        stride: The stride of `features`.
        output_size: The height and width of the output.
        samples: The number of sampling points per output cell along each axis.
        training: If False, a dynamic number of boxes is pooled in chunks, which has a slow gradient.
    """
    # Repeating the edge makes crop_and_resize clamp samples near it, as RoIAlign does.
    features = tf.cast(features, tf.float32)
    features = tf.concat([features[:, :1], features, features[:, -1:]], 1)
    features = tf.concat([features[:, :, :1], features, features[:, :, -1:]], 2)
    crop_size = output_size * samples
    top_left = tf.reverse(boxes[:, :2], [1]) / stride + 0.5
    bottom_right = tf.reverse(boxes[:, 2:], [1]) / stride + 0.5
    inset = (bottom_right - top_left) / crop_size / 2
    extent = tf.cast(tf.shape(features)[1:3] - 1, tf.float32)
    windows = tf.stop_gradient(tf.concat([(top_left + inset) / extent, (bottom_right - inset) / extent], 1))
    channels = features.shape[-1]
    cell_shape = [output_size, output_size, channels]

    def pool_windows(windows: Tensor, image_indices: Tensor) -> Tensor:
        crops = tf.image.crop_and_resize(features, windows, image_indices, [crop_size, crop_size])
        if samples == 1:
            return crops
        # Pooling ops mishandle an empty batch, which a level may have, and a mean over two inner axes is slow.
        rows = tf.add_n(tf.unstack(tf.reshape(crops, [-1, samples, crop_size * channels]), axis=1))
        cells = tf.add_n(tf.unstack(tf.reshape(rows, [-1, samples, channels]), axis=1))
        return tf.reshape(cells, [-1, *cell_shape]) / samples**2

    if training or boxes.shape[0] is not None:
        return pool_windows(windows, image_indices)
    # Without a static box count, Grappler's cost model logs a warning for each CropAndResize op.
    box_count = tf.shape(windows)[0]
    padding = -box_count % _ROI_CHUNK_SIZE
    window_chunks = tf.reshape(tf.pad(windows, [[0, padding], [0, 0]]), [-1, _ROI_CHUNK_SIZE, 4])
    index_chunks = tf.reshape(tf.pad(image_indices, [[0, padding]]), [-1, _ROI_CHUNK_SIZE])
    spec = tf.TensorSpec([_ROI_CHUNK_SIZE, *cell_shape])
    chunks = (window_chunks, index_chunks)
    pooled = tf.map_fn(lambda chunk: pool_windows(*chunk), chunks, fn_output_signature=spec)
    return tf.reshape(pooled, [-1, *cell_shape])[:box_count]


def apply_multiscale_roi_align(
    levels: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, output_size: int, training: bool = True
) -> Tensor:
    """Pools each of `boxes` (batch, N, 4) from the pyramid level that matches its size.

    Returns a tensor of shape (batch * N, output_size, output_size, channels).
    """
    image_indices = tf.range(tf.shape(boxes)[0] * boxes.shape[1]) // boxes.shape[1]
    boxes = tf.reshape(boxes, [-1, 4])
    if len(levels) == 1:
        samples = 1 if output_size > 7 else 2
        return roi_align(levels[0], boxes, image_indices, strides[0], output_size, samples, training)
    # A 224-pixel box is assigned to stride 16 (Lin et al., arXiv:1612.03144).
    target_strides = 16 * tf.sqrt(compute_box_area(boxes)) / 224
    box_levels = tf.reduce_sum(tf.cast(target_strides[:, None] >= list(map(float, strides[1:])), tf.int32), 1)
    box_indices = [tf.cast(tf.where(box_levels == level)[:, 0], tf.int32) for level in range(len(levels))]
    pooled = []
    for features, stride, indices in zip(levels, strides, box_indices, strict=True):
        level_boxes, level_images = tf.gather(boxes, indices), tf.gather(image_indices, indices)
        pooled.append(roi_align(features, level_boxes, level_images, stride, output_size, 2, training))
    return tf.dynamic_stitch(box_indices, pooled)
