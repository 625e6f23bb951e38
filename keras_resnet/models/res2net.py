"""Res2Net (Gao et al., arXiv:1904.01169)."""

from dataclasses import dataclass

from keras import layers, ops

from keras_resnet.models import blocks
from keras_resnet.models.blocks import BlockSpec
from keras_resnet.models.resnet import ResNet
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class Res2Net(ResNet):
    """The Res2Net family: a bottleneck's 3x3 convolution is a cascade over channel splits (arXiv:1904.01169).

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
        block: Not supported. It must keep its default.
        shortcut: `"A"` (zero padding), `"B"` (projection where the shape changes), `"C"` (projection in every
            block), `"D"` (average pooling before the projection), `"highway"` (gated), or `None` for a plain
            network.
        stride_in: Not supported. It must keep its default.
        cardinality: The number of groups in a bottleneck's 3x3 convolution, as in ResNeXt.
        base_width: The number of channels per split and group at a stage width of 64.
        se_ratio: The reduction ratio of squeeze-and-excitation, usually `1 / 16`. 0 disables it.
        stochastic_depth: The drop rate of the last block's residual branch. It rises linearly from 0 in the first.
        zero_init_residual: Whether the last batch norm of each residual branch starts with a scale of zero.
        output_stride: 32, or 8 or 16 to replace the strides of the last stages by dilation.
        scale: The number of channel splits.

    Raises:
        InputError: If an argument is out of range, or does not apply to this architecture.

    Example:

    ```python
    architecture = keras_resnet.Res2Net(depths=(1, 1), widths=(32, 64), scale=4, stem="cifar")
    model = architecture(classes=10)
    ```
    """

    base_width: int = 26
    scale: int = 4

    unsupported_options = ("block", "stride_in")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale < 1:
            raise InputError(f"scale must be at least 1, not {self.scale}.")

    def build_branch(self, x: Tensor, spec: BlockSpec) -> Tensor:
        name = spec.name
        width = max(1, spec.width * self.base_width // 64) * self.cardinality
        x = self.apply_bn_relu(blocks.apply_conv(x, f"{name}_conv1", width * self.scale, 1), f"{name}_bn1")
        *splits, bypass = ops.split(x, self.scale, axis=-1) if self.scale > 1 else (x, None)
        is_first_block = spec.block_index == 0
        options = {"stride": spec.stride, "dilation": spec.first_dilation, "groups": self.cardinality}
        outputs: list[Tensor] = []
        for index, y in enumerate(splits):
            if outputs and not is_first_block:
                y = blocks.add_tensors(y, outputs[-1], f"{name}_cascade_{index}")
            y = blocks.apply_conv(y, f"{name}_convs_{index}", width, 3, **options)
            outputs.append(self.apply_bn_relu(y, f"{name}_bns_{index}"))
        if bypass is not None:
            if is_first_block:
                # The average includes the padding, as it did for the published weights.
                bypass = blocks.apply_zero_padding(bypass, f"{name}_pool", 1)
                bypass = blocks.apply_average_pool(bypass, f"{name}_pool", 3, spec.stride)
            outputs = [layers.Concatenate(name=f"{name}_concat")([*outputs, bypass])]
        return blocks.apply_conv(outputs[0], f"{name}_conv3", spec.filters, 1)
