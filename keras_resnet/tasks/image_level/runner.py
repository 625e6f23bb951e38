"""Inference for image-level models: from input images to one row of scores each."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.analysis.gradcam import build_grad_cam_renderer
from keras_resnet.config.preprocessing import InputRange, Preprocessing
from keras_resnet.data.prediction_inputs import InputImage, InputImageGroup
from keras_resnet.graph import introspection
from keras_resnet.graph.executor import ExecutorFactory, FrozenExecutor, GraphExecutor
from keras_resnet.graph.outputs import infer_output_kind
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import ImageFunction, convert_channels
from keras_resnet.tasks.losses import expand_binary_output
from keras_resnet.training.strategy import distribute_over_devices
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_INFERENCE_BATCH_PIXELS = 32 * 224 * 224

# Maps a model's (batch, outputs) output and its kind, one of `OUTPUT_KINDS`, to float32 scores.
# Each task has one, which its training, evaluation, prediction and export all use.
ScoreActivation = Callable[[Tensor, str], Tensor]


def to_class_probabilities(output: Tensor, output_kind: str) -> Tensor:
    """Returns probabilities that sum to 1 over the classes. A single output scores the second of two classes."""
    scores = tf.cast(output, tf.float32)
    if output_kind == "logits":
        scores = tf.sigmoid(scores) if scores.shape[-1] == 1 else tf.nn.softmax(scores)
    return expand_binary_output(scores, from_logits=False)


def to_label_probabilities(output: Tensor, output_kind: str) -> Tensor:
    """Returns an independent probability for each label."""
    scores = tf.cast(output, tf.float32)
    return tf.sigmoid(scores) if output_kind == "logits" else scores


def to_values(output: Tensor, output_kind: str) -> Tensor:
    """Returns `output` as float32, without an activation."""
    return tf.cast(output, tf.float32)


@dataclass(frozen=True)
class ImageRunner:
    """A model or an export as functions from uint8 (batch, height, width, channels) images to float32 scores."""

    preprocessing: Preprocessing
    class_names: Sequence[str]
    score_fn: Callable[[Tensor], Tensor]  # for crops of `preprocessing.crop` pixels
    dense_score_fn: Callable[[Tensor], Tensor] | None = None  # for any size; averages over all positions
    model: keras.Model | None = None  # None for an export
    weight_snapshot: Sequence[tuple[keras.Variable, Tensor]] = ()  # replaces the model's weights in Grad-CAM

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return len(self.preprocessing.mean)

    @property
    def value_range(self) -> InputRange:
        """The range by which the caller must scale a high-bit-depth or multi-band image."""
        return self.preprocessing.value_range

    @property
    def batch_size(self) -> int:
        """The default batch size, which bounds the pixels per batch."""
        return min(256, max(1, _INFERENCE_BATCH_PIXELS // self.preprocessing.crop**2))

    @functools.cached_property
    def crop_fn(self) -> ImageFunction:
        """The function from an image to its uint8 (crop, crop, bands) center crop."""
        preprocessing = self.preprocessing
        return ImageFunction(lambda image: image.crop_center(preprocessing), self.channels)

    @functools.cached_property
    def gradcam_fn(self) -> Callable[[Tensor, int], Image.Image]:
        """The function from a crop and a class index to a Grad-CAM overlay."""
        if self.model is None:
            raise InputError("An export is frozen for serving. Give --explain the run that it came from.")
        render_heat_map = build_grad_cam_renderer(self.model)

        def render_with_snapshot(crop: Tensor, class_index: int) -> Image.Image:
            with keras.StatelessScope(self.weight_snapshot):
                return render_heat_map(crop, class_index)

        return render_with_snapshot

    def score_images(self, images: InputImageGroup) -> Iterator[tuple[InputImage, np.ndarray]]:
        """Yields each decodable image with the (classes,) scores of its center crop, in input order."""
        crops = images.map_images(self.crop_fn, self.value_range, use_threads=True)
        while batch := list(itertools.islice(crops, self.batch_size)):
            pixels = np.stack([crop for _, crop in batch])
            scores = self.score_fn(convert_channels(tf.constant(pixels), self.channels)).numpy()
            yield from zip((image for image, _ in batch), scores, strict=True)


def build_image_runner(
    model: keras.Model,
    class_names: Sequence[str],
    to_scores: Callable[[Tensor], Tensor],
    precision: str = "float32",
    executor_factory: ExecutorFactory = GraphExecutor,
    devices: Sequence[str] = (),
) -> ImageRunner:
    """Returns a runner that applies `to_scores` to the output of `model`, and splits batches over `devices`."""
    graph, preprocessing = build_graph(model), introspection.preprocessing_of(model)
    executor = executor_factory(graph, precision)

    def score_crops(images: Tensor) -> Tensor:
        return to_scores(executor(images)[0])

    def score_all_positions(images: Tensor) -> Tensor:
        feature_id = introspection.find_last_feature_map(graph)
        features = tf.cast(executor_factory(graph.slice_to(feature_id), precision)(images)[0], tf.float32)
        window_size = graph.get_shape(feature_id)[1] or math.ceil(preprocessing.crop / 32)
        pooled = tf.nn.avg_pool2d(features, window_size, 1, "VALID")
        head = GraphExecutor(graph.slice_from(feature_id))
        scores = to_scores(head(tf.reshape(pooled, [-1, 1, 1, features.shape[-1]]))[0])
        return tf.reduce_mean(tf.reshape(scores, [tf.shape(images)[0], -1, len(class_names)]), axis=1)

    def compile_function(function: Callable[[Tensor], Tensor], image_size: int | None) -> Callable:
        spec = tf.TensorSpec([None, image_size, image_size, len(preprocessing.mean)], tf.uint8)
        distributed = distribute_over_devices(function, devices)
        return tf.function(distributed, input_signature=[spec], autograph=False)

    # TensorFlow copies a variable's buffer on write, so the snapshot takes no memory until the model changes.
    frozen_weights = model.weights if isinstance(executor, FrozenExecutor) else []
    snapshot = [(weight, tf.convert_to_tensor(weight.value)) for weight in frozen_weights]
    score_fn = compile_function(score_crops, preprocessing.crop)
    dense_score_fn = compile_function(score_all_positions, None)
    return ImageRunner(preprocessing, class_names, score_fn, dense_score_fn, model, snapshot)


def build_classification_runner(
    model: keras.Model,
    precision: str = "float32",
    executor_factory: ExecutorFactory = GraphExecutor,
    devices: Sequence[str] = (),
) -> ImageRunner:
    """Returns a runner for class probabilities. Raises `InputError` if `model` is not a classifier."""
    output_kind = infer_output_kind(model)
    if output_kind == "values":
        raise InputError(
            f"{model.name} is not a classifier: it has no softmax or sigmoid at its end, and no class names. "
            "To give a backbone a classification head, train on it with --model. If it returns logits, "
            "add a Softmax layer, or export it with --outputs logits and use the export."
        )
    class_names = introspection.get_model_class_names(model)
    to_scores = functools.partial(to_class_probabilities, output_kind=output_kind)
    return build_image_runner(model, class_names, to_scores, precision, executor_factory, devices)
