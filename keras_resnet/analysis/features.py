"""Feature normalization, and edge features from fixed random filters, which need no trained weights."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

_EDGE_IMAGE_SIZES = (48, 24, 12)
_FILTER_SIZE, _FILTER_COUNT = 5, 32


def normalize_l2(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` L2-normalized along the last axis."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def standardize_features(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Centers the rows of `features` (examples, dimensions) and scales them to unit RMS norm.

    Returns:
        `(features - mean) / scale`, `mean` and the scalar `scale`.
    """
    mean = features.mean(0)
    standardized = features - mean
    scale = np.sqrt(np.square(standardized).sum(1).mean()) + 1e-12
    standardized /= scale
    return standardized, mean, scale


def _build_edge_filters() -> np.ndarray:
    """Returns zero-mean filters as (taps, filters). They are smooth, so they respond to edges more than to noise."""
    noise = np.random.default_rng(0).normal(size=(_FILTER_COUNT, _FILTER_SIZE + 1, _FILTER_SIZE + 1))
    filters = sliding_window_view(noise, (2, 2), (1, 2)).mean((3, 4)).reshape(_FILTER_COUNT, -1)
    filters -= filters.mean(1, keepdims=True)
    return normalize_l2(filters).astype(np.float32).T


def compute_edge_features(images: np.ndarray) -> np.ndarray:
    """Returns one translation-invariant feature row per uint8 image: filter responses pooled at three scales."""
    filters, rows = _build_edge_filters(), []
    for image in images:
        pixels = image if image.shape[-1] == 3 else image.mean(-1, np.float32)
        grayscale, row = Image.fromarray(pixels).convert("F"), []
        for size in _EDGE_IMAGE_SIZES:
            resized = np.asarray(grayscale.resize((size, size), Image.Resampling.BILINEAR))
            patches = sliding_window_view(resized, (_FILTER_SIZE, _FILTER_SIZE))
            responses = filters.T @ patches.reshape(-1, _FILTER_SIZE**2).T
            extrema = np.concatenate([responses.max(1), -responses.min(1)])
            row.append(extrema / (np.linalg.norm(extrema) + 1))
        rows.append(np.concatenate(row))
    return np.array(rows)
