"""The resizing that ONNX, LiteRT and OpenVINO files embed, compared with that of `predict`."""

import json

import numpy as np
import pytest
from helpers import make_image
from runtime_helpers import (
    build_resizing_model,
    make_noise_images,
    predict_probabilities,
    require_runtime,
    run_model_file,
)

import keras_resnet as kr
from keras_resnet.exporting.runtimes import resampling
from keras_resnet.exporting.target import RUNTIMES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime_name", "resizing_name"), [*((name, "crop") for name in RUNTIMES), ("openvino", "stretch")]
)
def test_classifier_file_matches_predict_at_any_image_size(runtime_name, resizing_name, model_file_factory):
    model, path = model_file_factory(runtime_name, resizing_name)
    batches = [make_noise_images(2, *size) for size in ((97, 61), (16, 40), (9, 11), (1, 1))]
    actual = np.concatenate([run_model_file(path, batch)[0] for batch in batches])
    expected = predict_probabilities(model, [image for batch in batches for image in batch])
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("runtime_name", RUNTIMES)
def test_image_of_the_crop_size_is_not_cropped_again(runtime_name, model_file_factory):
    model, path = model_file_factory(runtime_name, "crop")
    crops = make_noise_images(3, 16, 16)
    probabilities, _ = run_model_file(path, crops)
    np.testing.assert_allclose(probabilities, model(np.float32(crops)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime_name", "resizing_name"), [*((name, "scale") for name in RUNTIMES), ("openvino", "shorter_side")]
)
def test_segmenter_file_returns_the_mask_of_predict(runtime_name, resizing_name, model_file_factory):
    model, path = model_file_factory(runtime_name, resizing_name)
    image = np.array(make_image((93, 70)))
    (expected,) = kr.predict(model, [image], masks=True)
    probabilities, _ = run_model_file(path, image[None])
    assert len(np.unique(expected["mask"])) > 1
    assert np.mean(probabilities[0].argmax(-1) == expected["mask"]) > 0.995


@pytest.mark.slow
def test_segmenter_file_declares_a_scale_of_1(model_file_factory):
    """The file applies the model's scale itself, so its caller must not."""
    _, path = model_file_factory("onnx", "scale")
    _, properties = run_model_file(path, make_noise_images(1, 8, 8))
    assert json.loads(properties["preprocessing"])["scale"] == 1


@pytest.mark.slow
def test_image_with_the_target_shorter_side_is_not_resized(model_file_factory):
    model, path = model_file_factory("openvino", "shorter_side")
    images = make_noise_images(2, 24, 37)
    probabilities, _ = run_model_file(path, images)
    np.testing.assert_allclose(probabilities, model(np.float32(images)), atol=1e-4)


@pytest.mark.slow
def test_export_check_detects_an_incorrect_crop_offset(monkeypatch, tmp_path):
    require_runtime("openvino")
    monkeypatch.setattr(resampling, "compute_window_offset", lambda scaled_length, _: scaled_length * 0)
    with pytest.raises(kr.InputError, match="its resizing differs"):
        kr.export(build_resizing_model("crop"), tmp_path / "net.xml")
