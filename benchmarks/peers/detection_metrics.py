"""Scores the peers' detections with the package's COCO metrics."""

from collections.abc import Sequence

from keras_resnet.tasks.detection.average_precision import Detections, compute_coco_precision


def compute_average_precision(
    samples: Sequence, detections: Sequence[tuple], class_names: Sequence[str]
) -> dict[str, float]:
    """Returns AP50 and AP. `detections` has each sample's xyxy boxes, scores and class indices."""
    precision = compute_coco_precision(samples, [Detections(*arrays) for arrays in detections], class_names)
    precision = precision[..., precision[0, 0] >= 0]  # without the classes that have no object
    return {"ap50": precision[0].mean(), "ap": precision.mean()}
