"""The syntax of `--mask_values`, which names the class of each mask value, range of values or color."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from keras_resnet.data.formats import annotation_io
from keras_resnet.image import mask_io
from keras_resnet.image.mask_io import PACKED_COLOR_OFFSET
from keras_resnet.utils.errors import InputError

BACKGROUND_NAME = "background"
FOREGROUND_NAME = "foreground"
IGNORE_NAME = "ignore"
TRANSPARENT_VALUE = -1  # Used only where opaque black, which is 0, is a class of its own.
_KEY_REGEX = r"\d{1,9}(?:-\d{1,9})?|#[0-9a-fA-F]{6}|\*|transparent"


def parse_hex_color(text: str) -> int:
    """Returns the packed color of "#rrggbb" or "rrggbb"."""
    return int(mask_io.pack_colors(np.array(list(bytes.fromhex(text.removeprefix("#"))))))


def format_mask_value(value: int) -> str:
    """Returns a number or a packed color as `--mask_values` writes it."""
    if value == TRANSPARENT_VALUE:
        return "transparent"
    return f"#{value - PACKED_COLOR_OFFSET:06x}" if value >= PACKED_COLOR_OFFSET else str(value)


def format_mask_values(name_by_value: Mapping[int, str]) -> str:
    """Returns the `--mask_values` that state `name_by_value`."""
    return ",".join(f"{format_mask_value(value)}={name}" for value, name in name_by_value.items())


@dataclass(frozen=True)
class MaskValueRules:
    """A parsed `--mask_values`.

    Attributes:
        names: The distinct names in the order of their entries, including `IGNORE_NAME`.
        ranges: The name of each range of numbers. A single number is a range too.
        colors: The name of each packed color.
        default: The name of all other values, or None.
    """

    names: list[str]
    ranges: dict[range, str]
    colors: dict[int, str]
    default: str | None

    def find_name(self, value: int, color: int) -> str | None:
        """Returns the name of a `value` whose packed color is `color`. The most specific entry applies."""
        if color in self.colors:
            return self.colors[color]
        if matches := [numbers for numbers in self.ranges if value in numbers]:
            return self.ranges[min(matches, key=len)]
        return self.default


def _add_entry[K](names: dict[K, str], key: K, name: str, text: str) -> None:
    if names.setdefault(key, name) != name:
        raise InputError(f"--mask_values names {text} both {names[key]!r} and {name!r}. Keep one.")


def _check_ranges(ranges: Mapping[range, str]) -> None:
    """Raises `InputError` if two ranges with different names overlap and neither contains the other."""
    spans = [numbers for numbers in ranges if len(numbers) > 1]
    for first in spans:
        for second in spans:
            if first.start < second.start < first.stop < second.stop and ranges[first] != ranges[second]:
                raise InputError(f"In --mask_values, {second.start} is in two ranges. Shorten one of them.")


def parse_mask_values(text: str) -> MaskValueRules:
    """Parses entries such as "0=background,1-9=cell,#ff0000=wound,*=ignore"."""
    names, ranges, colors, defaults = [], dict[range, str](), dict[int, str](), dict[str, str]()
    # A comma that does not start an entry is part of a class name.
    for entry in re.split(r",(?=[^,=]*=)", text.strip(", ")):
        if not (match := re.fullmatch(rf"\s*({_KEY_REGEX})\s*=\s*([^=\s][^=]*)", entry)):
            raise InputError(
                f"--mask_values has the entry {entry!r}. Each must be VALUE=CLASS, where VALUE is a number, "
                "a range, #rrggbb or *, as in 0=background,1-254=cell,255=ignore."
            )
        key, name = match[1], annotation_io.parse_class_name(match[2])
        if re.search(rf",\s*({_KEY_REGEX})\s*(,|$)", name):
            raise InputError(f"--mask_values has a value without a class in {entry!r}. Add =CLASS to it.")
        names.append(name)
        if key == "*":
            _add_entry(defaults, key, name, key)
        elif key == "transparent":
            _add_entry(colors, TRANSPARENT_VALUE, name, key)
        elif key.startswith("#"):
            _add_entry(colors, parse_hex_color(key), name, key)
        else:
            first, _, last = key.partition("-")
            if not (numbers := range(int(first), int(last or first) + 1)):
                raise InputError(f"--mask_values has the empty range {key}. Write the smaller number first.")
            _add_entry(ranges, numbers, name, key)
    _check_ranges(ranges)
    return MaskValueRules(list(dict.fromkeys(names)), ranges, colors, defaults.get("*"))
