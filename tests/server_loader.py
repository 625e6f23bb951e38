"""Runs signature requests on a SavedModel through TF Serving's C++ loader, in a subprocess."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import REPOSITORY_ROOT
from tensorflow.core.protobuf import saved_model_pb2

from keras_resnet.exporting.warmup import SignatureRequest

# An interpreter with the TensorFlow of the oldest supported TF Serving. `sys.executable` has that of the newest.
SERVER_PYTHON = os.environ.get("KERAS_RESNET_SERVER_PYTHON")
# Pairs of an interpreter and a value of TF_ENABLE_ONEDNN_OPTS.
RUNTIMES = [(python, onednn) for python in (sys.executable, SERVER_PYTHON) if python for onednn in ("1", "0")]


def make_predict_request(*images):
    """Returns a "serving_default" request for the encoded `images`."""
    return SignatureRequest("serving_default", "image_bytes", np.array(images, object))


def read_warmup_requests(version_directory):
    """Returns the requests in the export's warm-up file, parsed with TF Serving's protobuf messages."""
    log_messages = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")
    records = tf.data.TFRecordDataset(str(version_directory / "assets.extra" / "tf_serving_warmup_requests"))
    logs = map(log_messages.PredictionLog.FromString, records.as_numpy_iterator())
    requests = [log.predict_log.request for log in logs]
    return [
        SignatureRequest(request.model_spec.signature_name, input_name, tf.make_ndarray(tensor))
        for request in requests
        for input_name, tensor in request.inputs.items()
    ]


def _write_request(request, signature, directory):
    """Writes the input of `request` to the new `directory`, and returns the request in c_loader.py's format."""
    directory.mkdir()
    tensor_names = {
        "input": signature.inputs[request.input_name].name,
        "outputs": {key: output.name for key, output in signature.outputs.items()},
    }
    if request.value.dtype != object:
        np.save(directory / "input.npy", request.value)
        return tensor_names | {"array": str(directory / "input.npy")}
    paths = [directory / str(index) for index in range(len(request.value))]
    for path, content in zip(paths, request.value, strict=True):
        path.write_bytes(content)
    return tensor_names | {"files": [str(path) for path in paths]}


def run_in_c_loader(version_directory, requests, python=sys.executable, onednn="1"):
    """Returns each request's outputs as lists, or {"error": message}, in one of the `RUNTIMES`."""
    if sys.platform != "linux":
        pytest.skip("loads Linux libraries")
    saved_model = saved_model_pb2.SavedModel.FromString((version_directory / "saved_model.pb").read_bytes())
    signatures = saved_model.meta_graphs[0].signature_def
    with tempfile.TemporaryDirectory() as temp_directory:
        entries = [
            _write_request(request, signatures[request.signature_name], Path(temp_directory, str(index)))
            for index, request in enumerate(requests)
        ]
        requests_path = Path(temp_directory, "requests.json")
        requests_path.write_text(json.dumps(entries))
        command = [python, REPOSITORY_ROOT / "tests" / "c_loader.py", version_directory, requests_path]
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    return json.loads(process.stdout)
