"""The server's decoding of TIFF files for a multi-band export."""

import numpy as np
import pytest
from multi_band_models import (
    BAND_RANGES,
    build_band_model,
    export_band_model,
    make_band_image,
    write_band_tiff,
)
from server_helpers import IMAGES, encode_instances, run_server, send_request

import keras_resnet as kr

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def port(cached_directory_factory):
    with run_server(
        export_band_model("classification", cached_directory_factory), band_ranges=BAND_RANGES
    ) as port:
        yield port


def test_tiffs_and_arrays_get_the_scores_of_predict(port, tmp_path):
    images = [make_band_image(), make_band_image(seed=1), make_band_image(20, 24)]
    tiffs = [write_band_tiff(tmp_path / "scene.tif", image).read_bytes() for image in images]
    expected = [row["scores"] for row in kr.predict(build_band_model("classification"), images)]

    _, tiff_response = send_request(port, body={"instances": encode_instances(*tiffs)})
    _, array_response = send_request(port, body={"inputs": [images[0].tolist()]})

    np.testing.assert_allclose([row["scores"] for row in tiff_response["predictions"]], expected, atol=1e-4)
    np.testing.assert_allclose(array_response["outputs"]["scores"], expected[:1], atol=1e-4)


def test_invalid_inputs_get_status_400_with_the_reason(port, tmp_path):
    image = make_band_image()
    five_band_tiff = write_band_tiff(tmp_path / "scene.tif", image[..., :5]).read_bytes()
    truncated_tiff = write_band_tiff(tmp_path / "scene.tif", image).read_bytes()[:-500]
    cases = [
        (encode_instances(five_band_tiff), "5 bands, but the model takes 13 bands"),
        (encode_instances(IMAGES[0]), "the model takes a TIFF of 13 bands"),
        (encode_instances(truncated_tiff), "refused: unreadable"),
        ([image[..., :3].tolist()], "[None, None, None, 13], or TIFF files"),
    ]
    for instances, expected_message in cases:
        status, response = send_request(port, body={"instances": instances})
        assert status == 400
        assert expected_message in response["error"]
