"""Splits of labeled images, from files or sequential records, and the order in which they are read."""

import abc
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import (
    BandRanges,
    InputRange,
    ValueRange,
    get_band_count,
    is_per_band,
    parse_value_range,
)
from keras_resnet.data import band_counts, class_matching
from keras_resnet.data.holdout import DIGEST_RANGE, select_holdout
from keras_resnet.data.labels import remap_label_array
from keras_resnet.data.tf_options import disable_autograph, with_pipeline_options
from keras_resnet.image import bands
from keras_resnet.image.decode import ensure_decodable, read_decodable, run_band_decoder
from keras_resnet.image.pillow_io import compute_file_digest, describe_band_count
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

UNCOMPRESSED_SUFFIXES = (".bmp", ".pgm", ".ppm", ".tif", ".tiff")
# Enough passes to replace dropped examples, yet finite in case every example fails.
_REPEAT_COUNT = 3
# With fewer files per worker, sharding by file would be too uneven.
_MIN_FILES_PER_WORKER = 16
_MAX_SHUFFLE_BUFFER_SIZE = 10_000


@dataclass(frozen=True, eq=False)
class SamplerConfig:
    """Which examples a worker reads, and in what order.

    Attributes:
        seed: The shuffle seed. A shuffled order repeats; with None, each example is read once, as stored.
        skip_count: The number of examples to skip over all workers, to resume within an epoch.
        worker_index: The shard that this worker reads.
        worker_count: The number of shards.
        group_ids: A group per example, such as its aspect-ratio bucket.
        run_length: With `group_ids`, the number of consecutive examples that come from one group.
    """

    seed: int | None = None
    skip_count: int = 0
    worker_index: int = 0
    worker_count: int = 1
    group_ids: np.ndarray | None = None
    run_length: int = 1

    def build_indices(self, example_count: int) -> Dataset:
        """Returns a dataset of this worker's int64 example indices."""
        if self.seed is None:
            return tf.data.Dataset.range(example_count)
        indices = np.random.default_rng(self.seed).permutation(example_count)
        if self.group_ids is not None:
            # The remainder is excluded before grouping, or it would always come from the rarest groups.
            batched = indices[: example_count - example_count % self.run_length]
            batched[:] = batched[_sort_into_group_runs(self.group_ids[batched], self.run_length)]
        shard = np.roll(indices, -self.skip_count)[self.worker_index :: self.worker_count]
        return tf.data.Dataset.from_tensor_slices(shard).repeat(_REPEAT_COUNT)


SEQUENTIAL_ORDER = SamplerConfig()


def _sort_into_group_runs(group_ids: np.ndarray, run_length: int) -> np.ndarray:
    """Returns indices that move each run to the position of its last member, with incomplete runs last."""
    sort_keys = len(group_ids) + group_ids
    for group_id in np.unique(group_ids):
        members = np.flatnonzero(group_ids == group_id)
        run_ends = members[run_length - 1 :: run_length].repeat(run_length)
        sort_keys[members[: len(run_ends)]] = run_ends
    return np.argsort(sort_keys, kind="stable")


def hash_values(*values: np.ndarray | str) -> str:
    """Returns the hexadecimal SHA-1 of the concatenated bytes of `values`."""
    chunks = (value.encode() if isinstance(value, str) else value.tobytes() for value in values)
    return hashlib.sha1(b"".join(chunks)).hexdigest()


def hash_files(paths: Iterable[str]) -> np.ndarray:
    """Returns an int64 digest of each file's entire content."""
    return np.array([compute_file_digest(path) for path in paths], np.int64)


def compute_record_digest(data: Tensor) -> Tensor:
    """Returns an int64 digest of the encoded image `data`."""
    return tf.strings.to_hash_bucket_fast(data, DIGEST_RANGE)


