"""Estimation of the value ranges of a split's images, which a trained model stores."""

from collections.abc import Iterator
from typing import Any

from keras_resnet.config.preprocessing import ValueRange
from keras_resnet.data import intensity_statistics
from keras_resnet.data.image_dataset import Split
from keras_resnet.data.pipeline import Batch, sample_examples
from keras_resnet.utils.types import Tensor


def _sample_raw_examples(split: Split) -> Iterator[intensity_statistics.Example]:
    def load_example(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        return {"data": split.read_raw_bytes(content), "label": label}

    rows = sample_examples(split, load_example, intensity_statistics.SAMPLE_IMAGE_COUNT)
    # The images of a split with boxes or masks have no classes, and are labeled with their indices.
    return ((row["data"], row["label"] if len(split.class_names) else None) for row in rows)


def estimate_value_range(split: Split) -> ValueRange | None:
    """Returns the (low, high) of a fixed sample of grayscale or RGB images, or None if most of them are 8-bit."""
    return intensity_statistics.measure_shared_range(data for data, _ in _sample_raw_examples(split))


def estimate_band_statistics(split: Split) -> dict[str, Any]:
    """Returns the `Preprocessing` fields "value_range", "mean" and "std" of a fixed sample of multi-band images."""
    return intensity_statistics.measure_band_statistics(_sample_raw_examples(split), split.parse_bands)
