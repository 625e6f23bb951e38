"""Box operations. A box is a float32 (x0, y0, x1, y1) in continuous pixel coordinates."""

import itertools
import math

import tensorflow as tf

from keras_resnet.utils.types import Tensor

BACKGROUND_MATCH = -1
IGNORED_MATCH = -2
_VOTING_IOU_THRESHOLD = 0.7
_MAX_LOG_SCALE = math.log(1000 / 16)


def compute_box_area(boxes: Tensor) -> Tensor:
    """Returns the areas (...) of `boxes` (..., 4)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the pairwise intersection areas (..., N, M) of `boxes1` (..., N, 4) and `boxes2` (..., M, 4).

    Pass the larger set as `boxes2`, so that the long axis is the contiguous one.
    """
    corners1 = tf.unstack(boxes1[..., None, :], axis=-1)
    corners2 = tf.unstack(boxes2[..., None, :, :], axis=-1)
    width = tf.minimum(corners1[2], corners2[2]) - tf.maximum(corners1[0], corners2[0])
    height = tf.minimum(corners1[3], corners2[3]) - tf.maximum(corners1[1], corners2[1])
    return tf.nn.relu(width) * tf.nn.relu(height)


def compute_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the pairwise IoU (N, M) of `boxes1` (N, 4) and `boxes2` (M, 4)."""
    intersection = compute_box_intersection(boxes1, boxes2)
    union = compute_box_area(boxes1)[:, None] + compute_box_area(boxes2) - intersection
    return intersection / tf.maximum(union, 1e-9)


def _to_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode_boxes(boxes: Tensor, references: Tensor, weights: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
    """Returns the regression targets (dx, dy, dw, dh) from `references` to `boxes`, multiplied by `weights`."""
    center, size = _to_centers_and_sizes(boxes)
    ref_center, ref_size = _to_centers_and_sizes(references)
    return tf.concat([(center - ref_center) / ref_size, tf.math.log(size / ref_size)], -1) * weights


def decode_boxes(offsets: Tensor, references: Tensor, weights: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
    """Returns the boxes that `offsets` encode relative to `references`. It is the inverse of `encode_boxes`."""
    ref_center, ref_size = _to_centers_and_sizes(references)
    offsets = offsets / weights
    center = ref_center + offsets[..., :2] * ref_size
    half_size = ref_size * tf.exp(tf.minimum(offsets[..., 2:], _MAX_LOG_SCALE)) / 2
    return tf.concat([center - half_size, center + half_size], -1)


def to_box_scale(size: Tensor) -> Tensor:
    """Returns `size`, which is (height, width), as a float32 (width, height, width, height) to scale boxes by."""
    return tf.cast(tf.gather(size, [1, 0, 1, 0]), tf.float32)


def clip_boxes(boxes: Tensor, size: Tensor) -> Tensor:
    """Returns `boxes` clipped to an image of `size` (height, width)."""
    return tf.minimum(tf.nn.relu(boxes), to_box_scale(size))


def generate_anchors(
    height: Tensor, width: Tensor, stride: int, sizes: tuple[int, ...], ratios: tuple[float, ...]
) -> Tensor:
    """Returns the anchors (N, 4) of a feature map, ordered by row, column, aspect ratio and size."""
    half_sizes = [
        [max(1, round(size * ratio**power / 2)) for power in (-0.5, 0.5)]
        for ratio, size in itertools.product(ratios, sizes)
    ]
    cell_anchors = tf.constant([[-x, -y, x, y] for x, y in half_sizes], tf.float32)
    x, y = tf.meshgrid(tf.range(width) * stride, tf.range(height) * stride)
    return tf.reshape(tf.cast(tf.stack([x, y, x, y], -1), tf.float32)[:, :, None] + cell_anchors, [-1, 4])


def match_boxes(iou: Tensor, low: float, high: float, allow_low_quality_matches: bool = False) -> Tensor:
    """Returns the index of the ground-truth box that each candidate matches, as an int32 (candidates,).

    Args:
        iou: The IoU matrix of shape (ground-truth boxes, candidates).
        low: A candidate whose highest IoU is below this gets `BACKGROUND_MATCH`.
        high: The minimum IoU of a match. Between `low` and `high`, a candidate gets `IGNORED_MATCH`.
        allow_low_quality_matches: Whether the best candidates of each ground-truth box match at any positive IoU.
    """
    iou = tf.pad(iou, [[0, 1], [0, 0]])  # an image may have no object
    max_iou, best_rows = tf.reduce_max(iou, 0), tf.argmax(iou, 0, tf.int32)
    is_match = max_iou >= high
    if allow_low_quality_matches:
        row_max_iou = tf.maximum(tf.reduce_max(iou, 1, keepdims=True), 1e-9)
        is_match |= tf.reduce_any(iou == row_max_iou, 0)
    return tf.where(is_match, best_rows, tf.where(max_iou < low, BACKGROUND_MATCH, IGNORED_MATCH))


def apply_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, max_boxes: int) -> Tensor:
    """Returns the indices that non-maximum suppression within each of `groups` keeps, by descending score."""
    # Shifting each group along the x axis keeps boxes of different groups from overlapping.
    shifts = tf.cast(groups, tf.float32)[:, None] * (tf.reduce_max(boxes) + 1) * [1.0, 0.0, 1.0, 0.0]
    return tf.image.non_max_suppression(boxes + shifts, scores, max_boxes, threshold)


def vote_boxes(boxes: Tensor, scores: Tensor, groups: Tensor, indices: Tensor) -> Tensor:
    """Returns the boxes at `indices`, each as the score-weighted mean of the boxes of its group that overlap it.

    This is box voting (Gidaris and Komodakis, arXiv:1505.01749).
    """
    selected_boxes = tf.gather(boxes, indices)
    is_same_group = tf.gather(groups, indices)[:, None] == groups
    is_overlapping = compute_box_iou(selected_boxes, boxes) >= _VOTING_IOU_THRESHOLD
    weights = tf.where(is_overlapping & is_same_group, scores, 0.0)
    totals = tf.reduce_sum(weights, 1, keepdims=True)
    return tf.where(totals > 0, tf.reduce_sum(weights[..., None] * boxes, 1) / totals, selected_boxes)


def pad_to_length(values: Tensor, length: int, fill_value: float = 0) -> Tensor:
    """Returns `values` with its first axis padded to the static size `length`."""
    paddings = [[0, length - tf.shape(values)[0]]] + [[0, 0]] * (values.shape.rank - 1)
    return tf.ensure_shape(tf.pad(values, paddings, constant_values=fill_value), [length, *values.shape[1:]])
