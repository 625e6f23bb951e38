"""The first layer of every model, which stores its preprocessing."""

import json
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.utils.types import Tensor


@keras.saving.register_keras_serializable("keras_resnet")
class Normalize(keras.layers.Layer):
    """Computes `(pixels - mean) / std` for pixels in 0-255. `preprocessing.mean_image` adds a per-pixel mean."""

    def __init__(self, preprocessing: Preprocessing | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(preprocessing, dict):
            preprocessing = Preprocessing(**preprocessing)
        self.preprocessing = preprocessing

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if self.preprocessing.mean_image:
            shape = (self.preprocessing.crop, self.preprocessing.crop, input_shape[-1])
            self.offset = self.add_weight(
                shape=shape, initializer="zeros", trainable=False, autocast=False, name="offset"
            )

    def call(self, pixels: Tensor) -> Tensor:
        mean = ops.convert_to_tensor(self.preprocessing.mean, "float32")
        if self.preprocessing.mean_image:
            offset = ops.cast(self.offset, "float32")
            if tuple(pixels.shape[1:]) != tuple(offset.shape):
                offset = ops.image.resize(offset, ops.shape(pixels)[1:3], data_format="channels_last")
            mean = mean + offset
        scale = 1 / np.array(self.preprocessing.std, np.float32)
        return ops.cast((ops.cast(pixels, "float32") - mean) * scale, self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        preprocessing = json.loads(json.dumps(asdict(self.preprocessing)))
        return {**super().get_config(), "preprocessing": preprocessing}
