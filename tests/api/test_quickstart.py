"""The quickstart command, end to end."""

import os
import re
import sys

import pytest
from helpers import start_python, wait_for_process


@pytest.mark.slow
def test_quickstart_classifies_digits_offline(tmp_path):
    python = os.environ.get("KERAS_RESNET_WHEEL_PYTHON", sys.executable)
    command = ["-I", "-m", "keras_resnet", "quickstart", "--run_dir", tmp_path]  # -I ignores PYTHONPATH
    stdout, stderr = wait_for_process(start_python(*command, executable=python, HF_HUB_OFFLINE="1"))
    accuracy = int(re.search(r"(\d+) of 360 correct", stdout)[1]) / 360
    assert accuracy >= 0.97
    assert f"{accuracy:.1%}" in stdout
    assert stderr.index("in 10 classes: 0, 1") < stderr.index("Training")
    assert "WARNING" not in stderr
