"""Detector inference, from an image to boxes in its original pixels, for `evaluate`, `predict` and exports."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange, get_band_count, is_per_band
from keras_resnet.graph.executor import ExecutorFactory, GraphExecutor
from keras_resnet.image.decode import EncodedImage, ImageFunction, convert_channels
from keras_resnet.models.detectors import box_ops
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.tasks.detection.average_precision import Detections
from keras_resnet.utils.types import Tensor

DEFAULT_IMAGE_SIZE = 800  # the shorter side, if the recipe has no `image_size`
DEFAULT_SCORE_THRESHOLD = 0.5  # for displayed boxes, if the model has no `score_threshold`


@dataclass(frozen=True)
class DetectionRunner:
    """A detector or its export, prepared for inference.

    Attributes:
        class_names: The class names, by index.
        detect_objects: Maps one encoded image or uint8 array to padded "boxes" (xyxy), "scores" and
            "indices", and their valid "count". The outputs have no batch axis.
        value_range: The range by which the caller must scale a high-bit-depth or multi-band image.
        score_threshold: The calibrated score threshold, if there is one.
        device_count: The number of `detect_objects` calls that can run concurrently.
    """

    class_names: Sequence[str]
    detect_objects: Callable[[Tensor], dict[str, Tensor]]
    value_range: InputRange
    score_threshold: float | None
    device_count: int = 1

    @property
    def display_threshold(self) -> float:
        """The minimum score of the boxes that are drawn or printed by default."""
        return self.score_threshold or DEFAULT_SCORE_THRESHOLD

    def predict_detections(self, image: Tensor) -> Detections:
        """Returns the outputs of `detect_objects` as NumPy arrays without padding."""
        outputs = {name: value.numpy() for name, value in self.detect_objects(image).items()}
        return Detections(*(outputs[name][: outputs["count"]] for name in Detections._fields))


def compute_detector_input_size(size: Tensor, shorter_side: int, longest_side: int) -> Tensor:
    """Scales each (height, width) in `size` to `shorter_side`, or less if it would exceed `longest_side`."""
    size = tf.cast(size, tf.float32)
    min_side, max_side = tf.reduce_min(size, -1, keepdims=True), tf.reduce_max(size, -1, keepdims=True)
    scale = tf.minimum(shorter_side / min_side, longest_side / max_side)
    return tf.maximum(1, tf.cast(tf.round(size * scale), tf.int32))


def resize_for_detector(source: EncodedImage, model: DetectorModel) -> Tensor:
    """Returns `source` as a uint8 (height, width, channels) input for `model`."""
    image = source.resize(compute_detector_input_size(source.size, model.image_size, model.longest_side))
    image = tf.ensure_shape(image, [None, None, source.band_count])
    return convert_channels(image, model.backbone.inputs[0].shape[-1])


def build_detection_runner(
    model: DetectorModel,
    precision: str = "float32",
    executor_factory: ExecutorFactory = GraphExecutor,
    devices: Sequence[str] = (),
) -> DetectionRunner:
    """Returns a runner for `model`. With `devices`, which it uses round-robin, it takes only what files load as."""
    forward = model.build_forward(precision, executor_factory=executor_factory)
    value_range = model.value_range

    def build_detect_fn(device: str | None) -> ImageFunction:
        def detect_objects(source: EncodedImage) -> dict[str, Tensor]:
            image = resize_for_detector(source, model)
            with tf.device(device):
                outputs = {name: value[0] for name, value in forward.detect_objects(image[None]).items()}
            scale = box_ops.to_box_scale(source.size) / box_ops.to_box_scale(tf.shape(image)[:2])
            return {**outputs, "boxes": box_ops.clip_boxes(outputs["boxes"] * scale, source.size)}

        return ImageFunction(detect_objects, get_band_count(value_range))

    class_names = list(model.class_names)
    runner = DetectionRunner(class_names, build_detect_fn(None), value_range, model.score_threshold)
    if not devices:
        return runner
    detect_fns = map(build_detect_fn, devices)
    tf_functions = [fn.decoded_fn if is_per_band(value_range) else fn.encoded_fn for fn in detect_fns]
    functions = itertools.cycle([function.get_concrete_function() for function in tf_functions])
    return replace(runner, detect_objects=lambda image: next(functions)(image), device_count=len(devices))
