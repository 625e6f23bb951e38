"""Behavior that is specific to LiteRT files."""

import pytest


def test_default_input_shape_is_one_crop(model_file_factory):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    _, path = model_file_factory("litert", "crop")
    assert litert.Interpreter(str(path)).get_input_details()[0]["shape"].tolist() == [1, 16, 16, 3]
