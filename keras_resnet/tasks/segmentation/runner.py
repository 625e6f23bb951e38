"""Tiled segmenter inference, from an image of any size to its mask, for `evaluate`, `predict` and exports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange, get_band_count
from keras_resnet.config.recipe import Recipe, Segmenter
from keras_resnet.graph.executor import ExecutorFactory, GraphExecutor
from keras_resnet.graph.outputs import has_output_activation, has_probability_output
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import EncodedImage, ImageFunction, convert_channels
from keras_resnet.image.pillow_io import MAX_IMAGE_PIXELS
from keras_resnet.layers.resize import ResizeLike
from keras_resnet.tasks.losses import expand_binary_output
from keras_resnet.training.learner import get_value_range
from keras_resnet.utils.types import Tensor

# Maps uint8 (batch, height, width, bands) images to float32 (batch, height, width, classes) logits.
LogitsFn = Callable[[Tensor], Tensor]

# A tile's margin only provides context. The size and the margin are multiples of every stride, so that all
# tiles align with the feature grid of the full image.
TILE_SIZE, TILE_MARGIN, MAX_STRIDE = 1024, 192, 32


@dataclass(frozen=True)
class ResizeConfig:
    """How images are resized for the model: to `shorter_side` if that is set, and otherwise by `scale`."""

    scale: float = 1.0
    shorter_side: int | None = None

    @classmethod
    def from_model(cls, model: keras.Model) -> Self:
        """Returns the configuration in the metadata of `model`."""
        return cls(**model.resnet_metadata.sizing)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Returns the configuration in `recipe.segmenter`."""
        settings = recipe.segmenter or Segmenter()
        return cls(settings.scale, settings.shorter_side)

    def to_recipe_values(self) -> dict[str, Any]:
        """Returns the fields by recipe key."""
        return {"segmenter.scale": self.scale, "segmenter.shorter_side": self.shorter_side}

    def compute_scale(self, sizes: np.ndarray) -> Any:
        """Returns the scale factor for `sizes`, whose last axis is (height, width)."""
        return self.shorter_side / sizes.min(-1) if self.shorter_side else self.scale

    def compute_resized_size(self, size: Tensor) -> Tensor:
        """Returns the resized int32 (height, width). Upscaling stops at a tenth of `MAX_IMAGE_PIXELS`."""
        size = tf.cast(size, tf.float32)
        scale = self.shorter_side / tf.reduce_min(size) if self.shorter_side else self.scale
        scale = tf.minimum(scale, tf.maximum(1.0, tf.sqrt(MAX_IMAGE_PIXELS / 10 / tf.reduce_prod(size))))
        return tf.maximum(1, tf.cast(tf.round(size * scale), tf.int32))


@dataclass(frozen=True)
class SegmentationRunner:
    """A segmenter or its export, prepared for inference.

    Attributes:
        class_names: The class names, by index.
        predict_mask: Maps one encoded image or uint8 array to uint8 class indices at the image's size.
        value_range: The range by which the caller must scale a high-bit-depth or multi-band image.
    """

    class_names: Sequence[str]
    predict_mask: Callable[[Tensor], Tensor]
    value_range: InputRange


def to_multiclass_logits(output: Tensor, from_logits: bool) -> Tensor:
    """Returns float32 logits for at least two classes, from a model's logits or probabilities."""
    output = expand_binary_output(tf.cast(output, tf.float32), from_logits)
    return output if from_logits else tf.math.log(output + 1e-12)


def build_pixel_logits_fn(
    model: keras.Model,
    precision: str,
    executor_factory: ExecutorFactory = GraphExecutor,
    training: bool = False,
) -> LogitsFn:
    """Returns the logits function of `model`. A final softmax or sigmoid `Activation` layer is skipped."""
    graph = build_graph(model)
    from_logits = not has_probability_output(model)
    if has_output_activation(graph) and isinstance(graph.steps[-1].op, keras.layers.Activation):
        graph = graph.slice_to(graph.steps[-1].inputs[0])
        from_logits = True
    executor = executor_factory(graph, precision, training)
    channels = model.inputs[0].shape[-1]
    return lambda images: to_multiclass_logits(executor(convert_channels(images, channels))[0], from_logits)


def with_stride_padding(model: keras.Model, logits_fn: LogitsFn) -> LogitsFn:
    """Wraps `logits_fn` to pad images to a multiple of `MAX_STRIDE`, if `model` upsamples by fixed factors."""
    if build_graph(model).get_layers(ResizeLike):
        return logits_fn

    def pad_and_run(images: Tensor) -> Tensor:
        size = tf.shape(images)[1:3]
        padding = (size + MAX_STRIDE - 1) // MAX_STRIDE * MAX_STRIDE - size
        padded = tf.pad(images, [[0, 0], [0, padding[0]], [0, padding[1]], [0, 0]])
        return logits_fn(padded)[:, : size[0], : size[1]]

    return pad_and_run


def compute_max_untiled_size(tile_size: int = TILE_SIZE) -> int:
    """Returns the largest height or width that is processed in one piece: that of a tile with both margins."""
    return tile_size + 2 * TILE_MARGIN


