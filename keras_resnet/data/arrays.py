"""Splits of in-memory data: NumPy arrays or a `tf.data.Dataset`.

Each image enters the pipeline as an uncompressed PNG, so that every source shares one decoding path.
An image with neither 1 nor 3 channels keeps its dtype and range, and enters as the bytes of a .npy file.
"""

import functools
import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.data import image_dataset
from keras_resnet.data.image_dataset import RandomAccessSplit, RecordSplit, SamplerConfig, Split, hash_values
from keras_resnet.data.labels import ParsedLabels, compute_source_columns, get_missing_label_value
from keras_resnet.image.in_memory import FILE_DTYPES, check_pixel_range, is_pixel_range
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

LabelReader = Callable[[np.ndarray], ParsedLabels]


@dataclass(frozen=True, kw_only=True, eq=False)
class InMemorySplit(Split):
    """A split of in-memory images, with the task that its labels imply."""

    image_size: int  # the shorter side of the first image
    channels: int
    task: str
    has_pixel_range: bool  # whether the values are on the scale 0-255, and not 16-bit

    def parse_bands(self, data: bytes) -> np.ndarray:
        return np.load(io.BytesIO(data))

    def _decode_bands(self, data: bytes, band_ranges: BandRanges) -> np.ndarray:
        if self.has_pixel_range:  # as in `predict`, a model without ranges takes such values unscaled
            band_ranges = tuple(band_range or (0, 255) for band_range in band_ranges)
        return super()._decode_bands(data, band_ranges)


def _get_band_count(image_shape: Sequence[int]) -> int:
    """Validates `image_shape`, and returns its `Split.band_count`."""
    if len(image_shape) not in (2, 3) or 0 in image_shape:
        raise InputError(
            f"Each image must be (height, width, channels), or grayscale, not {tuple(image_shape)}."
        )
    if tuple(image_shape[2:]) in ((), (1,), (3,)):
        return 3
    height, width, channels = image_shape
    if height < min(width, channels) and (width == channels or 2 * height <= width):
        raise InputError(
            f"An image of shape {tuple(image_shape)} appears to have its channels first. "
            "Transpose the images to (height, width, 3), or to (height, width, bands)."
        )
    return channels


def _describe_images(shape: Sequence[int], dtype: np.dtype, low: float, high: float) -> dict[str, Any]:
    """Validates images like the first, of `shape`, and returns the `InMemorySplit` fields that describe them."""
    band_count = _get_band_count(shape)
    if band_count == 3:
        check_pixel_range(low, high)
    return {
        "image_size": min(shape[:2]),
        "channels": shape[2] if len(shape) == 3 else 1,
        "band_count": band_count,
        "has_pixel_range": dtype not in FILE_DTYPES and is_pixel_range(low, high),
    }


def _serialize_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


def _run_serializer(serialize: Callable[[Any], bytes], source: Tensor) -> Tensor:
    return tf.reshape(tf.numpy_function(serialize, [source], tf.string, stateful=False), [])


def _encode_as_png(image: Tensor) -> Tensor:
    if image.dtype != tf.uint8:
        image = tf.saturate_cast(tf.round(tf.cast(image, tf.float32)), tf.uint8)
    return tf.io.encode_png(image if image.shape.rank == 3 else image[..., None], compression=0)


def _compute_array_digest(array: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(np.ascontiguousarray(array).data, digest_size=7).digest())


@dataclass(frozen=True, kw_only=True, eq=False)
class ArraySplit(InMemorySplit, RandomAccessSplit):
    """The images `pixels[row_indices]`. `pixels` is never copied, and may be a memory map."""

    pixels: np.ndarray
    row_indices: np.ndarray

    def _build_names_and_contents(self) -> tuple[Tensor, Tensor]:
        row_indices = tf.constant(self.row_indices)
        return "image " + tf.strings.as_string(row_indices), row_indices

    def read_raw_bytes(self, content: Tensor) -> Tensor:
        if self.band_count != 3:
            return _run_serializer(lambda row_index: _serialize_array(self.pixels[row_index]), content)
        dtype = np.uint8 if self.pixels.dtype == np.uint8 else np.float32

        def read_row(row_index: np.ndarray) -> np.ndarray:
            return np.asarray(self.pixels[row_index], dtype)

        image = tf.numpy_function(read_row, [content], dtype, stateful=False)
        return _encode_as_png(tf.ensure_shape(image, self.pixels.shape[1:]))

    def select_subset(self, mask: np.ndarray) -> Self:
        row_indices = self.row_indices[mask]
        return replace(self, row_indices=row_indices, labels=self.labels[mask], digests=self.digests[mask])


