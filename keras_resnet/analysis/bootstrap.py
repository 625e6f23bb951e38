"""Bootstrap confidence intervals for dataset-level metrics."""

from collections.abc import Callable

import numpy as np

_RESAMPLE_COUNT = 200


def compute_bootstrap_interval(score_fn: Callable[[np.ndarray], float], image_count: int) -> list[float]:
    """Returns the 95% percentile bootstrap interval of a metric, as `[low, high]`.

    Args:
        score_fn: Computes the metric from the number of times that each image was drawn, an integer array of
            shape `(image_count,)`. NaN results are ignored.
        image_count: The number of images to resample.
    """
    rng = np.random.default_rng(0)
    probabilities = [1 / image_count] * image_count
    scores = [score_fn(rng.multinomial(image_count, probabilities)) for _ in range(_RESAMPLE_COUNT)]
    return np.nanquantile(scores, [0.025, 0.975]).tolist()
