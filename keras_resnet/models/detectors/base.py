"""The interface of all detectors, and the only one that the detection task depends on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import keras

from keras_resnet.config.preprocessing import InputRange, parse_value_range
from keras_resnet.graph.executor import ExecutorFactory, GraphExecutor
from keras_resnet.graph.network import store_registered_name
from keras_resnet.graph.steps import build_graph
from keras_resnet.layers.normalize import Normalize
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True)
class DetectorForward:
    """A detector's forward pass as TensorFlow ops at one precision. `trunk` executes the model's `trunk`."""

    trunk: Callable[[Tensor], list[Tensor]]

    def detect_objects(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the detections in `images`, sorted by descending score and padded to `max_detections`.

        Args:
            images: RGB images in 0-255, of shape (batch, height, width, 3).

        Returns:
            A dict of float32 "boxes" (batch, max_detections, 4) as (x0, y0, x1, y1) in pixels, float32 "scores"
            and int32 class "indices" (batch, max_detections), and the int32 "count" (batch,) of valid entries.
        """
        raise NotImplementedError

    def compute_raw_scores(self, image: Tensor) -> dict[str, Tensor]:
        """Returns unthresholded outputs for one `image` (height, width, 3), to compare an export with its model.

        Their shapes do not depend on the image. "logits" has one row per box.
        """
        raise NotImplementedError


class DetectorModel(keras.Model):
    """The base class of detectors. Calling one returns the result of `DetectorForward.detect_objects`.

    Attributes:
        backbone: The feature extractor.
        trunk: The functional model of all layers that run once per image.
        class_names: The names of the object classes, without the background.
        image_size: The length that `predict`, `evaluate` and exports resize an image's shorter side to.
        longest_side: The maximum length of the longer side after resizing.
        max_detections: The maximum number of detections per image.
        score_threshold: The minimum score of the detections that `predict` and exports return.
    """

    backbone: Any
    trunk: keras.Model
    class_names: list[str]
    image_size: int
    longest_side: int
    max_detections: int
    score_threshold: float | None

    @property
    def value_range(self) -> InputRange:
        """The `value_range` of the backbone's preprocessing, or None."""
        layers = build_graph(self.backbone).get_layers(Normalize)
        value_range = layers[0].preprocessing.value_range if layers else None
        return parse_value_range(value_range, self.backbone.inputs[0].shape[-1])

    def get_structure(self) -> dict[str, Any]:
        """Returns the detector's settings, without the backbone's, for the metadata of an export."""
        raise NotImplementedError

    def build_forward(
        self,
        precision: str = "float32",
        training: bool = False,
        executor_factory: ExecutorFactory = GraphExecutor,
    ) -> DetectorForward:
        """Returns the forward pass, whose graphs are run by `executor_factory(graph, precision, training)`."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**{**config, "backbone": keras.saving.deserialize_keras_object(config["backbone"])})

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().save(filepath, *args, **kwargs)
        store_registered_name(self, filepath)

    def call(self, images: Tensor) -> dict[str, Tensor]:
        return self.build_forward().detect_objects(images)
