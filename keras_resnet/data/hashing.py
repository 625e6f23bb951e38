"""Perceptual hashes of a split's images, for detecting data leakage. Computed in a thread, and cached."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

import numpy as np
import tensorflow as tf

from keras_resnet.data import file_index, image_dataset
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, FileSplit, RecordSplit, Split
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.image import intensity, perceptual_hash, pillow_io
from keras_resnet.image.byte_ops import slice_string
from keras_resnet.image.decode import EncodedImage, apply_orientation, trace_once
from keras_resnet.utils import console
from keras_resnet.utils.types import Dataset, Tensor

# An image with more pixels is hashed at the reduced size, at which a JPEG decodes several times faster.
_MAX_HASH_PIXELS = 2_000_000
_REDUCED_IMAGE_SIZE = 256
_HASH_BATCH_SIZE = 64
_LOSSLESS_SUFFIXES = (".png", *image_dataset.UNCOMPRESSED_SUFFIXES)
# The location of the value-range text in a PNG that `pillow_io` transcoded from a high-bit-depth image.
_RANGE_TEXT_OFFSET, _RANGE_TEXT_LENGTH = 41, 39
_INVERSE_ORIENTATIONS = [1, 2, 3, 4, 5, 8, 7, 6]  # of the EXIF orientations 1 to 8


def _compute_thumbnail_and_checksum(image: Tensor) -> tuple[Tensor, Tensor]:
    thumbnail = tf.image.resize(image, [perceptual_hash.HASH_THUMBNAIL_SIZE] * 2, antialias=True)
    return thumbnail, tf.bitcast(tf.fingerprint(image[None])[0, :4], tf.int32)


@trace_once
def _compute_hash_inputs(data: Tensor) -> Batch:
    """Returns hash inputs with and without the EXIF orientation, which a copy may have applied or lost."""
    encoded = EncodedImage(data)
    pixel_count = tf.reduce_prod(encoded.size)
    image = encoded.resize(tf.where(pixel_count <= _MAX_HASH_PIXELS, encoded.size, _REDUCED_IMAGE_SIZE))
    oriented = _compute_thumbnail_and_checksum(image)
    inverse = tf.gather(_INVERSE_ORIENTATIONS, encoded.orientation - 1)
    stored = tf.cond(
        inverse == 1,
        lambda: oriented,
        lambda: _compute_thumbnail_and_checksum(apply_orientation(image, inverse)),
    )
    # High-bit-depth images that differ only in value range, such as temperatures, must hash differently.
    range_text = slice_string(data, _RANGE_TEXT_OFFSET, _RANGE_TEXT_LENGTH)
    has_range = slice_string(range_text, 0, len(pillow_io.RANGE_TEXT_KEY)) == pillow_io.RANGE_TEXT_KEY
    return {
        "thumbnails": tf.stack([oriented[0], stored[0]]),
        "checksums": tf.stack([oriented[1], stored[1]]),
        "pixel_count": pixel_count,
        "salt": tf.where(has_range, tf.bitcast(tf.fingerprint(range_text[None])[0], tf.int64), 0),
    }


def _compute_band_hash_inputs(split: Split, content: Tensor) -> Batch:
    """Returns hash inputs that depend on the exact values of all bands. A multi-band image has no lossy copy."""

    def compute_digest(data: bytes) -> np.ndarray:
        values = np.ascontiguousarray(intensity.cast_to_float32(split.parse_bands(data)))
        return np.frombuffer(hashlib.sha256(values.data).digest(), "<i8", 2)

    digest = tf.numpy_function(compute_digest, [split.read_raw_bytes(content)], tf.int64, stateful=False)
    salt, checksum = tf.unstack(digest, 2)
    return {
        "thumbnails": tf.zeros([2, *[perceptual_hash.HASH_THUMBNAIL_SIZE] * 2, 3]),
        "checksums": tf.fill([2], tf.cast(checksum % 2**31, tf.int32)),
        "pixel_count": tf.constant(1),
        "salt": salt,
    }


def _build_hash_batches(split: Split) -> Dataset:
    def load_example(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        if split.band_count == 3:
            hash_inputs = _compute_hash_inputs(split.read_encoded(content, None))
        else:
            hash_inputs = _compute_band_hash_inputs(split, content)
        return {"sort_key": split.compute_sort_key(content), **hash_inputs}

    examples = split.read_examples(SEQUENTIAL_ORDER)
    return BatchLoader().build_batches(examples, SEQUENTIAL_ORDER, load_example, _HASH_BATCH_SIZE)


def _compute_hashes(batches: Iterable[Batch], example_count: int) -> np.ndarray:
    hashes = np.zeros((example_count, 2), perceptual_hash.HASH_DTYPE)
    sort_keys = np.zeros(example_count, np.int64)
    for batch in batches:
        sort_keys[batch["position"]] = batch["sort_key"]
        for view in range(2):
            thumbnails, checksums = batch["thumbnails"][:, view], batch["checksums"][:, view]
            batch_hashes = perceptual_hash.hash_thumbnails(thumbnails, batch["pixel_count"], checksums)
            batch_hashes["perceptual"] ^= batch["salt"].view(np.uint64)
            hashes[batch["position"], view] = batch_hashes
    return hashes[np.argsort(sort_keys, kind="stable")]


def _load_or_compute_hashes(split: Split, batches: Iterable[Batch]) -> np.ndarray:
    # Only these two classes have a cache key that changes whenever an image does.
    if not isinstance(split, FileSplit | RecordSplit) or not len(split):
        return _compute_hashes(batches, len(split))
    return file_index.load_or_compute_arrays(
        f"hashes:{split.get_cache_name()}:{len(split)}:{split.band_count}",
        split.compute_cache_key(),
        compute_fn=lambda: {"hashes": _compute_hashes(batches, len(split))},
        # A zero hash marks a decoding failure, which may be a transient read error.
        is_cacheable=lambda arrays: np.zeros((), perceptual_hash.HASH_DTYPE) not in arrays["hashes"],
    )["hashes"]


@contextlib.contextmanager
def hash_in_background(split: Split) -> Iterator[Callable[[], np.ndarray]]:
    """Hashes the images of `split` in a thread, which is cancelled when the context exits.

    Yields:
        A function that waits for the hashes: `HASH_DTYPE` of shape (len(split), 2), with and without the EXIF
        orientation. They are zero for an image that fails to decode.
    """
    batches = _build_hash_batches(split)  # traced here, so that two threads never trace concurrently
    stop_event = threading.Event()
    hashed_count = 0

    def iter_batches() -> Iterator[Batch]:
        nonlocal hashed_count
        for batch in batches.as_numpy_iterator():
            yield batch
            hashed_count += len(batch["position"])
            if stop_event.is_set():
                raise futures.CancelledError

    def wait_for_hashes() -> np.ndarray:
        with console.create_progress_bar("Hashing", len(split)) as progress_bar:
            while futures.wait([future], 0.3).not_done:
                progress_bar.update(hashed_count - progress_bar.n)
        return future.result()

    with futures.ThreadPoolExecutor(1, "hashing") as executor:
        future = executor.submit(_load_or_compute_hashes, split, iter_batches())
        try:
            yield wait_for_hashes
        finally:
            stop_event.set()


def find_leaked_examples(split: Split, train_hashes: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of the examples of `split` whose image matches one of `train_hashes`."""
    if not len(train_hashes):
        return np.zeros(len(split), bool)
    with hash_in_background(split) as wait_for_hashes:
        hashes = wait_for_hashes()
    if not isinstance(split, FileSplit):
        return perceptual_hash.match_hashes(hashes, train_hashes)
    is_lossy = np.array([not path.lower().endswith(_LOSSLESS_SUFFIXES) for path in split.paths], bool)
    return perceptual_hash.match_hashes(hashes, train_hashes, is_lossy)
