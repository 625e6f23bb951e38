"""Parsing of requests and encoding of responses, in the JSON format of TF Serving's REST API."""

import base64
import binascii
import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import tensorflow as tf
from google.protobuf import json_format

from keras_resnet.server.json_parser import NumberArray, parse_bounded_json

MAX_REQUEST_IMAGES = 256  # as in savedmodels/batching.config
MAX_RESPONSE_VALUES = 2**24
_EXPECTED_B64_MESSAGE = 'Send each image as {"b64": "..."}.'

ImageOutputs = dict[str, Any]  # one image's row of each output tensor, by output name


class RequestError(Exception):
    """An error that is sent to the client with the HTTP `status`, and with its message as "error"."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class PredictRequest:
    """A parsed request. `images` are bytes or arrays; `is_row_format` means "instances", not "inputs"."""

    signature_name: str
    input_name: str
    images: list[Any]
    is_row_format: bool


def _is_b64_object(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str)


def _is_named_input(value: Any) -> bool:
    """Returns whether `value` maps input names to values, which is optional for a single-input signature."""
    return isinstance(value, dict) and not _is_b64_object(value)


def _unwrap_instances(instances: Any, input_name: str) -> Any:
    if not isinstance(instances, list) or not any(map(_is_named_input, instances)):
        return instances
    if not all(_is_named_input(instance) and instance.keys() == {input_name} for instance in instances):
        raise RequestError(
            f"Either every element of 'instances' must be an object whose only key is '{input_name}', "
            "or every element must be a bare value."
        )
    return [instance[input_name] for instance in instances]


def _unwrap_inputs(inputs: Any, input_name: str) -> Any:
    """Returns the value of the input `input_name`. As in TF Serving, other keys are ignored."""
    if not _is_named_input(inputs):
        return inputs
    if input_name not in inputs:
        raise RequestError(f"Missing named input '{input_name}' in the 'inputs' object.")
    return inputs[input_name]


def _decode_base64(text: str) -> bytes:
    """Decodes base64 like TF Serving: whitespace is ignored, and padding is optional and may be dots."""
    data = text.encode().translate(bytes.maketrans(b".", b"="), b" \t\n\v\f\r")
    if not data.endswith(b"="):
        data += b"=" * (-len(data) % 4)
    return binascii.a2b_base64(data, strict_mode=True)


def _parse_image_bytes(value: Any) -> bytes:
    if not (_is_b64_object(value) or isinstance(value, str)):
        raise RequestError(_EXPECTED_B64_MESSAGE)
    try:
        if isinstance(value, str):
            return value.encode(errors="surrogateescape")
        return _decode_base64(value["b64"])
    except ValueError:
        raise RequestError("Unable to base64 decode an image. Use the standard alphabet.") from None


def _parse_request_images(values: list[Any] | NumberArray, tensor_info: Any, decodes_tiff: bool) -> list[Any]:
    """Returns bytes or an array for each image, as the input's `TensorInfo` requires."""
    dtype, expected_shape = tf.as_dtype(tensor_info.dtype), tf.TensorShape(tensor_info.tensor_shape)
    if dtype == tf.string:
        if isinstance(values, NumberArray):
            raise RequestError(_EXPECTED_B64_MESSAGE)
        return [_parse_image_bytes(value) for value in values]
    accepts_tiff = decodes_tiff and dtype == tf.float32
    if accepts_tiff and isinstance(values, list) and all(map(_is_b64_object, values)):
        return [_parse_image_bytes(value) for value in values]
    try:
        if isinstance(values, NumberArray):
            expected_shape.assert_is_compatible_with(values.shape)
            return list(values.to_numpy(dtype.as_numpy_dtype))
        if all(isinstance(value, NumberArray) and value.shape == values[0].shape for value in values):
            expected_shape.assert_is_compatible_with((len(values), *values[0].shape))
            return [value.to_numpy(dtype.as_numpy_dtype) for value in values]
    except (OverflowError, ValueError):
        pass
    message = f"The input must be {dtype.name} numbers in the shape {expected_shape.as_list()}"
    raise RequestError(f'{message}, or TIFF files as {{"b64": "..."}}.' if accepts_tiff else f"{message}.")


