"""The class of each mask value: as `--mask_values` or a label map states it, or else as the masks imply."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from keras_resnet.data.formats import class_lists, mask_artifacts
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX, MaskEncoding
from keras_resnet.data.formats.mask_label_maps import MaskLabelMap
from keras_resnet.data.formats.mask_statistics import MaskStatistics
from keras_resnet.data.formats.mask_values import (
    BACKGROUND_NAME,
    FOREGROUND_NAME,
    IGNORE_NAME,
    TRANSPARENT_VALUE,
    MaskValueRules,
    format_mask_value,
    format_mask_values,
)
from keras_resnet.image import mask_io
from keras_resnet.image.mask_io import PACKED_COLOR_OFFSET
from keras_resnet.utils.errors import InputError, format_truncated

_MAX_SPARSE_INDEX = 40  # Values up to this are class indices even if they have gaps.
_IGNORE_NAMES = (IGNORE_NAME, class_lists.IGNORE_NAME)


class AmbiguousMaskError(InputError):
    """The mask values have no certain meaning. `readings` are plausible `--mask_values`, likeliest first."""

    def __init__(self, evidence: str, readings: Iterable[str] = ()) -> None:
        super().__init__(evidence)
        self.readings = list(dict.fromkeys(readings))


def _build_ambiguity_error(evidence: str, *readings: str) -> AmbiguousMaskError:
    return AmbiguousMaskError(f"{evidence} State the class of each value with --mask_values.", readings)


def _describe_values(statistics: MaskStatistics, values: Sequence[int]) -> str:
    """Returns a listing of `values`, with the pixel count and a file of the first."""
    first, pixel_count = values[0], statistics.pixel_counts[values[0]]
    example = f"{format_mask_value(first)} has {pixel_count:,} pixels, as in {statistics.find_file(first)}"
    return f"{format_truncated(map(format_mask_value, values), 12)} ({example})"


def _build_encoding(
    statistics: MaskStatistics,
    name_by_value: Mapping[int, str],
    notes: Sequence[str] = (),
    names: Iterable[str] = (),
) -> MaskEncoding:
    """Returns the encoding whose classes are `names`, followed by the others in `name_by_value`."""
    class_names = [
        name for name in dict.fromkeys([*names, *name_by_value.values()]) if name not in _IGNORE_NAMES
    ]
    if not 0 < len(class_names) <= IGNORE_INDEX:
        raise InputError(f"The masks have {len(class_names):,} classes, but need from 1 to {IGNORE_INDEX}.")
    indices = {name: index for index, name in enumerate(class_names)} | dict.fromkeys(
        _IGNORE_NAMES, IGNORE_INDEX
    )
    value_to_class = {
        stored: indices[name_by_value[value]] for stored, value in statistics.value_by_stored.items()
    }
    return MaskEncoding(class_names, value_to_class, bool(statistics.palette), notes)


def _add_nearest_names(name_by_value: Mapping[int, str], values: Iterable[int]) -> dict[int, str]:
    """Returns `name_by_value` with each other one of `values` named like the nearest RGB color."""
    names, colors = list(name_by_value.values()), mask_io.unpack_colors(np.array(list(name_by_value)))
    nearest_names = {
        value: names[np.square(colors - mask_io.unpack_colors(np.array(value))).sum(1).argmin()]
        for value in values
        if value not in name_by_value
    }
    return {**name_by_value, **nearest_names}


def apply_mask_values(statistics: MaskStatistics, rules: MaskValueRules) -> MaskEncoding:
    """Returns the encoding that `rules` state. The background, or else the class of 0, has the index 0."""
    names = {
        value: rules.find_name(value, statistics.palette.get(value, value)) for value in statistics.values
    }
    name_by_value = {value: name for value, name in names.items() if name}
    if statistics.lossy_file and name_by_value:
        name_by_value = _add_nearest_names(name_by_value, statistics.values)
    if unnamed_values := [value for value in statistics.values if value not in name_by_value]:
        listing = _describe_values(statistics, unnamed_values)
        raise InputError(
            f"--mask_values does not cover the values {listing}. Add them, or add *={IGNORE_NAME}."
        )
    order = sorted(rules.names, key=lambda name: (name != BACKGROUND_NAME, name != name_by_value.get(0)))
    return _build_encoding(statistics, name_by_value, names=order)


def _format_value_names(values: Iterable[int]) -> dict[int, str]:
    return {value: format_mask_value(value) for value in values}


def _get_binary_names(label_map: MaskLabelMap) -> list[str]:
    names = list(label_map.names.values())
    return names if len(names) == 2 else [BACKGROUND_NAME, names[0] if len(names) == 1 else FOREGROUND_NAME]


def _format_union(label_map: MaskLabelMap) -> str:
    background, foreground = _get_binary_names(label_map)
    return f"0={background},*={foreground}"


def list_default_readings(statistics: MaskStatistics, label_map: MaskLabelMap) -> list[str]:
    """Returns the `--mask_values` that fit any masks: a class for each value, and one for all but 0."""
    if len(statistics.values) > _MAX_SPARSE_INDEX:
        return [_format_union(label_map)]
    name_by_value = _format_value_names(statistics.values)
    readings = [format_mask_values(name_by_value), _format_union(label_map)]
    if IGNORE_INDEX in name_by_value and len(name_by_value) > 2:
        readings.insert(0, format_mask_values(name_by_value | {IGNORE_INDEX: IGNORE_NAME}))
    return readings


def _check_instance_ids(statistics: MaskStatistics, values: list[int], label_map: MaskLabelMap) -> None:
    if len(values) > IGNORE_INDEX + 1 or mask_artifacts.has_instance_ids(statistics, values):
        raise _build_ambiguity_error(
            f"The {len(values):,} values of masks such as {statistics.find_file(values[-1])} seem to be "
            "instance ids, which number the objects of an image, and not classes.",
            _format_union(label_map),
        )


def _check_outlier_values(statistics: MaskStatistics, values: list[int], label_map: MaskLabelMap) -> None:
    if not (outlier_values := mask_artifacts.find_outlier_values(statistics, values)):
        return
    name_by_value = _format_value_names(value for value in values if value not in outlier_values)
    if len(name_by_value) == 2 and 0 in name_by_value:
        name_by_value = dict(zip(name_by_value, _get_binary_names(label_map), strict=True))
    elif len(name_by_value) == len(label_map.names):
        name_by_value = dict(zip(name_by_value, label_map.names.values(), strict=True))
    elif IGNORE_INDEX in name_by_value and max(name_by_value.keys() - {IGNORE_INDEX}) <= _MAX_SPARSE_INDEX:
        name_by_value = name_by_value | label_map.names | {IGNORE_INDEX: IGNORE_NAME}
    raise _build_ambiguity_error(
        f"The mask values {_describe_values(statistics, outlier_values)} are too rare to be classes.",
        f"{format_mask_values(name_by_value)},*={IGNORE_NAME}",
    )


def _check_ignore_index(statistics: MaskStatistics, label_map: MaskLabelMap) -> None:
    if files := mask_artifacts.list_white_only_files(statistics):
        other_values = [value for value in statistics.values if value not in (0, IGNORE_INDEX)]
        raise _build_ambiguity_error(
            f"In {len(files)} masks, such as {files[0]}, the only foreground is {IGNORE_INDEX}, which is not scored "
            f"among class indices. Others have the values {_describe_values(statistics, other_values)}.",
            _format_union(label_map),
        )


def _assign_index_names(statistics: MaskStatistics, label_map: MaskLabelMap) -> dict[int, str]:
    """Returns the name of each class index. Those of a label map's lines may start at 1."""
    indices = [value for value in statistics.values if value != IGNORE_INDEX]
    names, has_layers = list(label_map.names.values()), max(statistics.file_by_layer_count) > 1
    if not has_layers and max(indices) > len(names):
        _check_instance_ids(statistics, statistics.values, label_map)
        _check_outlier_values(statistics, statistics.values, label_map)
    _check_ignore_index(statistics, label_map)
    if not names:
        name_by_value = _format_value_names(indices if len(indices) > 1 else [0, *indices])
        return name_by_value | ({0: BACKGROUND_NAME} if has_layers and 0 in indices else {})
    if len(names) == 1 or (has_layers and 0 in indices and len(names) in statistics.file_by_layer_count):
        names = [BACKGROUND_NAME, *names]
    first_index = int(min(indices) > 0 and max(indices) == len(names) and not label_map.has_indices)
    if max(indices) - first_index >= len(names):
        shifted_names = dict(enumerate([BACKGROUND_NAME, *names])) | {IGNORE_INDEX: IGNORE_NAME}
        raise AmbiguousMaskError(
            f"The masks have class indices up to {max(indices)}, but {label_map.file} has {len(label_map.names)} "
            "names. It needs a line for each index from 0, including the background.",
            [] if BACKGROUND_NAME in names else [format_mask_values(shifted_names)],
        )
    return dict(enumerate(names, first_index))


