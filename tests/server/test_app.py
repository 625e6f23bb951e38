"""The REST API of `keras-resnet serve`: routes, request formats, limits and origin checks.

The expected statuses follow json_tensor.cc and http_rest_api_handler.cc of TF Serving 2.22.
"""

import contextlib
import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from helpers import make_image, make_png_with_declared_size
from server_helpers import (
    IMAGES,
    MAX_BODY_BYTES,
    PREDICT_PATH,
    encode_instances,
    get_status,
    run_server,
    send_request,
)

import keras_resnet as kr
from keras_resnet.server import app, batching

PIXELS = np.array(make_image((16, 16)))
ZERO_PIXELS = np.zeros((1, 16, 16, 3), int)
TWO_INSTANCES = encode_instances(*IMAGES[:2])
PADDED_INSTANCE = next(instance for instance in encode_instances(*IMAGES) if instance["b64"].endswith("=="))
UNPADDED_BASE64 = PADDED_INSTANCE["b64"].rstrip("=")
VALID_BODY = json.dumps({"instances": [PADDED_INSTANCE]})

# Each body, with its expected status.
INVALID_REQUESTS = {
    "invalid JSON": (b"{", 400),
    "deeply nested JSON": (b"[" * 100_000, 400),
    "array for object": (b"[]", 400),
    "instances and inputs": ({"instances": encode_instances(b""), "inputs": encode_instances(b"")}, 400),
    "no images": ({"instances": []}, 400),
    "too many images": ({"instances": encode_instances(b"x") * 257}, 400),
    "unknown input name": ({"instances": [{"image": TWO_INSTANCES[0]}]}, 400),
    "invalid base64": ({"instances": [{"b64": "é-_"}]}, 400),
    "list for signature name": ({"signature_name": ["x"], "instances": TWO_INSTANCES[:1]}, 400),
    "floats for uint8": ({"signature_name": "pixels", "instances": (ZERO_PIXELS + 0.5).tolist()}, 400),
    "uint8 overflow": ({"signature_name": "pixels", "instances": (ZERO_PIXELS + 256).tolist()}, 400),
    "ragged array": ({"signature_name": "pixels", "instances": [[[[1, 2, 3]], [[1]]]]}, 400),
    "not an image": ({"instances": encode_instances(b"text")}, 400),
    "truncated JPEG": ({"instances": encode_instances(IMAGES[1][:-200])}, 400),
    "undecodable JPEG": ({"instances": encode_instances(IMAGES[1][:30] + b"\xff\xd9")}, 400),
    "image pixel limit": ({"instances": encode_instances(make_png_with_declared_size(20_000, 20_000))}, 400),
    "request pixel limit": (
        {"instances": encode_instances(make_png_with_declared_size(15_000, 15_000)) * 3},
        413,
    ),
    "body size limit": (b" " * (MAX_BODY_BYTES + 1), 413),
}
ACCEPTED_BODIES = {
    "empty signature name": {"signature_name": "", "instances": [PADDED_INSTANCE]},
    "unpadded base64": {"instances": [{"b64": UNPADDED_BASE64}]},
    "base64 padded with dots": {"instances": [{"b64": UNPADDED_BASE64 + ".."}]},
    "whitespace in base64": {"instances": [{"b64": " \t\r\n".join(PADDED_INSTANCE["b64"])}]},
    "extra key in inputs": {"inputs": {"image_bytes": [PADDED_INSTANCE], "id": [[1], [2, 3], "x", None]}},
    "plain string instance": {"instances": [PADDED_INSTANCE, "text"]},
    "text after the object": VALID_BODY + " trailing",
    "duplicate key": VALID_BODY[:-1] + ', "instances": []}',
    "byte order mark": VALID_BODY.encode("utf-8-sig"),
}
REJECTED_BODIES = {
    "null signature name": {"signature_name": None, "instances": [PADDED_INSTANCE]},
    "false signature name": {"signature_name": False, "instances": [PADDED_INSTANCE]},
    "bare then named": {"instances": [PADDED_INSTANCE, {"image_bytes": PADDED_INSTANCE}]},
    "named then bare": {"instances": [{"image_bytes": PADDED_INSTANCE}, PADDED_INSTANCE]},
    "extra key in an instance": {"instances": [{"image_bytes": PADDED_INSTANCE, "id": 1}]},
    "missing input": {"inputs": {"id": [1]}},
    "partial padding": {"instances": [{"b64": UNPADDED_BASE64 + "="}]},
    "numeric instances": {"instances": [1, 2]},
    "UTF-16": VALID_BODY.encode("utf-16"),
}


