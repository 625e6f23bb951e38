"""The `keras-resnet serve` command, in a subprocess on 127.0.0.1."""

import socket

import pytest
from helpers import REPOSITORY_ROOT, start_python, wait_for_process
from multi_band_models import export_band_model, make_band_image, write_band_tiff

import keras_resnet as kr

pytest.importorskip("aiohttp")


@pytest.mark.slow
def test_example_client_is_served_after_a_non_http_request(classifier_run, image_directory, tmp_path):
    model_name = "my colors"  # the space must be percent-encoded in the URL
    (tmp_path / model_name).symlink_to(classifier_run)
    server = start_python("-m", "keras_resnet", "serve", tmp_path / model_name, "--port=0")
    try:
        address = server.stdout.readline().split("/")[2]
        host, port = address.split(":")
        assert host == "127.0.0.1"

        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(b"not HTTP\r\n\r\n")
            assert b"400" in connection.recv(100)

        script = REPOSITORY_ROOT / "savedmodels" / "rest_client.py"
        image_paths = [image_directory / "val/red/000.jpg"] * 300
        client = start_python(script, model_name, *image_paths, "--server", address, no_proxy="127.0.0.1")
        client_output, _ = wait_for_process(client)
        assert client_output.count(": red ") == 300
    finally:
        server.terminate()
    _, server_errors = wait_for_process(server)
    assert "Traceback" not in server_errors


@pytest.mark.slow
def test_example_client_can_send_a_tiff_to_a_multi_band_export(cached_directory_factory, tmp_path):
    version_directory = export_band_model("classification", cached_directory_factory)
    path = write_band_tiff(tmp_path / "scene.tif", make_band_image())
    (expected,) = kr.predict(version_directory, path)
    server = start_python("-m", "keras_resnet", "serve", version_directory, "--port=0")
    try:
        address = server.stdout.readline().split("/")[2]
        script, model_name = REPOSITORY_ROOT / "savedmodels" / "rest_client.py", version_directory.parent.name
        client = start_python(script, model_name, path, "--server", address, no_proxy="127.0.0.1")
        client_output, _ = wait_for_process(client)
        assert client_output == f"{path}: {expected['classes'][0]} {expected['scores'][0]:.3f}\n"
    finally:
        server.terminate()
    wait_for_process(server)
