"""Behavior that is specific to OpenVINO files."""

import ctypes
import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import build_small_model
from runtime_helpers import build_resizing_model, make_noise_images, read_directory_files, require_runtime

import keras_resnet as kr
from keras_resnet.exporting.target import RUNTIMES
from keras_resnet.utils.cpu import has_cpu_flag

openvino = pytest.importorskip("openvino")

RUNTIME = RUNTIMES["openvino"]


@pytest.fixture
def xml_path(model_file_factory):
    _, path = model_file_factory("openvino", "crop")
    return path


def test_set_batch_changes_the_batch_size(xml_path):
    model = openvino.Core().read_model(xml_path)
    openvino.set_batch(model, 4)
    assert openvino.compile_model(model, "CPU")(make_noise_images(4, 20, 30))[0].shape == (4, 3)


def test_bfloat16_is_rejected_on_an_unsupported_cpu(monkeypatch, tmp_path):
    require_runtime("openvino")
    monkeypatch.setattr(openvino.Core, "get_property", lambda *arguments: ["FP32", "INT8"])
    with pytest.raises(kr.InputError, match="needs a CPU with AVX512-BF16"):
        kr.export(build_resizing_model("crop"), tmp_path / "net.xml", "bfloat16")


@pytest.mark.skipif(not has_cpu_flag("avx512f"), reason="OpenVINO neither runs nor emulates bfloat16")
def test_model_loaded_as_bfloat16_computes_in_bfloat16(xml_path):
    crops = make_noise_images(2, 16, 16)
    float32_outputs = RUNTIME.load_model(xml_path, "float32")(crops)
    bfloat16_outputs = RUNTIME.load_model(xml_path, "bfloat16")(crops)
    assert 0 < np.abs(float32_outputs - bfloat16_outputs).max() < 0.05


def get_signal_stack_address():
    stack = (ctypes.c_size_t * 3)()  # a stack_t, which begins with the address
    ctypes.CDLL(None).sigaltstack(None, stack)
    return stack[0]


def test_freeing_models_preserves_the_signal_stack(xml_path):
    first_model = RUNTIME.load_model(xml_path, "float32")
    expected_address = get_signal_stack_address()
    second_model = RUNTIME.load_model(xml_path, "float32")
    assert get_signal_stack_address() == expected_address
    del first_model, second_model
    assert get_signal_stack_address() == expected_address


@pytest.mark.slow
def test_failed_rename_keeps_both_previous_files(xml_path, tmp_path, monkeypatch):
    shutil.copytree(xml_path.parent, tmp_path, dirs_exist_ok=True)
    replace_path = Path.replace

    def replace_unless_xml(source, destination):
        if destination.suffix == ".xml":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace_path(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_xml)
    with pytest.raises(kr.InputError, match=os.strerror(errno.ENOSPC)):
        kr.export(build_small_model("resnet", depths=(1, 1)), tmp_path / "net.xml")
    assert read_directory_files(tmp_path) == read_directory_files(xml_path.parent)
