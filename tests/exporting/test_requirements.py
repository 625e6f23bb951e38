"""The self-check that makes a server reject an export whose precision it cannot run."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import require_precision
from server_loader import RUNTIMES, make_predict_request, read_warmup_requests, run_in_c_loader

import keras_resnet as kr
from keras_resnet.exporting import requirements


@pytest.fixture(scope="module", params=["bfloat16", "int8"])
def reduced_precision_export(request, classifier_run, image_directory, cached_directory_factory):
    precision = request.param
    require_precision(precision)

    def export_model(directory):
        kr.export(classifier_run, directory, precision, image_directory)

    return cached_directory_factory(f"self-check-{precision}", export_model) / "1"


def get_interpreters(onednn_setting):
    return [python for python, onednn in RUNTIMES if onednn == onednn_setting]


@pytest.mark.slow
def test_reduced_precision_export_runs_with_onednn(reduced_precision_export, image_directory):
    red_image = (image_directory / "val" / "red" / "000.jpg").read_bytes()
    requests = [*read_warmup_requests(reduced_precision_export), make_predict_request(red_image)]
    for python in get_interpreters("1"):
        responses = run_in_c_loader(reduced_precision_export, requests, python, "1")
        assert responses[0] == {"ok": [True]}
        assert responses[-1]["classes"][0][0] == "red"


@pytest.mark.slow
def test_reduced_precision_export_fails_warmup_without_onednn(reduced_precision_export):
    first_request = read_warmup_requests(reduced_precision_export)[0]
    for python in get_interpreters("0"):
        (response,) = run_in_c_loader(reduced_precision_export, [first_request], python, "0")
        assert "needs_onednn" in response["error"]


def test_self_check_fails_without_the_cpu_flags(monkeypatch):
    require_precision("int8")
    monkeypatch.setitem(requirements._REQUIRED_CPU_FLAGS, "int8", ("no_such_flag",))
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs Linux"):
        requirements.build_self_check_signature("int8")(np.ones(1, np.uint8))
