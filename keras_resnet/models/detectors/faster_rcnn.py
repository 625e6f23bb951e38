"""The layers and the serialization of Faster R-CNN (Ren et al., arXiv:1506.01497)."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import keras
from keras import layers

from keras_resnet.config.recipe import Detector
from keras_resnet.graph.executor import ExecutorFactory, GraphExecutor
from keras_resnet.graph.network import make_class_names, raise_recursion_limit
from keras_resnet.graph.steps import build_graph
from keras_resnet.layers.conv import Conv
from keras_resnet.layers.norm import BatchNorm
from keras_resnet.models import blocks, loading
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.detectors.faster_rcnn_forward import RcnnForward
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


def _apply_conv_with_bias(x: Tensor, name: str, filters: int, kernel_size: int) -> Tensor:
    initializer = keras.initializers.VarianceScaling(1.0, "fan_in", "uniform")
    return blocks.apply_conv(x, name, filters, kernel_size, use_bias=True, kernel_initializer=initializer)


def _make_rpn_conv(filters: int, kernel_size: int, name: str) -> Conv:
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return Conv(filters, kernel_size, 1, "same", "channels_last", kernel_initializer=initializer, name=name)


def _apply_predictor(x: Tensor, name: str, units: int, stddev: float) -> Tensor:
    initializer = keras.initializers.RandomNormal(stddev=stddev)
    return layers.Dense(units, kernel_initializer=initializer, name=name)(x)


def _build_feature_pyramid(levels: list[Tensor], width: int) -> list[Tensor]:
    """Returns the FPN outputs, each with `width` channels, for the backbone's `levels` from fine to coarse."""
    top_down: list[Tensor] = []
    for index in reversed(range(len(levels))):
        x = _apply_conv_with_bias(levels[index], f"fpn_lateral{index}", width, 1)
        if top_down:
            upsample = layers.UpSampling2D(data_format=blocks.CHANNELS_LAST, name=f"fpn_up{index}")
            x = blocks.add_tensors(x, upsample(top_down[0]), f"fpn{index}")
        top_down.insert(0, x)
    return [_apply_conv_with_bias(x, f"fpn_output{index}", width, 3) for index, x in enumerate(top_down)]


