"""A segmenter's batches: class-balanced random crops for training, and full images for the validation loss."""

import functools
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.config.preprocessing import InputRange, get_band_count
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.augmentation import apply_color_jitter, sample_zoom_factor
from keras_resnet.data.file_index import check_failure_rate
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.data.rng import StatelessRng
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.image.decode import wrap_image_tensor
from keras_resnet.tasks.dense import select_batch_keys
from keras_resnet.tasks.segmentation.runner import ResizeConfig, compute_max_untiled_size
from keras_resnet.training.learner import get_value_range
from keras_resnet.utils import console
from keras_resnet.utils.types import Dataset, Tensor

_MAX_CACHE_BYTES = 2**31
_MIN_CLASS_FREQUENCY = 1e-3  # a rarer class is not oversampled further, since it may be label noise
_CROP_CENTER_CANDIDATE_COUNT = 4096  # the random pixels among which a crop's center is drawn
_PADDING_GRAY = 128


def resize_mask(mask: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Resizes a uint8 mask to `size`, a (height, width), with nearest-neighbor interpolation."""
    return np.asarray(Image.fromarray(mask).resize((int(size[1]), int(size[0])), Image.Resampling.NEAREST))


def decode_image_and_mask(
    split: SegmentationDataset,
    content: Tensor,
    index: Tensor,
    resize_config: ResizeConfig,
    value_range: InputRange,
) -> tuple[Tensor, Tensor]:
    """Returns the resized uint8 image (height, width, bands) and mask (height, width) of example `index`."""
    source = wrap_image_tensor(split.images.read_encoded(content, value_range))
    size = resize_config.compute_resized_size(source.size)
    mask = tf.numpy_function(
        lambda index, size: resize_mask(split.read_mask(index), size), [index, size], tf.uint8, stateful=False
    )
    return source.resize(size), tf.ensure_shape(mask, [None, None])


def load_full_size_batches(split: SegmentationDataset, model: keras.Model) -> Dataset:
    """Returns batches of one "image" with its "mask". An image that inference would tile is center-cropped."""
    resize_config, value_range = ResizeConfig.from_model(model), get_value_range(model)
    max_size = compute_max_untiled_size()

    def load_example(content: Tensor, index: Tensor, seed: Tensor) -> Batch:
        image, mask = decode_image_and_mask(split, content, index, resize_config, value_range)
        top, left = tf.unstack(tf.maximum(tf.shape(mask) - max_size, 0) // 2)
        window = (slice(top, top + max_size), slice(left, left + max_size))
        return {"image": tf.ensure_shape(image[window], image.shape), "mask": mask[window]}

    examples = split.images.read_examples(SEQUENTIAL_ORDER)
    return BatchLoader().build_batches(examples, SEQUENTIAL_ORDER, load_example, 1)


def _sample_crop_center(mask: Tensor, class_weights: Tensor, rng: StatelessRng) -> Tensor:
    """Returns the (y, x) of a pixel that is drawn in proportion to its class's weight."""
    size = tf.shape(mask)
    points = rng.sample_uniform(_CROP_CENTER_CANDIDATE_COUNT, 2) * tf.cast(size, tf.float32)
    points = tf.minimum(tf.cast(points, tf.int32), size - 1)
    return points[rng.sample_index(tf.gather(class_weights, tf.cast(tf.gather_nd(mask, points), tf.int32)))]


def _sample_augmented_crop(
    image: Tensor, mask: Tensor, recipe: Recipe, class_weights: Tensor, rng: StatelessRng
) -> Batch:
    """Returns a square "image" and "mask" at a random scale. The padding of a small image is ignored by the loss."""
    crop_size, augment = recipe.image_size or 0, recipe.augment
    size, band_count = tf.shape(mask), image.shape[-1]
    zoom = sample_zoom_factor(augment.zoom, rng)
    extent = tf.clip_by_value(size, 1, tf.cast(crop_size / zoom, tf.int32))
    jitter = tf.cast((rng.sample_uniform(2) - 0.5) * tf.cast(extent, tf.float32), tf.int32)
    center = _sample_crop_center(mask, class_weights, rng) + jitter
    offset = tf.clip_by_value(center - extent // 2, 0, size - extent)
    new_size = tf.clip_by_value(tf.cast(tf.round(tf.cast(extent, tf.float32) * zoom), tf.int32), 1, crop_size)
    image = tf.slice(image, tf.pad(offset, [[0, 1]]), tf.concat([extent, [band_count]], 0))
    image = tf.ensure_shape(tf.image.resize(image, new_size), [None, None, band_count])
    mask = tf.image.resize(tf.slice(mask, offset, extent)[..., None], new_size, "nearest")
    image = apply_color_jitter(image, augment.lighting, rng)

    # The mask is an extra channel, so that both are transformed alike. uint8 arithmetic wraps around, so
    # subtracting and adding `padding_pixel` turns the zero padding into that value.
    padding_pixel = np.array([*[_PADDING_GRAY] * band_count, IGNORE_INDEX], np.uint8)
    padding = [[0, crop_size - new_size[0]], [0, crop_size - new_size[1]], [0, 0]]
    stacked = tf.pad(tf.concat([image, mask], 2) - padding_pixel, padding) + padding_pixel
    transforms = [lambda crop: tf.reverse(crop, [1])] if augment.flip else []
    if augment.turn:
        transforms += [lambda crop: tf.reverse(crop, [0]), lambda crop: tf.transpose(crop, [1, 0, 2])]
    for transform in transforms:
        branches = functools.partial(transform, stacked), functools.partial(tf.identity, stacked)
        stacked = tf.cond(rng.sample_uniform() < 0.5, *branches)
    stacked = tf.ensure_shape(stacked, [crop_size, crop_size, band_count + 1])
    return {"image": stacked[..., :-1], "mask": stacked[..., -1]}


class SegmentationPipeline:
    """Builds training batches. Each image gives many crops, so the decoded images are cached if they fit in memory."""

    def __init__(
        self,
        split: SegmentationDataset,
        recipe: Recipe,
        resize_config: ResizeConfig,
        value_range: InputRange,
    ) -> None:
        self.split = split
        self.recipe = recipe
        self._decode_example = functools.partial(
            decode_image_and_mask, split, resize_config=resize_config, value_range=value_range
        )
        self._band_count = get_band_count(value_range)
        self._loader = BatchLoader()
        self._failures: dict[str, str] = {}
        frequencies = split.count_pixels_by_class() / split.count_pixels_by_class().sum()
        self._class_weights = np.zeros(IGNORE_INDEX + 1, np.float32)  # for sampling, by mask value
        self._class_weights[: len(frequencies)] = 1 / np.maximum(frequencies, _MIN_CLASS_FREQUENCY)
        sizes = split.manifest.image_sizes
        pixel_count = (sizes.prod(1, float) * resize_config.compute_scale(sizes) ** 2).sum()
        cache_bytes = (self._band_count + 1) * pixel_count
        self._cache = self._decode_all_examples() if cache_bytes <= _MAX_CACHE_BYTES else None

    def _decode_all_examples(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        def load_example(content: Tensor, index: Tensor, seed: Tensor) -> Batch:
            image, mask = self._decode_example(content, index)
            return {"image": image, "mask": mask, "index": index}

        examples = self.split.images.read_examples(SEQUENTIAL_ORDER)
        batches = self._loader.build_batches(examples, SEQUENTIAL_ORDER, load_example, 1).as_numpy_iterator()
        batches = console.create_progress_bar("Decoding", len(self.split), iterable=batches)
        cache = {int(batch["index"][0]): (batch["image"][0], batch["mask"][0]) for batch in batches}
        self._failures = self._loader.get_failures(finished=True)
        check_failure_rate(self._failures, len(cache))
        return cache

    def get_failures(self) -> dict[str, str]:
        """Returns the error of each image that the cache or the latest batches skipped, by file name."""
        return self._failures | self._loader.get_failures()

    def _sample_image_indices(self, seed: int | None, count: int) -> np.ndarray:
        """Returns `count` indices: every image once, and then a weighted sample that favors rare classes."""
        indices = np.array(list(self._cache) if self._cache else self.split.images.labels)
        counts = self.split.pixel_counts[indices]
        weights = (counts @ self._class_weights[: counts.shape[1]] + 1) / (counts.sum(1) + 1)
        repeats = np.random.default_rng(seed).choice(indices, count - len(indices), p=weights / weights.sum())
        return np.concatenate([indices, repeats]).astype(np.int32)

    def build_batches(self, sampler: SamplerConfig, batch_size: int, crops_per_image: int) -> Dataset:
        """Returns batches of uint8 "image" (batch, size, size, bands) and "mask" (batch, size, size)."""
        cache, images = self._cache, self.split.images
        indices = self._sample_image_indices(sampler.seed, len(images) * crops_per_image)
        resampled = replace(images, paths=[images.paths[index] for index in indices], labels=indices)

        def load_crop(content: Tensor, index: Tensor, seed: Tensor) -> Batch:
            if cache:
                image, mask = tf.numpy_function(lambda key: cache[int(key)], [index], [tf.uint8] * 2, False)
                image = tf.ensure_shape(image, [None, None, self._band_count])
                mask = tf.ensure_shape(mask, [None, None])
            else:
                image, mask = self._decode_example(content, index)
            return _sample_augmented_crop(image, mask, self.recipe, self._class_weights, StatelessRng(seed))

        batches = self._loader.build_batches(resampled.read_examples(sampler), sampler, load_crop, batch_size)
        return select_batch_keys(batches, "image", "mask")