def _assign_level_names(
    statistics: MaskStatistics, values: list[int], label_map: MaskLabelMap
) -> dict[int, str]:
    """Returns the name of each class's gray level or color, or {} if `label_map` does not determine them."""
    names = list(label_map.names.values())
    if label_map.colors:
        name_by_value = dict(zip(label_map.colors, names, strict=True))
        if TRANSPARENT_VALUE in values:
            name_by_value = {TRANSPARENT_VALUE: BACKGROUND_NAME} | name_by_value
        if unnamed_colors := [value for value in values if value not in name_by_value]:
            raise AmbiguousMaskError(
                f"{label_map.file} does not name the mask colors "
                f"{format_truncated(map(format_mask_value, unnamed_colors))}. Add them.",
                [f"{format_mask_values(name_by_value)},*={IGNORE_NAME}"],
            )
        return name_by_value
    if len(values) == 2 and values[0] == 0 and len(names) <= 2:
        return dict(zip(values, _get_binary_names(label_map), strict=True))
    _check_outlier_values(statistics, values, label_map)
    if len(names) == len(values) and max(values) < PACKED_COLOR_OFFSET:
        return dict(zip(values, names, strict=True))
    _check_instance_ids(statistics, values, label_map)
    return {}


def _build_level_encoding(
    statistics: MaskStatistics, values: list[int], label_map: MaskLabelMap
) -> MaskEncoding:
    """Returns the encoding whose classes are the gray levels or colors `values`. Others map to the nearest."""
    notes = []
    if not (
        name_by_value := _assign_level_names(
            statistics, [0, 255] if values in ([0], [255]) else values, label_map
        )
    ):
        name_by_value = _format_value_names(values)
        if label_map.names:
            notes.append(
                f"{label_map.file} does not say which of the masks' {len(values)} values each name has, so it is "
                "not used. Follow each name with its red, green and blue values, or pass --mask_values."
            )
    if other_count := len(statistics.pixel_counts.keys() - name_by_value.keys()):
        notes.append(
            f"{other_count:,} mask values are antialiasing or JPEG noise, and get the nearest class."
        )
    return _build_encoding(statistics, _add_nearest_names(name_by_value, statistics.values), notes)