def _resize_and_argmax(logits: Tensor, size: Tensor, scale: Tensor, translation: Tensor) -> Tensor:
    """Returns the uint8 argmax of the bilinearly resized `logits`, one class at a time to bound memory use."""
    planes = tf.transpose(logits, [2, 0, 1])

    def update_argmax(index: Tensor, max_logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        plane = planes[index][None, :, :, None]
        plane = tf.raw_ops.ScaleAndTranslate(
            images=plane, size=size, scale=scale, translation=translation, kernel_type="triangle"
        )
        plane = tf.reshape(plane, [-1])
        mask = tf.where(plane > max_logits, tf.cast(index, tf.uint8), mask)
        return index + 1, tf.maximum(max_logits, plane), mask

    pixel_count = tf.reduce_prod(size)
    state = (0, tf.fill([pixel_count], -np.inf), tf.zeros([pixel_count], tf.uint8))
    state = tf.while_loop(
        lambda index, *_: index < logits.shape[-1], update_argmax, state, parallel_iterations=1
    )
    return tf.reshape(state[-1], size)


def _concatenate_tiles(count: Tensor, predict_tile: Callable[[Tensor], Tensor]) -> Tensor:
    """Concatenates `count` masks vertically. They run sequentially, so that one's activations are held at a time."""
    _, tiles = tf.while_loop(
        lambda index, _: index < count,
        lambda index, tiles: (index + 1, tiles.write(index, predict_tile(index))),
        (0, tf.TensorArray(tf.uint8, count, infer_shape=False, element_shape=[None, None])),
        parallel_iterations=1,
    )
    return tiles.concat()


def predict_tiled_mask(
    source: EncodedImage, logits_fn: LogitsFn, resize_config: ResizeConfig, tile_size: int = TILE_SIZE
) -> Tensor:
    """Returns the uint8 (height, width) mask of `source` at its original size. A large image is tiled."""
    size = resize_config.compute_resized_size(source.size)
    image = source.resize(size)
    scale = tf.cast(source.size / size, tf.float32)
    tile_shape = tf.where(size <= compute_max_untiled_size(tile_size), size, tile_size)

    def to_source_point(point: Tensor) -> Tensor:
        point = tf.cast(point, tf.int64) * tf.cast(source.size, tf.int64) // tf.cast(size, tf.int64)
        return tf.cast(point, tf.int32)

    def predict_tile(row: Tensor, column: Tensor) -> Tensor:
        start = tf.stack([row, column]) * tile_shape
        end = tf.minimum(start + tile_shape, size)
        outer_start, outer_end = tf.maximum(0, start - TILE_MARGIN), tf.minimum(end + TILE_MARGIN, size)
        tile = image[outer_start[0] : outer_end[0], outer_start[1] : outer_end[1]]
        logits = logits_fn(tf.ensure_shape(tile, [None, None, source.band_count])[None])[0]

        def crop_mask() -> Tensor:
            inner = tf.slice(logits, tf.pad(start - outer_start, [[0, 1]]), tf.concat([end - start, [-1]], 0))
            return tf.cast(tf.argmax(inner, -1, tf.int32), tf.uint8)

        def resize_mask() -> Tensor:
            source_start = to_source_point(start)
            translation = tf.cast(outer_start, tf.float32) * scale - tf.cast(source_start, tf.float32)
            mask_size = tf.maximum(1, to_source_point(end) - source_start)
            return _resize_and_argmax(logits, mask_size, scale, translation)

        mask = tf.cond(tf.reduce_all(size == source.size), crop_mask, resize_mask)
        return tf.ensure_shape(mask, [None, None])

    def predict_row(row: Tensor) -> Tensor:
        transposed = _concatenate_tiles(column_count, lambda column: tf.transpose(predict_tile(row, column)))
        return tf.transpose(transposed)

    row_count, column_count = tf.unstack(-(-size // tile_shape))  # ceiling division
    return _concatenate_tiles(row_count, predict_row)[: source.size[0], : source.size[1]]


def build_runner_from_logits(model: keras.Model, logits_fn: LogitsFn) -> SegmentationRunner:
    """Returns a runner that applies `logits_fn`, with the classes and preprocessing of `model`."""
    resize_config, value_range = ResizeConfig.from_model(model), get_value_range(model)
    predict_mask = ImageFunction(
        lambda source: predict_tiled_mask(source, logits_fn, resize_config), get_band_count(value_range)
    )
    class_names = model.class_names if len(model.class_names) > 1 else ["background", *model.class_names]
    return SegmentationRunner(class_names, predict_mask, value_range)


def build_segmentation_runner(
    model: keras.Model, precision: str = "float32", executor_factory: ExecutorFactory = GraphExecutor
) -> SegmentationRunner:
    """Returns a runner for `model`, whose graph is run by an executor from `executor_factory`."""
    logits_fn = build_pixel_logits_fn(model, precision, executor_factory)
    return build_runner_from_logits(model, with_stride_padding(model, logits_fn))
