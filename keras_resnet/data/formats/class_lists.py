"""Text files that list class names, such as classes.txt and obj.names."""

import re
from collections.abc import Sequence

from keras_resnet.data.formats import annotation_io
from keras_resnet.utils.errors import InputError

IGNORE_NAME = "__ignore__"  # labelme's label for unscored regions
_INDEXED_LINE_PATTERNS = (
    re.compile(r"(?P<index>\d{1,9})(\s*[:,;=]\s*|\.?\s+)(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*[^\s:,;=]) *[:,;=\t]\s*(?P<index>\d{1,9})"),
)
# Names may end in a number, so this form states indices only if they are consecutive.
_TRAILING_NUMBER_PATTERN = re.compile(r"(?P<name>.*\S) +(?P<index>\d{1,9})")


def _parse_indexed_lines(lines: Sequence[str]) -> dict[int, str]:
    """Returns the names by index if each line states an index, or else {}.

    The numbers are part of the names if the rest is not distinct, as in "10 euro" and "20 euro".
    """
    for pattern in (*_INDEXED_LINE_PATTERNS, _TRAILING_NUMBER_PATTERN):
        matches = filter(None, map(pattern.fullmatch, lines))
        names = {int(match["index"]): match["name"] for match in matches}
        is_consecutive = min(names, default=0) <= 1 and max(names, default=0) < min(names, default=0) + len(
            names
        )
        if len(set(names.values())) == len(lines) and (
            is_consecutive or pattern is not _TRAILING_NUMBER_PATTERN
        ):
            return dict(sorted(names.items()))
    return {}


def parse_class_list(lines: Sequence[str], file: str) -> dict[int, str]:
    """Returns the class names sorted by index, from non-blank lines such as "pond", or "2 pond" in any order.

    As in labelme, a leading `IGNORE_NAME` has no index. `file` names the source in error messages.
    """
    lines = [annotation_io.parse_class_name(line) for line in lines if not line.startswith("# ")]
    if lines[:1] == [IGNORE_NAME]:
        lines = lines[1:]
    if names := _parse_indexed_lines(lines):
        return names
    if len(lines) > 2 and _parse_indexed_lines(lines[1:]):
        raise InputError(
            f"{file} has a class index on every line but {lines[0]!r}. Add one, or remove the line."
        )
    return dict(enumerate(lines))


def read_class_list(file: str) -> dict[int, str]:
    """Returns the class names in `file`, as `parse_class_list` does."""
    return parse_class_list(annotation_io.read_lines(file), file)
