"""The channel padding of shortcut A."""

from typing import Any

import keras

from keras_resnet.utils.types import Tensor


@keras.saving.register_keras_serializable("keras_resnet")
class ZeroChannels(keras.layers.Layer):
    """Pads the last axis with zeros to `filters` channels."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters

    def call(self, x: Tensor) -> Tensor:
        return keras.ops.pad(x, [(0, 0), (0, 0), (0, 0), (0, self.filters - x.shape[-1])])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters}