def _infer_lossy_foreground(statistics: MaskStatistics) -> int:
    """Returns the foreground value of JPEG masks, in which only black and one other color are separable."""
    values, counts = np.array(list(statistics.pixel_counts)), np.array(list(statistics.pixel_counts.values()))
    rgb = mask_io.unpack_colors(values)
    is_bright = rgb.max(1) >= 64
    foreground = int(values[is_bright][counts[is_bright].argmax()]) if is_bright.any() else 255
    is_near = np.abs(rgb - mask_io.unpack_colors(np.array(foreground))).max(1) < 48
    if not is_bright.any() or counts[is_near].sum() < 0.8 * counts[is_bright].sum():
        raise InputError(
            f"Masks such as {statistics.lossy_file} are JPEG files, in which only black and one bright color "
            "are separable, and these have other values. Export the masks again as PNG."
        )
    return foreground


def _find_class_levels(statistics: MaskStatistics, label_map: MaskLabelMap) -> list[int]:
    """Returns the gray levels or colors that are not due to antialiasing."""
    blended_values, thin_values = mask_artifacts.find_antialiased_values(statistics)
    values = [value for value in statistics.values if value not in blended_values]
    if blended_values and thin_values and not label_map.colors:
        readings = [f"{format_mask_values(_format_value_names(values))},*={IGNORE_NAME}"]
        if values[-1] == 255:
            readings.append("0-127={},128-255={}".format(*_get_binary_names(label_map)))
        raise _build_ambiguity_error(
            f"The masks are antialiased, and the values {_describe_values(statistics, sorted(thin_values))} "
            "may be thin classes or more antialiasing.",
            *readings,
        )
    if blended_values and label_map.colors:
        return [value for value in values if value not in thin_values]
    return values


