"""Hashes of decoded images, which identify a model's training images in any file format to detect data leakage.

A hash has 12 bytes: a checksum of the pixels, which any lossless copy shares, and a 64-bit perceptual hash, of
which JPEG recompression changes a few bits. Models store these hashes, so their definition must never change.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from keras_resnet.utils.errors import InputError

TRAINING_HASHES_FILE = "training_images.bin"
HASH_DTYPE = np.dtype([("perceptual", "<u8"), ("checksum", "<u4")])
EMPTY_HASHES = np.zeros(0, HASH_DTYPE)
HASH_THUMBNAIL_SIZE = 8
_HASH_BITS = 64
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_YCBCR_WEIGHTS = np.array([1, 0.25, 0.25])  # JPEG preserves chroma less accurately than luma

# The probability that any of 1.3 million unrelated hashes is within this distance of a hash is 1 in 20,000.
HAMMING_RADIUS = 7
# If over this fraction of the queries are recompressed copies, the others are searched with a larger radius.
_RECOMPRESSED_FRACTION = 0.05
_MAX_HAMMING_RADIUS = 16
_MAX_HASH_COMPARISONS = 10**10
_MAX_CANDIDATE_PAIRS = 2**22
_NEIGHBOR_QUANTILE, _NEIGHBOR_SAMPLE_COUNT, _NEIGHBOR_MARGIN_BITS = 0.01, 500, 3


@dataclass(frozen=True, eq=False)
class TrainingHashes:
    """Identifies the data that a model was trained on.

    Attributes:
        image_hashes: The hashes of the training images, from `merge_hashes`.
        data_hashes: Space-separated hashes of entire datasets. A model of format 1 has only these.
    """

    image_hashes: np.ndarray = field(default_factory=lambda: EMPTY_HASHES)
    data_hashes: str = ""


@functools.cache
def _build_hash_projection() -> tuple[np.ndarray, np.ndarray]:
    """Returns a random projection matrix and offsets, from SHAKE since NumPy's generators may change."""
    cell_count = HASH_THUMBNAIL_SIZE**2
    random_bytes = hashlib.shake_128(b"keras_resnet").digest((3 * cell_count + 1) * _HASH_BITS)
    noise = np.frombuffer(random_bytes, np.uint8)
    signs = np.where(noise[_HASH_BITS:] < 128, 1.0, -1.0).reshape(cell_count, 3, _HASH_BITS)
    matrix = np.einsum("cyb,y,yr->crb", signs, _YCBCR_WEIGHTS, _RGB_TO_YCBCR) / np.sqrt(cell_count)
    return matrix.reshape(-1, _HASH_BITS), (noise[:_HASH_BITS] + 0.5) / 128


def hash_thumbnails(thumbnails: np.ndarray, pixel_counts: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Returns a `HASH_DTYPE` vector for `[n, 8, 8, 3]` thumbnails, given each image's pixel count and checksum.

    Each bit is the parity of a random projection that is quantized in steps of about two gray levels: universal
    quantization (Boufounos, 2012). Sign-based hashes give all similar images similar hashes, whereas here
    images that differ by a step have unrelated hashes.
    """
    matrix, offsets = _build_hash_projection()
    steps = np.clip(110 / np.sqrt(pixel_counts), 1.5, 4)  # a small image averages out less JPEG noise
    projections = thumbnails.reshape(len(thumbnails), -1).astype(np.float64) @ matrix
    bits = np.floor(projections / steps[:, None] + offsets) % 2 == 1
    hashes = np.zeros(len(thumbnails), HASH_DTYPE)
    hashes["perceptual"] = np.packbits(bits, axis=1).view("<u8")[:, 0]
    hashes["checksum"] = checksums
    return hashes


def _to_hash_keys(hashes: np.ndarray) -> np.ndarray:
    """Returns `hashes` as a vector of byte strings, which NumPy sorts many times faster than records."""
    return np.ascontiguousarray(hashes).reshape(-1).view(f"S{HASH_DTYPE.itemsize}")


def merge_hashes(hash_arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the union of `hash_arrays` without the all-zero hash, which marks a missing image.

    The result is sorted, so it reveals neither the order nor the classes of the files.
    """
    keys = np.sort(np.concatenate([_to_hash_keys(hashes) for hashes in (EMPTY_HASHES, *hash_arrays)]))
    return keys[keys != np.concatenate([[b""], keys[:-1]])].view(HASH_DTYPE)


def _compute_safe_radius(references: np.ndarray) -> int:
    """Returns the largest Hamming distance that indicates a copy of a reference image. It may be negative.

    If the references are close to one another, as video frames or simple drawings are, closeness proves nothing.
    """
    hashes = np.ascontiguousarray(references["perceptual"])
    if len(hashes) < 2:
        return _MAX_HAMMING_RADIUS
    neighbor_distances = []
    for index in range(0, len(hashes), max(1, len(hashes) // _NEIGHBOR_SAMPLE_COUNT)):
        distances = np.bitwise_count(hashes ^ hashes[index])
        distances[index] = _HASH_BITS
        neighbor_distances.append(int(distances.min()))
    quantile = sorted(neighbor_distances)[int(_NEIGHBOR_QUANTILE * len(neighbor_distances))]
    return min(_MAX_HAMMING_RADIUS, quantile - _NEIGHBOR_MARGIN_BITS)


def _iter_candidates(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of (query indices, reference hashes) that include all pairs within `HAMMING_RADIUS`.

    This is multi-index hashing: in one of its four 16-bit words, such a pair differs by at most one bit.
    """
    for shift in range(0, _HASH_BITS, 16):
        words = (references >> shift).astype(np.uint16)
        sorted_references = references[np.argsort(words, kind="stable")]
        bucket_sizes = np.bincount(words, minlength=2**16)
        bucket_starts = np.cumsum(bucket_sizes) - bucket_sizes
        batch_size = max(1, _MAX_CANDIDATE_PAIRS // int(bucket_sizes.max()))
        for bit_mask in (0, *(1 << bit for bit in range(16))):
            for start in range(0, len(queries), batch_size):
                buckets = (queries[start : start + batch_size] >> shift).astype(np.uint16) ^ bit_mask
                counts = bucket_sizes[buckets]
                offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
                query_indices = np.repeat(start + np.arange(len(buckets)), counts)
                yield query_indices, sorted_references[np.repeat(bucket_starts[buckets], counts) + offsets]


def _match_within_radius(queries: np.ndarray, references: np.ndarray, radius: int) -> np.ndarray:
    query_hashes, inverse = np.unique(queries["perceptual"], return_inverse=True)
    reference_hashes = np.ascontiguousarray(references["perceptual"])
    is_match = np.zeros(len(query_hashes), bool)
    if radius > HAMMING_RADIUS:
        is_match[:] = [np.bitwise_count(reference_hashes ^ query).min() <= radius for query in query_hashes]
    elif radius >= 0:
        for indices, candidates in _iter_candidates(query_hashes, reference_hashes):
            is_match[indices[np.bitwise_count(query_hashes[indices] ^ candidates) <= radius]] = True
    return is_match[inverse].reshape(queries.shape).max(axis=1)


def match_hashes(
    queries: np.ndarray, references: np.ndarray, is_lossy: np.ndarray | bool = True
) -> np.ndarray:
    """Returns a boolean vector: whether each image is a copy of a reference image.

    Args:
        queries: `HASH_DTYPE` of shape `[images, hashes per image]`. An image matches if any of its hashes does.
        references: The result of `merge_hashes`.
        is_lossy: Whether each image is in a lossy format. Any other must match exactly.
    """
    if not len(references):
        return np.zeros(len(queries), bool)
    query_keys, reference_keys = _to_hash_keys(queries), _to_hash_keys(references)
    indices = np.searchsorted(reference_keys, query_keys).clip(max=len(references) - 1)
    is_match = (reference_keys[indices] == query_keys).reshape(queries.shape).any(axis=1)
    radius = _compute_safe_radius(references)
    is_pending = ~is_match & is_lossy
    is_match[is_pending] = _match_within_radius(queries[is_pending], references, min(radius, HAMMING_RADIUS))
    is_recompressed = is_match[is_pending].sum() > max(1, _RECOMPRESSED_FRACTION * len(queries))
    comparison_count = (~is_match).sum() * len(references)
    if is_recompressed and radius > HAMMING_RADIUS and comparison_count <= _MAX_HASH_COMPARISONS:
        is_pending &= ~is_match
        is_match[is_pending] = _match_within_radius(queries[is_pending], references, radius)
    return is_match


def merge_training_hashes(parts: Iterable[TrainingHashes]) -> TrainingHashes:
    """Returns the union of `parts`."""
    parts = list(parts)
    data_hashes = " ".join(part.data_hashes for part in parts if part.data_hashes)
    return TrainingHashes(merge_hashes(part.image_hashes for part in parts), data_hashes)


def write_training_hashes(directory: Path, image_hashes: np.ndarray) -> None:
    """Writes `image_hashes`, unless it is empty, to `TRAINING_HASHES_FILE` in `directory`."""
    if len(image_hashes):
        directory.mkdir(exist_ok=True)
        (directory / TRAINING_HASHES_FILE).write_bytes(image_hashes.tobytes())


def read_training_hashes(directory: Path) -> np.ndarray:
    """Returns the image hashes that are stored in `directory`, or an empty array if there are none."""
    path = directory / TRAINING_HASHES_FILE
    data = path.read_bytes() if path.is_file() else b""
    if len(data) % HASH_DTYPE.itemsize:
        raise InputError(f"{path} is damaged. Copy the model again.")
    return np.frombuffer(data, HASH_DTYPE)
