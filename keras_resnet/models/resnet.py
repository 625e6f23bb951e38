"""ResNet, plain networks and ResNeXt (He et al., arXiv:1512.03385; Xie et al., arXiv:1611.05431)."""

from dataclasses import dataclass, fields
from typing import ClassVar

from keras import layers

from keras_resnet.models import blocks
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.blocks import BlockSpec
from keras_resnet.utils.errors import InputError, check_choice
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class ResNet(Architecture):
    """The ResNet family, which includes ResNeXt and plain networks (arXiv:1512.03385, arXiv:1611.05431).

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
        zero_init_residual: Whether the last batch norm of each residual branch starts with a scale of zero.
        output_stride: 32, or 8 or 16 to replace the strides of the last stages by dilation.

    Raises:
        InputError: If an argument is out of range, or does not apply to this architecture.

    Example:

    ```python
    # A named architecture, with one field overridden.
    model = keras_resnet.ResNet20(shortcut="B")

    # A custom architecture.
    architecture = keras_resnet.ResNet(depths=(1, 1), widths=(16, 32), block="basic", stem="cifar")
    model = architecture(classes=10)
    ```
    """

    widths: tuple[int, ...] = (64, 128, 256, 512)
    block: str = "bottleneck"
    shortcut: str | None = "B"
    stride_in: str = "3x3"
    cardinality: int = 1
    base_width: int = 64
    se_ratio: float = 0.0
    stochastic_depth: float = 0.0
    zero_init_residual: bool = False
    output_stride: int = 32

    # The fields that a subclass ignores, and that must therefore keep their defaults.
    unsupported_options: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "widths", tuple(self.widths))
        check_choice("block", self.block, ("basic", "bottleneck"))
        check_choice("shortcut", self.shortcut, (*blocks.SHORTCUTS, None))
        check_choice("stride_in", self.stride_in, ("3x3", "1x1"))
        check_choice("output_stride", self.output_stride, (8, 16, 32))
        if len(self.widths) != len(self.depths) or min(self.widths) < 1:
            raise InputError(f"widths={self.widths} must have one positive width per stage of {self.depths}.")
        if min(self.cardinality, self.base_width) < 1:
            raise InputError(f"cardinality={self.cardinality} and base_width={self.base_width} must be >= 1.")
        if not 0 <= self.stochastic_depth < 1:
            raise InputError(f"stochastic_depth must be in [0, 1), not {self.stochastic_depth}.")
        if not 0 <= self.se_ratio <= 1:
            raise InputError(f"se_ratio must be in [0, 1], not {self.se_ratio}.")
        self._reject_options(type(self).__name__, *self.unsupported_options)
        if self.block == "basic":
            self._reject_options("basic blocks", "stride_in", "cardinality", "base_width")
        if self.shortcut is None:
            self._reject_options("a plain network", "stochastic_depth", "zero_init_residual")
        if self.stem == "cifar":
            self._reject_options("the CIFAR stem", "output_stride")

    def _reject_options(self, variant: str, *options: str) -> None:
        """Raises InputError if any of `options`, which do not apply to `variant`, differs from its default."""
        for field in fields(self):
            if field.name in options and getattr(self, field.name) != field.default:
                raise InputError(f"{field.name}={getattr(self, field.name)!r} does not apply to {variant}.")

    def get_stage_stride(self, index: int) -> int:
        """Returns the stride of the first block of the stage `index`, unless that stage is dilated."""
        return 2 if index else 1

    def _get_stage_dilation(self, index: int) -> int:
        return 1 if self.output_stride == 32 else max(1, 2 ** (index + 2) // self.output_stride)

    def build_stage(self, x: Tensor, index: int) -> Tensor:
        width, dilation = self.widths[index], self._get_stage_dilation(index)
        filters = width * (4 if self.block == "bottleneck" else 1)
        for block_index in range(self.depths[index]):
            stride = self.get_stage_stride(index) if block_index == 0 and dilation == 1 else 1
            first_dilation = dilation if block_index else self._get_stage_dilation(index - 1)
            name = f"layer{index + 1}_{block_index}"
            spec = BlockSpec(name, index, block_index, width, filters, stride, dilation, first_dilation)
            x = self.build_block(x, spec)
        return x

    def build_block(self, x: Tensor, spec: BlockSpec) -> Tensor:
        """Returns `relu(branch(x) + shortcut(x))`, as in figure 2 of the ResNet paper."""
        branch = self.build_branch(x, spec)
        branch = self.apply_bn(branch, self.get_last_bn_name(spec), self.zero_init_residual)
        branch = self.apply_se_and_drop_path(branch, spec)
        if self.shortcut is None:
            return blocks.apply_relu(branch, spec.name)
        shortcut = blocks.select_shortcut(self.shortcut, x, spec)(x, spec, self.apply_bn)
        return blocks.apply_relu(self.add_shortcut(branch, shortcut, x, spec), spec.name)

    def build_branch(self, x: Tensor, spec: BlockSpec) -> Tensor:
        """Applies the residual branch, up to and including its last convolution."""
        build = self._build_basic_branch if self.block == "basic" else self._build_bottleneck_branch
        return build(x, spec)

    def _build_basic_branch(self, x: Tensor, spec: BlockSpec) -> Tensor:
        """Applies two 3x3 convolutions, as in figure 5 (left) of the ResNet paper."""
        x = blocks.apply_conv(x, f"{spec.name}_conv1", spec.width, 3, spec.stride, spec.first_dilation)
        x = self.apply_bn_relu(x, f"{spec.name}_bn1")
        return blocks.apply_conv(x, f"{spec.name}_conv2", spec.filters, 3, 1, spec.dilation)

    def _build_bottleneck_branch(self, x: Tensor, spec: BlockSpec) -> Tensor:
        """Applies 1x1, 3x3 and 1x1 convolutions, as in figure 5 (right) of the ResNet paper."""
        name, groups = spec.name, self.cardinality
        width = spec.width * self.base_width // 64 * groups
        if not width:
            raise InputError(f"base_width={self.base_width} gives 0 channels at stage width {spec.width}.")
        stride1, stride2 = (spec.stride, 1) if self.stride_in == "1x1" else (1, spec.stride)
        x = blocks.apply_conv(x, f"{name}_conv1", width, 1, stride1)
        x = self.apply_bn_relu(x, f"{name}_bn1")
        x = blocks.apply_conv(x, f"{name}_conv2", width, 3, stride2, spec.first_dilation, groups=groups)
        x = self.apply_bn_relu(x, f"{name}_bn2")
        return blocks.apply_conv(x, f"{name}_conv3", spec.filters, 1)

    def get_last_bn_name(self, spec: BlockSpec) -> str:
        """Returns the name of the batch norm that follows the branch's last convolution."""
        return f"{spec.name}_bn{3 if self.block == 'bottleneck' else 2}"

    def apply_se_and_drop_path(self, branch: Tensor, spec: BlockSpec) -> Tensor:
        """Applies squeeze-and-excitation, then stochastic depth, each only if it is enabled."""
        if self.se_ratio:
            branch = blocks.apply_squeeze_excite(branch, f"{spec.name}_se", self.se_ratio)
        global_index = sum(self.depths[: spec.stage_index]) + spec.block_index
        if drop_rate := self.stochastic_depth * global_index / max(1, sum(self.depths) - 1):
            branch = layers.Dropout(drop_rate, noise_shape=(None, 1, 1, 1), name=f"{spec.name}_drop")(branch)
        return branch

    def add_shortcut(self, branch: Tensor, shortcut: Tensor, x: Tensor, spec: BlockSpec) -> Tensor:
        """Returns `branch + shortcut`. A highway network instead mixes them by a gate on the block's input `x`."""
        if self.shortcut == "highway":
            branch = blocks.apply_highway_gate(branch, shortcut, x, spec)
        return blocks.add_tensors(branch, shortcut, spec.name)
