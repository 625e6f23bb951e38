"""Average precision (AP), as COCO and Pascal VOC define it. Boxes are xyxy pixel coordinates."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keras_resnet.data.detection_dataset import AnnotatedImage


class Detections(NamedTuple):
    """One image's detections, by descending score."""

    boxes: np.ndarray  # (count, 4)
    scores: np.ndarray  # (count,)
    indices: np.ndarray  # (count,) class indices

    def iter_rows(self) -> Iterator[tuple[list[float], float, int]]:
        """Returns an iterator over each detection's box, score and class index, as Python values."""
        return zip(self.boxes.tolist(), self.scores.tolist(), self.indices.tolist(), strict=True)


def to_xywh(box: Sequence[float]) -> list[float]:
    """Converts an xyxy box to COCO's [x, y, width, height]."""
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _build_coco_index(annotations: list[dict[str, Any]], image_count: int, class_count: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(image_count)],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": [
            {"id": annotation_id, **entry, "area": entry.get("area") or entry["bbox"][2] * entry["bbox"][3]}
            for annotation_id, entry in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco


def compute_coco_precision(
    samples: Sequence[AnnotatedImage], detections: Sequence[Detections], class_names: Sequence[str]
) -> np.ndarray:
    """Returns pycocotools' precision, of shape (IoU thresholds, recall levels, classes).

    `detections` has one entry for each sample. A class without ground-truth objects has the precision -1.
    """
    class_indices = {name: index for index, name in enumerate(class_names)}
    ground_truth = [
        # pycocotools ignores an object whose area is out of range, which implements VOC's "difficult" flag.
        {"image_id": image_id, "category_id": class_indices[annotation.name], "bbox": to_xywh(annotation.box)}
        | {"iscrowd": int(annotation.crowd), "area": -1 if annotation.difficult else annotation.area}
        for image_id, sample in enumerate(samples)
        for annotation in sample.objects
    ]
    predictions = [
        {"image_id": image_id, "category_id": class_index, "bbox": to_xywh(box), "score": score}
        for image_id, image_detections in enumerate(detections)
        for box, score, class_index in image_detections.iter_rows()
    ]
    counts = len(samples), len(class_names)
    with contextlib.redirect_stdout(io.StringIO()):
        coco_true, coco_predicted = (_build_coco_index(rows, *counts) for rows in (ground_truth, predictions))
        evaluator = COCOeval(coco_true, coco_predicted, "bbox")
        evaluator.params.areaRng, evaluator.params.areaRngLbl = evaluator.params.areaRng[:1], ["all"]
        evaluator.params.maxDets = [max(100, *(len(sample.objects) for sample in samples))]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0]


def compute_coco_iou(box: np.ndarray, boxes: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Returns the IoU of `box` with each row of `boxes`. As in COCO, a crowd's union is the area of `box`."""
    intersection_sizes = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    intersection = np.prod(np.maximum(0, intersection_sizes), 1)
    outside_area = np.where(is_crowd, 0, np.prod(boxes[:, 2:] - boxes[:, :2], 1) - intersection)
    return intersection / np.maximum(np.prod(box[2:] - box[:2]) + outside_area, 1e-9)


def compute_precision_envelope(precision: np.ndarray) -> np.ndarray:
    """Returns the interpolated precision: at each recall, the maximum at that recall or a higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def compute_voc_ap(
    samples: Sequence[AnnotatedImage], detections: Sequence[Detections], class_name: str, class_index: int
) -> tuple[float, float]:
    """Returns one class's VOC07 11-point AP and its all-point AP. `detections` has one entry for each sample."""
    outcomes = []  # each detection's score, and whether it is a true positive
    object_count = 0
    for sample, (boxes, scores, indices) in zip(samples, detections, strict=True):
        annotations = [annotation for annotation in sample.objects if annotation.name == class_name]
        object_count += sum(annotation.is_scored for annotation in annotations)
        true_boxes = np.array([annotation.box for annotation in annotations]).reshape(-1, 4)
        matched = set()
        for row in sorted(np.flatnonzero(indices == class_index), key=lambda row: -scores[row]):
            ious = compute_coco_iou(boxes[row], true_boxes)
            match = int(ious.argmax()) if annotations and ious.max() > 0.5 else None
            if match is None or annotations[match].is_scored:
                outcomes.append((float(scores[row]), match is not None and match not in matched))
                matched.add(match)
    outcomes.sort(key=lambda outcome: -outcome[0])
    true_positives = np.cumsum([is_correct for _, is_correct in outcomes])
    recall = true_positives / max(object_count, 1)
    envelope = compute_precision_envelope(true_positives / np.arange(1, len(outcomes) + 1))
    voc07_ap = np.mean([envelope[recall >= level / 10].max(initial=0) for level in range(11)])
    return float(voc07_ap), float(np.sum(np.diff(recall, prepend=0) * envelope))
