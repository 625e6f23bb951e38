"""Tests of automatic precision selection."""

import pytest
import tensorflow as tf

from keras_resnet.graph.precision import resolve_precision


@pytest.mark.parametrize(
    ("compute_capability", "expected"), [((9, 0), "bfloat16"), ((7, 5), "float16"), ((6, 1), "float32")]
)
def test_auto_precision_depends_on_gpu_compute_capability(compute_capability, expected, monkeypatch):
    details = {"compute_capability": compute_capability}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: ["gpu"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    assert resolve_precision("auto") == expected
