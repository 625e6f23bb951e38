"""Small models to export, and a function that runs their SavedModels."""

import keras
import numpy as np
from helpers import build_small_model, encode_image, make_image
from server_loader import make_predict_request

import keras_resnet as kr
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.exporting.warmup import SignatureRequest

IMAGE = make_image((16, 16))
PIXELS = np.asarray(IMAGE)[None]


def build_backbone(**options):
    return build_small_model("resnet", depths=(1, 1), include_top=False, **options)


def build_model_with_head(head):
    """Returns a model that applies `head` to the pooled features of a 16x16 image."""
    images = keras.Input((16, 16, 3))
    return keras.Model(images, head(build_backbone(pooling="avg")(images)))


def build_detector():
    return kr.FasterRCNN(build_backbone(), 40, image_size=32, proposals=8, width=8, head_width=8)


def apply_softmax_head(x):
    return keras.layers.Dense(3, "softmax")(x)


def run_both_signatures(version_directory):
    """Returns the "pixels" response for `PIXELS`, and the "serving_default" one for `IMAGE` and an invalid file."""
    with open_serving_session(version_directory) as run_signature:
        pixels_response = run_signature(SignatureRequest("pixels", "images", PIXELS))
        bytes_response = run_signature(make_predict_request(encode_image(IMAGE, "PNG"), b"text"))
    return pixels_response, bytes_response
