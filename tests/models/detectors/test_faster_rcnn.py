"""Faster R-CNN on each backbone family, with the two necks in alternation."""

import itertools

import keras
import numpy as np
import pytest
from helpers import MODEL_FAMILIES, build_small_model, make_random_pixels

import keras_resnet as kr

FAST_FAMILIES = ("resnet", "highway")  # one for each neck


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (family, neck), id=f"{family}-{neck}", marks=() if family in FAST_FAMILIES else pytest.mark.slow
        )
        for family, neck in zip(MODEL_FAMILIES, itertools.cycle(["c4", "fpn"]))
    ],
)
def detector(request):
    family, neck = request.param
    return kr.FasterRCNN(build_small_model(family), ["a", "b"], neck, proposals=8, width=8, head_width=8)


def test_reloaded_detector_returns_the_same_detections(detector, tmp_path):
    images = make_random_pixels(2, 40, 50, 3)
    detector.save(tmp_path / "detector.keras")

    expected = detector(images)
    actual = keras.saving.load_model(tmp_path / "detector.keras")(images)

    assert expected["boxes"].shape == (2, 100, 4)
    assert min(expected["count"]) > 0
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name])


def test_batch_norm_is_frozen(detector):
    assert "gamma" not in {weight.name for weight in detector.trainable_weights}
