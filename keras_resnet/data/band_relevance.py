"""Weights each band of an image-level dataset by how much its intensity says about the labels.

The adapted stem starts by averaging several bands, so in a short run the others would mask an informative one.
"""

import numpy as np

_SIGNIFICANCE_STDS = 4  # how far an explained variance must exceed that of random labels
_BASE_RELEVANCE = (
    0.02  # keeps every band, since its shapes or textures may matter even if its intensity does not
)


def _build_design_matrix(labels: np.ndarray) -> np.ndarray:
    """Returns centered columns for class indices, label rows or regression targets. A missing target is 0."""
    columns = np.float64(labels[:, None] == np.unique(labels) if labels.ndim == 1 else labels)
    return np.ma.masked_invalid(columns).anom(0).filled(0)


def compute_band_weights(pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a positive weight for each band, with a root mean square of 1. Without evidence, all are 1.

    Args:
        pixels: A sample of each image's pixels, of shape (images, pixels, bands).
        labels: The label of each image.
    """
    image_count, _, band_count = pixels.shape
    statistics = np.hstack([reduce(pixels, 1) for reduce in (np.mean, np.std, np.min, np.max)])
    statistics -= statistics.mean(0)
    design = _build_design_matrix(labels)
    coefficients, _, rank, _ = np.linalg.lstsq(design, statistics)
    explained = np.square(design @ coefficients).sum(0) / (np.square(statistics).sum(0) + 1e-9)
    chance_level = (rank + _SIGNIFICANCE_STDS * np.sqrt(2 * rank)) / image_count
    relevance = _BASE_RELEVANCE + np.maximum(0, explained.reshape(-1, band_count).max(0) - chance_level)
    return np.sqrt(relevance / relevance.mean())
