"""Heuristics that distinguish segmentation masks from other images, by a sample of their rows."""

import os
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from keras_resnet.image import mask_io, pillow_io
from keras_resnet.utils.errors import InputError

LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm")
_SAMPLED_FILE_COUNT = 5
_SAMPLED_PAIR_COUNT = 48
_MAX_EXACT_VALUE_COUNT = 32  # A mask with more values has antialiasing, compression noise or instance ids.
_MAX_NOISE_LEVEL = 32
_MIN_WHITE_LEVEL = 224


def _read_rows(path: str) -> np.ndarray | None:
    """Returns evenly spaced pairs of adjacent rows as `[rows, width, channels]`, or None for an unreadable image."""
    try:
        with Image.open(path, formats=pillow_io.PILLOW_FORMATS) as image:
            pixels = np.asarray(image.convert("RGB") if image.mode in ("1", "P") else image)
    except (OSError, ValueError, SyntaxError):
        try:  # Pillow does not read most multi-band TIFFs.
            pixels = mask_io.read_raw_mask(path).values
        except InputError:
            return None
    starts = np.arange(0, len(pixels), 2 + len(pixels) // _SAMPLED_PAIR_COUNT)
    indices = np.minimum(starts[:, None] + [0, 1], len(pixels) - 1).ravel()
    return np.atleast_3d(pixels[indices]).astype(float)


def _pack_channels(pixels: np.ndarray) -> np.ndarray:
    return (pixels * 256.0 ** np.arange(pixels.shape[-1])).sum(-1)


def _find_modal_color(pixels: np.ndarray) -> np.ndarray:
    """Returns the most frequent row of `pixels`, which has shape `[count, channels]`."""
    _, indices, counts = np.unique(_pack_channels(pixels), return_index=True, return_counts=True)
    return pixels[indices[counts.argmax()]]


def _has_mask_statistics(rows: np.ndarray, is_strict: bool) -> bool:
    values = _pack_channels(rows)
    value_count = len(np.unique(values))
    has_few_values = value_count <= _MAX_EXACT_VALUE_COUNT
    is_flat = (values == np.roll(values, 1, axis=1)).ravel()
    if not is_strict and (has_few_values or (value_count <= 256 and is_flat.mean() > 0.8)):
        return True
    if is_flat.mean() < 0.5:
        return False
    pixels = rows.reshape(len(is_flat), -1)
    background = _find_modal_color(pixels)
    is_foreground = np.abs(pixels - background).max(1) > _MAX_NOISE_LEVEL
    if not is_foreground.any():
        return bool(has_few_values or is_flat.mean() > 0.8)
    foreground, foreground_flatness = pixels[is_foreground], is_flat[is_foreground].mean()
    if background.min() >= _MIN_WHITE_LEVEL:  # Drawings and scans have thin strokes on white.
        is_solid = is_flat & np.repeat(values[::2] == values[1::2], 2, axis=0).ravel()
        return bool(is_solid[is_foreground].mean() > 0.7 and value_count <= 256)
    if has_few_values or foreground_flatness > 0.3:
        return True
    # Thin or compressed regions are not flat, but stay near one saturated color.
    color = _find_modal_color(foreground)
    is_near_color = np.abs(foreground - color).max(1) <= _MAX_NOISE_LEVEL
    return bool(color[:3].max() >= _MIN_WHITE_LEVEL and is_near_color.mean() > 0.6)


def _is_mask_file(path: str, is_strict: bool) -> bool:
    if not os.path.isfile(path) or (info := pillow_io.inspect_image_file(path)).problem:
        return False
    if info.height * info.width > pillow_io.HUGE_IMAGE_PIXELS:
        return path.lower().endswith(LOSSLESS_SUFFIXES)
    rows = _read_rows(path)
    return rows is not None and _has_mask_statistics(rows, is_strict)


def is_mask_like(path: str) -> bool:
    """Returns whether an image consists of flat regions, unlike a photo, a line drawing or a scan."""
    return _is_mask_file(path, is_strict=True)


def is_possible_mask(path: str) -> bool:
    """Returns whether an image is mask-like or has few values, which suffices if its path names it a mask."""
    return _is_mask_file(path, is_strict=False)


def is_mostly_masks(paths: Sequence[str], is_mask: Callable[[str], bool] = is_mask_like) -> bool:
    """Returns whether `is_mask` is true for most of a sample of `paths`."""
    sample = paths[:: 1 + len(paths) // _SAMPLED_FILE_COUNT]
    return 2 * sum(map(is_mask, sample)) > len(sample)
