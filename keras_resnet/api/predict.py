"""`predict` and `Predictor`: inference on image files and in-memory images, for every task."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_resnet.api.embed import build_embedder, compute_embeddings
from keras_resnet.api.model_loading import ModelLike, open_model
from keras_resnet.data.prediction_inputs import InputImageGroup, is_image_stream, iter_input_groups
from keras_resnet.tasks.base import PredictionRow, Runner, Task
from keras_resnet.tasks.image_level.runner import ImageRunner
from keras_resnet.utils.errors import InputError

OptionalPath = str | os.PathLike[str] | None


def predict(
    model: ModelLike,
    paths: Any,
    top: int | None = None,
    *,
    precision: str = "float32",
    min_score: float | None = None,
    explain: OptionalPath = None,
    draw: OptionalPath = None,
    masks: OptionalPath | bool = None,
    coco: OptionalPath = None,
) -> list[PredictionRow]:
    """Loads a model and returns its prediction for each image. For repeated calls, use a `Predictor`.

    Args:
        model: A Keras model, a model name, a run directory, a model file or a SavedModel.
        paths: One or several files, directories, encoded images (`bytes`), arrays or PIL images.
        top: The number of classes that a classifier returns per image. Defaults to 5, or to all labels for
            multi-label classification.
        precision: The compute precision: `"float32"`, `"bfloat16"`, `"float16"` or `"auto"`.
        min_score: The score threshold for boxes or for multi-label classes. For a detector, it defaults to the
            model's calibrated threshold, or else to 0.05.
        explain: An output directory for a classifier's Grad-CAM heat maps.
        draw: An output directory for the images with their boxes or masks drawn on them.
        masks: An output directory for a segmenter's masks, as PNG files of class indices, or True to return
            each `"mask"` as an array of shape `(height, width)`.
        coco: A new output file for a detector's boxes, as COCO annotations.

    Returns:
        A dict per image, in input order, whose `"file"` is None for an in-memory image. A classifier adds
        `"classes"`, `"indices"` and `"scores"`, by descending score. A detector also adds `"boxes"`, each
        `[x0, y0, x1, y1]` in pixels. A segmenter has `"shares"`, each class's fraction of the pixels, instead of
        `"scores"`. A regressor adds `"targets"` and `"values"`. An unreadable image adds only `"error"`.

    Raises:
        InputError: If the model cannot be loaded, or if an option does not apply to its task.

    Example:
        ```python
        [row] = keras_resnet.predict("resnet18", "photo.jpg", top=3)
        print(row["classes"], row["scores"])
        ```
    """
    handle = open_model(model)
    options = handle.task.validate_predict_options(
        top=top, min_score=min_score, explain=explain, draw=draw, masks=masks, coco=coco
    )
    return list(_iter_prediction_rows(handle.task, handle.build_runner(precision), paths, options))


class Predictor:
    """A model that is loaded once for repeated, thread-safe inference.

    It holds a copy of the weights, so further training of a Keras model does not change its predictions.

    Args:
        model: A Keras model, a model name, a run directory, a model file or a SavedModel.
        precision: The compute precision: `"float32"`, `"bfloat16"`, `"float16"` or `"auto"`.
        **options: Defaults for `top`, `min_score`, `explain`, `draw`, `masks` and `coco`, as in `predict`.

    Attributes:
        class_names: The model's classes, as they appear in predictions.

    Example:
        ```python
        predictor = keras_resnet.Predictor("resnet18", top=1)
        for frame in np.zeros((2, 240, 320, 3), np.uint8):
            print(predictor(frame)[0]["classes"])
        ```
    """

    def __init__(self, model: ModelLike, precision: str = "float32", **options: Any) -> None:
        self._model_handle = open_model(model)
        self._precision = precision
        self.task = self._model_handle.task
        self._options = self.task.validate_predict_options(**options)
        self._runner = self._model_handle.build_runner(precision)
        self.class_names = self.task.get_display_names(self._runner)
        self.display_options = self.task.get_text_options(self._runner)  # the defaults for `for_people`
        self._embedder: ImageRunner | None = None
        self._embedder_lock = threading.Lock()
        # The caller may keep training a Keras model, so its weights are copied now and not on first use.
        if isinstance(model, keras.Model):
            with contextlib.suppress(InputError):  # `embed` raises it again, if the model has no features
                self._embedder = build_embedder(model, precision)

    def __call__(self, images: Any, **options: Any) -> list[PredictionRow]:
        """Returns the prediction for each image.

        Args:
            images: One or several files, directories, encoded images (`bytes`), arrays or PIL images.
            **options: Options of `predict`, which override those of the constructor.

        Returns:
            A dict per image, in input order, as `predict` returns them.

        Example:
            ```python
            predictor = keras_resnet.Predictor("resnet18")
            print(predictor("photo.jpg", top=3))
            ```
        """
        return list(self.rows(images, **options))

    def rows(self, images: Any, for_people: bool = False, **options: Any) -> Iterator[PredictionRow]:
        """Yields the prediction for each image as soon as it is computed.

        Args:
            images: The images, as for a call. An iterator, such as a camera's generator, is advanced only after
                the predictions for its previous item have been yielded.
            for_people: Whether `min_score` defaults to the display threshold, which omits low-scoring boxes and
                labels.
            **options: Options of `predict`, which override those of the constructor.

        Returns:
            An iterator of dicts, in input order, as `predict` returns them.

        Example:
            ```python
            for row in keras_resnet.Predictor("resnet18").rows("photos/val"):
                print(row["file"], row["classes"][0])
            ```
        """
        defaults = self.display_options if for_people else {}
        options = defaults | self._options | self.task.validate_predict_options(**options)
        yield from _iter_prediction_rows(self.task, self._runner, images, options)

    def embed(self, images: Any) -> np.ndarray:
        """Returns the L2-normalized embedding of each image.

        Args:
            images: The images, as for a call.

        Returns:
            A float32 array of shape `(image_count, embedding_size)`.

        Raises:
            InputError: If an image is unreadable, or if the model has no features to embed with.

        Example:
            ```python
            print(keras_resnet.Predictor("resnet18").embed("photo.jpg").shape)
            ```
        """
        with self._embedder_lock:
            if self._embedder is None:
                self._embedder = build_embedder(self._model_handle.source, self._precision)
        return compute_embeddings(self._embedder, images, strict=True)["vectors"]


def _iter_prediction_rows(task: Task, runner: Runner, images: Any, options: dict) -> Iterator[PredictionRow]:
    """Yields a prediction or an error for each image, in input order."""
    if "coco" in options and is_image_stream(images):  # one file describes all images, so they form one group
        images = _collect_stream_paths(images)
    for group in iter_input_groups(images, runner.value_range):
        next_index = group.start_index
        for image, row in task.predict(runner, group, **options):
            yield from _iter_error_rows(group, next_index, image.index)
            frame_fields = {"frame_count": image.frame_count} if image.frame_count > 1 else {}
            yield {"file": image.file, **row, **frame_fields}
            next_index = image.index + 1
        yield from _iter_error_rows(group, next_index, group.end_index)


def _iter_error_rows(group: InputImageGroup, start_index: int, end_index: int) -> Iterator[PredictionRow]:
    for index in range(start_index, end_index):
        file, error = group.failures[index]
        yield {"file": file, "error": error}


def _collect_stream_paths(stream: Iterable[Any]) -> list[Any]:
    """Returns the paths in `stream`. Raises at the first in-memory image, since the stream may be infinite."""
    paths = []
    for item in stream:
        if not isinstance(item, str | os.PathLike):
            raise InputError("coco records file names, so it does not apply to images in memory. Pass paths.")
        paths.append(item)
    return paths
