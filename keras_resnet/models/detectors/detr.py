"""DETR (Carion et al., arXiv:2005.12872), for COCO's classes. Layers are named after its checkpoint's keys."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_resnet.config import pretrained_weights
from keras_resnet.graph.executor import ExecutorFactory, GraphExecutor
from keras_resnet.graph.network import raise_recursion_limit
from keras_resnet.graph.steps import build_graph
from keras_resnet.layers.transformer import Attention, ObjectQueries, SinePositions
from keras_resnet.models import blocks, zoo
from keras_resnet.models.detectors.base import DetectorForward, DetectorModel
from keras_resnet.models.weights import pytorch, sources
from keras_resnet.utils import coco
from keras_resnet.utils.types import Tensor

_HIDDEN_DIM = 256
_QUERY_COUNT = 100
_LOGIT_COUNT = 92  # one per COCO category id, including unused ids, and the last for "no object"


def _add_and_normalize(x: Tensor, branch: Tensor, name: str) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-5, name=f"{name}_layer_norm")(x + branch)


def _apply_attention(x: Tensor, x_pos: Tensor, memory: Tensor, memory_pos: Tensor, name: str) -> Tensor:
    """Applies attention from `x` to `memory`. Position encodings are added to queries and keys, but not to values."""
    inputs = {"q": x + x_pos, "k": memory + memory_pos, "v": memory}
    projections = [layers.Dense(_HIDDEN_DIM, name=f"{name}_{key}_proj")(inputs[key]) for key in inputs]
    y = Attention(name=name)(projections)
    return _add_and_normalize(x, layers.Dense(_HIDDEN_DIM, name=f"{name}_out_proj")(y), name)


def _apply_feed_forward(x: Tensor, name: str) -> Tensor:
    hidden = layers.Dense(8 * _HIDDEN_DIM, "relu", name=f"{name}_fc1")(x)
    return _add_and_normalize(x, layers.Dense(_HIDDEN_DIM, name=f"{name}_fc2")(hidden), f"{name}_final")


def _build_transformer(features: Tensor, depth: int) -> list[Tensor]:
    """Returns each query's logits, and its box as (center x, center y, width, height) relative to the image."""
    features = blocks.apply_conv(features, "input_projection", _HIDDEN_DIM, 1, use_bias=True)
    memory = layers.Reshape((-1, _HIDDEN_DIM), name="tokens")(features)
    positions = SinePositions(name="positions")(features)
    for index in range(depth):
        name = f"encoder_layers_{index}"
        memory = _apply_attention(memory, positions, memory, positions, f"{name}_self_attn")
        memory = _apply_feed_forward(memory, name)
    queries = ObjectQueries(_QUERY_COUNT, name="query_position_embeddings")(memory)
    x = keras.ops.zeros_like(queries)
    for index in range(depth):
        name = f"decoder_layers_{index}"
        x = _apply_attention(x, queries, x, queries, f"{name}_self_attn")
        x = _apply_feed_forward(_apply_attention(x, queries, memory, positions, f"{name}_encoder_attn"), name)
    boxes = x = layers.LayerNormalization(epsilon=1e-5, name="decoder_layernorm")(x)
    for index, (units, activation) in enumerate(
        [(_HIDDEN_DIM, "relu"), (_HIDDEN_DIM, "relu"), (4, "sigmoid")]
    ):
        boxes = layers.Dense(units, activation, name=f"bbox_predictor_layers_{index}")(boxes)
    return [layers.Dense(_LOGIT_COUNT, name="class_labels_classifier")(x), boxes]


