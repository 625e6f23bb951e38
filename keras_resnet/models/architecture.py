"""`Architecture`, the base class of all families: the input, the stem, the head and weight loading."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self

import keras
from keras import layers

from keras_resnet.config import pretrained_weights
from keras_resnet.config.preprocessing import CIFAR_PREPROCESSING, IMAGENET_PREPROCESSING, Preprocessing
from keras_resnet.graph.network import ModelMetadata, Network
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models import blocks
from keras_resnet.models.weights.sources import WeightSource, resolve_weight_source
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError, check_choice, make_unknown_name_error
from keras_resnet.utils.types import Tensor


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """An immutable description of a network. Calling it builds the Keras model.

    A family overrides `build_stage`. Layer names follow the keys of timm's checkpoints.

    Args:
        name: The name of the built model, and the key under which pretrained weights are looked up.
        depths: The number of blocks in each stage.
        stem: `"imagenet"` (7x7 convolution and max pooling), `"deep"` (ResNet-D's three 3x3 convolutions and
            max pooling) or `"cifar"` (one 3x3 convolution).
        stem_width: The number of filters of the stem.
        norm: `"batch"`, `"sync"` (statistics over all replicas) or `"frozen"` (constant scale and offset).
        frozen_stages: The number of leading stages that are not trainable. If positive, the stem is frozen too,
            except its first convolution if the input has neither 1 nor 3 channels.
    """

    name: str = "custom"
    depths: tuple[int, ...]
    stem: str = "imagenet"
    stem_width: int = 64
    norm: str = "batch"
    frozen_stages: int = 0

    families: ClassVar[dict[str, type["Architecture"]]] = {}
    registry: ClassVar[dict[str, "Architecture"]] = {}  # the architectures of `models.zoo`, by name
    # The fields that pretrained weights do not depend on.
    non_structural_fields: ClassVar[tuple[str, ...]] = (
        "norm",
        "frozen_stages",
        "output_stride",
        "stochastic_depth",
        "zero_init_residual",
    )

    def __init_subclass__(cls) -> None:
        Architecture.families[cls.__name__] = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "depths", tuple(self.depths))
        object.__setattr__(self, "__name__", self.name)
        check_choice("stem", self.stem, ("imagenet", "deep", "cifar"))
        check_choice("norm", self.norm, ("batch", "sync", "frozen"))
        check_choice("frozen_stages", self.frozen_stages, range(len(self.depths) + 1))
        if not self.depths or min(self.depths) < 1:
            raise InputError(f"depths must hold a positive count for each stage, not {self.depths}.")

    def build_stage(self, x: Tensor, index: int) -> Tensor:
        """Applies the stage with the zero-based `index` to `x`."""
        raise NotImplementedError

    def get_first_level(self) -> int:
        """Returns the pyramid level of the first stage, which is log2 of its output stride."""
        return 0 if self.stem == "cifar" else 2

    def apply_final_norm(self, x: Tensor) -> Tensor:
        """Applies the normalization after the last stage. Only pre-activation families have one."""
        return x

    def build_stem_convs(self, x: Tensor, conv_name: str = "conv1", norm_name: str = "bn1") -> Tensor:
        """Applies the stem's convolutions, each with its batch norm and ReLU."""
        if self.stem == "deep":
            for index, stride in ((0, 2), (3, 1)):
                x = blocks.apply_conv(x, f"{conv_name}_{index}", self.stem_width // 2, 3, stride)
                x = self.apply_bn_relu(x, f"{conv_name}_{index + 1}")
            conv_name = f"{conv_name}_6"
        kernel_size, stride = (7, 2) if self.stem == "imagenet" else (3, 1)
        x = blocks.apply_conv(x, conv_name, self.stem_width, kernel_size, stride)
        return self.apply_bn_relu(x, norm_name)

    def build_stem(self, x: Tensor) -> Tensor:
        """Applies the layers that precede the first stage."""
        x = self.build_stem_convs(x)
        return x if self.stem == "cifar" else blocks.apply_max_pool(x, "maxpool")

    def apply_bn(self, x: Tensor, name: str, zero_init: bool = False) -> Tensor:
        """Applies a batch norm of the kind `self.norm`. With `zero_init`, its scale starts at zero."""
        options = {"frozen": self.norm == "frozen", "synchronized": self.norm == "sync"}
        return blocks.apply_batch_norm(x, name, gamma_initializer="zeros" if zero_init else "ones", **options)

    def apply_bn_relu(self, x: Tensor, name: str) -> Tensor:
        """Applies a batch norm and a ReLU."""
        return blocks.apply_relu(self.apply_bn(x, name), name)

    def with_options(self, **options: Any) -> Self:
        """Returns a copy whose fields are replaced by `options`. Raises InputError for an unknown field."""
        field_names = [field.name for field in fields(self)]
        if unknown_options := options.keys() - field_names:
            raise make_unknown_name_error(f"option for {self.name}:", min(unknown_options), field_names)
        return replace(self, **options)

    def to_config(self) -> dict[str, Any]:
        """Returns the family name and the fields as a JSON-serializable dict."""
        return {"family": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Architecture":
        """Returns the architecture that `config`, a result of `to_config`, describes."""
        options = dict(config)
        return Architecture.families[options.pop("family")](**options)

    def get_structure(self) -> dict[str, Any]:
        """Returns the entries of `to_config` that determine which weights are compatible."""
        config = self.to_config()
        return {key: value for key, value in config.items() if key not in self.non_structural_fields}

    def __call__(
        self,
        include_top: bool = True,
        weights: str | os.PathLike[str] | Network | None = "auto",
        input_tensor: Tensor | None = None,
        input_shape: Sequence[int | None] | None = None,
        pooling: str | None = None,
        classes: int | None = None,
        classifier_activation: Any = "softmax",
        name: str | None = None,
        *,
        include_preprocessing: bool = True,
        preprocessing: Preprocessing | None = None,
        class_names: Sequence[str] | None = None,
        new_top: bool = False,
        **options: Any,
    ) -> Network:
        """Builds the Keras model. The positional arguments are those of `keras.applications`.

        By default the model takes RGB images in 0-255, of shape `(batch, height, width, 3)`.

        Args:
            include_top: Whether to add global average pooling and the classifier.
            weights: `"imagenet"`; a timm name such as `"resnet50.tv_in1k"`; the path of a `.safetensors`,
                `.weights.h5` or `.keras` file or of a run directory; a model that is or contains a network of
                this architecture; or `None` for random initialization. The default, `"auto"`, is `"imagenet"`
                if openly licensed weights exist, and `None` otherwise.
            input_tensor: A Keras tensor to use as the model's input.
            input_shape: `(height, width, channels)`. The default is the crop size of the preprocessing with
                `include_top=True`, and a variable size otherwise.
            pooling: With `include_top=False`: `None` for the last feature map, or `"avg"` or `"max"` for
                global pooling.
            classes: The number of classes. The default is the length of `class_names`, or else 1000, or 10
                with the CIFAR stem.
            classifier_activation: The activation of the classifier, or `None` for logits.
            name: The name of the model. The default is the name of the architecture.
            include_preprocessing: Whether the first layer normalizes pixels in 0-255. If `False`, the inputs
                must already be normalized.
            preprocessing: A `keras_resnet.Preprocessing` that replaces the one stored with the weights.
            class_names: The names to store in the model, for `predict`, `evaluate` and `export`.
            new_top: Whether to initialize the classifier randomly, instead of loading it from `weights`.
            **options: Overrides of the architecture's fields, such as `shortcut="A"`.

        Returns:
            A functional `keras.Model` that also has the attributes `class_names`, `pyramid_outputs` and
            `pyramid_level_inputs`.

        Raises:
            InputError: If an argument is invalid, or `weights` cannot be read or do not match the architecture.

        Example:

        ```python
        # An ImageNet classifier.
        model = keras_resnet.ResNet18(weights="imagenet")
        probabilities = model(np.zeros((1, 224, 224, 3), "float32"))

        # Transfer learning: the pretrained backbone with a new classifier.
        model = keras_resnet.ResNet18(class_names=["cat", "dog"], new_top=True)

        # A feature extractor.
        backbone = keras_resnet.ResNet18(include_top=False, weights=None)
        print(list(backbone.pyramid_outputs))
        ```
        """
        check_choice("pooling", pooling, (None, "avg", "max"))
        architecture = self.with_options(**options)
        is_cifar = architecture.stem == "cifar"
        if classes is None:
            default_classes = 10 if is_cifar else 1000
            classes = len(class_names) if class_names else default_classes
        if classes < 1 or (class_names and len(class_names) != classes):
            raise InputError(f"classes must be positive and equal the length of class_names, not {classes}.")
        loads_top = include_top and not new_top
        source = resolve_weight_source(
            weights, self.name, architecture.find_conflicting_options, classes if loads_top else None
        )
        if preprocessing is None:
            # A stored center crop applies only to its stored classifier, or to a copy of a model's backbone.
            keep_crop = loads_top or (not include_top and isinstance(weights, Network))
            preprocessing = _select_preprocessing(source, is_cifar, keep_crop)
        if loads_top and class_names is None and source and len(source.class_names) == classes:
            class_names = source.class_names

        size = preprocessing.crop if include_top else None
        inputs = x = _build_input_tensor(input_tensor, input_shape or (size, size, len(preprocessing.mean)))
        if include_preprocessing:
            if len(preprocessing.mean) != x.shape[-1]:
                preprocessing = preprocessing.with_channels(x.shape[-1])
            x = Normalize(preprocessing, name="normalize")(x)
        x, pyramid = architecture._build_stages(x)
        if include_top or pooling == "avg":
            x = layers.GlobalAveragePooling2D(blocks.CHANNELS_LAST, name="avg_pool")(x)
        elif pooling == "max":
            x = layers.GlobalMaxPooling2D(blocks.CHANNELS_LAST, name="max_pool")(x)
        if include_top:
            x = _apply_classifier(x, classes, classifier_activation)

        stored_names = list(class_names) if include_top and class_names else None
        metadata = ModelMetadata(architecture.to_config(), pyramid, stored_names)
        source_inputs = keras.utils.get_source_inputs(inputs)
        model_inputs = source_inputs[0] if len(source_inputs) == 1 else source_inputs
        model = Network(model_inputs, x, name=name or architecture.name, card=metadata)
        if source:
            new_layers = _find_layers_between(inputs, x)
            source.load_weights(model, [layer for layer in new_layers if loads_top or layer.name != "fc"])
        if architecture.frozen_stages:
            stage_outputs = list(model.pyramid_outputs.values())
            for layer in _find_layers_between(inputs, stage_outputs[architecture.frozen_stages - 1]):
                layer.trainable = False
            if inputs.shape[-1] not in (
                1,
                3,
            ):  # a frozen RGB kernel would pass only three mixtures of the bands
                _find_first_conv(model, inputs, stage_outputs[0]).trainable = True
        return model

    def _build_stages(self, x: Tensor) -> tuple[Tensor, dict[str, str]]:
        """Applies the stem and all stages. Returns the output, and the layer name of each pyramid level.

        Level "Pn" has stride 2**n, unless dilation replaces a stride.
        """
        pyramid = {}
        x = self.build_stem(x)
        for index in range(len(self.depths)):
            x = self.build_stage(x, index)
            if index == len(self.depths) - 1:
                x = self.apply_final_norm(x)
            pyramid[f"P{self.get_first_level() + index}"] = internals.get_producer_node(x).operation.name
        return x, pyramid

    def find_conflicting_options(self, source: pretrained_weights.Checkpoint | ModelMetadata) -> list[str]:
        """Returns the options, as "key=value", that the weights of `source` need and this architecture lacks."""
        if isinstance(source, ModelMetadata):
            expected = Architecture.from_config(source.architecture).get_structure()
        else:
            expected = Architecture.registry[source.model].with_options(**source.options).get_structure()
        del expected["name"]
        actual = self.get_structure()
        return [f"{key}={value!r}" for key, value in expected.items() if actual.get(key) != value]


def _select_preprocessing(source: WeightSource | None, is_cifar: bool, keep_crop: bool) -> Preprocessing:
    """Returns the preprocessing of `source`, or else the default. It crops only if a stored crop is kept."""
    if source is None or source.preprocessing is None:
        return replace(CIFAR_PREPROCESSING if is_cifar else IMAGENET_PREPROCESSING, stretch=True)
    return source.preprocessing if keep_crop else replace(source.preprocessing, stretch=True)


def _apply_classifier(x: Tensor, classes: int, activation: Any) -> Tensor:
    dtype = keras.config.dtype_policy().variable_dtype  # scores stay float32 under mixed precision
    bound = 1 / math.sqrt(x.shape[-1])
    initializer = keras.initializers.RandomUniform(-bound, bound)
    x = layers.Dense(classes, kernel_initializer=initializer, dtype=dtype, name="fc")(x)
    return layers.Activation(activation, dtype=dtype, name="predictions")(x)


def _build_input_tensor(tensor: Tensor | None, shape: Sequence[int | None]) -> Tensor:
    shape = tuple(shape if tensor is None else tensor.shape[1:])
    may_be_channels_first = keras.config.image_data_format() == "channels_first" and shape[0] is not None
    if may_be_channels_first and shape[-1] not in (1, 2, 3, 4):
        raise InputError(
            f"These models take (height, width, channels), but the input is {shape} under channels_first. "
            'Call keras.config.set_image_data_format("channels_last"), and transpose the images.'
        )
    if len(shape) != 3 or shape[-1] is None:
        raise InputError(f"The input must be (height, width, channels) with known channels, not {shape}.")
    return tensor if keras.backend.is_keras_tensor(tensor) else keras.Input(shape, name="images")


def _find_first_conv(model: keras.Model, start: Tensor, end: Tensor) -> layers.Layer:
    """Returns the first convolution of `model` between the symbolic tensors `start` and `end`."""
    convs = [layer for layer in _find_layers_between(start, end) if isinstance(layer, layers.Conv2D)]
    return min(convs, key=model.layers.index)


def _find_layers_between(start: Tensor, end: Tensor) -> list[layers.Layer]:
    """Returns the layers that compute the symbolic tensor `end` from `start`."""
    ops_by_id: dict[int, Any] = {}
    stack = [end]
    while stack:
        tensor = stack.pop()
        node = internals.get_producer_node(tensor)
        if tensor is not start and id(node.operation) not in ops_by_id:
            ops_by_id[id(node.operation)] = node.operation
            stack.extend(node.input_tensors)
    return [op for op in ops_by_id.values() if isinstance(op, layers.Layer)]
