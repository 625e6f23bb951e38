"""Telemetry is disabled before each library that has it is imported. No test here runs a real client."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from helpers import REPOSITORY_ROOT
from runtime_helpers import read_onnx_example_code

from keras_resnet.exporting.runtimes.openvino import import_openvino
from keras_resnet.models.weights.sources import fetch_checkpoint

TELEMETRY_VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
# Prints the variables and exits at the first import of a library that has telemetry or may import one.
IMPORT_HOOK_SCRIPT = f"""
import os, sys

def report_environment():
    print(*map(os.environ.get, {TELEMETRY_VARIABLES}), flush=True)
    os._exit(0)

class ImportHook:
    def find_spec(self, name, *arguments):
        if name in ("keras", "tensorflow", "tf2onnx", "onnxruntime", "openvino", "nncf", "huggingface_hub"):
            report_environment()

sys.meta_path.insert(0, ImportHook())
"""


def read_variables_at_import(code):
    environment = {name: value for name, value in os.environ.items() if name not in TELEMETRY_VARIABLES}
    command = [sys.executable, "-c", f"{IMPORT_HOOK_SCRIPT}\n{code}\nreport_environment()"]
    return subprocess.check_output(command, env=environment, cwd=REPOSITORY_ROOT, text=True).split()


@pytest.mark.slow
@pytest.mark.parametrize("module", ["keras_resnet", "benchmarks", "tests.conftest"])
def test_telemetry_is_disabled_before_any_library_is_imported(module):
    assert read_variables_at_import(f"import {module}") == ["1", "1"]


@pytest.mark.slow
def test_documented_example_disables_telemetry_before_importing_onnxruntime():
    assert read_variables_at_import(read_onnx_example_code())[0] == "1"


def test_previously_imported_hub_client_downloads_without_telemetry(monkeypatch, tmp_path):
    import huggingface_hub.constants

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda *arguments, **options: f"disabled={huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY}",
    )
    assert fetch_checkpoint("resnet18.a1_in1k").name == "disabled=True"


def test_previously_imported_openvino_converts_without_telemetry(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    pytest.importorskip("openvino")
    client = mock.MagicMock()
    for name in ("convert_impl", "telemetry_utils", "utils"):
        monkeypatch.setattr(f"openvino.tools.ovc.{name}.tm", client)
    with pytest.raises(Exception, match="no_such_model"):
        import_openvino().convert_model("no_such_model.onnx")
    assert client.mock_calls == []
