"""A detector's training batches: images and boxes with scale jitter, random crops, color jitter and flips."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_resnet.config.recipe import Recipe
from keras_resnet.data.augmentation import apply_color_jitter, sample_zoom_factor
from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.data.rng import StatelessRng
from keras_resnet.image.decode import convert_channels, wrap_image_tensor
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.detectors.box_ops import clip_boxes, compute_box_area, to_box_scale
from keras_resnet.models.detectors.faster_rcnn_forward import SIZE_DIVISOR
from keras_resnet.tasks.dense import select_batch_keys
from keras_resnet.tasks.detection.runner import compute_detector_input_size
from keras_resnet.utils.types import Dataset, Tensor

_ASPECT_QUANTILE_COUNT = 6
_MIN_VISIBLE_FRACTION = 0.5  # an object that is cropped further is labeled as a crowd, which the loss ignores


def compute_aspect_buckets(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups images by aspect ratio. This reduces padding, and cuDNN autotunes only once for each shape.

    Args:
        sizes: Each image's (height, width).

    Returns:
        The padded (height, width) of at most seven buckets, and each image's bucket index.
    """
    aspect_ratios = sizes[:, 1] / sizes[:, 0]
    quantiles = np.quantile(aspect_ratios, np.arange(1, _ASPECT_QUANTILE_COUNT) / _ASPECT_QUANTILE_COUNT)
    bins = np.searchsorted(np.sort([*quantiles, 1.0]), aspect_ratios)
    max_sizes = np.zeros((_ASPECT_QUANTILE_COUNT + 1, 2), np.int32)
    np.maximum.at(max_sizes, bins, sizes)
    max_sizes += -max_sizes % SIZE_DIVISOR
    return np.unique(max_sizes[bins], axis=0, return_inverse=True)


def _sample_crop_offset(
    size: Tensor, crop_size: Tensor, boxes: Tensor, weights: Tensor, rng: StatelessRng
) -> Tensor:
    """Returns the (y, x) offset of a crop around one of `boxes`, which is drawn in proportion to `weights`."""
    fallback_point = tf.tile(rng.sample_uniform(2), [2]) * to_box_scale(size)  # if there is no box
    index = rng.sample_index(tf.pad(weights, [[0, 1]], constant_values=1e-9))
    box = tf.concat([boxes, fallback_point[None]], 0)[index]
    top_left, bottom_right = tf.reverse(box[:2], [0]), tf.reverse(box[2:], [0])
    offset = top_left - rng.sample_uniform(2) * (tf.cast(crop_size, tf.float32) - (bottom_right - top_left))
    return tf.clip_by_value(tf.cast(offset, tf.int32), 0, size - crop_size)


def _flip_example(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    x0, y0, x1, y1 = tf.unstack(boxes, 4, axis=1)
    width = tf.cast(tf.shape(image)[1], tf.float32)
    return tf.reverse(image, [1]), tf.stack([width - x1, y0, width - x0, y1], 1)


class DetectionPipeline:
    """Builds the batches that `losses.compute_rcnn_losses` takes from `split`, augmented as `recipe` specifies."""

    def __init__(self, split: DetectionDataset, recipe: Recipe, model: DetectorModel) -> None:
        self.split = split
        self.recipe = recipe
        self.model = model
        self._loader = BatchLoader()
        image_sizes = [sample.size for sample in split.samples]
        input_sizes = compute_detector_input_size(image_sizes, model.image_size, model.longest_side).numpy()
        crop_sizes = np.minimum(input_sizes, recipe.augment.window or input_sizes)
        self.bucket_sizes, self._bucket_indices = compute_aspect_buckets(crop_sizes)

        class_labels = {name: label for label, name in enumerate(split.class_names, 1)}
        annotations = [annotation for sample in split.samples for annotation in sample.objects]
        boxes = np.array([annotation.box for annotation in annotations], np.float32).reshape(-1, 4)
        labels = np.array([class_labels[annotation.name] for annotation in annotations], np.int32)
        is_crowd = [annotation.crowd for annotation in annotations]
        with tf.device("CPU"):
            self._boxes = tf.constant(boxes)
            self._labels = tf.constant(np.where(is_crowd, -labels, labels))
            # Crops favor the objects of rare classes.
            self._crop_weights = tf.constant(np.bincount(labels)[labels] ** -0.5, tf.float32)
            self._row_splits = tf.constant(np.cumsum([0, *(len(sample.objects) for sample in split.samples)]))
        self._load_fn = tf.function(self._load_sample, autograph=False)  # traced once for all epochs

    def get_failures(self) -> dict[str, str]:
        """Returns the error of each image that the latest batches skipped, by file name."""
        return self._loader.get_failures()

    def _load_sample(self, content: Tensor, index: Tensor, seed: Tensor) -> Batch:
        model, augment = self.model, self.recipe.augment
        rng = StatelessRng(seed)
        source = wrap_image_tensor(self.split.images.read_encoded(content, model.value_range))
        is_flipped = rng.sample_uniform() < (0.5 if augment.flip else 0.0)
        size = compute_detector_input_size(source.size, model.image_size, model.longest_side)
        size = tf.cast(size, tf.float32) * sample_zoom_factor(augment.zoom, rng)
        size = tf.maximum(1, tf.cast(tf.round(size), tf.int32))
        rows = tf.range(self._row_splits[index], self._row_splits[index + 1])
        full_boxes = tf.gather(self._boxes, rows) * to_box_scale(size) / to_box_scale(source.size)

        bucket_size = tf.gather(self.bucket_sizes[self._bucket_indices], index)
        crop_size = tf.minimum(size, bucket_size)
        offset = _sample_crop_offset(size, crop_size, full_boxes, tf.gather(self._crop_weights, rows), rng)
        image = source.resize(size, crop_size=crop_size, crop_offset=offset)
        boxes = clip_boxes(full_boxes - to_box_scale(offset), crop_size)
        areas = compute_box_area(boxes)
        is_visible = areas >= _MIN_VISIBLE_FRACTION * compute_box_area(full_boxes)
        labels = tf.gather(self._labels, rows)
        labels = tf.where(is_visible, labels, -tf.abs(labels))

        if augment.lighting:
            image = apply_color_jitter(image, augment.lighting, rng)
        image, boxes = tf.cond(is_flipped, lambda: _flip_example(image, boxes), lambda: (image, boxes))
        image = tf.ensure_shape(image, [None, None, source.band_count])
        image = convert_channels(image, model.backbone.inputs[0].shape[-1])
        padding = bucket_size - crop_size
        image = tf.pad(image, [[0, padding[0]], [0, padding[1]], [0, 0]])
        is_in_crop = areas > 0
        boxes, labels = boxes[is_in_crop], labels[is_in_crop]
        return {"image": image, "size": crop_size, "boxes": boxes, "labels": labels, "seed": seed}

    def build_batches(self, sampler: SamplerConfig, batch_size: int) -> Dataset:
        """Returns padded batches. Shuffling keeps each global batch within one aspect-ratio bucket."""
        run_length = min(self.recipe.global_batch_size, len(self.split))
        sampler = replace(sampler, group_ids=self._bucket_indices, run_length=run_length)
        examples = self.split.images.read_examples(sampler)
        batches = self._loader.build_batches(examples, sampler, self._load_fn, batch_size, padded=True)
        return select_batch_keys(batches, "image", "size", "boxes", "labels", "seed", "position")