def _check_layer_counts(statistics: MaskStatistics, label_map: MaskLabelMap) -> None:
    if len(statistics.file_by_layer_count) > 1:
        counts = (f"{count} in {file}" for count, file in statistics.file_by_layer_count.items())
        raise _build_ambiguity_error(
            f"The masks' pages or bands are not classes, since their number varies: {format_truncated(counts, 2)}.",
            _format_union(label_map),
        )


def _assign_stated_names(statistics: MaskStatistics, label_map: MaskLabelMap) -> dict[int, str]:
    """Returns the names of a label map that states the values, to which 0 and 255 are added if they occur."""
    defaults = {0: BACKGROUND_NAME, IGNORE_INDEX: IGNORE_NAME}
    name_by_value = {value: name for value, name in defaults.items() if value in statistics.pixel_counts}
    name_by_value |= label_map.names
    if unnamed_values := [value for value in statistics.values if value not in name_by_value]:
        raise AmbiguousMaskError(
            f"{label_map.file} does not name the mask values {_describe_values(statistics, unnamed_values)}. "
            "Add them.",
            [f"{format_mask_values(name_by_value)},*={IGNORE_NAME}"],
        )
    if IGNORE_INDEX not in label_map.names:
        _check_ignore_index(statistics, label_map)
    return dict(sorted(name_by_value.items()))


def infer_mask_encoding(statistics: MaskStatistics, label_map: MaskLabelMap) -> MaskEncoding:
    """Returns the encoding that `label_map` and the masks imply.

    Raises:
        AmbiguousMaskError: If the values may have another meaning than one class each.
    """
    values = statistics.values
    _check_layer_counts(statistics, label_map)
    if statistics.lossy_file:
        return _build_level_encoding(statistics, [0, _infer_lossy_foreground(statistics)], label_map)
    indices = [value for value in values if value != IGNORE_INDEX]
    is_numbered_from_zero = list(label_map.names) == list(range(len(label_map.names)))
    if not is_numbered_from_zero and not label_map.names.keys().isdisjoint(set(values) - {0}):
        return _build_encoding(statistics, _assign_stated_names(statistics, label_map))
    solid_count = len(indices) - len(mask_artifacts.find_edge_values(statistics))
    max_index = max(_MAX_SPARSE_INDEX, len(label_map.names), 2 * solid_count, *statistics.palette)
    if values[0] == TRANSPARENT_VALUE or not 0 < max(indices, default=0) <= min(max_index, IGNORE_INDEX):
        return _build_level_encoding(statistics, _find_class_levels(statistics, label_map), label_map)
    return _build_encoding(
        statistics, _assign_index_names(statistics, label_map) | {IGNORE_INDEX: IGNORE_NAME}
    )
