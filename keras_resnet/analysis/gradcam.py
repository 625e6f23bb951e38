"""Grad-CAM (Selvaraju et al., arXiv:1610.02391): heatmaps of the image regions that drive a class's score."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.analysis.visualization import draw_heatmap
from keras_resnet.graph import introspection
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.outputs import has_output_activation
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import convert_channels, convert_to_rgb
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


def _build_heatmap_fn(model: keras.Model) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function from images and class indices (-1 for the predicted class) to heatmaps."""
    graph = build_graph(model)
    feature_map = introspection.find_last_feature_map(graph)
    backbone, head = GraphExecutor(graph.slice_to(feature_map)), GraphExecutor(graph.slice_from(feature_map))

    def compute_heatmaps(images: Tensor, class_indices: Tensor) -> Tensor:
        features = backbone(images)[0]
        with tf.GradientTape() as tape:
            tape.watch(features)
            output = head(features)[0]
            # A saturated softmax has no gradient, so this uses the logits that Keras attaches to it.
            logits = internals.get_keras_logits(output) if has_output_activation(graph) else output
            if logits.shape[-1] == 1:
                logits = tf.concat([-logits, logits], 1)
            targets = tf.where(class_indices < 0, tf.argmax(logits, 1, tf.int32), class_indices)
            target_logits = tf.gather(logits, targets, batch_dims=1)
        weights = tf.reduce_mean(tape.gradient(target_logits, features), [1, 2], keepdims=True)
        heatmaps = tf.nn.relu(tf.reduce_sum(weights * features, -1, keepdims=True))
        heatmaps = tf.image.resize(heatmaps, tf.shape(images)[1:3])
        return tf.math.divide_no_nan(heatmaps, tf.reduce_max(heatmaps, [1, 2], keepdims=True))[..., 0]

    return compute_heatmaps


def grad_cam(model: keras.Model, images: Any, class_index: int | None = None) -> np.ndarray:
    """Computes Grad-CAM heatmaps from the last feature map of a classifier.

    Args:
        model: A Keras classifier. Its backbone may be a nested model.
        images: A batch of shape `(batch_size, height, width, channels)`, as `model` takes it.
        class_index: The class to explain. Defaults to the predicted class of each image.

    Returns:
        A float32 array of shape `(batch_size, height, width)`, with each heatmap scaled to [0, 1].

    Raises:
        InputError: If `images` is not a batch, or `class_index` is out of range.

    Example:

    ```python
    model = keras_resnet.ResNet18(weights="imagenet")
    image = keras.utils.load_img("photo.jpg", target_size=(224, 224))
    heatmaps = keras_resnet.grad_cam(model, keras.utils.img_to_array(image)[None])
    assert heatmaps.shape == (1, 224, 224)
    ```
    """
    class_count = len(introspection.get_model_class_names(model))
    if np.ndim(images) != 4:
        raise InputError(f"images must have shape (batch, height, width, channels), not {np.shape(images)}.")
    if not 0 <= (class_index or 0) < class_count:
        raise InputError(f"class_index must be at least 0 and below {class_count}, not {class_index}.")
    class_indices = tf.fill([len(images)], -1 if class_index is None else class_index)
    return _build_heatmap_fn(model)(tf.cast(images, tf.float32), class_indices).numpy()


def build_grad_cam_renderer(model: keras.Model) -> Callable[[Tensor, int], Image.Image]:
    """Returns a function that overlays the heatmap of a class index on a uint8 crop (height, width, bands)."""
    channel_count, heatmap_fn = model.inputs[0].shape[-1], _build_heatmap_fn(model)

    @tf.function(autograph=False)
    def compute_heatmap(crop: Tensor, class_index: Tensor) -> Tensor:
        return heatmap_fn(convert_channels(crop, channel_count)[None], class_index[None])[0]

    def render_overlay(crop: Tensor, class_index: int) -> Image.Image:
        heatmap = compute_heatmap(crop, tf.constant(class_index)).numpy()
        return draw_heatmap(np.asarray(convert_to_rgb(crop)), heatmap)

    return render_overlay