def build_array_split(images: Any, labels: Any, read_labels: LabelReader) -> ArraySplit:
    """Returns a split of `images`, (N, height, width[, channels]), and `labels`. Gray or RGB must be in [0, 255]."""
    try:
        images, labels = np.asarray(images), np.asarray(labels)
    except ValueError:
        raise InputError("The images differ in size. Pass them as a tf.data.Dataset, or as files.") from None
    if images.dtype.kind not in "uif" or not labels.ndim or not images.ndim or len(images) != len(labels):
        raise InputError(f"Pass N numeric images and N labels, not shapes {images.shape} and {labels.shape}.")
    if not len(images):
        raise InputError("The arrays hold no image.")
    _get_band_count(images.shape[1:])  # an array with an empty axis has no minimum
    image_fields = _describe_images(images.shape[1:], images.dtype, images.min(), images.max())
    task, labels, class_names = read_labels(labels)
    return ArraySplit(
        task=task,
        class_names=class_names,
        **image_fields,
        pixels=images,
        row_indices=np.arange(len(images)),
        labels=labels,
        digests=np.array([_compute_array_digest(image) for image in images], np.int64),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class TfDataSplit(InMemorySplit, RecordSplit):
    """A user's `tf.data.Dataset`. It may shuffle and augment, so its fingerprint covers only the labels."""

    label_summary: np.ndarray  # independent of the order of the labels
    image_digest: str  # of the images in the first pass
    labeled_image_digest: str  # of the (image, label) pairs in the first pass
    is_repeatable: Callable[[], bool]  # whether a second pass yields the same images

    def compute_fingerprint(self) -> str:
        return hash_values(self.label_summary, np.array([self.example_count]), self.label_map)

    def compute_content_digest(self) -> str | None:
        return f"{self.compute_fingerprint()}:{self.labeled_image_digest}" if self.is_repeatable() else None

    def compute_cache_key(self) -> str:
        return f"{self.compute_fingerprint()}:{self.image_digest}"

    def read_examples(self, order: SamplerConfig) -> Dataset:
        examples = super().read_examples(order)
        if order.seed is None:
            return examples
        # At most one pass: prefetching into the next would reshuffle the dataset or not, depending on timing.
        return examples.take((self.example_count - order.skip_count) // order.worker_count)

    def decode_label(self, stored_label: Tensor) -> Tensor:
        """Returns a class index, or a label row with the columns of `class_names`."""
        if not stored_label.shape.rank:
            return super().decode_label(stored_label)
        fill_value = tf.constant([get_missing_label_value(self.label_summary.dtype)], stored_label.dtype)
        columns = compute_source_columns(self.label_map, len(self.class_names))
        return tf.gather(tf.concat([stored_label, fill_value], 0), columns)

    def compute_sort_key(self, content: Tensor) -> Tensor:
        return image_dataset.compute_record_digest(content)

    def select_subset(self, mask: np.ndarray) -> Self:
        return self.filter_by_digests(np.sort(self.read_digests_and_labels()[0])[mask])

    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        if not self.is_repeatable():
            raise InputError(
                "The dataset yields different images on each pass, so no validation split can be held out. "
                "Pass validation_data."
            )
        return super().split_train_val(f"{key} {self.image_digest}", fraction)


def _to_unbatched_pairs(dataset: Dataset) -> Dataset:
    """Validates `dataset`, and returns its unbatched (image, label) pairs."""
    spec = dataset.element_spec
    is_pair = isinstance(spec, tuple) and len(spec) == 2
    if not is_pair or not all(isinstance(component, tf.TensorSpec) for component in spec):
        raise InputError(f"The dataset must yield (image, label) pairs, or batches of them, not {spec}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("The dataset is infinite. Remove its repeat(): one pass is one epoch.")
    image_shape, label_shape = spec[0].shape, spec[1].shape
    if image_shape.rank is None or label_shape.rank is None:
        raise InputError("The dataset's shapes are unknown. Set them with tf.ensure_shape.")
    is_batched = image_shape.rank == 4
    if image_shape.rank == 3 and image_shape[-1] not in (
        1,
        3,
        None,
    ):  # a grayscale batch, or a multi-band image
        is_batched = label_shape.rank > 0 and label_shape[0] in (None, image_shape[0])
    return dataset.unbatch() if is_batched else dataset


def _scan_tf_dataset(pairs: Dataset) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Returns each image's digest, each image's label, and the result of `_describe_images`."""
    rows = [
        (_compute_array_digest(image), label, image.shape, image.min(), image.max())
        for image, label in console.create_progress_bar("Indexing", None, iterable=pairs.as_numpy_iterator())
    ]
    if not rows:
        raise InputError("The dataset is empty.")
    digests, labels, shapes, minima, maxima = zip(*rows, strict=True)
    dtype = np.dtype(pairs.element_spec[0].dtype.as_numpy_dtype)
    image_fields = _describe_images(shapes[0], dtype, np.min(minima), np.max(maxima))
    for index, shape in enumerate(shapes):
        if shape[2:] != shapes[0][2:] and {_get_band_count(shape), image_fields["band_count"]} != {3}:
            raise InputError(
                f"The images differ in their number of bands: "
                f"image 0 is {shapes[0]}, and image {index} is {shape}."
            )
    return np.array(digests), np.array(labels), image_fields


def _to_class_index(label: Tensor, class_names: Sequence[str]) -> Tensor:
    """Returns the scalar class index of `label`, which is a class name, an index or a one-hot row."""
    if label.dtype == tf.string:
        label = tf.equal(tf.reshape(label, []), class_names)
    is_one_hot = label.shape.rank and label.shape[-1] != 1
    return tf.argmax(tf.cast(label, tf.int32)) if is_one_hot else tf.reshape(label, [])


def build_tf_data_split(dataset: Dataset, read_labels: LabelReader) -> TfDataSplit:
    """Returns a split of a finite `dataset` of (image, label) pairs or batches, after reading it once."""
    pairs = _to_unbatched_pairs(dataset)
    digests, raw_labels, image_fields = _scan_tf_dataset(pairs)
    task, labels, class_names = read_labels(raw_labels)
    sorted_digests = np.sort(digests)
    label_digests = np.array([_compute_array_digest(label) for label in labels])
    row_shape = [len(class_names)]

    def parse_pair(image: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_multi_band = image_fields["band_count"] != 3
        data = _run_serializer(_serialize_array, image) if is_multi_band else _encode_as_png(image)
        name = "image " + tf.strings.as_string(tf.strings.to_hash_bucket_fast(data, 10**12))
        label = _to_class_index(label, class_names) if labels.ndim == 1 else tf.reshape(label, row_shape)
        return name, data, tf.cast(label, labels.dtype)

    @functools.cache
    def is_repeatable() -> bool:
        return np.array_equal(np.sort(_scan_tf_dataset(pairs)[0]), sorted_digests)

    return TfDataSplit(
        task=task,
        class_names=class_names,
        **image_fields,
        read_fn=lambda order: pairs,
        parse_fn=parse_pair,
        file_count=0,
        example_count=len(labels),
        source_id="",
        label_map=np.arange(len(class_names), dtype=np.int32),
        label_summary=np.sort(labels, axis=0) if labels.ndim == 2 else np.bincount(labels),
        image_digest=hash_values(sorted_digests),
        labeled_image_digest=hash_values(sorted_digests, label_digests[np.lexsort((label_digests, digests))]),
        is_repeatable=is_repeatable,
    )
