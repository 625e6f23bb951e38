"""Scores a labeled split with a model or an ensemble, with optional test-time augmentation (TTA).

The TTA modes are those of the ResNet paper: the center crop, ten crops, and dense evaluation at five scales.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data import thumbnails
from keras_resnet.data.center_crops import CenterCropLoader
from keras_resnet.data.class_matching import match_class_names
from keras_resnet.data.file_index import check_failure_rate
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, Split
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.image.decode import convert_channels, wrap_image_tensor
from keras_resnet.tasks.image_level.runner import ImageRunner
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, check_choice
from keras_resnet.utils.types import Tensor

TTA_MODES = ("center", "ten_crop", "multi_scale")
TTA_SCALES = (224, 256, 384, 480, 640)  # shorter sides, for a crop of 224 pixels
MAX_TTA_ASPECT_RATIO = 4  # a more elongated image is center-cropped to this ratio
MAX_REPORTED_MISTAKES = 24

ScoredBatch = tuple[np.ndarray, np.ndarray, np.ndarray]  # file names, labels, and (batch, classes) scores


def extract_ten_crops(image: Tensor, crop_size: int) -> Tensor:
    """Returns the four corner crops, the center crop and their horizontal flips, as (10, size, size, bands)."""
    margin = tf.shape(image)[:2] - crop_size
    offsets = [margin * corner for corner in ([0, 0], [0, 1], [1, 0], [1, 1])]
    offsets.append(tf.cast(tf.round(margin / 2), tf.int32))
    crop_shape = [crop_size, crop_size, image.shape[-1]]
    crops = tf.stack([tf.slice(image, tf.pad(offset, [[0, 1]]), crop_shape) for offset in offsets])
    return tf.concat([crops, tf.reverse(crops, [2])], 0)


class TTAIterator:
    """An iterable of the `ScoredBatch`es of a split, with each image's scores averaged over its views.

    Args:
        runner: The model to score with.
        split: The labeled images.
        mode: One of `TTA_MODES`.
        batch_size: The crops per batch. Defaults to the runner's.
        cache_crops: Whether to keep the center crops in memory for later passes.
    """

    def __init__(
        self,
        runner: ImageRunner,
        split: Split,
        mode: str = "center",
        batch_size: int | None = None,
        cache_crops: bool = False,
    ) -> None:
        check_choice("views", mode, TTA_MODES)
        if mode == "multi_scale" and runner.dense_score_fn is None:
            raise InputError("An export takes one image size. Use the run or .keras file for multi_scale.")
        self.runner = runner
        self.split = split
        self.mode = mode
        self.batch_size = batch_size or runner.batch_size
        self._center_crops = CenterCropLoader(split, runner.preprocessing, cache_crops)
        self._loader = BatchLoader()

    def __iter__(self) -> Iterator[ScoredBatch]:
        if self.mode == "center":
            batches = self._center_crops.build_batches(SEQUENTIAL_ORDER, self.batch_size)
        else:
            image_count = max(1, self.batch_size // 10) if self.mode == "ten_crop" else 1
            examples = self.split.read_examples(SEQUENTIAL_ORDER)
            batches = self._loader.build_batches(examples, SEQUENTIAL_ORDER, self._load_views, image_count)
        for batch in batches.prefetch(8):  # decoding continues while the model is traced on the first batch
            yield batch["name"].numpy(), batch["label"].numpy(), self._score_batch(batch).numpy()

    def collect_batches(self, batches: Iterable[tuple]) -> tuple[list[np.ndarray], dict[str, str]]:
        """Consumes `batches`, which are derived from one pass of this iterable, and checks the failure rate.

        Returns:
            The concatenation of each column of the batches, and the error of each skipped image by file name.
        """
        collected = []
        with console.create_progress_bar("Evaluating", len(self.split)) as progress_bar:
            for batch in batches:
                collected.append(batch)
                progress_bar.update(len(batch[0]))
        failures = self._center_crops.get_failures(finished=True) | self._loader.get_failures(finished=True)
        check_failure_rate(failures, sum(len(batch[0]) for batch in collected))
        columns = [np.concatenate(column) for column in zip(*collected, strict=True)]
        return columns, self.split.left_out | failures

    def _load_views(self, content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        preprocessing = self.runner.preprocessing
        image = wrap_image_tensor(self.split.read_encoded(content, preprocessing.value_range))

        def resize_image(shorter_side: int) -> Tensor:
            if preprocessing.stretch:
                size = tf.constant([shorter_side, shorter_side])
            else:
                size = image.compute_scaled_size(shorter_side)
            crop_size = tf.minimum(size, MAX_TTA_ASPECT_RATIO * shorter_side)
            return image.resize(size, preprocessing.interpolation, crop_size)

        if self.mode == "ten_crop":
            size = preprocessing.crop * 256 // 224 if preprocessing.stretch else preprocessing.resize
            return {"image": extract_ten_crops(resize_image(size), preprocessing.crop), "label": label}
        views = {str(scale): resize_image(round(scale * preprocessing.crop / 224)) for scale in TTA_SCALES}
        return {"label": label, **views}

    def _score_batch(self, batch: Batch) -> Tensor:
        runner = self.runner
        if self.mode == "multi_scale" and runner.dense_score_fn:
            views = [convert_channels(batch[str(scale)], runner.channels) for scale in TTA_SCALES]
            scores = [runner.dense_score_fn(tf.concat([view, tf.reverse(view, [2])], 0)) for view in views]
            return tf.reduce_mean(tf.concat(scores, 0), 0, keepdims=True)
        images = convert_channels(batch["image"], runner.channels)
        if self.mode == "center":
            return runner.score_fn(images)
        scores = runner.score_fn(tf.reshape(images, [-1, *images.shape[2:]]))
        return tf.reduce_mean(tf.reshape(scores, [len(images), 10, -1]), 1)


def average_ensemble_scores(iterators: Sequence[TTAIterator]) -> Iterator[ScoredBatch]:
    """Yields batches with the mean of the models' scores, in the class order of the first model."""
    class_lists = [iterator.runner.class_names for iterator in iterators]
    if len(set(map(len, class_lists))) > 1:
        raise InputError("The models of an ensemble must have the same classes.")
    column_orders = [np.argsort(match_class_names(names, class_lists[0])) for names in class_lists]
    for batches in zip(*iterators, strict=True):
        names, labels, _ = batches[0]
        aligned = [scores[:, order] for (*_, scores), order in zip(batches, column_orders, strict=True)]
        yield names, labels, np.mean(aligned, axis=0)


def add_thumbnails(rows: Sequence[dict[str, Any]], split: Split, preprocessing: Preprocessing) -> None:
    """Sets each report row's "picture" to a base64 JPEG thumbnail of its "file" in `split`, or to None."""
    images = thumbnails.render_thumbnails(split, [row["file"] for row in rows], preprocessing.value_range)
    for row in rows:
        row["picture"] = images.get(row["file"])
