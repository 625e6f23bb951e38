"""One text file for each image, with a class and the pixel corners x0, y0, x1, y1 of a box on each line.

No tool defines this format, so it is read only through `--label_pattern`.
"""

import functools
import re
from collections.abc import Sequence

from keras_resnet.data.formats import annotation_io, sidecars
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.candidates import DatasetCandidate, ImageLabelPair
from keras_resnet.utils.errors import InputError

_CORNERS_REGEX = r"(?P<corners>-?\d+\.?\d*([\s,]+-?\d+\.?\d*){3})"
_CLASS_REGEX = r"(?P<name>\d+|[^\d\s,.-][^\d,]*?\d*)"
_LINE_PATTERNS = (
    re.compile(rf"{_CLASS_REGEX}[\s,]+{_CORNERS_REGEX}"),
    re.compile(rf"{_CORNERS_REGEX}[\s,]+{_CLASS_REGEX}"),
)
_MAX_LINE_LENGTH = 200
# Coordinates up to this are fractions of the image size, as in YOLO.
_MAX_NORMALIZED_COORDINATE = 2


def _parse_line(line: str, location: str, pattern: re.Pattern[str]) -> GroundTruthBox:
    if len(line) <= _MAX_LINE_LENGTH and (match := pattern.fullmatch(line)):
        x0, y0, x1, y1 = map(float, re.split(r"[\s,]+", match["corners"]))
        if x0 <= x1 and y0 <= y1 and max(x1, y1) > _MAX_NORMALIZED_COORDINATE:
            return GroundTruthBox(annotation_io.parse_class_name(match["name"]), (x0, y0, x1, y1), location)
    raise InputError(f"{location} is not a class and the pixel corners x0, y0, x1, y1.")


def _parse_file(file: str, pattern: re.Pattern[str]) -> AnnotatedImage:
    lines = enumerate(annotation_io.read_lines(file), 1)
    return AnnotatedImage(
        "", [_parse_line(line, f"{file}, box {number}", pattern) for number, line in lines], (0, 0)
    )


def _can_parse_all_files(files: list[str], pattern: re.Pattern[str]) -> bool:
    try:
        return sum(len(_parse_file(file, pattern).objects) for file in files) > 0
    except InputError:
        return False


def build_paired_candidate(pairs: Sequence[ImageLabelPair]) -> DatasetCandidate | None:
    """Returns the dataset of `pairs`, or None unless every line has valid corners for one position of the class."""
    files = [file for pair in pairs for file in pair.label_files]
    patterns = [pattern for pattern in _LINE_PATTERNS if _can_parse_all_files(files, pattern)]
    if len(patterns) != 1:
        return None
    return sidecars.build_paired_candidate(
        "corner_text", pairs, functools.partial(_parse_file, pattern=patterns[0])
    )
