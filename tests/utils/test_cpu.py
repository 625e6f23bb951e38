"""Tests of the malloc and oneDNN settings."""

import platform
import resource

import pytest
from helpers import TINY_RECIPE

import keras_resnet as kr
from keras_resnet.utils import cpu


def get_page_fault_count():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's malloc")
def test_freed_memory_is_reused_after_mirrored_training(image_directory, tmp_path):
    allocation_bytes = 30 * 2**20
    kr.train(image_directory, tmp_path, TINY_RECIPE, cpu_replicas=2, iterations=1)
    initial_count = get_page_fault_count()
    for _ in range(20):
        bytearray(allocation_bytes)
    mapped_bytes = (get_page_fault_count() - initial_count) * resource.getpagesize()
    assert mapped_bytes < 5 * allocation_bytes


def test_user_malloc_threshold_is_preserved(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    monkeypatch.setattr(cpu.ctypes, "CDLL", lambda name: pytest.fail("libc was loaded to call mallopt"))
    cpu.set_malloc_thresholds()


@pytest.mark.parametrize(
    ("cpu_flags", "user_value", "expected"),
    [("avx_vnni", None, "0"), ("avx_vnni", "1", "1"), ("avx_vnni avx512f", None, None), ("avx2", None, None)],
)
def test_onednn_is_disabled_only_for_vnni_without_avx512(cpu_flags, user_value, expected, monkeypatch):
    environment = {"TF_ENABLE_ONEDNN_OPTS": user_value} if user_value else {}
    monkeypatch.setattr(cpu, "has_cpu_flag", lambda flag: flag in cpu_flags.split())
    monkeypatch.setattr(cpu.os, "environ", environment)
    cpu.disable_slow_onednn()
    assert environment.get("TF_ENABLE_ONEDNN_OPTS") == expected
