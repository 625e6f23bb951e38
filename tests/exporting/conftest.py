"""Fixtures that the export tests share."""

import functools

import pytest
from runtime_helpers import build_resizing_model, require_runtime

import keras_resnet as kr
from keras_resnet.exporting.target import RUNTIMES
from keras_resnet.graph.fusion import FusedConv


@pytest.fixture
def incorrect_folding(monkeypatch):
    """Negates each folded kernel, so that an export differs from its source model."""
    get_folded_weights = FusedConv.get_folded_weights

    def get_negated_weights(step):
        kernel, bias = get_folded_weights(step)
        return -kernel, bias

    monkeypatch.setattr(FusedConv, "get_folded_weights", get_negated_weights)


@pytest.fixture(scope="session")
def model_file_factory(cached_directory_factory):
    """Returns `get_model_file(runtime_name, resizing_name)`, which returns a model and its read-only file."""

    @functools.cache
    def get_model_file(runtime_name, resizing_name):
        require_runtime(runtime_name)
        model = build_resizing_model(resizing_name)
        file_name = f"net{RUNTIMES[runtime_name].suffix}"
        directory = cached_directory_factory(
            f"{runtime_name}-{resizing_name}", lambda directory: kr.export(model, directory / file_name)
        )
        return model, directory / file_name

    return get_model_file
