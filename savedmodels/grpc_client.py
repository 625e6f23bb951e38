"""Requests predictions from TF Serving over gRPC: python grpc_client.py MODEL IMAGE... [--server HOST:PORT]

Needs the tensorflow-serving-api package.
"""

import argparse
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

MAX_IMAGES_PER_REQUEST = 32  # at most max_batch_size in batching.config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("images", nargs="+", type=Path)
parser.add_argument("--server", default="127.0.0.1:8500")
options = parser.parse_args()

with grpc.insecure_channel(options.server) as channel:
    service = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    for start in range(0, len(options.images), MAX_IMAGES_PER_REQUEST):
        paths = options.images[start : start + MAX_IMAGES_PER_REQUEST]
        request = predict_pb2.PredictRequest()
        request.model_spec.name = options.model
        request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([path.read_bytes() for path in paths]))
        response = service.Predict(request, timeout=60)
        classes, scores = (tf.make_ndarray(response.outputs[name])[:, 0] for name in ("classes", "scores"))
        for path, name, score in zip(paths, classes, scores, strict=True):
            print(f"{path}: {name.decode()} {score:.3f}")
