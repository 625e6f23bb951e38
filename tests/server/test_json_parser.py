"""The server's JSON parser, compared with the standard library's."""

import json
import random

import numpy as np
import pytest

from keras_resnet.server import json_parser
from keras_resnet.server.json_parser import NumberArray, parse_bounded_json


def to_builtin(value):
    if isinstance(value, NumberArray):
        return value.to_numpy(np.float64).tolist()
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    return [to_builtin(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("shape", [(1,), (7,), (1, 1, 1), (2, 1, 3), (3, 40, 90, 3)])
@pytest.mark.parametrize("indent", [None, 1])
def test_rectangular_array_round_trips(shape, indent):
    expected = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    parsed = parse_bounded_json(json.dumps({"images": expected.tolist(), "next": 1}, indent=indent).encode())
    np.testing.assert_array_equal(parsed["images"].to_numpy(np.uint8), expected, strict=True)


@pytest.mark.parametrize("text", ["[1.0]", "[1e1]", "[256]", "[-1]", "[NaN]", "[1,]", "[1 2]", "[01]"])
def test_element_that_is_not_uint8_is_rejected(text):
    with pytest.raises((ValueError, OverflowError)):
        parse_bounded_json(text.encode()).to_numpy(np.uint8)


def mutate_text(text, rng):
    """Returns `text` with one to three random insertions, replacements or deletions."""
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(text))
        replacement = rng.choice(["", *'[],1 {}:"'])
        text = text[:index] + replacement + text[index + rng.randint(0, 2) :]
    return text


def test_mutated_documents_parse_as_in_the_standard_library(monkeypatch):
    monkeypatch.setattr(json_parser, "_JSON_CHUNK_BYTES", 3)
    rng = random.Random(0)
    document = '{"a": [[[1,2], [3,4]],[[5,-6e1],[7,8.5]]], "bb":[{"c":[[1],[2]]},[], "[1]",null]}'
    # As in TF Serving, the first of two equal keys is used, and text after the top-level value is ignored.
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    for _ in range(5000):
        text = mutate_text(document, rng)
        try:
            expected, _ = decoder.raw_decode(text.lstrip())
        except ValueError:
            with pytest.raises(ValueError):
                to_builtin(parse_bounded_json(text.encode()))
        else:
            assert to_builtin(parse_bounded_json(text.encode())) == expected, text
