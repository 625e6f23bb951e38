"""`embed`: computes L2-normalized image embeddings with a model of any task."""

import os
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.api.model_loading import ModelLike, check_exported_precision, find_export_version
from keras_resnet.data.prediction_inputs import iter_input_groups
from keras_resnet.exporting.loading import load_export, parse_export_preprocessing
from keras_resnet.exporting.signatures import EMBEDDING_KEY, PIXELS_EMBEDDING_KEY, make_tf_function
from keras_resnet.graph import introspection
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.precision import resolve_precision
from keras_resnet.graph.steps import build_graph
from keras_resnet.models import loading
from keras_resnet.tasks import registry
from keras_resnet.tasks.image_level.runner import ImageRunner
from keras_resnet.utils import files, overwrite_guard
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


def _build_keras_embedder(model: keras.Model, precision: str) -> ImageRunner:
    network, is_output_embedding = registry.infer_model_task(model).get_embedding_model(model)
    graph, preprocessing = build_graph(network), introspection.preprocessing_of(network)
    if not is_output_embedding:
        graph = graph.slice_to(introspection.find_last_feature_map(graph))
    executor = FrozenExecutor(graph, precision)
    spec = tf.TensorSpec([None, preprocessing.crop, preprocessing.crop, len(preprocessing.mean)], tf.uint8)
    embed_batch = make_tf_function(lambda images: introspection.pool_embeddings(executor(images)[0]), spec)
    return ImageRunner(preprocessing, (), embed_batch)


def _build_export_embedder(version: Path) -> ImageRunner:
    saved_model, metadata = load_export(version, preprocessing=dict)
    name = {"values": "pixels", "backbone": "features"}.get(metadata["kind"], PIXELS_EMBEDDING_KEY)
    if name not in saved_model.signatures:
        raise InputError(f"{version} has no `{EMBEDDING_KEY}` signature. Use the run that it came from.")

    def embed_batch(images: Tensor) -> Tensor:
        outputs = saved_model.signatures[name](tf.cast(images, tf.float32) if name == "features" else images)
        return introspection.pool_embeddings(outputs[max(outputs)])  # the last level of a feature pyramid

    return ImageRunner(parse_export_preprocessing(version, metadata), (), embed_batch)


def build_embedder(model: ModelLike, precision: str) -> ImageRunner:
    """Returns a runner whose scores are the embeddings of `model`."""
    if version := find_export_version(model):
        check_exported_precision(version, precision)
        return _build_export_embedder(version)
    return _build_keras_embedder(loading.load_trained_model(model), resolve_precision(precision))


def compute_embeddings(embedder: ImageRunner, images: Any, strict: bool = False) -> dict[str, Any]:
    """Returns the result of `embed` for `images`. With `strict`, an unreadable image raises `InputError`."""
    names, vectors, errors = [], [], {}
    for group in iter_input_groups(images, embedder.value_range):
        for image, vector in embedder.score_images(group):
            names.append(image.file or f"image {image.index}")
            vectors.append(vector)
        for index, (file, error) in sorted(group.failures.items()):
            if strict:
                raise InputError(f"{file or f'Image {index}'} cannot be used: {error}.")
            errors[file or f"image {index}"] = error
    matrix = np.stack(vectors) if vectors else np.zeros((0, 0), np.float32)
    return {"files": names, "vectors": matrix, "left_out": errors}


def embed(
    model: ModelLike, paths: Any, to: str | os.PathLike[str] | None = None, *, precision: str = "float32"
) -> dict[str, Any]:
    """Computes an L2-normalized embedding of each image, for similarity search or clustering.

    Args:
        model: A Keras model, a model name, a run directory, a model file or a SavedModel, of any task.
        paths: The images, in any form that `predict` accepts.
        to: A .npz output file for the arrays `files` and `vectors`.
        precision: The compute precision: `"float32"`, `"bfloat16"`, `"float16"` or `"auto"`.

    Returns:
        A dict. `"vectors"` is a float32 array of shape `(image_count, embedding_size)`. `"files"` has the file
        of each row, or a name such as `"image 0"` for an in-memory image. `"left_out"` maps each unreadable
        image to its error.

    Example:
        ```python
        vectors = keras_resnet.embed("resnet18", "photos/val")["vectors"]
        cosine_similarities = vectors @ vectors.T
        ```
    """
    path = files.to_local_path(to, "--to") if to else None
    if path:
        if path.suffix != ".npz":
            raise InputError(f"--to must name a .npz file, not {path}.")
        overwrite_guard.check_embeddings_overwrite(path)
    result = compute_embeddings(build_embedder(model, precision), paths)
    if path and result["files"]:
        with files.write_atomically(path) as temp_path:
            np.savez(temp_path, files=np.array(result["files"]), vectors=result["vectors"])
            with zipfile.ZipFile(temp_path, "a") as archive:
                archive.comment = overwrite_guard.EMBEDDINGS_MARKER
    return result
