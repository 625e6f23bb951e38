"""Requests predictions from TF Serving over REST: python rest_client.py MODEL IMAGE... [--server HOST:PORT]"""

import argparse
import base64
import json
import urllib.parse
import urllib.request
from pathlib import Path

MAX_IMAGES_PER_REQUEST = 32  # at most max_batch_size in batching.config
MAX_BYTES_PER_REQUEST = 32 * 2**20  # after base64 encoding, still within the limit of `keras-resnet serve`

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("images", nargs="+", type=Path)
parser.add_argument("--server", default="127.0.0.1:8501")
options = parser.parse_args()

url = f"http://{options.server}/v1/models/{urllib.parse.quote(options.model)}:predict"
max_file_size = max(path.stat().st_size for path in options.images)
batch_size = max(1, min(MAX_IMAGES_PER_REQUEST, MAX_BYTES_PER_REQUEST // (max_file_size + 1)))
for start in range(0, len(options.images), batch_size):
    paths = options.images[start : start + batch_size]
    body = {"instances": [{"b64": base64.b64encode(path.read_bytes()).decode()} for path in paths]}
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=60) as response:
        for path, prediction in zip(paths, json.load(response)["predictions"], strict=True):
            if "classes" in prediction:
                print(f"{path}: {prediction['classes'][0]} {prediction['scores'][0]:.3f}")
            else:  # regression values or a segmentation mask
                print(f"{path}: {json.dumps(prediction)}")
