"""DenseNet (Huang et al., arXiv:1608.06993)."""

from dataclasses import dataclass

from keras import layers

from keras_resnet.models import blocks
from keras_resnet.models.architecture import Architecture
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class DenseNet(Architecture):
    """The DenseNet family: each layer's output is concatenated to its input (arXiv:1608.06993).

    An instance is an immutable description of an architecture. Call it to build the Keras model, with the
    arguments of `keras.applications` (see `__call__`).

    Args:
        name: The name of the built model, and the key under which pretrained weights are looked up.
        depths: The number of dense layers in each stage.
        stem: `"imagenet"` (7x7 convolution and max pooling), `"deep"` (ResNet-D's three 3x3 convolutions and
            max pooling) or `"cifar"` (one 3x3 convolution).
        stem_width: The number of filters of the stem.
        norm: `"batch"`, `"sync"` (statistics over all replicas) or `"frozen"` (constant scale and offset).
        frozen_stages: The number of leading stages that are not trainable. If positive, the stem is frozen too.
        growth: The growth rate: the number of channels that each layer adds.
        bottleneck: Whether a 1x1 convolution precedes each 3x3 convolution (the B of DenseNet-BC).
        compression: The fraction of the channels that a transition keeps (the C of DenseNet-BC).

    Raises:
        InputError: If an argument is out of range, or does not apply to this architecture.

    Example:

    ```python
    architecture = keras_resnet.DenseNet(depths=(2, 2, 2), growth=12, stem="cifar", stem_width=24)
    model = architecture(classes=10)
    ```
    """

    growth: int = 32
    bottleneck: bool = True
    compression: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.growth < 1 or not 0 < self.compression <= 1:
            raise InputError(f"growth={self.growth} must be >= 1, compression={self.compression} in (0, 1].")

    def build_stem(self, x: Tensor) -> Tensor:
        if self.stem == "cifar":
            return blocks.apply_conv(x, "conv0", self.stem_width, 3)
        return blocks.apply_max_pool(self.build_stem_convs(x, "conv0", "norm0"), "pool0")

    def build_stage(self, x: Tensor, index: int) -> Tensor:
        if index:
            name = f"transition{index}"
            x = self.apply_bn_relu(x, f"{name}_norm")
            x = blocks.apply_conv(x, f"{name}_conv", int(x.shape[-1] * self.compression), 1)
            x = blocks.apply_average_pool(x, f"{name}_pool", 2, 2)
        for layer_index in range(self.depths[index]):
            name = f"denseblock{index + 1}_denselayer{layer_index + 1}"
            y = x
            if self.bottleneck:
                y = self.apply_bn_relu(y, f"{name}_norm1")
                y = blocks.apply_conv(y, f"{name}_conv1", 4 * self.growth, 1)
            y = blocks.apply_conv(self.apply_bn_relu(y, f"{name}_norm2"), f"{name}_conv2", self.growth, 3)
            x = layers.Concatenate(name=f"{name}_concat")([x, y])
        return x

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.apply_bn_relu(x, "norm5")