@dataclass(frozen=True, kw_only=True, eq=False)
class Split(abc.ABC):
    """Images with one label each. Implements `LabeledSplit`, which documents the shared members."""

    class_names: Sequence[str]
    left_out: dict[str, str] = field(default_factory=dict)
    label_offset: int | None = None  # the first label, if the class names are only label numbers
    band_count: int = 3  # of the decoded images, so 3 for grayscale too

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def compute_fingerprint(self) -> str:
        """Returns a hash that changes when the examples do."""

    @abc.abstractmethod
    def read_examples(self, order: SamplerConfig) -> Dataset:
        """Returns a dataset of (name, content, label). Pass the content to `read_encoded` for the image."""

    @abc.abstractmethod
    def get_labels(self) -> np.ndarray:
        """Returns the labels of all examples, in sequential order."""

    @abc.abstractmethod
    def map_label_indices(self, index_map: np.ndarray, class_names: Sequence[str]) -> Self:
        """Returns a copy in which class `i` becomes class `index_map[i]` of `class_names`."""

    @abc.abstractmethod
    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        """Returns (training, validation), holding out `fraction`. `key` identifies the data across runs."""

    @abc.abstractmethod
    def select_subset(self, mask: np.ndarray) -> Self:
        """Returns the examples where `mask`, ordered by `compute_sort_key` and then as stored, is true."""

    @property
    def images(self) -> "Split":
        return self

    def compute_content_digest(self) -> str | None:
        """Returns a digest of the images and labels. Unlike `compute_fingerprint`, it may read the data."""
        return self.compute_fingerprint()

    def compute_sort_key(self, content: Tensor) -> Tensor:
        """Returns an int64 key that orders the examples of a source whose order changes on each pass."""
        return tf.constant(0, tf.int64)

    def get_cache_name(self) -> str:
        """Returns the name of this split's cache entries."""
        return self.compute_fingerprint()

    def compute_cache_key(self) -> str:
        """Returns a key that changes when this split's cache entries become stale."""
        return self.compute_fingerprint()

    def read_raw_bytes(self, content: Tensor) -> Tensor:
        """Returns the bytes of an example's image file."""
        return content

    def read_encoded(self, content: Tensor, value_range: InputRange) -> Tensor:
        """Returns the input of `wrap_image_tensor`: encoded bytes, or uint8 pixels if `value_range` is per band."""
        self.check_band_count(get_band_count(value_range))
        if not is_per_band(value_range):
            return self._read_decodable(content, value_range)
        decode = functools.partial(self._decode_bands, band_ranges=value_range)
        return run_band_decoder(decode, self.read_raw_bytes(content), len(value_range))

    def _read_decodable(self, content: Tensor, value_range: ValueRange | None) -> Tensor:
        return ensure_decodable(self.read_raw_bytes(content), value_range)

    def _decode_bands(self, data: bytes, band_ranges: BandRanges) -> np.ndarray:
        return bands.scale_bands(self.parse_bands(data), band_ranges)

    def parse_bands(self, data: bytes) -> np.ndarray:
        """Returns the unscaled (height, width, bands) of a multi-band image, given its `read_raw_bytes`."""
        return bands.read_bands(data)

    @property
    def default_value_range(self) -> InputRange:
        """The `value_range` that reads all bands without a model, and scales each image by its own range."""
        return parse_value_range(None, self.band_count)

    def check_band_count(self, band_count: int) -> None:
        """Raises `InputError` unless a model can take the images, given its `band_count`: 3 for grayscale too."""
        if band_count != self.band_count:
            actual, expected = map(describe_band_count, (self.band_count, band_count))
            raise InputError(
                f"The images have {actual}, but the model takes {expected}. {band_counts.MISMATCH_REMEDY}"
            )

    def remap_labels(self, class_names: Sequence[str]) -> Self:
        """Returns a copy whose labels refer to a model's `class_names`."""
        indices = class_matching.match_class_names(self.class_names, class_names, self.label_offset)
        return self.map_label_indices(np.array(indices, np.int32), class_names)


