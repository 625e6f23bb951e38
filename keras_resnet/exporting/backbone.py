"""Exports a backbone. In float32, the SavedModel can be fine-tuned without this package and loaded back."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.data.image_dataset import Split
from keras_resnet.exporting import publishing, samples
from keras_resnet.exporting.saved_model import MAX_FEATURE_ERROR, build_export_executor, build_model_metadata
from keras_resnet.exporting.signatures import make_tf_function
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.network import raise_recursion_limit
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import round_to_uint8
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models import loading
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_CHECK_IMAGE_COUNT = 16


def _compare_features(
    backbone: keras.Model, run_signature: publishing.SignatureRunner, images: np.ndarray, precision: str
) -> dict[str, float]:
    """Returns the error of the exported feature maps for `images`, or raises if it is too large."""
    actual = run_signature(SignatureRequest("features", "images", images))
    with raise_recursion_limit():
        expected = keras.Model(backbone.input, backbone.pyramid_outputs)(images)
    pairs = [(np.asarray(features), actual[level]) for level, features in expected.items()]
    tolerance = MAX_FEATURE_ERROR[precision]
    if precision == "float32":
        return {"largest_difference": publishing.check_outputs_close("features", pairs, tolerance)}
    return {"relative_error": publishing.check_outputs_close("features", pairs, tolerance, np.linalg.norm)}


def export_backbone(model: keras.Model, target: ExportTarget, split: Split | None) -> Path:
    """Exports the backbone of `model`, and returns the new version directory.

    The "features" signature maps float32 `[batch, height, width, channels]`, from 0 to 255, to a float32
    feature map for each pyramid level.
    """
    if not any(isinstance(layer, Normalize) for layer in internals.flatten_layers(model)):
        raise InputError(f"{model.name} has no preprocessing. Build it with include_preprocessing=True.")
    backbone = loading.extract_backbone(model, norm="batch", frozen_stages=0)
    levels = backbone.resnet_metadata.pyramid
    graph = build_graph(backbone)
    graph = graph.slice_to(*map(graph.get_output_id, levels.values()))
    preprocessing = backbone.get_layer("normalize").preprocessing
    calibration, check_samples = samples.select_export_samples(
        split, target.is_int8, _CHECK_IMAGE_COUNT, preprocessing.value_range
    )
    is_trainable = target.precision == "float32"
    batches = calibration.make_crop_batches(preprocessing)
    executor = GraphExecutor(graph) if is_trainable else build_export_executor(graph, target, batches)

    def compute_features(images: Tensor) -> dict[str, Tensor]:
        feature_maps = executor(round_to_uint8(images) if target.is_int8 else images)
        return {level: tf.cast(x, tf.float32) for level, x in zip(levels, feature_maps, strict=True)}

    channel_count = backbone.inputs[0].shape[-1]
    spec = tf.TensorSpec([None, None, None, channel_count], tf.float32, "images")
    signature = make_tf_function(compute_features, spec)
    noise = np.random.default_rng(0).uniform(0, 255, (1, 65, 97, channel_count)).astype(np.float32)

    def compare(run_signature: publishing.SignatureRunner) -> dict[str, Any]:
        images = noise
        if split or not is_trainable:
            images = check_samples.make_crop_batches(preprocessing)[0].astype(np.float32)
        error = _compare_features(backbone, run_signature, images, target.precision)
        return {"images": len(images), "made_up_images": not split, **error}

    metadata = {"kind": "backbone", **build_model_metadata(backbone, preprocessing, target.precision)}
    module = None
    if is_trainable:
        metadata["variables"] = [weight.path for weight in backbone.weights]
        module = internals.create_autotrackable()
        module.variables = [weight.value for weight in backbone.weights]
        module.trainable_variables = [weight.value for weight in backbone.trainable_weights]
        module.features = module.serve = module.__call__ = signature
    signatures, warmup = {"features": signature}, [SignatureRequest("features", "images", noise)]
    return publishing.publish_saved_model(model, target.path, signatures, warmup, compare, metadata, module)
