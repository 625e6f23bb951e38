"""The registry of named architectures. A variant is one assignment."""

from dataclasses import replace
from typing import Any

from keras_resnet.config import pretrained_weights
from keras_resnet.graph.network import Network
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.densenet import DenseNet
from keras_resnet.models.iresnet import IResNet
from keras_resnet.models.pooled import PooledResNet
from keras_resnet.models.preact import PreActResNet
from keras_resnet.models.res2net import Res2Net
from keras_resnet.models.resnet import ResNet
from keras_resnet.utils.errors import InputError, make_unknown_name_error

_CIFAR_OPTIONS: dict[str, Any] = {"stem": "cifar", "stem_width": 16, "widths": (16, 32, 64)}

ResNet18 = ResNet(name="resnet18", depths=(2, 2, 2, 2), block="basic")
ResNet34 = ResNet(name="resnet34", depths=(3, 4, 6, 3), block="basic")
ResNet50 = ResNet(name="resnet50", depths=(3, 4, 6, 3))
ResNet101 = ResNet(name="resnet101", depths=(3, 4, 23, 3))
ResNet152 = ResNet(name="resnet152", depths=(3, 8, 36, 3))
ResNet200 = ResNet(name="resnet200", depths=(3, 24, 36, 3))

ResNet20 = ResNet(name="resnet20", depths=(3, 3, 3), block="basic", shortcut="A", **_CIFAR_OPTIONS)
ResNet32 = replace(ResNet20, name="resnet32", depths=(5, 5, 5))
ResNet44 = replace(ResNet20, name="resnet44", depths=(7, 7, 7))
ResNet56 = replace(ResNet20, name="resnet56", depths=(9, 9, 9))
ResNet110 = replace(ResNet20, name="resnet110", depths=(18, 18, 18))
ResNet1202 = replace(ResNet20, name="resnet1202", depths=(200, 200, 200))
ResNet8 = replace(ResNet20, name="resnet8", depths=(1, 1, 1))

Plain18 = replace(ResNet18, name="plain18", shortcut=None)
Plain34 = replace(ResNet34, name="plain34", shortcut=None)
Plain20 = replace(ResNet20, name="plain20", shortcut=None)
Plain32 = replace(ResNet32, name="plain32", shortcut=None)
Plain44 = replace(ResNet44, name="plain44", shortcut=None)
Plain56 = replace(ResNet56, name="plain56", shortcut=None)
Plain110 = replace(ResNet110, name="plain110", shortcut=None)

PreActResNet18 = PreActResNet(name="preactresnet18", depths=(2, 2, 2, 2), block="basic")
PreActResNet34 = PreActResNet(name="preactresnet34", depths=(3, 4, 6, 3), block="basic")
PreActResNet50 = PreActResNet(name="preactresnet50", depths=(3, 4, 6, 3))
PreActResNet101 = PreActResNet(name="preactresnet101", depths=(3, 4, 23, 3))
PreActResNet152 = PreActResNet(name="preactresnet152", depths=(3, 8, 36, 3))
PreActResNet200 = PreActResNet(name="preactresnet200", depths=(3, 24, 36, 3))
PreActResNet110 = PreActResNet(
    name="preactresnet110", depths=(18,) * 3, block="basic", shortcut="A", **_CIFAR_OPTIONS
)
PreActResNet164 = PreActResNet(name="preactresnet164", depths=(18,) * 3, stride_in="1x1", **_CIFAR_OPTIONS)
PreActResNet1001 = replace(PreActResNet164, name="preactresnet1001", depths=(111, 111, 111))

ResNeXt50 = replace(ResNet50, name="resnext50", cardinality=32, base_width=4)
ResNeXt101 = replace(ResNet101, name="resnext101", cardinality=32, base_width=4)
ResNeXt101_32x8d = replace(ResNet101, name="resnext101_32x8d", cardinality=32, base_width=8)
ResNeXt101_64x4d = replace(ResNet101, name="resnext101_64x4d", cardinality=64, base_width=4)
ResNeXt29 = ResNet(name="resnext29", depths=(3, 3, 3), stem="cifar", widths=(64, 128, 256), cardinality=8)

