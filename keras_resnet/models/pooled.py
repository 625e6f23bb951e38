"""A ResNet for short training runs on small images, based on David Page's "How to Train Your ResNet"."""

from dataclasses import dataclass

from keras import layers

from keras_resnet.models import blocks
from keras_resnet.models.resnet import ResNet
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class PooledResNet(ResNet):
    """A ResNet family for short training runs on small images.

    Each stage downsamples with a 3x3 convolution and 2x2 max pooling, instead of a strided block.

    An instance is an immutable description of an architecture. Call it to build the Keras model, with the
    arguments of `keras.applications` (see `__call__`).

    Args:
        name: The name of the built model, and the key under which pretrained weights are looked up.
        depths: The number of blocks in each stage.
        stem: `"imagenet"` (7x7 convolution and max pooling), `"deep"` (ResNet-D's three 3x3 convolutions and
            max pooling) or `"cifar"` (one 3x3 convolution).
        stem_width: The number of filters of the stem.
        norm: `"batch"`, `"sync"` (statistics over all replicas) or `"frozen"` (constant scale and offset).
        frozen_stages: The number of leading stages that are not trainable. If positive, the stem is frozen too.
        widths: The base width of each stage. It must be as long as `depths`.
        block: `"basic"` (two 3x3 convolutions) or `"bottleneck"` (1x1, 3x3, and 1x1 to four times the width).
        shortcut: `"A"` (zero padding), `"B"` (projection where the shape changes), `"C"` (projection in every
            block), `"D"` (average pooling before the projection), `"highway"` (gated), or `None` for a plain
            network.
        stride_in: Not supported. It must keep its default.
        cardinality: The number of groups in a bottleneck's 3x3 convolution, as in ResNeXt.
        base_width: The number of channels per group at a stage width of 64.
        se_ratio: The reduction ratio of squeeze-and-excitation, usually `1 / 16`. 0 disables it.
        stochastic_depth: The drop rate of the last block's residual branch. It rises linearly from 0 in the first.
        zero_init_residual: Whether the last batch norm of each residual branch starts with a scale of zero.
        output_stride: Not supported. It must keep its default.

    Raises:
        InputError: If an argument is out of range, or does not apply to this architecture.

    Example:

    ```python
    architecture = keras_resnet.PooledResNet(depths=(1, 1), widths=(32, 64), block="basic", stem="cifar")
    model = architecture(classes=10)
    ```
    """

    unsupported_options = ("output_stride", "stride_in")

    def get_first_level(self) -> int:
        return super().get_first_level() + 1

    def get_stage_stride(self, index: int) -> int:
        return 1

    def build_stage(self, x: Tensor, index: int) -> Tensor:
        name = f"transition{index + 1}"
        x = blocks.apply_conv(x, f"{name}_conv", self.widths[index], 3)
        # After pooling, the batch norm and the ReLU process only a quarter of the pixels.
        x = layers.MaxPooling2D(2, 2, "same", blocks.CHANNELS_LAST, name=f"{name}_pool")(x)
        return super().build_stage(self.apply_bn_relu(x, f"{name}_bn"), index)
