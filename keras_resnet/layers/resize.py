"""A layer that resizes one feature map to the size of another."""

from typing import Any

import keras
from keras import ops

from keras_resnet.utils.types import Tensor


@keras.saving.register_keras_serializable("keras_resnet")
class ResizeLike(keras.layers.Layer):
    """Takes `[x, reference]`, upsamples `x` by an integer factor, and crops it to the size of `reference`."""

    def __init__(self, interpolation: str = "bilinear", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.interpolation = interpolation

    def call(self, inputs: list[Tensor]) -> Tensor:
        x, reference = inputs
        height, width = ops.shape(reference)[1:3]
        # A stride rounds sizes up, so resizing to the exact size would shift the bottom and right edges.
        # The ceiling division avoids negative operands, which tf2onnx rounds in the wrong direction.
        size_pairs = zip(ops.shape(x)[1:3], (height, width), strict=True)
        size = [(target + source - 1) // source * source for source, target in size_pairs]
        resized = ops.image.resize(x, size, self.interpolation, data_format="channels_last")
        return ops.cast(resized[:, :height, :width], x.dtype)

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return (*shapes[1][:3], shapes[0][3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "interpolation": self.interpolation}
