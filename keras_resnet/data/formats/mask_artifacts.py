"""Evidence that some mask values are not classes: antialiasing, stray pixels, instance ids or mixed encodings."""

import numpy as np

from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.formats.mask_statistics import MaskStatistics
from keras_resnet.image import mask_io

_MIN_BLENDED_VALUE_COUNT = 3  # Fewer values that occur only on edges are thin classes.
_MAX_BLEND_DISTANCE = 24  # in RGB, from the line between two class colors
_MAX_OUTLIER_PIXELS_PER_FILE = 16


def find_edge_values(statistics: MaskStatistics) -> set[int]:
    """Returns the values, other than the extremes, that rarely occur in flat regions."""
    flat_counts, pixel_counts = statistics.flat_counts, statistics.pixel_counts
    return {value for value in statistics.values[1:-1] if 4 * flat_counts[value] < pixel_counts[value]}


def _is_blend(value: int, class_colors: np.ndarray) -> bool:
    """Returns whether the color of `value` lies between two of the RGB `class_colors`."""
    offsets = mask_io.unpack_colors(np.array(value)) - class_colors[:, None]
    segments = class_colors[None] - class_colors[:, None]
    fractions = np.clip((offsets * segments).sum(2) / np.maximum(1, np.square(segments).sum(2)), 0, 1)
    return bool(
        np.linalg.norm(offsets - fractions[..., None] * segments, axis=2).min() <= _MAX_BLEND_DISTANCE
    )


def find_antialiased_values(statistics: MaskStatistics) -> tuple[set[int], set[int]]:
    """Returns the edge values that antialiasing explains, and those that it does not, such as thin lines."""
    edge_values, counts = find_edge_values(statistics), statistics.pixel_counts
    solid_values = [value for value in statistics.values if value not in edge_values]
    class_colors = mask_io.unpack_colors(np.array(solid_values[:IGNORE_INDEX]))
    min_count = max(_MAX_OUTLIER_PIXELS_PER_FILE, sum(counts[value] for value in edge_values) // 200)
    thin_values = {
        value
        for value in edge_values
        if counts[value] > min_count
        and (2 * statistics.line_counts[value] > counts[value] or not _is_blend(value, class_colors))
    }
    blended_values = edge_values - thin_values
    return blended_values if len(blended_values) >= _MIN_BLENDED_VALUE_COUNT else set(), thin_values


def find_outlier_values(statistics: MaskStatistics, values: list[int]) -> list[int]:
    """Returns those of `values` that have a few pixels in a few masks, and do not continue a run of indices."""
    counts, file_counts = statistics.pixel_counts, statistics.file_counts
    foreground_count = counts.total() - max(counts.values())
    max_file_count = max(1, len(statistics.values_by_file) // 10)
    return [
        value
        for position, value in enumerate(values)
        if value > position + (values[0] == 1)
        and file_counts[value] <= max_file_count
        and counts[value] <= min(_MAX_OUTLIER_PIXELS_PER_FILE * file_counts[value], foreground_count / 100)
    ]


def has_instance_ids(statistics: MaskStatistics, values: list[int]) -> bool:
    """Returns whether each mask numbers its regions from 1 to a varying count, or has `values` of its own."""
    id_sets = [ids for item in statistics.values_by_file.values() if (ids := item - {0, IGNORE_INDEX})]
    counts = [max(ids) for ids in id_sets if len(ids) >= 0.95 * max(ids)]
    if len(counts) >= 0.9 * len(id_sets) and len(set(counts)) > 2:
        return True
    unique_count = sum(statistics.file_counts[value] == 1 for value in values)
    return len(id_sets) > 2 and unique_count > max(10, 0.8 * len(values))


def list_white_only_files(statistics: MaskStatistics) -> list[str]:
    """Returns the masks whose only nonzero value is 255, if they are most of those that have 255."""
    files = [file for file, values in statistics.values_by_file.items() if values - {0} == {IGNORE_INDEX}]
    return files if 2 * len(files) > statistics.file_counts[IGNORE_INDEX] else []
