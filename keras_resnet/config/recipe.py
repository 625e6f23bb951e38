"""`Recipe` and its sections: the hyperparameters that determine the result of a training run."""

import dataclasses
import inspect
import json
import numbers
import os
import types
import typing
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from keras_resnet.utils.errors import InputError, check_choice, make_unknown_name_error

_DEEP_WARMUP_MIN_BLOCKS = 54  # as in ResNet-110
# The keys whose values must be at least 1, in [0, 1), and in [0, 1]. Every other number must be at least 0.
_COUNT_KEYS = (
    "image_size epochs iterations reference_batch batch_size schedule.patience detector.longest_side "
    "detector.anchor_sizes detector.regions detector.proposals detector.width detector.head_width "
    "detector.pool_size detector.max_detections segmenter.shorter_side segmenter.crops augment.window"
).split()
_HALF_OPEN_KEYS = "optimizer.momentum optimizer.ema schedule.drops schedule.warmup label_smoothing".split()
_FRACTION_KEYS = (
    "schedule.warmup_until_error schedule.deep_warmup_until_error augment.least_area augment.erase "
    "augment.small_until augment.small_scale balance augment.lighting detector.nms_threshold"
).split()


def _make_field(default: Any, description: str) -> Any:
    """Returns a dataclass field. Its description appears in the class docstring and in `keras-resnet recipes`."""
    return field(default=default, metadata={"description": description})


def _get_descriptions(section: Any) -> dict[str, str]:
    return {item.name: item.metadata["description"] for item in dataclasses.fields(section) if item.metadata}


def _add_field_docs[T: type](cls: T) -> T:
    """Replaces `{fields}` in the docstring of a dataclass with an `Args:` entry for each described field."""
    entries = "\n    ".join(f"{name}: {text}." for name, text in _get_descriptions(cls).items())
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace("{fields}", entries)
    return cls


@_add_field_docs
@dataclass(frozen=True)
class Optimizer:
    """The optimizer section of a `Recipe`.

    Args:
        {fields}

    Example:

    ```python
    optimizer = keras_resnet.Optimizer("adamw", rate=1e-3, weight_decay=0.05)
    recipe = keras_resnet.Recipe(epochs=10, optimizer=optimizer)
    ```
    """

    kind: str = _make_field("sgd", "sgd, adamw, or muon (Muon for convolution kernels, SGD for the rest)")
    rate: float = _make_field(0.1, "The learning rate at a batch size of reference_batch")
    momentum: float = _make_field(0.9, "The momentum, or AdamW's beta_1")
    nesterov: bool = _make_field(False, "Use Nesterov momentum in SGD")
    weight_decay: float = _make_field(1e-4, "Weight decay on kernels only: L2 in SGD, decoupled in AdamW")
    muon_rate: float = _make_field(0.0, "Muon's learning rate")
    backbone_rate: float = _make_field(1.0, "The learning rate multiplier for pretrained weights")
    clip_norm: float = _make_field(0.0, "Gradient clipping: the maximum global norm; 0 disables it")
    ema: float = _make_field(0.0, "The per-step decay of the weight EMA, which is saved; 0 disables it")
    offset_rate: float = _make_field(1.0, "With Muon, the learning rate multiplier for batch norm biases")

    def __post_init__(self) -> None:
        check_choice("optimizer.kind", self.kind, ("sgd", "adamw", "muon"))


