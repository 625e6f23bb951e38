"""Faster R-CNN's target assignment and its four losses, which are trained jointly.

Boxes are xyxy pixel coordinates. A label is the class index plus 1, its negation for a crowd, or 0 for padding.
"""

from dataclasses import replace

import tensorflow as tf

from keras_resnet.data.pipeline import Batch
from keras_resnet.data.rng import StatelessRng
from keras_resnet.models.detectors import box_ops
from keras_resnet.models.detectors.faster_rcnn_forward import BOX_CODER_WEIGHTS, RcnnForward, RpnOutputs
from keras_resnet.utils.types import Tensor

# Sampled anchors or proposals: their "indices" and "boxes", the "labels" and "offsets" that they should
# predict, and "weights" that are 0 for padding.
Targets = dict[str, Tensor]

_RPN_ANCHORS_PER_IMAGE = 256


def sample_balanced_matches(
    matches: Tensor, count: int, positive_fraction: float, rng: StatelessRng
) -> tuple[Tensor, Tensor]:
    """Returns `count` random indices into `matches`, positives first, and a mask that is False for padding."""
    matches = tf.pad(matches, [[0, count]], constant_values=box_ops.IGNORED_MATCH)
    noise = rng.sample_uniform(tf.size(matches))
    positive_priority = tf.where(matches >= 0, noise + 1, -1.0)
    negative_priority = tf.where(matches == box_ops.BACKGROUND_MATCH, noise, -1.0)
    max_positives = max(1, int(count * positive_fraction))
    cutoff = tf.maximum(tf.math.top_k(positive_priority, max_positives).values[-1], 0)
    top = tf.math.top_k(tf.where(positive_priority >= cutoff, positive_priority, negative_priority), count)
    return tf.where(top.values >= 0, top.indices, 0), top.values >= 0


