"""The layers of DETR's transformer that Keras lacks, or whose Keras weight layout differs from the checkpoint's."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.utils.types import Tensor

ATTENTION_HEAD_COUNT = 8


class Attention(keras.layers.Layer):
    """Multi-head attention over projected `[queries, keys, values]`, each of shape (batch, tokens, width)."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        batch_size, width = ops.shape(inputs[0])[0], inputs[0].shape[-1]
        head_width = width // ATTENTION_HEAD_COUNT
        split_shape = (batch_size, -1, ATTENTION_HEAD_COUNT, head_width)
        queries, keys, values = (ops.transpose(ops.reshape(x, split_shape), (0, 2, 1, 3)) for x in inputs)
        scores = ops.matmul(queries / math.sqrt(head_width), ops.transpose(keys, (0, 1, 3, 2)))
        outputs = ops.transpose(ops.matmul(ops.softmax(scores), values), (0, 2, 1, 3))
        return ops.reshape(outputs, (batch_size, -1, width))

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return shapes[0]


class SinePositions(keras.layers.Layer):
    """Returns sinusoidal position encodings of shape (1, height * width, channels) for a feature map.

    Positions are in row-major order. The first half of the channels encodes the row, and the second the column.
    """

    def call(self, features: Tensor) -> Tensor:
        _, height, width, _ = ops.shape(features)
        axis_dim = features.shape[-1] // 2
        frequencies = (10_000 ** -(np.arange(axis_dim) // 2 * 2 / axis_dim)).astype(np.float32)
        phases = (np.arange(axis_dim) % 2 * math.pi / 2).astype(np.float32)  # every second sine is a cosine

        def encode_axis(length: Tensor) -> Tensor:
            angles = ops.cast(ops.arange(length) + 1, "float32") / ops.cast(length, "float32") * 2 * math.pi
            return ops.sin(angles[:, None] * frequencies + phases)

        rows = ops.broadcast_to(encode_axis(height)[:, None], (height, width, axis_dim))
        columns = ops.broadcast_to(encode_axis(width)[None], (height, width, axis_dim))
        return ops.reshape(ops.concatenate([rows, columns], -1), (1, -1, 2 * axis_dim))

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return None, None, shape[-1]


class ObjectQueries(keras.layers.Layer):
    """Returns `count` learned query embeddings, tiled to the batch size of its input."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.kernel = self.add_weight(shape=(shape[-1], self.count), name="kernel")

    def call(self, tokens: Tensor) -> Tensor:
        return ops.tile(ops.transpose(self.kernel)[None], (ops.shape(tokens)[0], 1, 1))

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], self.count, shape[-1]
