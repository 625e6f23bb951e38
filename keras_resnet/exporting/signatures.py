"""Builds the signatures of a SavedModel.

A model's images are encoded files or, if its `value_range` is per band, float32 arrays of raw values.
Throughout, `errors` is a string tensor `[batch]` with each image's rejection reason, or "" for a valid image.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import (
    InputRange,
    Preprocessing,
    ValueRange,
    get_band_count,
    is_per_band,
)
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.graph.introspection import get_display_names
from keras_resnet.image import graph_bands, graph_decode
from keras_resnet.image.decode import convert_channels, decode_center_crop, ensure_encoded
from keras_resnet.utils.types import Tensor

EMBEDDING_KEY = "embedding"  # the name of a signature and of its output
PIXELS_EMBEDDING_KEY = "pixels_embedding"

TensorFn = Callable[[Tensor], Tensor]
ResponseFn = Callable[[Tensor, Tensor], dict[str, Tensor]]  # maps (outputs, errors) to a signature's outputs


def make_tf_function(function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
    """Returns `function` as a `tf.function` with the input signature `specs` and without AutoGraph."""
    return tf.function(function, input_signature=specs, autograph=False)


def build_trackable_module(functions: Iterable[Any]) -> Any:
    """Returns a `tf.Module` that tracks the variables of the `tf.function`s, so that they can be saved."""
    module = tf.Module()
    graphs = [function.get_concrete_function() for function in functions]
    module.weights = [variable for graph in graphs for variable in graph.variables]
    return module


def make_input_spec(value_range: InputRange) -> tf.TensorSpec:
    """Returns the input of the signatures that take images of any size, such as "serving_default"."""
    if is_per_band(value_range):
        return tf.TensorSpec([None, None, None, len(value_range)], tf.float32, "images")
    return tf.TensorSpec([None], tf.string, "image_bytes")


def make_image_request(signature_name: str, image: Any, value_range: InputRange) -> SignatureRequest:
    """Returns a request with a batch of one `image`, which is encoded or is uint8 pixels, as a runner takes it."""
    if is_per_band(value_range):
        batch = graph_bands.to_raw_values(np.asarray(image)[None], value_range)
    else:
        batch = np.array([ensure_encoded(tf.convert_to_tensor(image)).numpy()], object)
    return SignatureRequest(signature_name, make_input_spec(value_range).name, batch)


def scale_input_bands(images: Tensor, value_range: InputRange) -> Tensor:
    """Returns a batch of `make_input_spec` as uint8 pixels if it has raw values, and otherwise unchanged."""
    if not is_per_band(value_range):
        return images
    # TF Serving does not check an input's shape, and a single band would be broadcast to all the ranges.
    images = tf.ensure_shape(images, make_input_spec(value_range).shape)
    return graph_bands.scale_raw_values(images, value_range)


def map_input_images(
    images: Tensor, value_range: InputRange, function: Callable[[Tensor], Any], default: Any
) -> tuple[Any, Tensor]:
    """Returns the stacked `function(image)` of each image, with `default` for a rejected one, and the `errors`.

    `images` is a batch of `make_input_spec`. `function` takes the argument of `wrap_image_tensor`.
    """
    if not is_per_band(value_range):
        return _map_encoded_images(images, value_range, function, default)
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, default)
    outputs = tf.map_fn(function, scale_input_bands(images, value_range), fn_output_signature=specs)
    return outputs, tf.fill(tf.shape(images)[:1], "")


def _map_encoded_images(
    image_bytes: Tensor, value_range: ValueRange | None, function: Callable[[Tensor], Any], default: Any
) -> tuple[Any, Tensor]:
    """Fails only if every image is rejected, since TF Serving returns one status for all the requests in a batch."""

    def process_image(data: Tensor) -> tuple[Any, Tensor]:
        error = graph_decode.get_rejection_reason(data)
        output = tf.cond(
            error == "", lambda: function(graph_decode.transcode_in_graph(data, value_range)), lambda: default
        )
        return output, error

    specs = (tf.nest.map_structure(tf.TensorSpec.from_tensor, default), tf.TensorSpec([], tf.string))
    outputs, errors = tf.map_fn(process_image, image_bytes, fn_output_signature=specs)
    with tf.control_dependencies([tf.Assert(tf.reduce_any(errors == ""), [errors])]):
        return tf.nest.map_structure(tf.identity, (outputs, errors))


def add_class_outputs(
    outputs: dict[str, Tensor], class_names: Sequence[str], errors: Tensor
) -> dict[str, Tensor]:
    """Returns `outputs`, which has "indices" and "scores" of shape `[batch, k]`, with their "classes" added.

    A rejected image has index -1, score 0 and its rejection reason as the class, in all `k` columns.
    """
    is_rejected = (errors != "")[:, None]
    indices = tf.where(is_rejected, -1, outputs["indices"])
    classes = tf.gather(["", *get_display_names(class_names)], indices + 1)
    classes = tf.where(is_rejected, errors[:, None], classes)
    scores = tf.where(is_rejected, 0.0, outputs["scores"])
    return {**outputs, "classes": classes, "indices": indices, "scores": scores}


def add_error_output(values: Tensor, errors: Tensor, name: str = "values") -> dict[str, Tensor]:
    """Returns `values` as `name` and `errors` as "error". A rejected image has zeros, since JSON has no NaN."""
    is_rejected = tf.reshape(errors != "", [-1] + [1] * (values.shape.rank - 1))
    return {name: tf.where(is_rejected, 0.0, values), "error": errors}


def build_network_signatures(
    network: TensorFn,
    output_name: str,
    preprocessing: Preprocessing,
    build_response: ResponseFn,
    embed: TensorFn | None,
) -> dict[str, Any]:
    """Returns the signatures of an image-level model, by name.

    Args:
        network: Maps uint8 `[batch, crop, crop, channels]` to the output of the "pixels" signature.
        output_name: The name of that output.
        preprocessing: How images are scaled and cropped.
        build_response: Builds the outputs of "serving_default", which takes images of any size.
        embed: Maps the same input to embeddings. If it is None, there are no embedding signatures.
    """
    size, channel_count = preprocessing.crop, len(preprocessing.mean)
    spec = tf.TensorSpec([None, size, size, channel_count], tf.uint8, "images")
    signatures = {"pixels": make_tf_function(lambda images: {output_name: network(images)}, spec)}
    if embed:
        signatures[PIXELS_EMBEDDING_KEY] = make_tf_function(
            lambda images: {EMBEDDING_KEY: embed(images)}, spec
        )
    value_range = preprocessing.value_range
    input_spec = make_input_spec(value_range)

    def crop_image(image: Tensor) -> Tensor:
        return decode_center_crop(image, preprocessing)

    @tf.function(input_signature=[input_spec], autograph=False)
    def decode_crops(images: Tensor) -> tuple[Tensor, Tensor]:
        blank = tf.zeros([size, size, get_band_count(value_range)], tf.uint8)
        crops, errors = map_input_images(images, value_range, crop_image, blank)
        return convert_channels(crops, channel_count), errors

    def build_image_signature(function: TensorFn, response_fn: ResponseFn) -> Any:
        def serve(images: Tensor) -> dict[str, Tensor]:
            crops, errors = decode_crops(images)
            return response_fn(function(crops), errors)

        return make_tf_function(serve, input_spec)

    signatures["serving_default"] = build_image_signature(network, build_response)
    if embed:
        embedding_response = functools.partial(add_error_output, name=EMBEDDING_KEY)
        signatures[EMBEDDING_KEY] = build_image_signature(embed, embedding_response)
    return signatures
