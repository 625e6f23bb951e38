"""The verification of a regression export whose targets have very different scales."""

from pathlib import Path

import pytest
from task_helpers import make_color_dataset

import keras_resnet as kr
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.tasks.image_level.regression.task import RegressionExporter


@pytest.mark.parametrize(
    ("precision", "has_labels", "message"), [("int8", True, "R² falls"), ("float32", False, "a value")]
)
def test_error_in_a_small_scale_target_fails_verification(precision, has_labels, message):
    _, targets = make_color_dataset("regression", 50)
    export_outputs = targets * [1, 1.2]
    exporter = RegressionExporter(["a", "b"], "values", ExportTarget(Path(), precision), max_drop=None)
    with pytest.raises(kr.InputError, match=message):
        exporter.verify_agreement(targets, export_outputs, targets if has_labels else None)
