"""The values of a dataset's masks, after palettes and transparency are resolved, and where each one occurs."""

import collections
from collections.abc import Collection, Mapping

import numpy as np

from keras_resnet.data.formats.mask_values import TRANSPARENT_VALUE
from keras_resnet.image import mask_io
from keras_resnet.image.mask_io import PACKED_COLOR_OFFSET, MaskHistogram


def _find_common_palette(histograms: Collection[MaskHistogram]) -> dict[int, int]:
    """Returns the packed color of each index if all masks use one color palette, or else {}.

    PNG optimizers give each file a different palette, and a grayscale palette only encodes gray levels.
    """
    if any(histogram.indices is None for histogram in histograms):
        return {}
    pairs = {pair for item in histograms for pair in zip(item.indices or (), item.values, strict=True)}
    indices, values = zip(*pairs, strict=True)
    colors = mask_io.split_alpha(np.array(values))[0].tolist()
    is_common = len(set(indices)) == len(set(values)) == len(pairs) and max(colors) >= PACKED_COLOR_OFFSET
    return dict(zip(indices, colors, strict=True)) if is_common else {}


def _find_visible_values(stored: np.ndarray, histograms: Collection[MaskHistogram]) -> np.ndarray:
    """Returns which `stored` values have at least half the opacity that their color has in flat regions."""
    colors, alphas = mask_io.split_alpha(stored)
    flat_values = {
        value
        for item in histograms
        for value, count, flat_count in zip(item.values, item.pixels, item.flat_pixels, strict=True)
        if 4 * flat_count > count > 4
    }
    opacities: dict[int, int] = {}
    for value, color, alpha in zip(stored.tolist(), colors.tolist(), alphas.tolist(), strict=True):
        if alpha and value in flat_values:
            opacities[color] = max(alpha, opacities.get(color, 0))
    max_alpha = alphas.max()
    return 2 * alphas >= np.array([opacities.get(color, max_alpha) for color in colors.tolist()])


def _resolve_transparency(histograms: Collection[MaskHistogram]) -> dict[int, int]:
    """Returns the value without alpha that each stored value represents."""
    stored = np.array(sorted({value for item in histograms for value in item.values}), np.int64)
    colors, alphas = mask_io.split_alpha(stored)
    is_band_set = np.column_stack([mask_io.unpack_colors(colors), alphas]) > 0
    visible_colors = set(colors[alphas > 0].tolist())
    if alphas.min() == 255:
        values = colors
    elif is_band_set.sum(1).max() == 1 and is_band_set[:, :3].any(0).sum() > 1:  # one-hot in four channels
        values = is_band_set @ np.arange(1, 5)
    elif len(visible_colors) == 1 and visible_colors <= {0, 255}:  # The alpha channel is the mask.
        values = alphas
    else:
        is_visible = _find_visible_values(stored, histograms)
        hidden, black = set(stored[~is_visible].tolist()), set(stored[is_visible & (colors == 0)].tolist())
        # Black is a class if it is drawn on a transparent background, and is otherwise the background itself.
        black_count = hidden_count = 0
        for item in histograms:
            if not (hidden.isdisjoint(item.values) or black.isdisjoint(item.values)):
                counts = list(zip(item.values, item.pixels, strict=True))
                black_count += sum(count for value, count in counts if value in black)
                hidden_count += sum(count for value, count in counts if value in hidden)
        values = np.where(is_visible, colors, TRANSPARENT_VALUE if hidden_count > black_count else 0)
    return dict(zip(stored.tolist(), values.tolist(), strict=True))


class MaskStatistics:
    """Totals over the histograms of a dataset's masks. A value is a number or a packed color.

    Attributes:
        palette: The packed color of each value if the values are palette indices, or else {}.
        value_by_stored: The value of each palette index, or of each stored gray level or color with its alpha.
        values: The distinct values, sorted.
        values_by_file: The values in each mask.
        pixel_counts: The pixel count of each value. The next three are also indexed by value.
        flat_counts: The total of `MaskHistogram.flat_pixels`.
        line_counts: The total of `MaskHistogram.line_pixels`.
        file_counts: The number of masks that have the value.
        lossy_file: A mask that is a JPEG, or "".
        file_by_layer_count: A mask for each number of pages or bands that occurs.
    """

    def __init__(self, histograms: Mapping[str, MaskHistogram], can_use_palette: bool = True) -> None:
        self.palette = _find_common_palette(histograms.values()) if can_use_palette else {}
        self.value_by_stored = {index: index for index in self.palette} or _resolve_transparency(
            histograms.values()
        )
        self.values_by_file: dict[str, set[int]] = {}
        self.pixel_counts = collections.Counter[int]()
        self.flat_counts = collections.Counter[int]()
        self.line_counts = collections.Counter[int]()
        self.file_counts = collections.Counter[int]()
        for file, histogram in histograms.items():
            self._add_histogram(file, histogram)
        self.values = sorted(self.pixel_counts)
        self.lossy_file = next((file for file, item in histograms.items() if item.is_lossy), "")
        self.file_by_layer_count = {item.layer_count: file for file, item in histograms.items()}

    def _add_histogram(self, file: str, histogram: MaskHistogram) -> None:
        stored_values = histogram.indices if self.palette and histogram.indices else histogram.values
        values = [self.value_by_stored[stored] for stored in stored_values]
        for index, value in enumerate(values):
            self.pixel_counts[value] += histogram.pixels[index]
            self.flat_counts[value] += histogram.flat_pixels[index]
            self.line_counts[value] += histogram.line_pixels[index]
        self.values_by_file[file] = set(values)
        self.file_counts.update(self.values_by_file[file])

    def find_file(self, value: int) -> str:
        """Returns the first mask that has `value`."""
        return next(file for file, values in self.values_by_file.items() if value in values)
