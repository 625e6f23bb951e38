"""CPU feature detection, and the oneDNN and malloc settings that depend on it. Importable without TensorFlow."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def has_cpu_flag(*flags: str) -> bool:
    """Returns whether /proc/cpuinfo lists any of the instruction set `flags`."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not set(flags).isdisjoint(cpuinfo.read_text().split())


def disable_slow_onednn() -> None:
    """Disables oneDNN on CPUs with AVX-VNNI but no AVX-512. Call it before TensorFlow is imported.

    TensorFlow 2.22 enables oneDNN on any CPU with VNNI, and without AVX-512 it is then hundreds of times slower
    on a single float32 image.
    """
    if has_cpu_flag("avx_vnni") and not has_cpu_flag("avx512f"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def set_malloc_thresholds() -> None:
    """Sets malloc's mmap and trim thresholds to glibc's dynamic maximums, unless the user has set them.

    Call it after creating the dataset iterator. Once TensorFlow 2.22 creates one for a strategy or from a
    generator, every allocation over 128 kB is mapped and zeroed again, which can cut training speed by a third.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