@keras.saving.register_keras_serializable("keras_resnet")
class FasterRCNN(DetectorModel):
    """A Faster R-CNN object detector on a backbone of any family (arXiv:1506.01497).

    The model takes RGB images in 0-255, of shape `(batch, height, width, 3)`. It returns a dict of detections,
    sorted by descending score and padded to `max_detections`:

    - `"boxes"`: `(batch, max_detections, 4)`, as `(x0, y0, x1, y1)` in pixels.
    - `"scores"`: `(batch, max_detections)`.
    - `"indices"`: `(batch, max_detections)`, the index of each class in `class_names`, or -1 for padding.
    - `"count"`: `(batch,)`, the number of detections that are not padding.

    Train it with `keras_resnet.train`. It requires the TensorFlow backend.

    Args:
        backbone: A model of any family, or a name or path that `keras_resnet.load` accepts.
        classes: The number of object classes, or a list of their names. The background is not counted.
        neck: `"fpn"` for a feature pyramid network, or `"c4"` to use the backbone's last stage as the box head.
        image_size: The length that `predict`, `evaluate` and exports resize an image's shorter side to.
        frozen_norm: Whether to freeze the batch norms of the backbone.
        score_threshold: The minimum score of the detections that `predict` and exports return. `train` sets it.
        name: The name of the model. The default is derived from the backbone and the neck.
        **settings: The other fields of `keras_resnet.Detector`, such as `anchor_sizes`.

    Raises:
        InputError: If the backbone is dilated or has only one stage, or FPN has too few `anchor_sizes`.

    Example:

    ```python
    backbone = keras_resnet.ResNet18(include_top=False, weights=None)
    model = keras_resnet.FasterRCNN(backbone, classes=["cat", "dog"], width=64, proposals=100)
    detections = model(np.zeros((1, 128, 128, 3), "float32"))
    print(detections["boxes"].shape, detections["count"])
    ```
    """

    def __init__(
        self,
        backbone: keras.Model | str | os.PathLike[str],
        classes: int | Sequence[str],
        neck: str = "fpn",
        *,
        image_size: int = 800,
        frozen_norm: bool = True,
        score_threshold: float | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        backbone = loading.load(backbone) if isinstance(backbone, str | os.PathLike) else backbone
        if not hasattr(backbone, "resnet_metadata") or backbone.outputs[0].shape[1:-1] != (None, None):
            backbone = loading.extract_backbone(backbone)
        super().__init__(name=name or f"faster_rcnn_{backbone.name}_{neck}")
        self.backbone = backbone
        self.class_names = make_class_names(classes)
        settings.setdefault("pool_size", 14 if neck == "c4" else 7)
        self.settings = Detector(neck, **settings)
        self.image_size = image_size
        self.frozen_norm = frozen_norm
        self.score_threshold = score_threshold
        self.longest_side = self.settings.longest_side
        self.max_detections = self.settings.max_detections
        for layer in backbone.layers:
            if frozen_norm and isinstance(layer, BatchNorm):
                layer.frozen, layer.trainable = True, False
        with raise_recursion_limit():
            self.trunk, self.head = self._build_trunk(), self._build_head()
        self.built = True

    def get_structure(self) -> dict[str, Any]:
        return asdict(self.settings)

    def get_feature_strides(self) -> list[int]:
        """Returns the strides of the feature maps that regions are pooled from."""
        metadata = self.backbone.resnet_metadata
        strides = [2 ** int(level[1:]) for level in metadata.pyramid]
        strides = strides if self.settings.neck == "fpn" else strides[-2:-1]
        if len(metadata.pyramid) < 2 or max(strides) > metadata.architecture.get("output_stride", 32):
            raise InputError("A detector's backbone needs two stages or more, and the default output_stride.")
        return strides

    def get_anchor_sizes(self) -> list[tuple[int, ...]]:
        """Returns the anchor sizes of each RPN level. FPN has an extra level, at twice the last stride."""
        sizes = self.settings.anchor_sizes
        if self.settings.neck == "c4":
            return [sizes]
        level_count = len(self.get_feature_strides()) + 1
        if len(sizes) < level_count:
            raise InputError(f"FPN needs {level_count} anchor_sizes, one per level, not {sizes}.")
        return [(size,) for size in sizes[:level_count]]

    def _build_trunk(self) -> keras.Model:
        """Returns a model from images to the RoI feature maps, followed by the RPN's output at each level."""
        levels, width = list(self.backbone.pyramid_outputs.values()), self.settings.width
        if self.settings.neck == "c4":
            roi_levels = rpn_levels = levels[-2:-1]
        else:
            roi_levels = _build_feature_pyramid(levels, width)
            rpn_levels = [*roi_levels, blocks.apply_average_pool(roi_levels[-1], "fpn_coarsest", 1, 2)]
        anchors_per_cell = len(self.settings.anchor_ratios) * len(self.get_anchor_sizes()[0])
        conv = _make_rpn_conv(width, 3, "rpn_conv")
        predictor = _make_rpn_conv(5 * anchors_per_cell, 1, "rpn_output")  # one logit and four offsets
        relu = layers.ReLU(name="rpn_relu")
        rpn_outputs = [predictor(relu(conv(x))) for x in rpn_levels]
        return keras.Model(self.backbone.input, [*roi_levels, *rpn_outputs], name="trunk")

    def _build_head(self) -> keras.Model:
        """Returns a model from RoI features to class logits (background first) and per-class box offsets."""
        settings, class_count = self.settings, len(self.class_names)
        if settings.neck == "c4":
            x = features = keras.Input((None, None, self.backbone.outputs[0].shape[-1]))
        else:
            features = keras.Input((settings.pool_size, settings.pool_size, settings.width))
            x = layers.Reshape((1, 1, settings.pool_size**2 * settings.width), name="box_flatten")(features)
            for name in ("box_fc1", "box_fc2"):
                x = blocks.apply_relu(_apply_conv_with_bias(x, name, settings.head_width, 1), name)
        x = layers.GlobalAveragePooling2D(blocks.CHANNELS_LAST, name="box_pool")(x)
        logits = _apply_predictor(x, "box_classes", class_count + 1, stddev=0.01)
        offset_count = 4 if settings.shared_offsets else 4 * class_count
        offsets = _apply_predictor(x, "box_offsets", offset_count, stddev=0.001)
        return keras.Model(features, [logits, offsets], name="head")

    def build_forward(
        self,
        precision: str = "float32",
        training: bool = False,
        executor_factory: ExecutorFactory = GraphExecutor,
    ) -> RcnnForward:
        head_graphs = [build_graph(self.head)]
        if self.settings.neck == "c4":  # the backbone's last stage runs on each region, before the head
            graph = build_graph(self.backbone)
            c4_layer_name = list(self.backbone.resnet_metadata.pyramid.values())[-2]
            head_graphs.insert(0, graph.slice_from(graph.get_output_id(c4_layer_name)))
        trunk = executor_factory(build_graph(self.trunk), precision, training)
        head = [executor_factory(graph, precision, training) for graph in head_graphs]
        return RcnnForward(trunk, head, self.get_feature_strides(), self.get_anchor_sizes(), self.settings)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "classes": list(self.class_names),
            "image_size": self.image_size,
            "frozen_norm": self.frozen_norm,
            "score_threshold": self.score_threshold,
            **json.loads(json.dumps(asdict(self.settings))),
        }
