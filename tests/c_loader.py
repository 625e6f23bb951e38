"""Runs a SavedModel through the C++ loader that TF Serving uses, without importing TensorFlow.

`python c_loader.py VERSION_DIRECTORY REQUESTS.json` prints a JSON list with each request's outputs or error.
A request is {"input": tensor name, "outputs": {key: tensor name}}, with either "files", the paths of the
elements of a string tensor, or "array", the path of a .npy file.
"""

import ctypes
import importlib.util
import json
import math
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

# Values of the TF_DataType enum.
STRING_DTYPE_CODE = 7
DTYPES_BY_CODE = {1: np.float32, 3: np.int32, 4: np.uint8, 10: np.bool_}
STRING_STRUCT_BYTES = 24  # sizeof(TF_TString)

LIBRARY_DIRECTORY = Path(importlib.util.find_spec("tensorflow").origin).parent
LIBRARIES = [
    ctypes.CDLL(str(LIBRARY_DIRECTORY / f"libtensorflow_{name}.so.2"), ctypes.RTLD_GLOBAL)
    for name in ("framework", "cc")
]


class GraphOutput(ctypes.Structure):
    """The TF_Output struct."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


def call_api(name, *arguments, return_type=c_void_p):
    """Calls the function `name` of TensorFlow's C API."""
    library = next(library for library in reversed(LIBRARIES) if hasattr(library, name))
    function = getattr(library, name)
    function.restype = return_type
    result = function(*arguments)
    return c_void_p(result) if return_type is c_void_p else result


def get_status_message(status):
    return call_api("TF_Message", status, return_type=c_char_p).decode(errors="replace")


def find_graph_output(graph, tensor_name):
    operation_name, index = tensor_name.split(":")
    return GraphOutput(call_api("TF_GraphOperationByName", graph, operation_name.encode()), int(index))


def allocate_tensor(dtype_code, shape, byte_count):
    """Returns a TF_Tensor and the address of its data."""
    dimensions = (c_int64 * len(shape))(*shape)
    tensor = call_api("TF_AllocateTensor", dtype_code, dimensions, len(shape), c_size_t(byte_count))
    return tensor, call_api("TF_TensorData", tensor).value


def create_numeric_tensor(array):
    dtype_code = next(code for code, dtype in DTYPES_BY_CODE.items() if array.dtype == dtype)
    tensor, address = allocate_tensor(dtype_code, array.shape, array.nbytes)
    ctypes.memmove(address, array.tobytes(), array.nbytes)
    return tensor


def create_string_tensor(strings):
    tensor, address = allocate_tensor(STRING_DTYPE_CODE, [len(strings)], STRING_STRUCT_BYTES * len(strings))
    for index, content in enumerate(strings):
        pointer = c_void_p(address + STRING_STRUCT_BYTES * index)
        call_api("TF_StringInit", pointer)
        call_api("TF_StringCopy", pointer, content, c_size_t(len(content)))
    return tensor


def create_input_tensor(request):
    if "array" in request:
        return create_numeric_tensor(np.load(request["array"]))
    return create_string_tensor([Path(path).read_bytes() for path in request["files"]])


def read_string(pointer):
    byte_count = call_api("TF_StringGetSize", pointer, return_type=c_size_t)
    content = ctypes.string_at(call_api("TF_StringGetDataPointer", pointer), byte_count)
    return content.decode(errors="surrogateescape")


def read_tensor(tensor):
    """Returns the values of a TF_Tensor as nested lists."""
    rank = call_api("TF_NumDims", tensor, return_type=c_int)
    shape = [call_api("TF_Dim", tensor, axis, return_type=c_int64) for axis in range(rank)]
    dtype_code = call_api("TF_TensorType", tensor, return_type=c_int)
    address = call_api("TF_TensorData", tensor).value
    if dtype_code == STRING_DTYPE_CODE:
        pointers = [c_void_p(address + STRING_STRUCT_BYTES * index) for index in range(math.prod(shape))]
        return np.array([read_string(pointer) for pointer in pointers], object).reshape(shape).tolist()
    content = ctypes.string_at(address, call_api("TF_TensorByteSize", tensor, return_type=c_size_t))
    return np.frombuffer(content, DTYPES_BY_CODE[dtype_code]).reshape(shape).tolist()


def load_session(version_directory):
    """Returns the SavedModel's session and graph, or exits with the loader's error."""
    status, graph, options = map(call_api, ("TF_NewStatus", "TF_NewGraph", "TF_NewSessionOptions"))
    path, tags = version_directory.encode(), (c_char_p * 1)(b"serve")
    session = call_api("TF_LoadSessionFromSavedModel", options, None, path, tags, 1, graph, None, status)
    if message := get_status_message(status):
        sys.exit(message)
    return session, graph


def run_request(session, graph, request):
    """Returns the outputs by key, or {"error": message}."""
    feed, value = find_graph_output(graph, request["input"]), create_input_tensor(request)
    output_count = len(request["outputs"])
    outputs = [find_graph_output(graph, name) for name in request["outputs"].values()]
    fetches, results = (GraphOutput * output_count)(*outputs), (c_void_p * output_count)()
    status = call_api("TF_NewStatus")
    call_api(
        "TF_SessionRun",
        session,
        None,  # run_options
        *(ctypes.byref(feed), ctypes.byref(value), 1),
        *(fetches, results, output_count),
        *(None, 0),  # target operations
        None,  # run_metadata
        status,
    )
    if message := get_status_message(status):
        return {"error": message}
    tensors = zip(request["outputs"], results, strict=True)
    return {key: read_tensor(c_void_p(tensor)) for key, tensor in tensors}


def main(version_directory, requests_path):
    session, graph = load_session(version_directory)
    requests = json.loads(Path(requests_path).read_text())
    print(json.dumps([run_request(session, graph, request) for request in requests]))


if __name__ == "__main__":
    main(*sys.argv[1:])
