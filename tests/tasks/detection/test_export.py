"""The SavedModel export of a detector."""

import numpy as np
import pytest
from helpers import encode_with_orientation, make_image, require_precision, write_detection_dataset
from server_loader import RUNTIMES, SERVER_PYTHON, make_predict_request, read_warmup_requests, run_in_c_loader

import keras_resnet as kr
from keras_resnet.storage.export_directory import read_export_metadata

pytestmark = pytest.mark.slow


def test_served_boxes_are_independent_of_the_batch(detector_run, detector_saved_model, detection_directory):
    image_path = detection_directory / "JPEGImages" / "1.jpg"
    (expected,) = kr.predict(detector_run, image_path)
    rotated_image = encode_with_orientation(make_image((50, 120)), 8)
    requests = [
        make_predict_request(rotated_image, image_path.read_bytes(), b"junk"),
        *read_warmup_requests(detector_saved_model),
    ]

    # These two runtimes cover each TensorFlow version and each oneDNN setting.
    for runtime in (RUNTIMES[1], RUNTIMES[2 if SERVER_PYTHON else 0]):
        response, warmup_response = run_in_c_loader(detector_saved_model, requests, *runtime)
        count = response["count"][1]
        assert response["classes"][1][:count] == expected["classes"]
        np.testing.assert_allclose(response["boxes"][1][:count], expected["boxes"], atol=0.01)
        assert response["count"][2] == 0
        assert "error" not in warmup_response


def test_export_has_the_metrics_of_its_run(detector_run, detector_saved_model, detection_directory):
    expected = kr.evaluate(detector_run, detection_directory, split="all")
    assert kr.evaluate(detector_saved_model, detection_directory, split="all") == pytest.approx(expected)


def test_int8_trunk_keeps_ap_within_the_default_max_drop(detector_run, tmp_path):
    require_precision("int8")
    # The default `max_drop` is max(0.02, 1 / scored_images). Training and calibration images are not scored.
    data_directory = write_detection_dataset(tmp_path / "data", image_count=100)

    saved_model = kr.export(detector_run, tmp_path / "export", "int8", data_directory)

    agreement = read_export_metadata(saved_model)["agreement"]
    assert agreement["scored_images"] >= 50
    assert agreement["source_ap"] > 0.4
    assert agreement["ap"] >= agreement["source_ap"] - 0.02
    assert agreement["ap"] <= agreement["source_ap"] + 0.1
    assert b"_FusedQuantizedConv2D" in (saved_model / "saved_model.pb").read_bytes()
