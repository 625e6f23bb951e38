"""Pre-activation ResNet (He et al., arXiv:1603.05027)."""

from dataclasses import dataclass

from keras_resnet.models import blocks
from keras_resnet.models.blocks import BlockSpec
from keras_resnet.models.resnet import ResNet
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class PreActResNet(ResNet):
    """The pre-activation ResNet (ResNetV2) family: batch norm and ReLU precede each convolution (arXiv:1603.05027).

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
    architecture = keras_resnet.PreActResNet(depths=(1, 1), widths=(16, 32), stem="cifar")
    model = architecture(classes=10)
    ```
    """

    unsupported_options = ("zero_init_residual",)  # no batch norm ends the branch

    def build_stem(self, x: Tensor) -> Tensor:
        if self.stem == "cifar":
            return blocks.apply_conv(x, "conv1", self.stem_width, 3)
        return super().build_stem(x)

    def build_block(self, x: Tensor, spec: BlockSpec) -> Tensor:
        follows_stem_relu = self.stem != "cifar" and spec.stage_index == spec.block_index == 0
        preactivation = x if follows_stem_relu else self.apply_bn_relu(x, f"{spec.name}_bn0")
        branch = self.apply_se_and_drop_path(self.build_branch(preactivation, spec), spec)
        if self.shortcut is None:
            return branch
        shortcut_fn = blocks.select_shortcut(self.shortcut, x, spec)
        # A projection is pre-activated like any other convolution, and no batch norm follows it.
        is_projection = shortcut_fn not in (blocks.apply_identity_shortcut, blocks.apply_zero_pad_shortcut)
        shortcut = shortcut_fn(preactivation if is_projection else x, spec, lambda y, name: y)
        return self.add_shortcut(branch, shortcut, x, spec)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.apply_bn_relu(x, "norm")