@dataclass(frozen=True, kw_only=True, eq=False)
class RandomAccessSplit(Split):
    """A split that can be read by index, with each example's label and int64 content digest in memory."""

    labels: np.ndarray
    digests: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def compute_fingerprint(self) -> str:
        return hash_values(self.digests, self.labels)

    @abc.abstractmethod
    def _build_names_and_contents(self) -> tuple[Tensor, Tensor]:
        """Returns the names and the contents of all examples, each of shape (N,)."""

    def read_examples(self, order: SamplerConfig) -> Dataset:
        with tf.device("CPU"):
            columns = (*self._build_names_and_contents(), tf.constant(self.labels))

        def gather_rows(indices: Tensor) -> tuple[Tensor, ...]:
            return tuple(tf.gather(column, indices) for column in columns)

        return order.build_indices(len(self)).batch(256).map(disable_autograph(gather_rows)).unbatch()

    def get_labels(self) -> np.ndarray:
        return self.labels

    def map_label_indices(self, index_map: np.ndarray, class_names: Sequence[str]) -> Self:
        labels = remap_label_array(self.labels, index_map, len(class_names))
        return replace(self, labels=labels, class_names=class_names)

    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        is_holdout = select_holdout(self.digests, self.labels, key, fraction)
        return self.select_subset(~is_holdout), self.select_subset(is_holdout)


@dataclass(frozen=True, kw_only=True, eq=False)
class FileSplit(RandomAccessSplit):
    """Image files. An example's name and content are both its path."""

    paths: Sequence[str]

    def compute_content_digest(self) -> str:
        # `digests` cover a file's size, start and end, which an edit of an uncompressed image can preserve.
        uncompressed = [path for path in self.paths if path.lower().endswith(UNCOMPRESSED_SUFFIXES)]
        return hash_values(self.digests, self.labels, hash_files(uncompressed))

    def get_cache_name(self) -> str:
        # By path and not by content, so that an edit replaces the entry and leaves no stale one.
        return os.path.abspath(self.paths[0])

    def compute_cache_key(self) -> str:
        # `digests` sample only a file's start and end, but the cache must detect any edit.
        change_times = np.array([os.stat(path).st_ctime_ns for path in self.paths])
        return f"{self.compute_fingerprint()}:{hash_values(change_times)}:{self.get_cache_name()}"

    def _build_names_and_contents(self) -> tuple[Tensor, Tensor]:
        paths = tf.constant(list(map(os.fsencode, self.paths)))
        return paths, paths

    def read_raw_bytes(self, content: Tensor) -> Tensor:
        return tf.io.read_file(content)

    def _read_decodable(self, content: Tensor, value_range: ValueRange | None) -> Tensor:
        return read_decodable(content, value_range)

    @functools.cached_property
    def _checked_band_counts(self) -> set[int]:
        return {self.band_count}

    def check_band_count(self, band_count: int) -> None:
        if band_count not in self._checked_band_counts:
            band_counts.check_files(self.paths, band_count)
            self._checked_band_counts.add(band_count)

    def select_subset(self, mask: np.ndarray) -> Self:
        paths = list(itertools.compress(self.paths, mask))
        return replace(self, paths=paths, labels=self.labels[mask], digests=self.digests[mask])


def build_indexed_split(paths: Sequence[str], digests: np.ndarray, band_count: int = 3) -> FileSplit:
    """Returns a split that labels each image with its index, for datasets with boxes or masks."""
    indices = np.arange(len(paths), dtype=np.int32)
    return FileSplit(class_names=(), paths=paths, labels=indices, digests=digests, band_count=band_count)


