"""The server requirements of each precision, and a signature that fails on a server that lacks them."""

from typing import Any

import tensorflow as tf

from keras_resnet.exporting.signatures import make_tf_function
from keras_resnet.graph.precision import BFLOAT16_CPU_FLAGS
from keras_resnet.utils.cpu import has_cpu_flag
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.internals import is_onednn_enabled
from keras_resnet.utils.types import Tensor

_ONEDNN_REQUIREMENT = "Linux, oneDNN on (TF_ENABLE_ONEDNN_OPTS=1) and a CPU with"
SERVER_REQUIREMENTS = {
    "float32": "any TF Serving 2.20 or later",
    "bfloat16": f"{_ONEDNN_REQUIREMENT} AVX512-BF16 or AMX",
    "int8": f"{_ONEDNN_REQUIREMENT} VNNI or AMX",
}
# Without VNNI, oneDNN's int8 sums saturate and the outputs are silently wrong.
_REQUIRED_CPU_FLAGS = {"bfloat16": BFLOAT16_CPU_FLAGS, "int8": ("avx512_vnni", "avx_vnni", "amx_int8")}


def check_precision_support(precision: str) -> None:
    """Raises an InputError if this machine cannot run a SavedModel in `precision`."""
    cpu_flags = _REQUIRED_CPU_FLAGS.get(precision)
    if cpu_flags is not None and not (is_onednn_enabled() and has_cpu_flag(*cpu_flags)):
        requirement = SERVER_REQUIREMENTS[precision]
        raise InputError(f"To check or run an export in {precision}, this machine needs {requirement}.")


def build_self_check_signature(precision: str) -> Any:
    """Returns a signature for the warm-up file, so that a server without `precision` fails to load the model."""

    def check_server(ones: Tensor) -> dict[str, Tensor]:
        pattern = rf"(?s).*\b({'|'.join(_REQUIRED_CPU_FLAGS[precision])})\b.*"
        has_flag = tf.strings.regex_full_match(tf.io.read_file("/proc/cpuinfo"), pattern)
        # Only oneDNN has a working kernel for this op.
        product = tf.raw_ops.QuantizedConv2D(
            input=tf.bitcast(tf.reshape(ones, [-1, 1, 1, 1]), tf.quint8),
            filter=tf.bitcast(tf.ones([1, 1, 1, 1], tf.int8), tf.qint8),
            min_input=0.0,
            max_input=1.0,
            min_filter=-1.0,
            max_filter=1.0,
            strides=[1, 1, 1, 1],
            padding="VALID",
            name="needs_onednn",
        ).output
        assertion = tf.Assert(has_flag, [f"This export needs {SERVER_REQUIREMENTS[precision]}."])
        with tf.control_dependencies([assertion]):
            return {"ok": tf.reshape(tf.bitcast(product, tf.int32), [-1]) == 1}

    return make_tf_function(check_server, tf.TensorSpec([None], tf.uint8, "ones"))
