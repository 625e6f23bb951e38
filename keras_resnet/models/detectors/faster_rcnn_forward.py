"""Faster R-CNN's two stages as TensorFlow ops: the region proposal network (RPN) and the box head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_resnet.config.recipe import Detector
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.models.detectors import box_ops
from keras_resnet.models.detectors.base import DetectorForward
from keras_resnet.models.detectors.roi_align import apply_multiscale_roi_align
from keras_resnet.utils.types import Tensor

BOX_CODER_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
MIN_DETECTION_SCORE = 0.05
SIZE_DIVISOR = 32
_RPN_NMS_THRESHOLD = 0.7
_DETECTION_DTYPES = {"boxes": tf.float32, "scores": tf.float32, "indices": tf.int32, "count": tf.int32}


@dataclass(frozen=True)
class RpnOutputs:
    """The trunk's outputs for a batch. Each attribute has one entry per level.

    Attributes:
        feature_maps: The maps that regions are pooled from. FPN has one more level of anchors than of these.
        anchors: Boxes of shape (anchors, 4).
        logits: Objectness logits of shape (batch, anchors).
        offsets: Box offsets of shape (batch, anchors, 4).
    """

    feature_maps: list[Tensor]
    anchors: list[Tensor]
    logits: list[Tensor]
    offsets: list[Tensor]


@dataclass(frozen=True)
class RcnnForward(DetectorForward):
    """The forward pass of a `FasterRCNN`. The executors in `head` are applied in sequence to the pooled regions."""

    head: Sequence[GraphExecutor]
    strides: Sequence[int]
    anchor_sizes: Sequence[tuple[int, ...]]
    settings: Detector

    def run_rpn(self, images: Tensor) -> RpnOutputs:
        """Runs the trunk on `images` (batch, height, width, 3), padded to a multiple of `SIZE_DIVISOR`."""
        padding = -tf.shape(images)[1:3] % SIZE_DIVISOR
        outputs = self.trunk(tf.pad(images, [[0, 0], [0, padding[0]], [0, padding[1]], [0, 0]]))
        feature_maps, predictions = outputs[: len(self.strides)], outputs[len(self.strides) :]
        strides, ratios = [*self.strides, 2 * self.strides[-1]], self.settings.anchor_ratios
        anchors = [
            box_ops.generate_anchors(tf.shape(level)[1], tf.shape(level)[2], stride, sizes, ratios)
            for level, stride, sizes in zip(predictions, strides, self.anchor_sizes, strict=False)
        ]
        levels = [tf.reshape(tf.cast(x, tf.float32), [tf.shape(images)[0], -1, 5]) for x in predictions]
        return RpnOutputs(feature_maps, anchors, [x[..., 0] for x in levels], [x[..., 1:] for x in levels])

    def propose_regions(self, rpn: RpnOutputs, index: Tensor, image_size: Tensor, max_count: int) -> Tensor:
        """Returns at most `max_count` boxes for the image at `index`, clipped to `image_size` (height, width)."""
        pre_nms_count = max_count * (6 if len(rpn.anchors) == 1 else 1)
        level_boxes, level_scores, level_ids = [], [], []
        for level, anchors in enumerate(rpn.anchors):
            top_count = tf.minimum(pre_nms_count, tf.shape(anchors)[0])
            top = tf.math.top_k(rpn.logits[level][index], top_count, sorted=False)
            offsets = tf.gather(rpn.offsets[level][index], top.indices)
            level_boxes.append(box_ops.decode_boxes(offsets, tf.gather(anchors, top.indices)))
            level_scores.append(top.values)
            level_ids.append(tf.fill(tf.shape(top.values), level))
        boxes = box_ops.clip_boxes(tf.concat(level_boxes, 0), image_size)
        is_valid = tf.reduce_min(boxes[:, 2:] - boxes[:, :2], 1) >= 1
        boxes = boxes[is_valid]
        scores, levels = tf.concat(level_scores, 0)[is_valid], tf.concat(level_ids, 0)[is_valid]
        return tf.gather(boxes, box_ops.apply_nms(boxes, scores, levels, _RPN_NMS_THRESHOLD, max_count))

    def classify_regions(
        self, rpn: RpnOutputs, regions: Tensor, training: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Returns the logits (batch, N, 1 + classes) and offsets (batch, N, classes, 4) of `regions` (batch, N, 4)."""
        pool_size = self.settings.pool_size
        outputs = [apply_multiscale_roi_align(rpn.feature_maps, self.strides, regions, pool_size, training)]
        for executor in self.head:
            outputs = executor(outputs[0])
        logits, offsets = outputs
        region_count, class_count = regions.shape[1], logits.shape[-1] - 1
        if self.settings.shared_offsets:
            offsets = tf.tile(offsets, [1, class_count])
        logits = tf.reshape(logits, [-1, region_count, 1 + class_count])
        return logits, tf.reshape(offsets, [-1, region_count, class_count, 4])

    def detect_objects(self, images: Tensor) -> dict[str, Tensor]:
        rpn = self.run_rpn(images)
        size, count = tf.shape(images)[1:3], self.settings.proposals
        regions = tf.map_fn(
            lambda index: box_ops.pad_to_length(self.propose_regions(rpn, index, size, count), count),
            tf.range(tf.shape(images)[0]),
            fn_output_signature=tf.TensorSpec([count, 4]),
        )
        regions = tf.ensure_shape(regions, [images.shape[0], count, 4])
        logits, offsets = self.classify_regions(rpn, regions, training=False)
        return tf.map_fn(
            lambda outputs: self._postprocess_detections(outputs[0], outputs[1], outputs[2], size),
            (regions, logits, offsets),
            fn_output_signature=_DETECTION_DTYPES,
        )

    def compute_raw_scores(self, image: Tensor) -> dict[str, Tensor]:
        """Returns the outputs of both stages, with fixed pseudorandom regions instead of proposals."""
        samples = np.random.default_rng(0).uniform(0, 0.5, (self.settings.proposals, 4))
        relative_boxes = np.hstack([samples[:, :2], samples[:, :2] + samples[:, 2:]]).astype(np.float32)
        rpn = self.run_rpn(image[None])
        regions = relative_boxes * box_ops.to_box_scale(tf.shape(image)[:2])
        logits, offsets = self.classify_regions(rpn, regions[None], training=False)
        # The number of anchors depends on the image, so each level is reduced to its root mean square.
        level_rms = [tf.sqrt(tf.reduce_mean(tf.square(level))) for level in (*rpn.logits, *rpn.offsets)]
        return {"logits": logits[0], "offsets": offsets[0], "anchors": tf.stack(level_rms)}

    def _postprocess_detections(
        self, regions: Tensor, logits: Tensor, offsets: Tensor, image_size: Tensor
    ) -> dict[str, Tensor]:
        """Returns the padded detections of one image, after the score threshold and per-class NMS."""
        scores = tf.nn.softmax(logits)[:, 1:]
        # Each row is a (region index, class index). Padding regions have no area.
        pairs = tf.where((scores > MIN_DETECTION_SCORE) & (box_ops.compute_box_area(regions)[:, None] > 0))
        regions, classes = tf.gather(regions, pairs[:, 0]), pairs[:, 1]
        boxes = box_ops.decode_boxes(tf.gather_nd(offsets, pairs), regions, BOX_CODER_WEIGHTS)
        boxes, scores = box_ops.clip_boxes(boxes, image_size), tf.gather_nd(scores, pairs)
        max_count = self.settings.max_detections
        keep = box_ops.apply_nms(boxes, scores, classes, self.settings.nms_threshold, max_count)
        use_voting = self.settings.voting
        boxes = box_ops.vote_boxes(boxes, scores, classes, keep) if use_voting else tf.gather(boxes, keep)
        return {
            "boxes": box_ops.pad_to_length(boxes, max_count),
            "scores": box_ops.pad_to_length(tf.gather(scores, keep), max_count),
            "indices": box_ops.pad_to_length(tf.cast(tf.gather(classes, keep), tf.int32), max_count, -1),
            "count": tf.size(keep),
        }