@_add_field_docs
@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule section of a `Recipe`. Fractions are of the length of the run.

    Args:
        {fields}

    Example:

    ```python
    schedule = keras_resnet.Schedule("steps", drops=(0.5, 0.75), warmup=0.05)
    recipe = keras_resnet.Recipe(epochs=10, schedule=schedule)
    ```
    """

    kind: str = _make_field("cosine", "steps, cosine, linear, or plateau (the fourth plateau ends the run)")
    drops: tuple[float, ...] = _make_field((), "Step decay: the fractions of the run with a 10x drop")
    patience: int = _make_field(5, "Reduce on plateau: the epochs without improvement before a 10x drop")
    warmup: float = _make_field(0.0, "The fraction of the run with a linear learning rate warm-up")
    warmup_until_error: float = _make_field(0.0, "Use 0.1x learning rate until the train error is below this")
    deep_warmup_until_error: float = _make_field(0.0, "warmup_until_error for models of 110 layers or more")

    def __post_init__(self) -> None:
        check_choice("schedule.kind", self.kind, ("steps", "cosine", "linear", "plateau"))


@_add_field_docs
@dataclass(frozen=True)
class Augment:
    """The data augmentation section of a `Recipe`.

    Args:
        {fields}

    Example:

    ```python
    augment = keras_resnet.Augment("area", mixup=0.2, layers=[keras.layers.RandomRotation(0.05)])
    recipe = keras_resnet.Recipe(epochs=10, augment=augment)
    ```
    """

    crop: str = _make_field("area", "centre (center crop), scale (scale jitter) or area (RandomResizedCrop)")
    pad: int = _make_field(0, "Random translation of a center crop: the maximum shift in pixels")
    least_area: float = _make_field(0.08, "The minimum fraction of the image in a random resized crop")
    flip: bool = _make_field(True, "Random horizontal flip, with probability 0.5")
    turn: bool = _make_field(False, "Also rotate by random multiples of 90 degrees, as for aerial images")
    alternate_flips: bool = _make_field(False, "Flip each image in every other epoch instead of at random")
    colour_noise: float = _make_field(0.0, "The strength of AlexNet's PCA color noise")
    trivial: bool = _make_field(False, "Apply TrivialAugment")
    erase: float = _make_field(0.0, "The probability of random erasing")
    mixup: float = _make_field(0.0, "MixUp's alpha; 0 disables it")
    cutmix: float = _make_field(0.0, "CutMix's alpha; 0 disables it")
    small_until: float = _make_field(0.0, "Progressive resizing: the fraction of epochs at lower resolution")
    small_scale: float = _make_field(0.75, "That lower resolution, as a fraction of image_size")
    zoom: float = _make_field(0.0, "With boxes or masks, scale jitter by a factor of up to 1 + zoom")
    lighting: float = _make_field(0.0, "With boxes or masks, color jitter of contrast, brightness and tint")
    window: int | None = _make_field(None, "With boxes, the maximum random crop size, in resized pixels")
    layers: tuple[Any, ...] = _make_field((), "Keras augmentation layers or their configs, for 0-255 batches")

    def __post_init__(self) -> None:
        check_choice("augment.crop", self.crop, ("centre", "scale", "area"))
        object.__setattr__(self, "layers", tuple(map(_serialize_augment_layer, self.layers)))


def _serialize_augment_layer(layer: Any) -> dict[str, Any]:
    if isinstance(layer, dict):
        return {"module": "keras.layers", "config": {}, **layer}
    import keras

    if not isinstance(layer, keras.Layer):
        raise InputError(
            f'augment.layers takes Keras layers, or {{"class_name": ..., "config": ...}}, not {layer!r}.'
        )
    serialized = keras.layers.serialize(layer)
    serialized["config"].pop("name", None)  # automatic names differ between processes
    keys = ("module", "class_name", "config", "registered_name")
    return json.loads(json.dumps({key: serialized[key] for key in keys}))


@_add_field_docs
@dataclass(frozen=True)
class Detector:
    """The Faster R-CNN section of a `Recipe`. The recipe's `image_size` is the shorter side after resizing.

    Args:
        {fields}

    Example:

    ```python
    detector = keras_resnet.Detector("fpn", anchor_sizes=(16, 32, 64, 128, 256), width=64)
    recipe = keras_resnet.Recipe(epochs=10, image_size=480, detector=detector)
    ```
    """

    neck: str = _make_field("fpn", "fpn (feature pyramid) or c4 (the paper's: the last stage is the head)")
    longest_side: int = _make_field(1333, "The maximum length of an image's longer side after resizing")
    anchor_sizes: tuple[int, ...] = _make_field(
        (32, 64, 128, 256, 512), "Anchor sizes in resized pixels; FPN takes one per level"
    )
    anchor_ratios: tuple[float, ...] = _make_field((0.5, 1.0, 2.0), "Anchor aspect ratios, height / width")
    regions: int = _make_field(512, "The RoIs sampled per image to train the box head")
    proposals: int = _make_field(1000, "The proposals per image that the box head scores at test time")
    width: int = _make_field(256, "The channels of the FPN and of the region proposal network")
    head_width: int = _make_field(1024, "The units in the two dense layers of the FPN box head")
    pool_size: int = _make_field(7, "The output size of RoI pooling")
    shared_offsets: bool = _make_field(False, "Class-agnostic box regression, which needs fewer examples")
    box_weight: float = _make_field(1.0, "The weight of the box head's regression loss")
    voting: bool = _make_field(False, "Box voting: average each detection with those that it suppresses")
    nms_threshold: float = _make_field(0.5, "The IoU threshold of non-maximum suppression")
    max_detections: int = _make_field(100, "The maximum number of detections per image")

    def __post_init__(self) -> None:
        check_choice("neck", self.neck, ("c4", "fpn"))
        object.__setattr__(self, "anchor_sizes", tuple(self.anchor_sizes))
        object.__setattr__(self, "anchor_ratios", tuple(self.anchor_ratios))
        if not (self.anchor_ratios and all(self.anchor_ratios)):
            raise InputError(f"detector.anchor_ratios must be numbers above 0, not {self.anchor_ratios}.")


@_add_field_docs
@dataclass(frozen=True)
class Segmenter:
    """The semantic segmentation section of a `Recipe`. Training uses square crops of the recipe's `image_size`.

    Args:
        {fields}

    Example:

    ```python
    segmenter = keras_resnet.Segmenter("deeplab", scale=0.5)
    recipe = keras_resnet.Recipe(epochs=10, image_size=256, segmenter=segmenter)
    ```
    """

    decoder: str = _make_field("unet", "unet (U-Net) or deeplab (DeepLabV3+)")
    scale: float = _make_field(1.0, "The factor by which each image is resized for the model")
    shorter_side: int | None = _make_field(None, "Resize each image to this shorter side instead of by scale")
    crops: int = _make_field(1, "The random crops per image per epoch")

    def __post_init__(self) -> None:
        check_choice("segmenter.decoder", self.decoder, ("unet", "deeplab"))
        if not self.scale > 0:
            raise InputError(f"segmenter.scale must be above 0, not {self.scale}.")


@_add_field_docs
@dataclass(frozen=True)
class Recipe:
    """An immutable training configuration, for the `recipe` argument of `train`.

    `keras_resnet.RECIPES` holds the built-in recipes, and `keras-resnet recipes NAME` prints one. A field of a
    section has a dotted key, such as "optimizer.rate".

    Args:
        {fields}
        optimizer: The `Optimizer` settings.
        schedule: The learning rate `Schedule`.
        augment: The `Augment` settings.
        detector: The `Detector` settings, for object detection.
        segmenter: The `Segmenter` settings, for semantic segmentation.

    Raises:
        InputError: If a value has the wrong type or is out of range, or if the run has no length.

    Example:

    ```python
    recipe = keras_resnet.Recipe(
        model="resnet20",
        image_size=32,
        epochs=10,
        optimizer=keras_resnet.Optimizer("sgd", rate=0.1),
        augment=keras_resnet.Augment("centre", pad=4),
    )
    ```
    """

    name: str = _make_field("custom", "A label for the report; it does not affect training")
    data: str | None = _make_field(None, "The default dataset")
    model: str = _make_field("resnet50", "A model name, a run, a .keras file or a backbone SavedModel")
    model_options: dict[str, Any] = field(
        default_factory=dict, metadata={"description": "Builder arguments, such as model_options.shortcut=A"}
    )
    weights: str | None = _make_field(None, "auto (ImageNet, if available), None, a timm name or a file")
    image_size: int | None = _make_field(None, "The crop size in pixels, or a detector's shorter side")
    epochs: int | None = _make_field(None, "The length of the run, to which the schedule is scaled")
    iterations: int | None = _make_field(None, "The length in batches of reference_batch, instead of epochs")
    reference_batch: int = _make_field(256, "The batch size that the learning rates are specified for")
    batch_size: int | None = _make_field(None, "The global batch size, if different; scales learning rates")
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    augment: Augment = Augment()
    label_smoothing: float = _make_field(0.0, "The fraction of each label that is spread over all classes")
    balance: float = _make_field(0.0, "Class weights: count ** -balance; 1 fully corrects class imbalance")
    whole_image: bool = _make_field(False, "Stretch the whole image to a square instead of center cropping")
    mean_image: bool = _make_field(False, "Subtract the training set's per-pixel mean, as the paper does")
    probe: bool = _make_field(False, "Linear probe: fit the new head on frozen features before fine-tuning")
    head_scale: float = _make_field(1.0, "Scales the probed head, since a confident one gives no gradient")
    frozen_norm: bool = _make_field(False, "Freeze the batch norm layers of a pretrained model")
    keep_best: bool = _make_field(False, "Save the best-validating weights; use a test split only at the end")
    calibrate: bool = _make_field(False, "Calibrate scores, or label or box thresholds, on validation data")
    auto: tuple[str, ...] = _make_field((), "The keys whose values are chosen from the data, unless set")
    detector: Detector | None = None
    segmenter: Segmenter | None = None
    seed: int = _make_field(0, "The random seed for weight initialization, shuffling and augmentation")

    def __post_init__(self) -> None:
        _convert_fields(self)
        for key, value in self.to_flat_dict().items():
            if not key.startswith("model_options"):
                _check_range(key, value)
        if not (self.epochs or self.iterations or "epochs" in self.auto):
            raise InputError("A recipe needs epochs or iterations.")

    @property
    def global_batch_size(self) -> int:
        """The batch size over all replicas."""
        return self.batch_size or self.reference_batch

    def changed(self, changes: dict[str, Any]) -> "Recipe":
        """Returns a copy of the recipe with some values replaced.

        Replaced keys are removed from `auto`. A value that the changes leave without effect is reset to its default.

        Args:
            changes: The new values by dotted key, such as "optimizer.rate".

        Returns:
            A new `Recipe`.

        Raises:
            InputError: If a key is unknown or a value is invalid.

        Example:

        ```python
        recipe = keras_resnet.RECIPES["cifar10"].changed({"epochs": 10, "optimizer.rate": 0.05})
        ```
        """
        if changes.get("iterations"):
            changes = {"epochs": None, **changes}
        auto_keys = tuple(key for key in self.auto if not contains_field(key, changes))
        recipe = self._replace_fields({"auto": auto_keys, **changes})
        exempt_keys = {*changes, *self.get_unused_fields()}
        stale_keys = [key for key in recipe.get_unused_fields() if not contains_field(key, exempt_keys)]
        return recipe._replace_fields({key: RECIPE_DEFAULTS[key] for key in stale_keys})

    def _replace_fields(self, changes: dict[str, Any]) -> "Recipe":
        fields: dict[str, Any] = {}
        valid_keys = {*self.to_flat_dict(), *vars(self)}
        for key, value in changes.items():
            name, _, subkey = key.partition(".")
            section: Any = fields.get(name, getattr(self, name, None))
            if subkey and name in valid_keys and section is None:
                raise InputError(f"{key} does not apply: this recipe has no {name}.")
            if name == "model_options" and subkey:
                fields[name] = {**section, subkey: value}
            elif key not in valid_keys:
                raise make_unknown_name_error("recipe value", key, self.to_flat_dict())
            elif subkey:
                fields[name] = replace(section, **{subkey: _convert_field(section, subkey, value)})
            else:
                fields[key] = _convert_field(self, key, value)
        return replace(self, **fields)

    def with_depth_warmup(self, block_count: int) -> "Recipe":
        """Returns the recipe with `deep_warmup_until_error` applied, if `block_count` residual blocks require it."""
        if block_count < _DEEP_WARMUP_MIN_BLOCKS or self.schedule.warmup_until_error:
            return self
        return self.changed({"schedule.warmup_until_error": self.schedule.deep_warmup_until_error})

    def get_unused_fields(self) -> dict[str, str]:
        """Returns the keys that have no effect given the other values, each with the setting that it requires."""
        optimizer, schedule, augment = self.optimizer, self.schedule, self.augment
        is_pretrained, is_center = self.weights is not None, augment.crop == "centre"
        can_freeze_norm = is_pretrained and "norm" not in self.model_options
        requirements = {
            "iterations": (not self.epochs, "epochs=None"),
            "optimizer.muon_rate": (optimizer.kind == "muon", "optimizer.kind=muon"),
            "optimizer.offset_rate": (optimizer.kind == "muon", "optimizer.kind=muon"),
            "optimizer.nesterov": (optimizer.kind != "adamw", "optimizer.kind=sgd or muon"),
            "optimizer.backbone_rate": (is_pretrained, "pretrained weights"),
            "schedule.drops": (schedule.kind == "steps", "schedule.kind=steps"),
            "schedule.patience": (schedule.kind == "plateau", "schedule.kind=plateau"),
            "augment.pad": (is_center, "augment.crop=centre"),
            "augment.least_area": (augment.crop == "area", "augment.crop=area"),
            "augment.alternate_flips": (is_center and augment.flip, "augment.crop=centre and augment.flip"),
            "augment.turn": (augment.flip, "augment.flip"),
            "augment.small_scale": (augment.small_until > 0, "augment.small_until"),
            "mean_image": (not is_pretrained, "weights=None"),
            "probe": (is_pretrained, "pretrained weights"),
            "head_scale": (self.probe and is_pretrained, "probe"),
            "frozen_norm": (can_freeze_norm, "pretrained weights, and no other norm"),
        }
        if self.detector:
            requirements["detector.head_width"] = (self.detector.neck == "fpn", "detector.neck=fpn")
        if self.segmenter:
            requirements["segmenter.scale"] = (not self.segmenter.shorter_side, "segmenter.shorter_side=None")
        return {key: requirement for key, (is_met, requirement) in requirements.items() if not is_met}

    def check_consistency(self, task_unused_keys: dict[str, str]) -> None:
        """Raises InputError if a non-default value would be ignored, or overwritten by an automatic one.

        `task_unused_keys` has the keys that the task ignores, in the format of `get_unused_fields`.
        """
        values = self.to_flat_dict()
        for key, requirement in (self.get_unused_fields() | task_unused_keys).items():
            if values[key] != RECIPE_DEFAULTS[key]:
                raise InputError(f"{key}={values[key]} has no effect here: it needs {requirement}. Omit it.")
        for key in set(self.auto) - {"weights"}:
            if (value := values.get(key)) != RECIPE_DEFAULTS.get(key):
                raise InputError(f"{key}={value} would be replaced. Remove {key} from the recipe's auto.")
        has_muon_rate = self.optimizer.muon_rate or "optimizer.muon_rate" in self.auto
        if self.optimizer.kind == "muon" and not has_muon_rate:
            raise InputError("optimizer.kind=muon needs an optimizer.muon_rate too, such as 0.05.")

    def get_field_descriptions(self) -> dict[str, str]:
        """Returns the description of each field of the recipe and of its sections, by dotted key."""
        descriptions = _get_descriptions(self)
        for name, section in vars(self).items():
            if dataclasses.is_dataclass(section):
                descriptions |= {f"{name}.{key}": text for key, text in _get_descriptions(section).items()}
        return descriptions

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns every value in JSON types, by dotted key."""
        values: dict[str, Any] = {}
        for name, value in json.loads(json.dumps(dataclasses.asdict(self))).items():
            if isinstance(value, dict):
                values |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                values[name] = value
        return values


