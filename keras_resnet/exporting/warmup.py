"""Writes TF Serving's warm-up file, without depending on the tensorflow-serving-api package."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf import wrappers_pb2


class SignatureRequest(NamedTuple):
    """A call of a SavedModel signature that has one input."""

    signature_name: str
    input_name: str
    value: np.ndarray


def _encode_field(field_number: int, payload: bytes) -> bytes:
    """Returns a length-delimited protobuf field: that of a BytesValue, with its tag byte replaced."""
    return bytes([field_number << 3 | 2]) + wrappers_pb2.BytesValue(value=payload).SerializeToString()[1:]


def _encode_prediction_log(request: SignatureRequest) -> bytes:
    model_spec = _encode_field(3, request.signature_name.encode())
    tensor = tf.make_tensor_proto(request.value).SerializeToString()
    input_entry = _encode_field(1, request.input_name.encode()) + _encode_field(2, tensor)
    predict_request = _encode_field(1, model_spec) + _encode_field(2, input_entry)
    return _encode_field(6, _encode_field(1, predict_request))  # PredictionLog.predict_log.request


def write_warmup_requests(version_directory: Path, requests: Sequence[SignatureRequest]) -> None:
    """Writes the `requests` that TF Serving runs when it loads the SavedModel in `version_directory`."""
    path = version_directory / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for request in requests:
            writer.write(_encode_prediction_log(request))
