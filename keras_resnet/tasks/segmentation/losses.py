"""The segmentation objective: cross-entropy plus Dice, or the user's loss.

Both default terms are means over the images, so a batch can be split across replicas or accumulation steps.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.pipeline import Batch
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.outputs import has_probability_output
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import convert_channels
from keras_resnet.tasks.losses import select_label_encoder, wrap_class_index_loss
from keras_resnet.tasks.segmentation import runner
from keras_resnet.training.learner import Objective
from keras_resnet.utils.types import Tensor


def _compute_losses(masks: Tensor, logits: Tensor, class_weights: np.ndarray) -> dict[str, Tensor]:
    """Returns the class-weighted cross-entropy, the Dice loss, and their sum as "loss".

    The Dice loss gives equal weight to the classes in an image, however few pixels they have.
    """
    batch_size, class_count = tf.shape(masks)[0], len(class_weights)
    labels = tf.reshape(tf.cast(masks, tf.int32), [batch_size, -1])
    probabilities = tf.nn.softmax(tf.reshape(logits, [batch_size, -1, class_count]))
    is_valid = labels != IGNORE_INDEX
    valid_mask = tf.cast(is_valid, tf.float32)
    one_hot = tf.one_hot(labels, class_count)
    label_probabilities = tf.reduce_sum(probabilities * one_hot, 2)
    pixel_weights = tf.gather(class_weights, tf.where(is_valid, labels, 0))
    cross_entropy = tf.reduce_mean(-tf.math.log(label_probabilities + 1e-12) * valid_mask * pixel_weights)

    def sum_over_pixels(weights: Tensor, values: Tensor) -> Tensor:
        """Reduces (batch, pixels, classes) `values` with (batch, pixels) `weights` to (batch, classes)."""
        return tf.matmul(weights[:, None], values)[:, 0]

    true_areas = sum_over_pixels(valid_mask, one_hot)
    intersections = sum_over_pixels(label_probabilities, one_hot)
    dice = 2 * intersections / (true_areas + sum_over_pixels(valid_mask, probabilities) + 1e-6)
    is_present = tf.cast(true_areas > 0, tf.float32)
    per_image = tf.math.divide_no_nan(tf.reduce_sum((1 - dice) * is_present, 1), tf.reduce_sum(is_present, 1))
    dice_loss = tf.reduce_mean(per_image)
    return {"loss": cross_entropy + dice_loss, "cross_entropy": cross_entropy, "dice_loss": dice_loss}


def build_objective(
    model: keras.Model,
    precision: str,
    training: bool,
    class_weights: np.ndarray,
    user_loss: Any,
    has_compiled_metrics: bool,
) -> Objective:
    """Returns the objective for a batch's "image" (batch, height, width, 3) and "mask" (batch, height, width).

    Args:
        model: The segmenter.
        precision: The compute precision.
        training: Whether the model runs in training mode.
        class_weights: The weight of each class in the default cross-entropy.
        user_loss: A Keras loss that replaces the default, or None. It receives a row for each non-ignored pixel.
        has_compiled_metrics: Whether to also return those rows as "y_true" and "y_pred".
    """

    def with_padding(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Pads validation images. Training crops already have a size that the model accepts."""
        return forward if training else runner.with_stride_padding(model, forward)

    if user_loss is None and not has_compiled_metrics:
        compute_logits = with_padding(runner.build_pixel_logits_fn(model, precision, training=training))
        return lambda batch: _compute_losses(batch["mask"], compute_logits(batch["image"]), class_weights)

    executor = GraphExecutor(build_graph(model), precision, training=training)
    channels, output_count = model.inputs[0].shape[-1], model.outputs[0].shape[-1]
    compute_output = with_padding(lambda images: executor(convert_channels(images, channels))[0])
    mean_loss = wrap_class_index_loss(user_loss, output_count) if user_loss else None
    encode_labels = select_label_encoder(user_loss, output_count)
    from_logits = not has_probability_output(model)

    def compute_loss(batch: Batch) -> dict[str, Tensor]:
        output = tf.cast(compute_output(batch["image"]), tf.float32)
        masks = tf.cast(batch["mask"], tf.int32)
        is_valid = masks != IGNORE_INDEX
        labels, rows = tf.boolean_mask(masks, is_valid), tf.boolean_mask(output, is_valid)
        if mean_loss:
            results = {"loss": tf.where(tf.reduce_any(is_valid), mean_loss(labels, rows), 0.0)}
        else:
            logits = runner.to_multiclass_logits(output, from_logits)
            results = _compute_losses(masks, logits, class_weights)
        if has_compiled_metrics:
            results |= {"y_true": encode_labels(labels), "y_pred": rows}
        return results

    return compute_loss