@dataclass(frozen=True, kw_only=True, eq=False)
class RecordSplit(Split):
    """A split that can only be read sequentially, such as TFRecords.

    Attributes:
        read_fn: Returns the records of the files that a `SamplerConfig` shuffles and assigns to its worker.
        file_count: The number of files that hold the records.
        example_count: The number of records.
        source_id: A string that changes when the records do.
        label_map: The index in `class_names` of each stored label.
        parse_fn: Maps a record to (name, encoded image, stored label). By default, records have that form.
    """

    read_fn: Callable[[SamplerConfig], Dataset]
    file_count: int
    example_count: int
    source_id: str
    label_map: np.ndarray
    parse_fn: Callable[..., tuple[Tensor, ...]] = lambda *record: record

    def __len__(self) -> int:
        return self.example_count

    def compute_fingerprint(self) -> str:
        return hash_values(f"{self.source_id}:{self.example_count}", self.label_map)

    def read_examples(self, order: SamplerConfig) -> Dataset:
        is_sharded_by_file = self.file_count >= _MIN_FILES_PER_WORKER * order.worker_count
        records = self.read_fn(order if is_sharded_by_file else SamplerConfig(order.seed))
        if order.seed is not None:
            records = self._shuffle_records(records, order).repeat(_REPEAT_COUNT + 1)
            if not is_sharded_by_file:
                records = records.shard(order.worker_count, order.worker_index)
            records = records.skip(order.skip_count // order.worker_count)

        # Parsing and label decoding share one map, since each sequential stage limits throughput.
        def parse_example(*record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            name, data, stored_label = self.parse_fn(*record)
            return name, data, self.decode_label(stored_label)

        return records.map(disable_autograph(parse_example))

    def _shuffle_records(self, records: Dataset, order: SamplerConfig) -> Dataset:
        buffer_size = min(self.example_count, _MAX_SHUFFLE_BUFFER_SIZE)
        records = records.shuffle(buffer_size, order.seed, reshuffle_each_iteration=False)
        if order.group_ids is None:
            return records
        group_ids = tf.constant(order.group_ids[self.label_map], tf.int64)
        key_fn = disable_autograph(lambda *record: group_ids[self.parse_fn(*record)[2]])
        return records.group_by_window(key_fn, disable_autograph(lambda _, window: window), order.run_length)

    def decode_label(self, stored_label: Tensor) -> Tensor:
        """Returns the int32 class index of `stored_label`."""
        return tf.gather(tf.constant(self.label_map, tf.int32), stored_label)

    def get_labels(self) -> np.ndarray:
        labels = self.read_examples(SEQUENTIAL_ORDER).map(disable_autograph(lambda name, data, label: label))
        return np.concatenate(list(labels.batch(4096).as_numpy_iterator()))

    def map_label_indices(self, index_map: np.ndarray, class_names: Sequence[str]) -> Self:
        return replace(self, label_map=index_map[self.label_map], class_names=class_names)

    def _parse_records(self, order: SamplerConfig) -> Dataset:
        return self.read_fn(order).map(disable_autograph(self.parse_fn))

    def read_digests_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the image digest and the stored label of every record, from one sequential pass."""
        pair_fn = disable_autograph(lambda name, data, label: (compute_record_digest(data), label))
        batches = with_pipeline_options(self._parse_records(SEQUENTIAL_ORDER).map(pair_fn).batch(4096))
        digests, labels = map(np.concatenate, zip(*batches.as_numpy_iterator(), strict=True))
        return digests, labels

    def filter_by_digests(self, digests: np.ndarray) -> Self:
        """Returns the records whose image has one of `digests`. Shuffled records have no stable index."""
        # The sentinel keeps every search result in bounds.
        sorted_digests = tf.constant(np.append(np.unique(digests), DIGEST_RANGE))

        def is_selected(name: Tensor, data: Tensor, stored_label: Tensor) -> Tensor:
            digest = compute_record_digest(data)
            return sorted_digests[tf.searchsorted(sorted_digests, [digest])[0]] == digest

        return replace(
            self,
            read_fn=lambda order: self._parse_records(order).filter(disable_autograph(is_selected)),
            parse_fn=lambda *record: record,
            example_count=len(digests),
            source_id=hash_values(digests),
        )

    def select_subset(self, mask: np.ndarray) -> Self:
        return self.filter_by_digests(self.read_digests_and_labels()[0][mask])

    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        digests, labels = self.read_digests_and_labels()
        is_holdout = select_holdout(digests, labels, key, fraction)
        return self.filter_by_digests(digests[~is_holdout]), self.filter_by_digests(digests[is_holdout])
