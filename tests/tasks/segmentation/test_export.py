"""The SavedModel export of a segmenter, loaded through TensorFlow's C API as TF Serving loads it."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import require_precision
from server_loader import SERVER_PYTHON, make_predict_request, run_in_c_loader
from task_helpers import read_pixels

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir

pytestmark = pytest.mark.slow
MIN_PIXEL_AGREEMENT = {"float32": 0.999, "bfloat16": 0.995, "int8": 0.99}


@pytest.fixture(scope="module", params=MIN_PIXEL_AGREEMENT)
def precision(request):
    require_precision(request.param)
    return request.param


@pytest.fixture(scope="module")
def saved_model(precision, segmenter_run, segmentation_directory, cached_directory_factory, request):
    if precision == "float32":
        return request.getfixturevalue("segmenter_saved_model")

    def export(export_directory):
        kr.export(segmenter_run, export_directory, precision, segmentation_directory)

    return cached_directory_factory(f"exported_segmenter_{precision}", export) / "1"


def test_served_masks_match_predict(saved_model, precision, segmenter_run, segmentation_directory, tmp_path):
    """The request ends in an undecodable image, which must fail alone."""
    rows = kr.predict(segmenter_run, segmentation_directory / "val" / "images", masks=tmp_path / "masks")
    encoded_images = [Path(row["file"]).read_bytes() for row in rows]

    (response,) = run_in_c_loader(
        saved_model, [make_predict_request(*encoded_images, b"no image")], SERVER_PYTHON or sys.executable
    )

    is_equal = []
    for mask_bytes, row in zip(response["mask_bytes"][:-1], rows, strict=True):
        served_mask = read_pixels(io.BytesIO(mask_bytes.encode(errors="surrogateescape")))
        is_equal.append((served_mask == read_pixels(row["mask"])).ravel())
    assert np.concatenate(is_equal).mean() >= MIN_PIXEL_AGREEMENT[precision]
    assert response["error"][0] == ""
    assert response["error"][-1]
    assert response["mask_bytes"][-1] == ""


def test_export_has_the_miou_of_its_run(saved_model, segmenter_run, segmentation_directory):
    expected = RunDir(segmenter_run).read_metrics()["miou"]
    assert kr.evaluate(saved_model, segmentation_directory)["miou"] == pytest.approx(expected, abs=0.01)