@pytest.fixture(scope="module")
def port(classifier_saved_model):
    with run_server(classifier_saved_model) as port:
        yield port


@pytest.fixture(scope="module")
def expected_rows(classifier_saved_model):
    """Returns the rows of `predict` for `IMAGES`, followed by the row for `PIXELS`."""
    return kr.predict(classifier_saved_model, [*IMAGES, PIXELS])


def request_first_scores(port, body):
    """Returns the first image's scores from a successful response in the row or the columnar format."""
    status, response = send_request(port, body=body)
    assert status == 200
    return response["outputs"]["scores"][0] if "outputs" in response else response["predictions"][0]["scores"]


@pytest.mark.parametrize(
    "instances",
    [TWO_INSTANCES, [{"image_bytes": instance} for instance in TWO_INSTANCES]],
    ids=["bare", "named"],
)
def test_row_format_returns_the_classes_of_predict(instances, port, expected_rows):
    _, response = send_request(port, "/v1/models/net/versions/1:predict", {"instances": instances})
    assert [row["classes"] for row in response["predictions"]] == [
        row["classes"] for row in expected_rows[:2]
    ]


@pytest.mark.parametrize("inputs", [TWO_INSTANCES, {"image_bytes": TWO_INSTANCES}], ids=["bare", "named"])
def test_columnar_format_returns_the_scores_of_predict(inputs, port, expected_rows):
    _, response = send_request(port, body={"inputs": inputs})
    expected_scores = [row["scores"] for row in expected_rows[:2]]
    np.testing.assert_allclose(response["outputs"]["scores"], expected_scores, atol=1e-5)


@pytest.mark.parametrize(
    ("request_key", "response_key"), [("instances", "predictions"), ("inputs", "outputs")]
)
def test_pixels_signature_returns_its_single_output_unnamed(request_key, response_key, port, expected_rows):
    _, response = send_request(port, body={"signature_name": "pixels", request_key: [PIXELS.tolist()]})
    (scores,) = response[response_key]
    assert max(scores) == pytest.approx(expected_rows[-1]["scores"][0], abs=1e-5)


def test_status_parses_as_a_tf_serving_message(port):
    messages = pytest.importorskip("tensorflow_serving.apis.get_model_status_pb2")
    _, response = send_request(port, "/v1/models/net")
    (version_status,) = ParseDict(response, messages.GetModelStatusResponse()).model_version_status
    assert version_status.version == 1
    assert version_status.state == version_status.AVAILABLE


def test_metadata_parses_as_a_tf_serving_message(port):
    messages = pytest.importorskip("tensorflow_serving.apis.get_model_metadata_pb2")
    _, response = send_request(port, "/v1/models/net/versions/1/metadata")
    signatures = ParseDict(response["metadata"]["signature_def"], messages.SignatureDefMap()).signature_def
    assert list(signatures["embedding"].inputs) == ["image_bytes"]
    assert response["model_spec"]["name"] == "net"


@pytest.mark.parametrize("case", INVALID_REQUESTS)
def test_invalid_request_gets_an_error_response(case, port):
    body, expected_status = INVALID_REQUESTS[case]
    status, response = send_request(port, body=body)
    assert status == expected_status
    assert list(response) == ["error"]


@contextlib.contextmanager
def open_stalled_connections(port):
    """Opens 20 connections that stop inside the request line, and 20 that stop inside the body."""
    partial_body = f"POST {PREDICT_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{"
    with contextlib.ExitStack() as stack:
        for partial_request in [b"POST /v1/mod"] * 20 + [partial_body.encode()] * 20:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(partial_request)
        yield


@pytest.mark.slow
def test_concurrent_requests_do_not_affect_each_other(port, expected_rows):
    cases = [(body, status, None) for body, status in INVALID_REQUESTS.values()]
    for image, row in zip(IMAGES, expected_rows[:-1], strict=True):
        cases.append(({"instances": encode_instances(image)}, 200, row["scores"]))
    cases *= 4
    np.random.default_rng(0).shuffle(cases)

    with open_stalled_connections(port), ThreadPoolExecutor(16) as executor:
        results = list(executor.map(lambda case: send_request(port, body=case[0]), cases))

    for (_, expected_status, expected_scores), (status, response) in zip(cases, results, strict=True):
        assert status == expected_status
        if expected_scores is None:
            assert list(response) == ["error"]
        else:
            np.testing.assert_allclose(response["predictions"][0]["scores"], expected_scores, atol=1e-5)


