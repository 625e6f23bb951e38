"""Validation of an export's path, format and precision."""

import pytest
from helpers import build_small_model
from runtime_helpers import require_runtime

import keras_resnet as kr
from keras_resnet.exporting.target import RUNTIMES


@pytest.fixture(scope="module")
def model():
    return build_small_model("resnet", depths=(1, 1), input_shape=(16, 16, 3))


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("x.TFLite", {}, "ends in .tflite"),
        ("x.h5", {}, "save"),
        ("x.bin", {}, "OpenVINO"),
        ("x", {"format": "onnx"}, "ends in .onnx"),
        ("x.onnx", {"format": "savedmodel"}, "a directory"),
        ("x.onnx", {"precision": "bfloat16"}, "has no bfloat16"),
    ],
)
def test_path_that_conflicts_with_the_options_is_rejected(file_name, options, message, model, tmp_path):
    with pytest.raises(kr.InputError, match=message):
        kr.export(model, tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("runtime_name", "existing_name"),
    [("onnx", "net.onnx"), ("litert", "net.tflite"), ("openvino", "net.bin")],
)
def test_file_from_another_program_is_not_overwritten(runtime_name, existing_name, model, tmp_path):
    require_runtime(runtime_name)
    (tmp_path / existing_name).write_text("user data")
    with pytest.raises(kr.InputError, match="not replaced"):
        kr.export(model, tmp_path / f"net{RUNTIMES[runtime_name].suffix}")
    assert (tmp_path / existing_name).read_text() == "user data"


def test_missing_runtime_error_names_the_package_extra(monkeypatch, tmp_path):
    monkeypatch.setattr(RUNTIMES["onnx"], "modules", ("no_such_module",))
    with pytest.raises(kr.InputError, match=r"\[onnx\]"):
        kr.export("resnet18", tmp_path / "net.onnx")
