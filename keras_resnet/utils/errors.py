"""`InputError`, and helpers that format error messages."""

import difflib
import re
from collections.abc import Iterable

# Control characters, Unicode line separators, and bidirectional formatting characters.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_unprintable(text: object) -> str:
    """Returns `text` on one line, with each control character escaped, as in `\\x1b` or `\\n`."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def escape_unprintable_lines(text: str) -> str:
    """Returns `text` escaped as by `escape_unprintable`, except for its line breaks."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


class InputError(ValueError):
    """Raised for an invalid file, flag or argument. It is a subclass of `ValueError`.

    The message names the input and the remedy, with control characters escaped. The command line prints it
    without a traceback and exits with status 1.

    Example:

    ```python
    try:
        keras_resnet.build("resnet51")
    except keras_resnet.InputError as error:
        print(error)
    ```
    """

    def __str__(self) -> str:
        return escape_unprintable_lines(super().__str__())


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Returns the error for an unknown `name`, which suggests the closest `valid_names` or else lists them all."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), valid_names, n=3)
    hint = f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from: {', '.join(valid_names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raises InputError unless `value`, the argument of the parameter `name`, is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def format_count(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 epoch" or "2 epochs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated(names: Iterable[object], max_items: int = 5) -> str:
    """Returns the first `max_items` of `names`, comma-separated, followed by "and N more" if there are others."""
    texts = [escape_unprintable(name) for name in names]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix
