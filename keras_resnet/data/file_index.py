"""Validation of a split's image files, and the cache of results that are derived from files."""

import collections
import itertools
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.data import band_counts
from keras_resnet.image import file_listing, pillow_io
from keras_resnet.image.pillow_io import ImageInfo
from keras_resnet.utils import cache, console, files
from keras_resnet.utils.errors import InputError, format_truncated

# Failures beyond both limits indicate a corrupt copy of the dataset, not a few stray files.
MAX_FAILURE_FRACTION = 0.1
MAX_FAILURE_COUNT = 10
_INSPECT_CHUNK_SIZE = 256
# A split's directories are sharded over this many cache entries, so a change or an interruption affects one.
_INDEX_SHARD_COUNT = 64

_Arrays = dict[str, np.ndarray]


def get_stat_key(path: str) -> str:
    """Returns the size and ctime of a regular file, or "" for anything else (a pipe, a broken link)."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else ""


def map_files_with_cache[T: tuple[Any, ...]](
    paths: Iterable[str],
    entry: cache.CacheEntry,
    result_type: type[T],
    compute_fn: Callable[[list[str]], Iterable[T]],
    is_cacheable: Callable[[T], bool] = lambda result: True,
) -> dict[str, T]:
    """Returns a result for each of `paths`, computing only those whose stat key is not in the cache.

    Args:
        paths: The files. The returned dictionary has them as keys, in this order.
        entry: The JSON cache entry. It stores `[stat key, *result]` by path.
        result_type: A `NamedTuple` class with JSON-serializable fields.
        compute_fn: Called once, with the uncached paths (possibly none). Yields their results in order.
        is_cacheable: Whether a result may be stored and reused.
    """
    stat_keys = {path: get_stat_key(path) for path in paths}

    def load_results(cache_path: Path) -> dict[str, T]:
        rows = files.read_json(cache_path, dict)
        return {path: result_type(*row[1:]) for path, row in rows.items() if row[0] == stat_keys.get(path)}

    stored = entry.read(load_results) or {}
    results = {path: result for path, result in stored.items() if is_cacheable(result)}
    uncached = [path for path in stat_keys if path not in results]
    results.update(zip(uncached, compute_fn(uncached), strict=True))
    if any(is_cacheable(results[path]) for path in uncached):
        rows = {path: [stat_keys[path], *result] for path, result in results.items() if is_cacheable(result)}
        entry.write_json(rows)
    return {path: results[path] for path in stat_keys}


def load_or_compute_arrays(
    name: str, state_key: str, compute_fn: Callable[[], _Arrays], is_cacheable: Callable[[_Arrays], bool]
) -> _Arrays:
    """Returns named arrays that are derived from a whole split, from the cache if its images are unchanged.

    Args:
        name: The name of the cache entry.
        state_key: The split's `compute_cache_key()`. An entry that was stored with another is replaced.
        compute_fn: Returns the arrays on a cache miss.
        is_cacheable: Whether the arrays may be stored and reused.
    """
    entry = cache.CacheEntry("pixels", name, ".npz")

    def load_arrays(path: Path) -> _Arrays | None:
        with np.load(path) as stored:
            is_current = stored["stamp"] == state_key
            return {key: stored[key] for key in stored if key != "stamp"} if is_current else None

    if (cached := entry.read(load_arrays)) and is_cacheable(cached):
        return cached
    arrays = compute_fn()
    if is_cacheable(arrays):
        entry.write(lambda path: np.savez(path, allow_pickle=False, stamp=state_key, **arrays))
        cache.trim_cache()
    return arrays


def _inspect_file(path: str) -> ImageInfo:
    if os.path.isfile(path):  # opening a pipe would block
        return pillow_io.inspect_image_file(path)
    if file_listing.has_image_suffix(path):
        return ImageInfo(0, file_listing.NOT_A_FILE_MESSAGE)
    return ImageInfo(0, pillow_io.NOT_AN_IMAGE_MESSAGE)


def _inspect_chunk(paths: Sequence[str]) -> list[ImageInfo]:
    return [_inspect_file(path) for path in paths]


def _inspect_in_chunks(paths: Sequence[str]) -> Iterator[list[ImageInfo]]:
    """Inspects `paths` in order, with threads only while I/O-bound: otherwise they contend for the GIL."""
    chunks = itertools.batched(paths, _INSPECT_CHUNK_SIZE)
    for chunk in chunks:
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        infos = _inspect_chunk(chunk)
        is_io_bound = time.perf_counter() - wall_start > 3 * (time.thread_time() - cpu_start)
        yield infos
        if is_io_bound:
            with ThreadPoolExecutor(4) as pool:
                yield from pool.map(_inspect_chunk, itertools.islice(chunks, 64))


def _inspect_shard(paths: Sequence[str], key: str, progress_bar: Any) -> dict[str, ImageInfo]:
    def inspect_uncached(uncached: list[str]) -> Iterator[ImageInfo]:
        progress_bar.update(len(paths) - len(uncached))
        for infos in _inspect_in_chunks(uncached):
            progress_bar.update(len(infos))
            yield from infos

    entry = cache.CacheEntry("index", f"{key}:{ImageInfo._fields}", ".json")
    # A problem may be a transient read error, which leaves the stat key unchanged, so it is not cached.
    return map_files_with_cache(paths, entry, ImageInfo, inspect_uncached, lambda info: not info.problem)


def _iter_file_infos(paths: Sequence[str], key: str) -> Iterator[tuple[str, ImageInfo]]:
    shards: dict[int, list[str]] = collections.defaultdict(list)
    for directory, directory_paths in itertools.groupby(paths, lambda path: path[: path.rfind(os.sep)]):
        shards[zlib.crc32(os.fsencode(directory)) % _INDEX_SHARD_COUNT].extend(directory_paths)
    with console.create_progress_bar("Indexing", len(paths)) as progress_bar:
        for shard_index, shard_paths in shards.items():
            yield from _inspect_shard(shard_paths, f"{key}:{shard_index}", progress_bar).items()
    cache.trim_cache()


def iter_image_infos(paths: Sequence[str], key: str) -> Iterator[tuple[str, ImageInfo]]:
    """Yields each path of a split with its `ImageInfo`, in arbitrary order. `key` identifies the split in the cache.

    Whether a TIFF's last band is data or transparency is decided for the whole split.
    """
    tiff_infos, rgb_count, multi_frame_files = {}, 0, []
    for path, info in _iter_file_infos(paths, key):
        if info.frame_count > 1:
            multi_frame_files.append(f"{path} ({info.frame_count:,} frames)")
        if info.stored_band_count != 3:
            tiff_infos[path] = info
            continue
        rgb_count += not info.problem
        yield path, info
    yield from band_counts.resolve_alpha_bands(tiff_infos, rgb_count).items()
    if multi_frame_files:
        console.log_info(
            f"Only the first frame of {len(multi_frame_files)} multi-page TIFFs is read: "
            f"{format_truncated(sorted(multi_frame_files), 3)}. If the pages are bands, declare them: "
            "tifffile.imwrite(path, pages, imagej=True, metadata={'axes': 'CYX'})."
        )


def check_failure_rate(failures: dict[str, str], valid_count: int) -> None:
    """Raises `InputError` if all or too many images failed. `failures` maps each name to its error."""
    total_count = valid_count + len(failures)
    max_failure_count = max(MAX_FAILURE_COUNT, MAX_FAILURE_FRACTION * total_count)
    if failures and (not valid_count or len(failures) > max_failure_count):
        examples = format_truncated((f"{name} ({error})" for name, error in failures.items()), 3)
        raise InputError(
            f"{len(failures)} of {total_count} images cannot be used: {examples}. Repair or remove them."
        )
