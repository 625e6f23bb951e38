"""The export check of an untrained detector, which has no detections to compare."""

import numpy as np
import pytest
from export_helpers import build_detector

import keras_resnet as kr
from keras_resnet.storage.export_directory import read_export_metadata

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def untrained_export(cached_directory_factory):
    """Returns the detector and its version directory."""
    model = build_detector()
    directory = cached_directory_factory("untrained-detector", lambda directory: kr.export(model, directory))
    return model, directory / "1"


def test_raw_box_scores_are_compared_without_detections(untrained_export):
    _, version_directory = untrained_export
    agreement = read_export_metadata(version_directory)["agreement"]
    assert agreement["detections"] == 0
    assert agreement["boxes"] == 32


def test_signatures_share_one_copy_of_the_head_weights(untrained_export):
    model, version_directory = untrained_export
    kernel_bytes = model.head.get_layer("box_offsets").kernel.numpy().tobytes()
    variables_path = next(version_directory.glob("variables/*.data*"))
    assert variables_path.read_bytes().count(kernel_bytes) == 1


@pytest.mark.usefixtures("incorrect_folding")
def test_incorrect_folding_is_detected_without_detections(tmp_path):
    with pytest.raises(kr.InputError, match="box scores differ"):
        kr.export(build_detector(), tmp_path)


def test_detector_with_all_zero_logits_is_rejected(tmp_path):
    model = build_detector()
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    with pytest.raises(kr.InputError, match="nothing to compare"):
        kr.export(model, tmp_path)
