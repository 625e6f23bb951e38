"""A JSON parser for request bodies, with memory use proportional to the size of the body.

`json.loads` needs up to 40 bytes for each byte of a body such as `[[],[],...]`, and holds the GIL throughout.
Here a rectangular array of numbers stays text until its shape has been checked, and the number of all
other values is limited. As in TF Serving, text after the top-level value is ignored, and the first of two
equal keys is used.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_JSON_VALUE_COUNT = 10_000  # a NumberArray counts as one value
_MAX_ARRAY_RANK = 32
_JSON_CHUNK_BYTES = 2**16
_JSON_WHITESPACE = " \t\r\n"
_NUMBER_CHARACTERS = "0123456789.eE+-NaInfity"
_WHITESPACE_PATTERN = re.compile(f"[{_JSON_WHITESPACE}]*")
_NUMERIC_SPAN_PATTERN = re.compile(f"[{re.escape(_JSON_WHITESPACE + _NUMBER_CHARACTERS + '[],')}]*+")
_NUMBERS_TO_ZEROS = bytes.maketrans(_NUMBER_CHARACTERS.encode(), b"0" * len(_NUMBER_CHARACTERS))
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")


@dataclass(frozen=True)
class NumberArray:
    """A rectangular, non-empty JSON array whose numbers have not been parsed."""

    text: bytes
    shape: tuple[int, ...]

    def to_numpy(self, dtype: type) -> np.ndarray:
        """Returns the array. Raises `ValueError` or `OverflowError` unless each element fits `dtype`."""
        array: np.ndarray = np.empty(math.prod(self.shape), dtype)
        offset = 0
        for chunk in _split_at_commas(self.text):
            numbers = json.loads(b"[%b]" % chunk.translate(_BRACKETS_TO_SPACES))
            if array.dtype.kind != "f" and float in set(map(type, numbers)):
                raise ValueError(f"{array.dtype} requires integers")
            array[offset : offset + len(numbers)] = np.array(numbers, dtype)
            offset += len(numbers)
        if offset != array.size:
            raise ValueError(f"expected {array.size} numbers, found {offset}")
        return array.reshape(self.shape)


def _split_at_commas(text: bytes) -> Iterator[bytes]:
    start = 0
    while (end := text.find(b",", start + _JSON_CHUNK_BYTES)) >= 0:
        yield text[start:end]
        start = end + 1
    yield text[start:]


def _infer_array_shape(text: bytes) -> tuple[int, ...] | None:
    """Returns the shape that the punctuation of `text` implies, or None if it is ragged or empty."""
    tokens = text.translate(_NUMBERS_TO_ZEROS, _JSON_WHITESPACE.encode())
    if b"[]" in tokens or b"0[" in tokens or b"]0" in tokens or tokens.startswith(b"[" * _MAX_ARRAY_RANK):
        return None
    prefix = tokens[:_MAX_ARRAY_RANK]
    rank = len(prefix) - len(prefix.lstrip(b"["))
    punctuation = tokens.translate(None, b"0")
    del tokens
    shape: tuple[int, ...] = ()
    expected = b""  # the punctuation of one subarray of shape `shape`
    for depth in range(1, rank + 1):
        start, end = rank - depth, punctuation.find(b"]" * depth) + depth
        length = (end - start - 1) // (len(expected) + 1)
        if length < 1:
            return None
        expected = b"[%b%b]" % ((expected + b",") * (length - 1), expected)
        shape = (length, *shape)
    return shape if punctuation == expected else None


class _JsonParser:
    """A recursive-descent parser that limits the value count and leaves numeric arrays unparsed."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._index = 0
        self._value_count = 0
        self._scanned_index = 0  # `_parse_number_array` scans no character twice, which keeps parsing linear
        self._scalar_decoder = json.JSONDecoder()

    def parse_value(self) -> Any:
        """Consumes and returns the next JSON value."""
        self._value_count += 1
        if self._value_count > MAX_JSON_VALUE_COUNT:
            raise ValueError(f"over {MAX_JSON_VALUE_COUNT:,} values are outside rectangular numeric arrays")
        character = self._peek_character()
        if character == "{":
            members: dict[str, Any] = {}
            for _ in self._iterate_elements("}"):
                key = self._parse_key()
                members.setdefault(key, self.parse_value())
            return members
        if character == "[":
            return self._parse_number_array() or [self.parse_value() for _ in self._iterate_elements("]")]
        value, self._index = self._scalar_decoder.raw_decode(self._text, self._index)
        return value

    def _parse_key(self) -> str:
        if self._peek_character() != '"':
            raise ValueError(f"expected a string key at offset {self._index}")
        key: str = self.parse_value()
        self._consume_character(":")
        return key

    def _parse_number_array(self) -> NumberArray | None:
        if self._index < self._scanned_index:
            return None
        self._scanned_index = self._find_match_end(_NUMERIC_SPAN_PATTERN)
        end = self._text.rfind("]", self._index, self._scanned_index) + 1
        text = self._text[self._index : end].encode()
        if not (shape := _infer_array_shape(text)):
            return None
        self._index = end
        return NumberArray(text, shape)

    def _iterate_elements(self, closing_bracket: str) -> Iterator[None]:
        """Consumes a container's brackets and commas, and yields where the caller must parse an element."""
        self._index += 1
        if self._peek_character() != closing_bracket:
            yield
        while self._peek_character() != closing_bracket:
            self._consume_character(",")
            yield
        self._index += 1

    def _find_match_end(self, pattern: re.Pattern[str]) -> int:
        match = pattern.match(self._text, self._index)
        return match.end() if match else self._index

    def _peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the text."""
        self._index = self._find_match_end(_WHITESPACE_PATTERN)
        return self._text[self._index : self._index + 1]

    def _consume_character(self, expected: str) -> None:
        if self._peek_character() != expected:
            raise ValueError(f"expected '{expected}' at offset {self._index}")
        self._index += 1


def parse_bounded_json(body: bytes | bytearray) -> Any:
    """Parses UTF-8 like `json.loads`, with each outermost rectangular numeric array as a `NumberArray`.

    Raises:
        ValueError: If `body` is invalid JSON, or has more than `MAX_JSON_VALUE_COUNT` values.
        RecursionError: If `body` is nested too deeply.
    """
    return _JsonParser(body.decode("utf-8-sig", "surrogateescape")).parse_value()
