"""Checks whether horizontal flips preserve image-level labels, with or without a pretrained model."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_resnet.analysis.features import compute_edge_features
from keras_resnet.analysis.flip_symmetry import has_swapped_classes, is_orientation_sensitive
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig, Split
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.data.tf_options import disable_autograph
from keras_resnet.image.decode import decode_center_crop
from keras_resnet.tasks.image_level.dataset_probe import FeatureExtractor
from keras_resnet.utils.types import Tensor

# Used without a pretrained model. Each high-bit-depth image is scaled by its range, which a flip does not change.
_PIXEL_PREPROCESSING = replace(Preprocessing().with_image_size(48), stretch=True)
_MIN_FLIP_SAMPLE_SIZE, _MIN_CLASS_QUOTA = 480, 30
_MAX_SCANNED_EXAMPLES, _MAX_FLIP_SAMPLE_SIZE = 100_000, 30_000
_EXTRACTOR_QUOTA_FRACTION = 1 / 3  # of each class's quota; pretrained features need fewer images
_FLIP_CHECK_BATCH_SIZE, _MAX_GROUP_SIZE = 32, 160


def _sample_stratified_batches(split: Split, preprocessing: Preprocessing) -> Iterator[Batch]:
    """Yields a random sample with a quota for each class or label column. Other images are not decoded.

    Besides "image" and "label", a batch has "quota_used": the fraction of the quota filled before each image.
    """
    class_count = len(split.class_names)
    quota = max(_MIN_CLASS_QUOTA, _MIN_FLIP_SAMPLE_SIZE // class_count)
    examples = split.read_examples(SamplerConfig(seed=0)).take(min(len(split), _MAX_SCANNED_EXAMPLES))
    has_label_rows = examples.element_spec[2].shape.rank == 1
    quotas = np.full(class_count, quota, np.float32)
    if has_label_rows:  # an extra group of all images admits those that have no label
        quotas = np.append(quotas, np.float32(_MIN_FLIP_SAMPLE_SIZE))

    def count_example(counts: Tensor, example: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        name, content, label = example
        if has_label_rows:
            is_member = tf.concat([tf.cast(label, tf.float32) > 0, [True]], 0)
        else:
            is_member = tf.one_hot(label, class_count, True, False)
        is_member = tf.ensure_shape(is_member, quotas.shape)
        quota_used = tf.reduce_min(tf.where(is_member, counts / quotas, 1.0))
        is_complete = tf.reduce_all(counts >= quotas)
        return counts + tf.cast(is_member, tf.float32), (is_complete, name, content, (label, quota_used))

    def load_image(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        image = decode_center_crop(split.read_encoded(content, preprocessing.value_range), preprocessing)
        return {"image": image, "label": label[0], "quota_used": label[1]}

    selected = (
        examples.scan(tf.zeros_like(quotas), disable_autograph(count_example))
        .take_while(disable_autograph(lambda is_complete, *example: ~is_complete))
        .map(disable_autograph(lambda is_complete, *example: example))
        .filter(disable_autograph(lambda name, content, label: label[1] < 1))
        .take(_MAX_FLIP_SAMPLE_SIZE)
    )
    batches = BatchLoader().build_batches(selected, SEQUENTIAL_ORDER, load_image, _FLIP_CHECK_BATCH_SIZE)
    return batches.as_numpy_iterator()


def _compute_layout_features(images: np.ndarray) -> np.ndarray:
    """Returns 8 x 8 thumbnails as rows. They keep the spatial layout that pooled features discard."""
    return tf.image.resize(images, [8, 8], "area").numpy().reshape(len(images), -1)


def _list_label_groups(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the row indices of each class; for label rows, those above and those below each column's mean."""
    if labels.ndim == 1:
        masks = [labels == label for label in np.unique(labels)]
    else:
        masks = [mask for is_above in (labels > labels.mean(0)).T for mask in (is_above, ~is_above)]
    return [np.flatnonzero(mask)[:_MAX_GROUP_SIZE] for mask in masks if mask.any()]


def _assign_classes(labels: np.ndarray) -> np.ndarray:
    """Returns a class index for each image. For label rows it is the image's rarest label, or -1 if it has none."""
    if labels.ndim == 1:
        return labels
    is_above = labels > labels.mean(0)
    rarest = np.where(is_above, is_above.sum(0), np.inf).argmin(1)
    return np.where(is_above.any(1), rarest, -1)


def is_flip_invariant(split: Split, extractor: FeatureExtractor | None) -> bool:
    """Returns whether `split` can be augmented by horizontal flips. `extractor` adds pretrained features."""
    # Each feature function, with the fraction of the quota that it is applied to.
    extractors: list[tuple[Callable, float]] = [(_compute_layout_features, 1.0), (compute_edge_features, 1.0)]
    if extractor:
        extractors.append((extractor.compute_features, _EXTRACTOR_QUOTA_FRACTION))
    results: list[list[tuple[np.ndarray, ...]]] = [[] for _ in extractors]
    preprocessing = (
        extractor.preprocessing if extractor else _PIXEL_PREPROCESSING.with_channels(split.band_count)
    )
    for batch in _sample_stratified_batches(split, preprocessing):
        for (extract, fraction), chunks in zip(extractors, results, strict=True):
            is_selected = batch["quota_used"] < fraction
            if is_selected.any():
                images = batch["image"][is_selected]
                chunks.append((extract(images), extract(images[:, :, ::-1]), batch["label"][is_selected]))
    for chunks in filter(None, results):
        features, flipped, labels = map(np.concatenate, zip(*chunks, strict=True))
        if has_swapped_classes(features, flipped, _assign_classes(labels)):
            return False
        if is_orientation_sensitive(flipped - features, _list_label_groups(labels), flipped + features):
            return False
    return True