def parse_request_body(body: bytes | bytearray) -> dict[str, Any]:
    """Returns the JSON object of a predict request, with "signature_name" set."""
    try:
        request = parse_bounded_json(body)
    except (RecursionError, ValueError) as error:
        raise RequestError(f"Cannot parse the body as JSON: {error}") from None
    if not isinstance(request, dict):
        raise RequestError("The body must be a JSON object.")
    signature_name = request.get("signature_name", "")
    if not isinstance(signature_name, str):
        raise RequestError("'signature_name' must be a string.")
    return request | {"signature_name": signature_name or "serving_default"}


def parse_predict_request(
    request: dict[str, Any], signatures: dict[str, Any], decodes_tiff: bool = False
) -> PredictRequest:
    """Validates the result of `parse_request_body` against `signatures`, and extracts its images.

    With `decodes_tiff`, a signature that takes float32 arrays also accepts bytes, which the server must decode.
    """
    is_row_format = "instances" in request
    if is_row_format == ("inputs" in request):
        raise RequestError("The body must be an object with either 'instances' or 'inputs'.")
    signature_name = request["signature_name"]
    if signature_name not in signatures:
        raise RequestError(
            f"There is no such signature. Set 'signature_name' to one of: {', '.join(signatures)}."
        )
    ((input_name, tensor_info),) = signatures[signature_name].inputs.items()
    if is_row_format:
        values = _unwrap_instances(request["instances"], input_name)
    else:
        values = _unwrap_inputs(request["inputs"], input_name)
    if not isinstance(values, list | NumberArray) or not values:
        raise RequestError("'instances' or 'inputs' must be a list of one or more images.")
    image_count = values.shape[0] if isinstance(values, NumberArray) else len(values)
    if image_count > MAX_REQUEST_IMAGES:
        raise RequestError(f"A request may have {MAX_REQUEST_IMAGES} images, and this one has {image_count}.")
    images = _parse_request_images(values, tensor_info, decodes_tiff)
    return PredictRequest(signature_name, input_name, images, is_row_format)


def _output_to_json(name: str, value: Any) -> Any:
    if not isinstance(value, bytes):
        return [_output_to_json(name, item) for item in value] if value.dtype == object else value.tolist()
    if name.endswith("_bytes"):
        return {"b64": base64.b64encode(value).decode()}
    return value.decode(errors="replace")


def count_output_values(rows: list[ImageOutputs]) -> int:
    """Returns the number of scalars in `rows`."""
    return sum(getattr(value, "size", 1) for row in rows for value in row.values())


def encode_predict_response(rows: list[ImageOutputs], is_row_format: bool) -> bytes:
    """Returns the JSON response in the row or the columnar format. A single output's name is omitted."""
    if count_output_values(rows) > MAX_RESPONSE_VALUES:
        raise RequestError(
            f"The response would have over {MAX_RESPONSE_VALUES:,} numbers. Send fewer or smaller images."
        )
    columns = {name: [_output_to_json(name, row[name]) for row in rows] for name in rows[0]}
    content: Any = columns
    if len(columns) == 1:
        (content,) = columns.values()
    elif is_row_format:
        content = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return json.dumps({"predictions" if is_row_format else "outputs": content}).encode()


def build_status_response(version: str) -> dict[str, Any]:
    """Returns TF Serving's `GetModelStatusResponse` for an available `version`."""
    state = {"version": version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [state]}


def build_metadata_response(name: str, version: str, signatures: dict[str, Any]) -> dict[str, Any]:
    """Returns TF Serving's `GetModelMetadataResponse`, given the `SignatureDef` of each signature name."""
    signature_defs = {
        key: json_format.MessageToDict(
            signature, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for key, signature in signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": version},
        "metadata": {"signature_def": {"signature_def": signature_defs}},
    }