def contains_field(key: str, keys: Container[str]) -> bool:
    """Returns whether `keys` contains the dotted `key` or its section."""
    return key in keys or key.partition(".")[0] in keys


def _check_range(key: str, value: Any) -> None:
    minimum = 1 if key in _COUNT_KEYS else 0
    for number in value if isinstance(value, list) else [value]:
        if not isinstance(number, int | float):
            continue
        if not number >= minimum:  # also rejects NaN
            raise InputError(f"{key} must be at least {minimum}, not {value}.")
        if key in _HALF_OPEN_KEYS and number >= 1:
            raise InputError(f"{key} is a fraction and must be below 1, not {value}.")
        if key in _FRACTION_KEYS and number > 1:
            raise InputError(f"{key} is a fraction and must be at most 1, not {value}.")


def _has_type(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return any(_has_type(value, argument) for argument in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return hint is Any or isinstance(value, origin or hint)


def _to_builtin(value: Any, hint: Any) -> Any:
    """Returns `value` in built-in types. An integer becomes a float where the type hint `hint` allows a float."""
    arguments = typing.get_args(hint)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return tuple(_to_builtin(item, arguments[0] if arguments else Any) for item in value)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):  # NumPy's numbers are Real too
        return value
    if isinstance(value, numbers.Integral) and float not in (hint, *arguments):
        return int(value)
    return float(value)


def _convert_field(section: Any, name: str, value: Any) -> Any:
    """Returns `value` in the type of the field `name` of the dataclass `section`, or raises InputError."""
    hint = type(section).__annotations__[name]
    try:
        value = _to_builtin(value, hint)
    except OverflowError:
        raise InputError(f"{name} must be within the range of a 64-bit float.") from None
    if not _has_type(value, hint):
        expected_type = hint.__name__ if isinstance(hint, type) else hint
        raise InputError(f"{name} must be of type {expected_type}, not {value!r}.")
    return value


def _convert_fields(section: Any) -> None:
    """Type-checks the fields of a dataclass recursively, and converts them in place to the types that run.json has."""
    for name, value in vars(section).items():
        object.__setattr__(section, name, _convert_field(section, name, value))
        if dataclasses.is_dataclass(value):
            _convert_fields(value)


RECIPE_DEFAULTS = Recipe(epochs=1, detector=Detector(), segmenter=Segmenter()).to_flat_dict()
RECIPE_DEFAULTS["epochs"] = None  # the 1 above only satisfies validation