DenseNet121 = DenseNet(name="densenet121", depths=(6, 12, 24, 16))
DenseNet161 = DenseNet(name="densenet161", depths=(6, 12, 36, 24), growth=48, stem_width=96)
DenseNet169 = DenseNet(name="densenet169", depths=(6, 12, 32, 32))
DenseNet201 = DenseNet(name="densenet201", depths=(6, 12, 48, 32))
DenseNet264 = DenseNet(name="densenet264", depths=(6, 12, 64, 48))
DenseNetBC100 = DenseNet(name="densenetbc100", depths=(16, 16, 16), growth=12, stem="cifar", stem_width=24)

Res2Net50 = Res2Net(name="res2net50", depths=(3, 4, 6, 3))
Res2Net101 = Res2Net(name="res2net101", depths=(3, 4, 23, 3))

IResNet18 = IResNet(name="iresnet18", depths=(2, 2, 2, 2), block="basic")
IResNet34 = IResNet(name="iresnet34", depths=(3, 4, 6, 3), block="basic")
IResNet50 = IResNet(name="iresnet50", depths=(3, 4, 6, 3))
IResNet101 = IResNet(name="iresnet101", depths=(3, 4, 23, 3))
IResNet152 = IResNet(name="iresnet152", depths=(3, 8, 36, 3))
IResNet200 = IResNet(name="iresnet200", depths=(3, 24, 36, 3))
IResNet302 = IResNet(name="iresnet302", depths=(4, 34, 58, 4))
IResNet404 = IResNet(name="iresnet404", depths=(4, 46, 80, 4))
IResNet1001 = IResNet(name="iresnet1001", depths=(4, 155, 170, 4))

PooledResNet11 = PooledResNet(
    name="pooledresnet11", depths=(1, 1, 1), block="basic", stem="cifar", stem_width=16, widths=(64, 192, 256)
)

_ARCHITECTURES = [value for value in list(globals().values()) if isinstance(value, Architecture)]
Architecture.registry.update({architecture.name: architecture for architecture in _ARCHITECTURES})


def list_models() -> list[str]:
    """Returns the names of the built-in architectures.

    Returns:
        A list of the lowercase names that `keras_resnet.build` accepts.

    Example:

    ```python
    print([name for name in keras_resnet.list_models() if name.startswith("resnext")])
    ```
    """
    return list(Architecture.registry)


def normalize_model_name(name: str) -> str:
    """Returns the registry key for `name`: lowercase, without hyphens and timm's suffixes for default widths."""
    return name.lower().replace("-", "").removesuffix("_32x4d").removesuffix("_26w_4s")


def get_architecture(name: str) -> Architecture:
    """Returns the registered architecture for `name`. Raises InputError if there is none."""
    key, detr_name = normalize_model_name(name), pretrained_weights.DETR_NAME
    if key == normalize_model_name(detr_name):
        raise InputError(f'{name} is a complete detector. Load it with keras_resnet.load("{detr_name}").')
    if key not in Architecture.registry:
        raise make_unknown_name_error("model", name, [*Architecture.registry, detr_name])
    return Architecture.registry[key]


def build(name: str, /, *args: Any, **kwargs: Any) -> Network:
    """Builds a model from the name of its architecture.

    `build("resnet50", ...)` is equivalent to `keras_resnet.ResNet50(...)`.

    Args:
        name: A name from `keras_resnet.list_models()`. Case and hyphens are ignored.
        *args: The positional arguments of the builder, which are those of `keras.applications`.
        **kwargs: The keyword arguments of the builder, such as `weights`, `include_top` or `classes`.

    Returns:
        A functional `keras.Model`.

    Raises:
        InputError: If `name` is unknown, or the builder rejects an argument.

    Example:

    ```python
    model = keras_resnet.build("resnet20", classes=100)
    print(model.output_shape)
    ```
    """
    return get_architecture(name)(*args, **kwargs)
