"""The allowlist of ops that a stock TF Serving can run."""

import subprocess

import keras
import pytest
from server_loader import SERVER_PYTHON

import keras_resnet as kr
from keras_resnet.exporting import op_check

PRINT_MISSING_OPS_SCRIPT = """
import sys
from tensorflow.python.framework import op_def_registry

print([name for name in sys.argv[1:] if not op_def_registry.get(name)])
"""


def test_keras_grouped_convolution_is_rejected_for_requiring_xla(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 4)), keras.layers.Conv2D(4, 3, groups=2)])
    model.export(tmp_path, verbose=False)
    with pytest.raises(kr.InputError, match="XLA"):
        op_check.check_serving_ops(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not SERVER_PYTHON, reason="set KERAS_RESNET_SERVER_PYTHON")
def test_oldest_server_runtime_has_every_allowed_op():
    command = [SERVER_PYTHON, "-c", PRINT_MISSING_OPS_SCRIPT, *op_check.ALLOWED_SERVING_OPS]
    assert subprocess.check_output(command, text=True).strip() == "[]"
