"""U-Net (arXiv:1505.04597) and DeepLabV3+ (arXiv:1802.02611), on a backbone of any family."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from keras_resnet.graph.network import Network, make_class_names
from keras_resnet.layers.resize import ResizeLike
from keras_resnet.models import blocks, loading
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

type BackboneLike = keras.Model | str | os.PathLike[str]
MASK_HEAD_NAME = "mask_logits"
_ASPP_POOL_SIZE = 17  # in feature map cells: about one training crop at output stride 16


def is_backbone(model: keras.Model) -> bool:
    """Returns whether `model` is a `Network` whose output is its last pyramid level."""
    levels = list(model.pyramid_outputs.values()) if isinstance(model, Network) else []
    return bool(levels) and model.outputs[0] is levels[-1]


def _resolve_backbone(backbone: BackboneLike) -> Network:
    """Returns the model itself if it is a backbone, so that its layers are shared, or else a copy of its backbone."""
    model = backbone if isinstance(backbone, keras.Model) else loading.load(backbone)
    return model if is_backbone(model) else loading.extract_backbone(model)


def _apply_conv_bn_relu(
    x: Tensor, name: str, filters: int, kernel_size: int, backbone: Network, dilation: int = 1
) -> Tensor:
    x = blocks.apply_conv(x, f"{name}_conv", filters, kernel_size, dilation=dilation)
    synchronized = backbone.resnet_metadata.architecture["norm"] == "sync"
    return blocks.apply_relu(blocks.apply_batch_norm(x, f"{name}_bn", synchronized=synchronized), name)


def _get_stem_outputs(backbone: Network) -> list[Tensor]:
    """Returns a list with the input of the first max pooling. It is empty for the CIFAR stem, which has none."""
    pools = [layer for layer in backbone.layers if isinstance(layer, layers.MaxPooling2D)]
    if not pools or backbone.resnet_metadata.architecture["stem"] == "cifar":
        return []
    return list(internals.get_producer_node(pools[0].input).input_tensors)  # the input of its padding layer


def _add_mask_head(
    backbone: Network, x: Tensor, classes: int | Sequence[str], activation: Any, name: str
) -> Network:
    names = make_class_names(classes)
    if not names:
        raise InputError(f"classes must be a positive number or a list of names, not {classes!r}.")
    initializer = keras.initializers.RandomNormal(stddev=0.1)
    x = blocks.apply_conv(x, MASK_HEAD_NAME, len(names), 1, use_bias=True, kernel_initializer=initializer)
    x = ResizeLike(name="mask_resize")([x, backbone.inputs[0]])
    if activation == "softmax" and len(names) == 1:
        activation = "sigmoid"
    x = layers.Activation(activation, dtype=keras.config.dtype_policy().variable_dtype, name="masks")(x)
    metadata = replace(backbone.resnet_metadata, class_names=names, task="segmentation")
    model = Network(backbone.inputs[0], x, name=name, card=metadata)
    model.train_image_hashes = backbone.train_image_hashes
    return model


def replace_mask_head(segmenter: Network, classes: Sequence[str]) -> Network:
    """Returns a model that shares the layers of `segmenter`, but has a new output convolution for `classes`."""
    features = segmenter.get_layer(MASK_HEAD_NAME).input
    return _add_mask_head(segmenter, features, classes, "softmax", segmenter.name)


def UNet(
    backbone: BackboneLike,
    classes: int | Sequence[str],
    *,
    widths: Sequence[int] = (128, 96, 64, 32),
    classifier_activation: Any = "softmax",
    name: str | None = None,
) -> Network:
    """Builds a U-Net for semantic segmentation (arXiv:1505.04597).

    Args:
        backbone: A model of any family, or a name or path that `keras_resnet.load` accepts. A model built with
            `include_top=False` shares its layers with the result, so it may be frozen or have a fixed input
            size. The backbone of any other model is copied.
        classes: The number of classes, or a list of their names.
        widths: The number of decoder filters at each resolution, from coarse to fine.
        classifier_activation: The output activation, or `None` for logits. With one class, `"softmax"` is
            replaced by `"sigmoid"`.
        name: The name of the model. The default is derived from the name of the backbone.

    Returns:
        A functional `keras.Model` that maps RGB images in 0-255, of shape `(batch, height, width, 3)`, to class
        probabilities of shape `(batch, height, width, classes)`.

    Example:

    ```python
    backbone = keras_resnet.ResNet18(include_top=False, weights=None)
    model = keras_resnet.UNet(backbone, classes=["background", "road"])
    probabilities = model(np.zeros((1, 64, 64, 3), "float32"))
    print(probabilities.shape)
    ```
    """
    backbone = _resolve_backbone(backbone)
    *skips, x = (*_get_stem_outputs(backbone), *backbone.pyramid_outputs.values())
    if len(widths) < len(skips):
        raise InputError(f"widths must have {len(skips)} entries for this backbone, not {tuple(widths)}.")
    for level, (skip, width) in enumerate(zip(reversed(skips), widths, strict=False)):
        # Reducing the channels of both inputs first saves most of the cost of the standard decoder.
        skip = _apply_conv_bn_relu(skip, f"decoder{level}_skip", width, 1, backbone)
        x = _apply_conv_bn_relu(x, f"decoder{level}_narrow", width, 1, backbone)
        x = ResizeLike("nearest", name=f"decoder{level}_resize")([x, skip])
        x = layers.Concatenate(name=f"decoder{level}_concat")([x, skip])
        x = _apply_conv_bn_relu(x, f"decoder{level}", width, 3, backbone)
    return _add_mask_head(backbone, x, classes, classifier_activation, name or f"unet_{backbone.name}")


def DeepLabV3Plus(
    backbone: BackboneLike,
    classes: int | Sequence[str],
    *,
    width: int = 256,
    rates: Sequence[int] = (6, 12, 18),
    classifier_activation: Any = "softmax",
    name: str | None = None,
) -> Network:
    """Builds a DeepLabV3+ for semantic segmentation (arXiv:1802.02611).

    The image-level features are averaged over a window instead of the entire image, so that predictions do not
    depend on the image size.

    Args:
        backbone: A model of any family, or a name or path that `keras_resnet.load` accepts. A model built with
            `include_top=False` shares its layers with the result, so it may be frozen or have a fixed input
            size. The backbone of any other model is copied.
        classes: The number of classes, or a list of their names.
        width: The number of filters of the atrous spatial pyramid pooling (ASPP) and of the decoder.
        rates: The dilation rates of the ASPP. The defaults are the paper's, for `output_stride=16`.
        classifier_activation: The output activation, or `None` for logits. With one class, `"softmax"` is
            replaced by `"sigmoid"`.
        name: The name of the model. The default is derived from the name of the backbone.

    Returns:
        A functional `keras.Model` that maps RGB images in 0-255, of shape `(batch, height, width, 3)`, to class
        probabilities of shape `(batch, height, width, classes)`.

    Example:

    ```python
    backbone = keras_resnet.ResNet18(include_top=False, weights=None, output_stride=16)
    model = keras_resnet.DeepLabV3Plus(backbone, classes=["background", "road"])
    probabilities = model(np.zeros((1, 64, 64, 3), "float32"))
    print(probabilities.shape)
    ```
    """
    backbone = _resolve_backbone(backbone)
    apply_block = functools.partial(_apply_conv_bn_relu, backbone=backbone)
    low_level, *_, high_level = backbone.pyramid_outputs.values()
    context = apply_block(high_level, "aspp_context", width, 1)
    for axis, pool_size in (("rows", (_ASPP_POOL_SIZE, 1)), ("columns", (1, _ASPP_POOL_SIZE))):
        context = blocks.apply_average_pool(context, f"aspp_over_{axis}", pool_size, 1, "same")
    atrous = [apply_block(high_level, f"aspp_rate{rate}", width, 3, dilation=rate) for rate in rates]
    pointwise = apply_block(high_level, "aspp_point", width, 1)
    x = apply_block(layers.Concatenate(name="aspp_concat")([pointwise, *atrous, context]), "aspp", width, 1)
    skip = apply_block(low_level, "decoder_skip", 48, 1)
    x = layers.Concatenate(name="decoder_concat")([ResizeLike(name="decoder_resize")([x, skip]), skip])
    for index in range(2):
        x = apply_block(x, f"decoder{index}", width, 3)
    name = name or f"deeplabv3plus_{backbone.name}"
    return _add_mask_head(backbone, x, classes, classifier_activation, name)
