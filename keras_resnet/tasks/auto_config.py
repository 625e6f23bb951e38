"""Auto-configuration rules that all tasks share: the backbone's learning rate and horizontal flips."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.steps import build_graph
from keras_resnet.image.decode import convert_channels
from keras_resnet.tasks.base import AutoConfig
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils.types import Tensor

_DEFAULT_KERNEL_STD = 0.02  # for a model without convolutions


def compute_kernel_std(model: keras.Model) -> float:
    """Returns the median standard deviation of the kernels in the second half of the convolutions."""
    kernels = [weight for weight in model.weights if len(weight.shape) == 4]
    stds = [kernel.numpy().std() for kernel in kernels[len(kernels) // 2 :]]
    return float(np.median(stds or [_DEFAULT_KERNEL_STD]))


def compute_backbone_lr_scale(
    backbone: keras.Model, scale_per_std: float, max_scale: float = 1.0, multiplier: float = 1.0
) -> float:
    """Returns the value of `optimizer.backbone_rate`, rounded to two significant digits.

    Adam changes each weight by about the learning rate, so the scale is proportional to the weights' magnitude.

    Args:
        backbone: The pretrained model.
        scale_per_std: The scale for kernels with a standard deviation of 1.
        max_scale: The upper bound of the scale, before `multiplier` is applied.
        multiplier: A factor on the bounded scale.
    """
    scale = multiplier * min(max_scale, scale_per_std * compute_kernel_std(backbone))
    return float(f"{scale:.2g}")


def resolve_flip(is_flip_invariant: bool, cluster: Cluster) -> AutoConfig:
    """Returns `augment.flip` from the chief's flip check. This is a collective: all workers must call it."""
    if cluster.broadcast_from_chief(is_flip_invariant):
        return AutoConfig({"augment.flip": True}, ["Horizontal flips are on."])
    return AutoConfig({"augment.flip": False}, ["Horizontal flips would change labels, so they are off."])


def build_mid_level_extractor(backbone: keras.Model, precision: str) -> Callable[[Tensor], Tensor]:
    """Returns a function from uint8 RGB images to the float32 feature maps of the penultimate stage.

    Unlike the last stage, this one is still sensitive to an object's orientation.
    """
    graph = build_graph(backbone)
    levels = list(getattr(backbone, "pyramid_level_inputs", {}).values())
    if len(levels) > 1:
        graph = graph.slice_to(graph.get_output_id(levels[-2]))
    executor, channels = FrozenExecutor(graph, precision), backbone.inputs[0].shape[-1]
    return lambda images: tf.cast(executor(convert_channels(images, channels))[0], tf.float32)
