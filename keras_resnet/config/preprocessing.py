"""The resizing, cropping and normalization that turn an image into a model's input."""

import math
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from keras_resnet.utils.errors import InputError, check_choice

if TYPE_CHECKING:  # absent from Python 3.12, which the benchmarks may run on
    from typing import TypeIs

ValueRange = tuple[float, float]
BandRanges = tuple[ValueRange | None, ...]  # one for each band of a model with neither 1 nor 3 channels
InputRange = ValueRange | BandRanges | None  # how a model's images are mapped to 0-255


def is_per_band(value_range: InputRange) -> "TypeIs[BandRanges]":
    """Returns whether `value_range` is that of a multi-band model, whose band count is then its length."""
    return value_range is not None and any(item is None or isinstance(item, Sized) for item in value_range)


def get_band_count(value_range: InputRange) -> int:
    """Returns the number of bands that images are decoded to for `value_range`: 3 unless it is per band."""
    return len(value_range) if is_per_band(value_range) else 3


def _parse_bounds(value_range: Any) -> ValueRange | None:
    if value_range is None:
        return None
    bounds = tuple(map(float, value_range))
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"value_range must be finite, with low < high, not {value_range}.")
    return bounds


def parse_value_range(value_range: Any, channel_count: int | None = None) -> InputRange:
    """Validates a stored or user-supplied `value_range`, and returns it as tuples of floats.

    The result has one item for each band unless `channel_count` is 1 or 3. Without `channel_count`, it has the
    structure of `value_range`.
    """
    if not is_per_band(value_range):
        bounds = _parse_bounds(value_range)
        return bounds if channel_count is None or channel_count in (1, 3) else (bounds,) * channel_count
    if len(value_range) in (1, 3):
        raise InputError(f"With 1 or 3 channels, value_range must be one (low, high), not {value_range}.")
    if channel_count not in (None, len(value_range)):
        raise InputError(f"value_range has {len(value_range)} ranges, for {channel_count} channels.")
    return tuple(map(_parse_bounds, value_range))


@dataclass(frozen=True)
class Preprocessing:
    """The preprocessing settings of a model.

    An image is resized so that its shorter side is `resize`, center-cropped to a square of `crop`, and normalized
    as `(pixel - mean) / std`.

    Args:
        mean: The mean of each channel, in the range 0-255.
        std: The standard deviation of each channel, on the same scale.
        resize: The length of the shorter side after resizing.
        crop: The size of the square center crop, from 1 to `resize`.
        interpolation: "bilinear" or "bicubic".
        mean_image: Whether the model also stores a per-pixel offset from `mean`, as the paper's models do.
        value_range: The `(low, high)` values that map to 0 and 255 in 16-bit and float images. If None, each
            such image is scaled by its own range. With neither 1 nor 3 channels, there is one for each band.
        stretch: Whether to resize the whole image to the square instead, so that nothing is cropped.

    Raises:
        InputError: If `interpolation`, `crop` or `value_range` is invalid.

    Example:

    ```python
    preprocessing = keras_resnet.Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3, resize=64, crop=64)
    model = keras_resnet.build("resnet20", weights=None, preprocessing=preprocessing)
    ```
    """

    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    resize: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    mean_image: bool = False
    value_range: InputRange = None
    stretch: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        check_choice("interpolation", self.interpolation, ("bilinear", "bicubic"))
        if not 0 < self.crop <= self.resize:
            raise InputError(f"crop must be from 1 to resize ({self.resize}), not {self.crop}.")
        object.__setattr__(self, "value_range", parse_value_range(self.value_range, len(self.mean)))

    def with_image_size(self, crop: int) -> "Preprocessing":
        """Returns a copy with the crop size `crop` and the same ratio of `resize` to `crop`."""
        return replace(self, crop=crop, resize=round(self.resize * crop / self.crop))

    def with_channels(self, channels: int) -> "Preprocessing":
        """Returns a copy for `channels` channels. `mean` and `std` are averaged for 1, and otherwise repeated."""

        def adapt_values(values: tuple[float, ...]) -> tuple[float, ...]:
            return (sum(values) / len(values),) if channels == 1 else (values * channels)[:channels]

        is_range_valid = channels == len(self.mean) or not is_per_band(self.value_range)
        value_range = self.value_range if is_range_valid else None
        return replace(
            self, mean=adapt_values(self.mean), std=adapt_values(self.std), value_range=value_range
        )


IMAGENET_PREPROCESSING = Preprocessing()
CIFAR_PREPROCESSING = Preprocessing(mean=(125.3, 123.0, 113.9), std=(63.0, 62.1, 66.7), resize=32, crop=32)
