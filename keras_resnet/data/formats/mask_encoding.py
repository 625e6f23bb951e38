"""The mapping from the stored pixel values of mask files to class indices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_resnet.image import mask_io
from keras_resnet.image.mask_io import MaskHistogram

IGNORE_INDEX = 255  # Marks pixels that are not scored, and is also the maximum class count.


@dataclass(frozen=True)
class MaskEncoding:
    """How the mask files of a dataset encode their classes.

    Attributes:
        class_names: The name of each class.
        value_to_class: Maps each stored value to an index into `class_names`, or to `IGNORE_INDEX`.
        uses_palette: Whether the values are palette indices, instead of gray levels or packed colors.
        notes: Messages for the user about the inference.
    """

    class_names: list[str]
    value_to_class: dict[int, int]
    uses_palette: bool = False
    notes: Sequence[str] = ()

    def decode_mask(self, path: str) -> np.ndarray:
        """Returns the uint8 class indices of a mask file, with shape (height, width)."""
        mask = mask_io.read_raw_mask(path)
        pixels = mask.values if self.uses_palette else mask.apply_palette()
        values, inverse = mask_io.index_unique_values(pixels)
        return np.array([self.value_to_class[value] for value in values.tolist()], np.uint8)[inverse]

    def count_pixels_by_class(self, histogram: MaskHistogram) -> np.ndarray:
        """Returns the int64 pixel count of each class in the mask that `histogram` describes."""
        values = histogram.indices if self.uses_palette and histogram.indices else histogram.values
        classes = [self.value_to_class[value] for value in values]
        counts = np.bincount(classes, histogram.pixels, IGNORE_INDEX + 1)
        return counts[: len(self.class_names)].astype(np.int64)