def test_invalid_images_get_error_rows_even_if_they_fill_a_batch(port):
    _, response = send_request(port, body={"instances": encode_instances(*[b"text"] * 20, IMAGES[0])})
    assert [row["indices"][0] >= 0 for row in response["predictions"]] == [False] * 20 + [True]


@pytest.mark.slow
def test_large_image_session_returns_the_same_scores(port, monkeypatch):
    expected = request_first_scores(port, VALID_BODY)
    monkeypatch.setattr(batching, "LARGE_IMAGE_PIXELS", 1)
    _, response = send_request(port, body={"instances": [PADDED_INSTANCE] * 2})
    np.testing.assert_allclose([row["scores"] for row in response["predictions"]], [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("case", ACCEPTED_BODIES)
def test_body_that_tf_serving_accepts_gets_the_same_scores(case, port):
    expected = request_first_scores(port, VALID_BODY)
    np.testing.assert_allclose(request_first_scores(port, ACCEPTED_BODIES[case]), expected, atol=1e-5)


@pytest.mark.parametrize("case", REJECTED_BODIES)
def test_body_that_tf_serving_rejects_gets_400(case, port):
    assert get_status(port, body=REJECTED_BODIES[case]) == 400


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("GET", "/v1/models", 400),
        ("GET", "/v1/other", 400),
        ("GET", PREDICT_PATH, 400),
        ("GET", "/v1/models/other", 404),
        ("GET", "/v1/models/net/versions/2", 404),
        ("GET", "/v1/models/net/versions/latest", 400),
        ("GET", f"/v1/models/net/versions/{2**63}", 400),
        ("GET", "/v1/models/net/labels/stable/metadata", 400),
        ("GET", "/v1/models/net/labels/stable", 200),
        ("GET", "/V1/Models/n%65t/Versions/01", 200),
        ("GET", "/v2/models/net", 404),
        ("PUT", PREDICT_PATH, 400),
        ("POST", "/v1/models/net", 400),
        ("POST", "/v1/models/net:classify", 400),
        ("POST", "/v1/models/net:explain", 400),
        ("POST", "/v1/models/net/labels/stable:predict", 400),
        ("POST", f"{PREDICT_PATH}?key=value", 400),
        ("POST", "/v1/models/other:predict", 404),
    ],
)
def test_route_has_the_same_status_as_in_tf_serving(method, path, expected_status, port):
    body = None if method == "GET" else VALID_BODY
    assert get_status(port, path, body, method) == expected_status


def test_invalid_json_for_an_unknown_model_gets_400(port):
    assert get_status(port, "/v1/models/other:predict", b"{") == 400


def test_oversized_chunked_body_gets_413(port):
    chunks = iter([b" " * 2**20] * 3)  # an iterator is sent without a Content-Length
    assert get_status(port, body=chunks) == 413


def test_stalled_upload_gets_408(port, monkeypatch):
    monkeypatch.setattr(app, "UPLOAD_TIMEOUT_SECONDS", 0.1)
    assert get_status(port, body=b"{", headers={"Content-Length": "99"}) == 408


@pytest.mark.parametrize("element", [b"[]", b"{}", b"[[0]]", b"[0],[0,0]", b'"ab"', b"0.5"])
@pytest.mark.parametrize("template", [b'{"instances":[%b]}', b'{"signature_name":"pixels","inputs":[[%b]]}'])
def test_body_of_many_small_values_is_rejected_in_bounded_memory(template, element, port):
    element_count = MAX_BODY_BYTES // (len(element) + 2)
    body = template % b",".join([element] * element_count)
    tracemalloc.start()
    try:
        status = get_status(port, body=body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert status == 400
    assert peak_bytes < 8 * len(body)


def test_non_loopback_host_header_gets_403(port):
    assert get_status(port, "/v1/models/net", headers={"Host": "elsewhere.example"}) == 403


@pytest.mark.parametrize("origin", ["https://elsewhere.example", "http://127.0.0.1:1", "null", "http://["])
def test_cross_origin_post_gets_403(origin, port):
    assert get_status(port, body=VALID_BODY, headers={"Origin": origin, "Content-Type": "text/plain"}) == 403


def test_same_origin_post_gets_200(port):
    assert get_status(port, body=VALID_BODY, headers={"Origin": f"http://127.0.0.1:{port}"}) == 200


def test_same_origin_post_through_a_reverse_proxy_gets_200(port):
    headers = {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}
    assert get_status(port, body=VALID_BODY, headers=headers) == 200
