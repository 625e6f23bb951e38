"""Extracts pretrained features of a split before training. One pass supplies most of what auto-config needs."""

import math
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.analysis.features import normalize_l2
from keras_resnet.config.preprocessing import Preprocessing, get_band_count
from keras_resnet.data.center_crops import CenterCropLoader
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig, Split
from keras_resnet.data.pipeline import Batch, iter_examples
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.outputs import find_last_dense
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import convert_channels, wrap_image_tensor
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_BATCH_SIZE, _SIZE_SAMPLE_COUNT = 32, 64
_LEADING_ROWS_PER_CLASS = 10
# A near duplicate has this cosine similarity, and the neighbor of this rank is this many times more distant.
_MIN_DUPLICATE_COSINE, _REFERENCE_NEIGHBOR_RANK, _MIN_NEIGHBOR_DISTANCE_RATIO = 0.9, 20, 6


@dataclass(frozen=True)
class FeatureSample:
    """The features of a sample of images, in random order. The leading rows include every class."""

    names: np.ndarray  # file names, as bytes
    labels: np.ndarray
    features: np.ndarray  # (images, channels) float32
    preprocessing: Preprocessing
    input_scaling: dict[str, Any] = field(default_factory=dict)  # the fields of it that were estimated


def estimate_median_image_size(split: Split) -> int:
    """Returns the median of sqrt(height * width) over a sample of `split`."""

    def load_size(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        return {"size": wrap_image_tensor(split.read_encoded(content, split.default_value_range)).size}

    sampler = SamplerConfig(seed=0)
    examples = iter_examples(split.read_examples(sampler).take(_SIZE_SAMPLE_COUNT), load_size, sampler)
    sizes = [np.prod(example["size"], dtype=float) ** 0.5 for example in examples]
    return round(np.median(sizes or [0]))


class FeatureExtractor:
    """Computes the input of a model's last Dense layer, or else its spatially averaged output."""

    def __init__(self, model: keras.Model, preprocessing: Preprocessing, precision: str) -> None:
        self.preprocessing = preprocessing
        graph = build_graph(model)
        head = find_last_dense(graph)
        executor = FrozenExecutor(graph.slice_to(head.inputs[0]) if head else graph, precision)

        def pool_features(images: Tensor) -> Tensor:
            output = tf.cast(executor(convert_channels(images, len(preprocessing.mean)))[0], tf.float32)
            return tf.reduce_mean(output, list(range(1, output.shape.rank - 1)))

        band_count = get_band_count(preprocessing.value_range)
        spec = tf.TensorSpec([None, preprocessing.crop, preprocessing.crop, band_count], tf.uint8)
        self._feature_fn = tf.function(pool_features, input_signature=[spec], autograph=False)

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        """Returns float32 (batch, channels) features for uint8 (batch, crop, crop, bands) `images`."""
        return self._feature_fn(images).numpy()

    def sample_features(self, split: Split, max_count: int) -> FeatureSample:
        """Returns the center-crop features of all of `split`, or of a random sample of about `max_count` images."""
        sampler = SEQUENTIAL_ORDER if len(split) <= max_count else SamplerConfig(seed=0)
        count = min(len(split), max_count)
        loader = CenterCropLoader(split, self.preprocessing, keep_in_memory=False)
        batches = loader.build_batches(sampler, _BATCH_SIZE).take(math.ceil(count / _BATCH_SIZE))
        chunks = []
        with console.create_progress_bar("Extracting features", count) as progress_bar:
            for batch in batches.prefetch(4).as_numpy_iterator():
                chunks.append((batch["name"], batch["label"], self.compute_features(batch["image"])))
                progress_bar.update(len(batch["image"]))
        if not chunks:
            raise InputError("None of the images can be decoded. Check them with keras-resnet inspect.")
        names, labels, features = map(np.concatenate, zip(*chunks, strict=True))
        rows = _shuffle_rows(labels)
        return FeatureSample(names[rows], labels[rows], features[rows], self.preprocessing)


def _shuffle_rows(labels: np.ndarray) -> np.ndarray:
    """Returns a permutation that starts with a few rows of each class, since the head is fitted on a prefix."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    if labels.ndim > 1:
        return shuffled
    is_leading = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        is_leading[np.flatnonzero(labels[shuffled] == label)[:_LEADING_ROWS_PER_CLASS]] = True
    return np.concatenate([shuffled[is_leading], shuffled[~is_leading]])


def find_near_duplicates(queries: FeatureSample, training: FeatureSample) -> list[tuple[bytes, bytes]]:
    """Returns the (query, training) file name pairs with nearly equal features, most similar first."""
    mean = training.features.mean(0)
    cosines = normalize_l2(queries.features - mean) @ normalize_l2(training.features - mean).T
    nearest_rows, nearest_cosines = cosines.argmax(1), cosines.max(1)
    rank = min(_REFERENCE_NEIGHBOR_RANK, cosines.shape[1] // 2)
    reference_cosines = -np.partition(-cosines, rank, axis=1)[:, rank]
    is_isolated = 1 - reference_cosines > _MIN_NEIGHBOR_DISTANCE_RATIO * (1 - nearest_cosines)
    is_duplicate = is_isolated & (nearest_cosines > _MIN_DUPLICATE_COSINE)
    rows = [row for row in np.argsort(-nearest_cosines) if is_duplicate[row]]
    return [(queries.names[row], training.names[nearest_rows[row]]) for row in rows]
