"""iResNet (Duta et al., arXiv:2004.04989)."""

from dataclasses import dataclass

from keras_resnet.models import blocks
from keras_resnet.models.blocks import BlockSpec
from keras_resnet.models.resnet import ResNet
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class IResNet(ResNet):
    """The improved ResNet (iResNet) family (arXiv:2004.04989).

    Each stage has a start block, middle blocks and an end block, so every depth must be at least 2. Projection
    shortcuts downsample by max pooling, and the stem has no max pooling.

    An instance is an immutable description of an architecture. Call it to build the Keras model, with the
    arguments of `keras.applications` (see `__call__`).

    Args:
        name: The name of the built model, and the key under which pretrained weights are looked up.
        depths: The number of blocks in each stage.
        stem: `"imagenet"` (7x7 convolution), `"deep"` (ResNet-D's three 3x3 convolutions) or
            `"cifar"` (one 3x3 convolution).
        stem_width: The number of filters of the stem.
        norm: `"batch"`, `"sync"` (statistics over all replicas) or `"frozen"` (constant scale and offset).
        frozen_stages: The number of leading stages that are not trainable. If positive, the stem is frozen too.
        widths: The base width of each stage. It must be as long as `depths`.
        block: `"basic"` (two 3x3 convolutions) or `"bottleneck"` (1x1, 3x3, and 1x1 to four times the width).
        shortcut: Not supported. It must keep its default.
        stride_in: The convolution of a bottleneck that has the stride: `"3x3"`, or `"1x1"` as in the ResNet paper.
        cardinality: The number of groups in a bottleneck's 3x3 convolution, as in ResNeXt.
        base_width: The number of channels per group at a stage width of 64.
        se_ratio: The reduction ratio of squeeze-and-excitation, usually `1 / 16`. 0 disables it.
        stochastic_depth: The drop rate of the last block's residual branch. It rises linearly from 0 in the first.
        zero_init_residual: Not supported. It must keep its default.
        output_stride: 32, or 8 or 16 to replace the strides of the last stages by dilation.

    Raises:
        InputError: If an argument is out of range, or does not apply to this architecture.

    Example:

    ```python
    architecture = keras_resnet.IResNet(depths=(2, 2), widths=(16, 32), block="basic", stem="cifar")
    model = architecture(classes=10)
    ```
    """

    unsupported_options = ("shortcut", "zero_init_residual")

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.depths) < 2:
            raise InputError(f"iResNet needs at least 2 blocks per stage, not depths={self.depths}.")

    def build_stem(self, x: Tensor) -> Tensor:
        return self.build_stem_convs(x)

    def get_stage_stride(self, index: int) -> int:
        return 1 if self.stem == "cifar" and index == 0 else 2

    def build_block(self, x: Tensor, spec: BlockSpec) -> Tensor:
        if spec.block_index == 0:
            branch = self.apply_bn(self.build_branch(x, spec), self.get_last_bn_name(spec))
        else:
            # The start block ends with a batch norm, so the next block omits its first one.
            y = x if spec.block_index == 1 else self.apply_bn(x, f"{spec.name}_bn0")
            branch = self.build_branch(blocks.apply_relu(y, f"{spec.name}_bn0"), spec)
        branch = self.apply_se_and_drop_path(branch, spec)
        y = blocks.add_tensors(branch, self.build_shortcut(x, spec), spec.name)
        is_end_block = spec.block_index == self.depths[spec.stage_index] - 1
        return self.apply_bn_relu(y, self.get_last_bn_name(spec)) if is_end_block else y

    def build_shortcut(self, x: Tensor, spec: BlockSpec) -> Tensor:
        """Applies max pooling if the block has a stride, and a projection if it changes the channel count."""
        name = f"{spec.name}_downsample"
        if spec.stride > 1:
            x = blocks.apply_max_pool(x, f"{name}_0")
        if x.shape[-1] == spec.filters:
            return x
        return self.apply_bn(blocks.apply_conv(x, f"{name}_1", spec.filters, 1), f"{name}_2")
