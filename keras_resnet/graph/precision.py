"""Selects the fastest compute precision for the available hardware."""

import tensorflow as tf

from keras_resnet.utils.cpu import has_cpu_flag
from keras_resnet.utils.errors import check_choice
from keras_resnet.utils.internals import is_onednn_enabled

BFLOAT16_CPU_FLAGS = ("avx512_bf16", "amx_bf16")


def is_onednn_supported(dtype: str) -> bool:
    """Returns whether oneDNN is enabled and the CPU has the instructions that it needs for `dtype`."""
    flags = {"float32": ("avx2",), "bfloat16": BFLOAT16_CPU_FLAGS}.get(dtype, ())
    return is_onednn_enabled() and has_cpu_flag(*flags)


def resolve_precision(precision: str) -> str:
    """Returns `precision` as a dtype name. "auto" selects the fastest dtype of the oldest GPU, or else of the CPU."""
    check_choice("precision", precision, ("auto", "float32", "bfloat16", "float16"))
    if precision != "auto":
        return precision
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        capability = min(detail.get("compute_capability", (0, 0)) for detail in details)
        if capability >= (8, 0):
            return "bfloat16"
        return "float16" if capability >= (7, 0) else "float32"
    return "bfloat16" if is_onednn_supported("bfloat16") else "float32"
