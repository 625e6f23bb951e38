"""The TF Serving configuration files and example clients in savedmodels/."""

import itertools
import json
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf import text_format
from helpers import REPOSITORY_ROOT, encode_image, make_image, start_python, wait_for_process
from server_loader import make_predict_request

from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.server.protocol import MAX_REQUEST_IMAGES

CONFIG_DIRECTORY = REPOSITORY_ROOT / "savedmodels"
SERVING_PAGE = REPOSITORY_ROOT / "docs" / "serving.md"
MODEL_NAME = "colors"


def read_batching_config():
    text = (CONFIG_DIRECTORY / "batching.config").read_text()
    return {name: json.loads(value) for name, value in re.findall(r"(?m)^(\w+) { value: (\w+) }$", text)}


def read_documented_model_name():
    return re.search(r"(?m)^keras-resnet export (\w+)$", SERVING_PAGE.read_text())[1]


def run_example_client(protocol_name, port, image_directory, image_count=40):
    """Returns the output of the "rest" or "grpc" client for `image_count` copies of a red image."""
    script = CONFIG_DIRECTORY / f"{protocol_name}_client.py"
    image_paths = [image_directory / "val/red/000.jpg"] * image_count
    arguments = [script, MODEL_NAME, *image_paths, "--server", f"127.0.0.1:{port}"]
    output, _ = wait_for_process(start_python(*arguments, no_proxy="127.0.0.1"))
    return output


def wait_for_port(port):
    """Waits up to a minute for `port` to accept a connection."""
    for _ in range(120):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)


def test_model_config_names_the_documented_export():
    messages = pytest.importorskip("tensorflow_serving.config.model_server_config_pb2")
    config = text_format.Parse((CONFIG_DIRECTORY / "models.config").read_text(), messages.ModelServerConfig())
    (model,) = config.model_config_list.config
    assert model.name == read_documented_model_name()
    assert model.base_path == f"/models/{model.name}"


def test_documented_client_commands_use_the_documented_export():
    commands = re.findall(r"(?m)^python (\S+_client.py) (\w+)", SERVING_PAGE.read_text())
    assert len(commands) == 3
    for script, model_name in commands:
        assert (REPOSITORY_ROOT / script).exists()
        assert model_name == read_documented_model_name()


def test_max_batch_size_equals_the_builtin_server_limit():
    assert read_batching_config()["max_batch_size"] == MAX_REQUEST_IMAGES


def test_compose_image_matches_the_installed_tensorflow_version():
    compose = yaml.safe_load((CONFIG_DIRECTORY / "compose.yaml").read_text())
    major, minor, _ = tf.__version__.split(".", 2)
    assert compose["services"]["serving"]["image"].startswith(f"tensorflow/serving:{major}.{minor}.")


@pytest.fixture(scope="module")
def serving_session(classifier_saved_model):
    with open_serving_session(classifier_saved_model) as session:
        yield session


@pytest.mark.slow
@pytest.mark.parametrize("valid_count", [16, MAX_REQUEST_IMAGES - 1])
def test_invalid_image_gets_a_row_under_the_batching_config(valid_count, serving_session):
    config = read_batching_config()
    # With splitting, the server cuts a request at the free slots of the open batch, so a part can have any size.
    batch_size = 1 if config.get("enable_large_batch_splitting") else config["max_batch_size"]
    images = [encode_image(make_image())] * valid_count + [b"text"]
    responses = [
        serving_session(make_predict_request(*batch)) for batch in itertools.batched(images, batch_size)
    ]
    indices = np.concatenate([response["indices"][:, 0] for response in responses])
    assert (indices >= 0).tolist() == [True] * valid_count + [False]


@pytest.mark.slow
def test_grpc_client_gets_predictions_from_a_mock_server(serving_session, image_directory):
    service = pytest.importorskip("tensorflow_serving.apis.prediction_service_pb2_grpc")
    from tensorflow_serving.apis import predict_pb2

    class MockPredictionService(service.PredictionServiceServicer):
        def Predict(self, request, context):
            images = tf.make_ndarray(request.inputs["image_bytes"])
            assert len(images) <= read_batching_config()["max_batch_size"]
            outputs = serving_session(make_predict_request(*images))
            tensors = {name: tf.make_tensor_proto(value) for name, value in outputs.items()}
            return predict_pb2.PredictResponse(outputs=tensors)

    with ThreadPoolExecutor(2) as executor:
        server = grpc.server(executor)
        service.add_PredictionServiceServicer_to_server(MockPredictionService(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            assert run_example_client("grpc", port, image_directory, 300).count(": red ") == 300
        finally:
            server.stop(0)


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH"
)
def test_example_clients_get_predictions_from_tf_serving(classifier_saved_model, image_directory):
    with (
        socket.create_server(("127.0.0.1", 0)) as rest_socket,
        socket.create_server(("127.0.0.1", 0)) as grpc_socket,
    ):
        rest_port, grpc_port = rest_socket.getsockname()[1], grpc_socket.getsockname()[1]
    command = [
        "tensorflow_model_server",
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_name={MODEL_NAME}",
        f"--model_base_path={classifier_saved_model.parent}",
        "--enable_batching",
        f"--batching_parameters_file={CONFIG_DIRECTORY / 'batching.config'}",
    ]
    with subprocess.Popen(command) as server:
        try:
            wait_for_port(rest_port)
            assert ": red " in run_example_client("rest", rest_port, image_directory)
            assert ": red " in run_example_client("grpc", grpc_port, image_directory)
        finally:
            server.kill()