def _is_inside_crowd(crowd_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Returns a (..., crowds, boxes) mask of whether more than half of a box lies inside a crowd."""
    intersection = box_ops.compute_box_intersection(crowd_boxes, boxes)
    return intersection > 0.5 * box_ops.compute_box_area(boxes)[..., None, :]


def mask_crowd_logits(logits: Tensor, regions: Targets, batch: Batch) -> Tensor:
    """Suppresses a crowd's class in the (batch, regions, classes + 1) `logits` of unmatched regions inside it.

    Such a region may belong to the crowd's class, but it is still a negative for all other classes.
    """
    is_inside = _is_inside_crowd(batch["boxes"], regions["boxes"]) & (regions["labels"] == 0)[:, None]
    crowd_classes = tf.one_hot(tf.where(batch["labels"] < 0, -batch["labels"], -1), logits.shape[-1])
    is_masked = tf.matmul(tf.cast(is_inside, tf.float32), crowd_classes, transpose_a=True) > 0
    return tf.where(is_masked, -1e4, logits)


def _assign_targets(
    candidates: Tensor, boxes: Tensor, labels: Tensor, count: int, is_anchor: bool, rng: StatelessRng
) -> Targets:
    """Matches one image's anchors or proposals to its ground-truth `boxes`, and samples `count` of them."""
    object_boxes, crowd_boxes, object_labels = boxes[labels > 0], boxes[labels < 0], labels[labels > 0]
    ious = box_ops.compute_box_iou(object_boxes, candidates)
    if is_anchor:
        matches = box_ops.match_boxes(ious, 0.3, 0.7, allow_low_quality_matches=True)
        is_in_crowd = tf.reduce_any(_is_inside_crowd(crowd_boxes, candidates), 0)
        matches = tf.where(is_in_crowd & (matches < 0), box_ops.IGNORED_MATCH, matches)
    else:
        matches = box_ops.match_boxes(ious, 0.5, 0.5)
    indices, is_valid = sample_balanced_matches(matches, count, 0.5 if is_anchor else 0.25, rng)
    sampled = tf.gather(candidates, indices)
    rows = tf.where(is_valid, tf.gather(matches, indices), -1) + 1  # 0 is a padding row, for the background
    targets = tf.where(rows[:, None] > 0, tf.gather(tf.pad(object_boxes, [[1, 0], [0, 0]]), rows), sampled)
    return {
        "indices": indices,
        "boxes": sampled,
        "labels": tf.gather(tf.pad(object_labels, [[1, 0]]), rows),
        "offsets": box_ops.encode_boxes(targets, sampled, (1, 1, 1, 1) if is_anchor else BOX_CODER_WEIGHTS),
        "weights": tf.cast(is_valid, tf.float32),
    }


def _build_rcnn_targets(forward: RcnnForward, rpn: RpnOutputs, batch: Batch) -> tuple[Targets, Targets]:
    """Returns the batched targets of the RPN and of the box head."""
    anchors = tf.concat(rpn.anchors, 0)
    logits, offsets = tf.nest.map_structure(tf.stop_gradient, (rpn.logits, rpn.offsets))
    detached_rpn = replace(rpn, logits=logits, offsets=offsets)

    def build_image_targets(index: Tensor) -> tuple[Targets, Targets]:
        boxes, labels, size = batch["boxes"][index], batch["labels"][index], batch["size"][index]
        rng = StatelessRng(batch["seed"][index], stream=1)
        proposals = forward.propose_regions(detached_rpn, index, size, 2 * forward.settings.proposals)
        # The full image is one more proposal, so that there is always a region to sample.
        image_box = box_ops.to_box_scale(size)[None] * [0.0, 0.0, 1.0, 1.0]
        candidates = tf.concat([image_box, boxes[labels > 0], proposals], 0)
        return (
            _assign_targets(anchors, boxes, labels, _RPN_ANCHORS_PER_IMAGE, True, rng),
            _assign_targets(candidates, boxes, labels, forward.settings.regions, False, rng),
        )

    dtypes = dict.fromkeys(("indices", "labels"), tf.int32)
    dtypes |= dict.fromkeys(("boxes", "offsets", "weights"), tf.float32)
    image_indices = tf.range(tf.shape(batch["image"])[0])
    targets = tf.map_fn(build_image_targets, image_indices, fn_output_signature=(dtypes, dtypes))
    return tf.nest.map_structure(tf.stop_gradient, targets)


def _reduce_losses(losses: Tensor, targets: Targets) -> Tensor:
    """Averages over each image's samples and then over the images, so that replicas combine exactly."""
    weights = targets["weights"]
    return tf.reduce_mean(tf.reduce_sum(losses * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1))


def _compute_box_loss(offsets: Tensor, targets: Targets) -> Tensor:
    """Returns the mean smooth L1 loss with beta = 1/9, to which only positive samples contribute."""
    error = tf.abs(offsets - targets["offsets"])
    losses = tf.reduce_sum(tf.where(error < 1 / 9, 4.5 * error**2, error - 1 / 18), -1)
    return _reduce_losses(tf.where(targets["labels"] > 0, losses, 0.0), targets)


def compute_rcnn_losses(forward: RcnnForward, batch: Batch) -> dict[str, Tensor]:
    """Returns the four scalar losses, and their sum as "loss".

    Args:
        forward: The detector's forward pass.
        batch: The padded "image" (batch, height, width, channels), its unpadded "size" (batch, 2), "boxes"
            (batch, objects, 4), "labels" (batch, objects), and the "seed" (batch, 2) for sampling.
    """
    rpn = forward.run_rpn(batch["image"])
    anchors, regions = _build_rcnn_targets(forward, rpn, batch)
    rpn_logits = tf.gather(tf.concat(rpn.logits, 1), anchors["indices"], batch_dims=1)
    rpn_offsets = tf.gather(tf.concat(rpn.offsets, 1), anchors["indices"], batch_dims=1)
    is_object = tf.cast(anchors["labels"] > 0, tf.float32)
    objectness_losses = tf.nn.sigmoid_cross_entropy_with_logits(is_object, rpn_logits)

    region_boxes = tf.ensure_shape(regions["boxes"], [None, forward.settings.regions, 4])
    logits, class_offsets = forward.classify_regions(rpn, region_boxes)
    offsets = tf.gather(class_offsets, tf.maximum(regions["labels"] - 1, 0), batch_dims=2)
    logits = mask_crowd_logits(logits, regions, batch)
    class_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(regions["labels"], logits)
    losses = {
        "loss_objectness": _reduce_losses(objectness_losses, anchors),
        "loss_proposals": _compute_box_loss(rpn_offsets, anchors),
        "loss_classes": _reduce_losses(class_losses, regions),
        "loss_boxes": forward.settings.box_weight * _compute_box_loss(offsets, regions),
    }
    return {"loss": tf.add_n(list(losses.values())), **losses}