@dataclass(frozen=True)
class DetrForward(DetectorForward):
    """The forward pass of a `Detr`. Every query is a detection, and there is no NMS."""

    def detect_objects(self, images: Tensor) -> dict[str, Tensor]:
        logits, relative_boxes = (tf.cast(output, tf.float32) for output in self.trunk(images))
        class_scores = tf.gather(tf.nn.softmax(logits), coco.COCO_CATEGORY_IDS, axis=2)
        scores, order = tf.math.top_k(tf.reduce_max(class_scores, 2), _QUERY_COUNT)
        indices = tf.gather(tf.argmax(class_scores, 2, tf.int32), order, batch_dims=1)
        centers, sizes = tf.split(tf.gather(relative_boxes, order, batch_dims=1), 2, axis=2)
        corners = tf.clip_by_value(tf.concat([centers - sizes / 2, centers + sizes / 2], 2), 0.0, 1.0)
        boxes = corners * tf.cast(tf.gather(tf.shape(images), [2, 1, 2, 1]), tf.float32)
        count = tf.fill(tf.shape(images)[:1], _QUERY_COUNT)
        return {"boxes": boxes, "scores": scores, "indices": indices, "count": count}

    def compute_raw_scores(self, image: Tensor) -> dict[str, Tensor]:
        logits, boxes = (tf.reshape(x, [_QUERY_COUNT, x.shape[-1]]) for x in self.trunk(image[None]))
        # Rounding errors can move an object to another query, so the results must not depend on query order.
        return {"logits": tf.sort(logits, 0), "boxes": tf.reduce_mean(boxes, 0)}


@keras.saving.register_keras_serializable("keras_resnet")
class Detr(DetectorModel):
    """A DETR object detector for the 80 COCO classes, for inference only (arXiv:2005.12872).

    The model takes RGB images in 0-255 and returns the same dict as `keras_resnet.FasterRCNN`, with one detection
    for each of its 100 queries. `model.trunk` returns the raw logits and boxes of all queries.

    The constructor initializes the transformer randomly. For the published weights, call
    `keras_resnet.load("detr-resnet50")`. It requires the TensorFlow backend.

    Args:
        backbone: A model of any family, built with `include_top=False`.
        depth: The number of layers in the encoder, and in the decoder.
        score_threshold: The minimum score of the detections that `predict` and exports return.

    Example:

    ```python
    backbone = keras_resnet.ResNet18(include_top=False, weights=None)
    model = keras_resnet.Detr(backbone, depth=1)
    detections = model(np.zeros((1, 64, 64, 3), "float32"))
    print(detections["boxes"].shape)
    ```
    """

    untrainable_reason = (
        "DETR cannot be fine-tuned here, since that takes hours even on a small dataset. "
        "Omit --model to train a Faster R-CNN, or initialize one from DETR's backbone with "
        f"--model resnet50 --weights {pretrained_weights.DETR_CHECKPOINT.name}."
    )

    def __init__(self, backbone: keras.Model, depth: int = 6, score_threshold: float = 0.85) -> None:
        super().__init__(name=f"detr_{backbone.name}")
        self.backbone = backbone
        self.depth = depth
        self.score_threshold = score_threshold
        self.class_names = list(coco.COCO_CLASS_NAMES)
        self.image_size, self.longest_side = 800, 1333
        self.max_detections = _QUERY_COUNT
        with raise_recursion_limit():
            outputs = _build_transformer(backbone.outputs[0], depth)
            self.trunk = keras.Model(backbone.input, outputs, name="trunk")
        self.built = True

    def get_structure(self) -> dict[str, Any]:
        return {"kind": "detr", "depth": self.depth}

    def build_forward(
        self,
        precision: str = "float32",
        training: bool = False,
        executor_factory: ExecutorFactory = GraphExecutor,
    ) -> DetrForward:
        return DetrForward(executor_factory(build_graph(self.trunk), precision, training))

    def get_config(self) -> dict[str, Any]:
        backbone = keras.saving.serialize_keras_object(self.backbone)
        return {"backbone": backbone, "depth": self.depth, "score_threshold": self.score_threshold}


def load_pretrained_detr() -> Detr:
    """Returns DETR with a ResNet-50 backbone and the published COCO weights."""
    model = Detr(zoo.ResNet50(include_top=False, weights=None, norm="frozen"))
    path = sources.fetch_checkpoint(pretrained_weights.DETR_CHECKPOINT.name)
    pytorch.load_torch_weights(path, model.trunk.layers)
    return model
