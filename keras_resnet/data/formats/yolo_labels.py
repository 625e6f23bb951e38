"""The lines of a YOLO label file: a class index, then a normalized box, pose or polygon."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_resnet.data.formats import annotation_io, box_labels
from keras_resnet.data.formats.box_labels import GroundTruthBox
from keras_resnet.data.formats.yolo_config import YoloConfig
from keras_resnet.utils.errors import InputError

# Annotation tools let a box extend slightly past the image. Larger coordinates are not normalized.
_MAX_NORMALIZED_COORDINATE = 2
_SAMPLE_FILE_COUNT = 100
# How far a pose's box may extend past the image, and a keypoint past the box, as a fraction of the image size.
_POSE_TOLERANCE = 0.03


class LineFormat(NamedTuple):
    """The number of keypoint values after each box (0 if longer lines are polygons), and messages to log."""

    keypoint_value_count: int
    notes: list[str]


def _iter_rows(file: str) -> Iterator[tuple[str, list[float]]]:
    """Yields the location and the numbers of each line."""
    for line_number, line in enumerate(annotation_io.read_text(file, "label").splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            location = f"{file}, line {line_number}"
            yield location, annotation_io.parse_coordinates(line.split(), location)


def _is_convex(points: np.ndarray) -> bool:
    """Returns whether `points`, of shape (N, vertex count, 2), are convex and have more than three vertices."""
    edges = np.roll(points, -1, axis=1) - points
    next_edges = np.roll(edges, -1, axis=1)
    turns = edges[..., 0] * next_edges[..., 1] - edges[..., 1] * next_edges[..., 0]
    return points.shape[1] > 3 and bool(np.all((turns >= 0).all(axis=1) | (turns <= 0).all(axis=1)))


def _has_pose_geometry(points: np.ndarray) -> bool:
    """Returns whether nearly all rows of `points` are the center and size of a box, then keypoints inside it."""
    centers, half_sizes, keypoints = points[:, :1], points[:, 1:2] / 2, points[:, 2:]
    is_in_image = np.abs(centers - 0.5) + half_sizes <= 0.5 + _POSE_TOLERANCE
    is_in_box = (np.abs(keypoints - centers) <= half_sizes + _POSE_TOLERANCE) | (keypoints <= 0)
    return bool(np.mean(is_in_image.all(axis=(1, 2)) & (is_in_box.mean(axis=(1, 2)) >= 0.8)) >= 0.9)


def _count_keypoint_values(rows: dict[str, list[float]]) -> int:
    """Returns the number of keypoint values in `rows`, by location, if visibility flags identify them as poses."""
    if len(set(map(len, rows.values()))) != 1:
        return 0
    values = np.array(list(rows.values()))
    value_count = values.shape[1] - 4
    if value_count % 3 == 0 and np.isin(values[:, 6::3], (0, 1, 2)).all():
        return value_count
    if value_count % 2 == 0:
        points = values.clip(-1, 2).reshape(len(values), -1, 2)
        if _has_pose_geometry(points) and not _is_convex(points):
            raise InputError(
                f"{next(iter(rows))} may be a box with keypoints, or a polygon. State which in data.yaml, with "
                f"`kpt_shape: [{value_count // 2}, 2]` or with `task: segment`."
            )
    return 0


def infer_line_format(files: Sequence[str], config: YoloConfig) -> LineFormat:
    """Returns the format that `config` states, or else that of a sample of the label `files`.

    Raises:
        InputError: If the lines could be either poses or polygons.
    """
    sample = files[:: len(files) // _SAMPLE_FILE_COUNT + 1]
    rows = {location: row[1:] for file in sample for location, row in _iter_rows(file)}
    value_count, notes = config.keypoint_value_count, []
    if not (value_count or config.has_polygons):
        value_count = _count_keypoint_values(
            {location: row for location, row in rows.items() if len(row) > 5}
        )
    if value_count:
        notes.append("The labels are poses. Their boxes are used, and their keypoints are not.")
    if location := next((location for location, row in rows.items() if len(row) == 5 + value_count), None):
        notes.append(
            f"The last value of lines such as {location} is read as a confidence score, and not used."
        )
    return LineFormat(value_count, notes)


def _get_coordinates(values: list[float], location: str, keypoint_value_count: int) -> list[float]:
    """Returns the box or polygon in `values`, without keypoints and without a confidence score."""
    expected_count = 4 + keypoint_value_count
    if len(values) == expected_count + 1 and not 0 < values[-1] <= 1:
        raise InputError(
            f"{location} has {values[-1]:g} after its box, which is not a confidence score. If it is an angle, "
            "write the four corners instead, as in Ultralytics' OBB format. Otherwise remove it."
        )
    if len(values) in (4, expected_count, expected_count + 1):
        return values[:4]
    if keypoint_value_count:
        raise InputError(
            f"{location} has {len(values)} values after its class, but a pose has {expected_count}."
        )
    return values


def _parse_row(
    row: list[float], location: str, config: YoloConfig, keypoint_value_count: int
) -> GroundTruthBox:
    """Parses a class index followed by a normalized (center x, center y, width, height) box or polygon."""
    index, values = row[0], _get_coordinates(row[1:], location, keypoint_value_count)
    if len(values) < 4 or len(values) % 2 or not index.is_integer() or not 0 <= index < 10**9:
        raise InputError(f"{location} needs a class index, then x, y, width and height, or polygon points.")
    if max(map(abs, values)) > _MAX_NORMALIZED_COORDINATE:
        raise InputError(f"{location} is not in fractions of the image size. Divide by the width and height.")
    name = config.get_class_name(int(index), location)
    if len(values) > 4:
        return GroundTruthBox(name, box_labels.compute_bounding_box(values), location, segmentation=[values])
    return GroundTruthBox(name, box_labels.convert_center_box(*values), location)


def read_objects(file: str, config: YoloConfig, line_format: LineFormat) -> list[GroundTruthBox]:
    """Returns the objects in a label file."""
    value_count = line_format.keypoint_value_count
    return [_parse_row(row, location, config, value_count) for location, row in _iter_rows(file)]
