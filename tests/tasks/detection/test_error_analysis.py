"""The error types of detections, the score threshold, and the confidence interval of AP50."""

import numpy as np
import pytest

from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.tasks.detection import average_precision, error_analysis

CLASS_NAMES = ["a", "b"]


def match_detections(objects, detection_rows):
    """Returns the outcomes of one image's (class name, box, score) rows."""
    class_names, boxes, scores = zip(*detection_rows, strict=True)
    class_indices = np.array([CLASS_NAMES.index(name) for name in class_names])
    detections = average_precision.Detections(np.float32(boxes), np.float32(scores), class_indices)
    return error_analysis.match_detections(AnnotatedImage("x", objects, (100, 100)), detections, CLASS_NAMES)


@pytest.fixture
def outcomes():
    """An image with one outcome of each type at a score threshold of 0.5."""
    boxes = [(x, 0, x + 10, 10) for x in (0, 20, 40, 60)]
    objects = [*map(GroundTruthBox, "aaab", boxes), GroundTruthBox("a", (0, 50, 100, 100), crowd=True)]
    detection_rows = [
        ("a", boxes[0], 0.9),  # true positive
        ("a", (1, 0, 11, 10), 0.8),  # duplicate
        ("b", boxes[1], 0.7),  # classification error
        ("a", (46, 0, 56, 10), 0.6),  # localization error
        ("a", (80, 0, 90, 10), 0.6),  # background
        ("a", (5, 60, 15, 70), 0.6),  # ignored, because it is inside the crowd
        ("b", boxes[3], 0.2),  # a true positive at lower thresholds
    ]
    return match_detections(objects, detection_rows)


def test_each_outcome_type_is_counted_once(outcomes):
    outcome_types = (
        error_analysis.TRUE_POSITIVE,
        error_analysis.IGNORED_DETECTION,
        *error_analysis.ERROR_TYPES,
    )
    assert outcomes.count_outcomes(0.5) == dict.fromkeys(outcome_types, 1)


def test_outcomes_depend_on_the_score_threshold(outcomes):
    assert outcomes.count_outcomes(0.1)[error_analysis.TRUE_POSITIVE] == 2
    assert outcomes.get_missed_indices(0.1) == []
    assert outcomes.get_missed_indices(0.85) == [1, 2, 3]


def make_separable_outcomes(seed):
    """Returns 80 images' outcomes, and the score that separates object detections from background detections."""
    rng = np.random.default_rng(seed)
    boundary_score, image_outcomes = rng.uniform(0.25, 0.75), []
    true_box = (0, 0, 10, 10)
    for class_name in rng.choice(CLASS_NAMES, 80):
        predicted_box = true_box if rng.random() < 0.8 else (8, 8, 18, 18)
        detection_rows = [
            (class_name, predicted_box, rng.uniform(boundary_score, 1)),
            (class_name, (50, 50, 60, 60), rng.uniform(0.05, boundary_score)),
        ]
        image_outcomes.append(match_detections([GroundTruthBox(class_name, true_box)], detection_rows))
    return image_outcomes, boundary_score


@pytest.mark.parametrize("seed", range(5))
def test_score_threshold_separates_true_from_false_positives(seed):
    image_outcomes, boundary_score = make_separable_outcomes(seed)
    assert error_analysis.select_score_threshold(image_outcomes) == pytest.approx(boundary_score, abs=0.06)


@pytest.mark.parametrize("seed", range(5))
def test_confidence_interval_is_centered_on_coco_ap50(seed):
    image_outcomes, _ = make_separable_outcomes(seed)
    samples = [image.sample for image in image_outcomes]
    detections = [image.detections for image in image_outcomes]
    ap50 = average_precision.compute_coco_precision(samples, detections, CLASS_NAMES)[0].mean()

    low, high = error_analysis.compute_ap50_interval(image_outcomes, CLASS_NAMES)

    assert low < ap50 < high
    assert high - low < 0.35
    assert ap50 == pytest.approx((low + high) / 2, abs=0.04)
