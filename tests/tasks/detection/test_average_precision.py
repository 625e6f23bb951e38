"""VOC and COCO average precision on an example whose precision-recall curve is known."""

import numpy as np
import pytest

from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.tasks.detection import average_precision

OBJECTS = [GroundTruthBox("a", (x, 0, x + 10, 10), difficult=x == 60) for x in (0, 20, 40, 60)]
SAMPLE = AnnotatedImage("x", OBJECTS, (10, 70))
# A true positive, a difficult object, a duplicate and a true positive. One of the three scored objects is missed.
DETECTIONS = average_precision.Detections(
    boxes=np.float32([[x, 0, x + 10, 10] for x in (0, 60, 0, 20)]),
    scores=np.float32([0.9, 0.8, 0.7, 0.6]),
    indices=np.zeros(4, int),
)


def test_voc_ap_matches_the_analytic_value():
    eleven_point_ap, all_point_ap = average_precision.compute_voc_ap([SAMPLE], [DETECTIONS], "a", 0)
    assert eleven_point_ap == pytest.approx((4 + 3 * 2 / 3) / 11)
    assert all_point_ap == pytest.approx(1 / 3 + 2 / 9)


def test_coco_ap50_matches_the_analytic_value():
    precision = average_precision.compute_coco_precision([SAMPLE], [DETECTIONS], ["a"])
    assert precision[0].mean() == pytest.approx((34 + 33 * 2 / 3) / 101)
