"""Tests that every model family converges."""

import pytest
from helpers import MODEL_FAMILIES, start_python, wait_for_process

import keras_resnet as kr
from keras_resnet.api.quickstart import QUICKSTART_RECIPE, write_digits_dataset
from keras_resnet.utils import internals

pytestmark = pytest.mark.slow

# Each is 0.05 to 0.08 below the lower of the accuracies measured in float32 and in bfloat16, which differ by
# up to 0.035. The margin allows for the rounding of other processors.
MIN_DIGITS_TOP1 = {
    "densenet": 0.79,
    "highway": 0.73,
    "iresnet": 0.89,
    "pooled": 0.86,
    "preact": 0.82,
    "res2net": 0.87,
    "resnet-d-se": 0.73,
    "resnext": 0.88,
}


def get_family_overrides(family):
    name, options = MODEL_FAMILIES[family]
    return {"model": name, **{f"model_options.{key}": value for key, value in options.items()}}


# The quickstart's test trains the "resnet" family.
@pytest.mark.parametrize("family", sorted(MODEL_FAMILIES.keys() - {"resnet"}))
def test_family_converges_on_digits(family, cached_directory_factory, tmp_path):
    data = cached_directory_factory("digits", write_digits_dataset)
    overrides = {**get_family_overrides(family), "epochs": 4, "batch_size": 32, "image_size": 8}
    metrics = kr.train(data, tmp_path, QUICKSTART_RECIPE, **overrides)
    assert metrics["top1"] > MIN_DIGITS_TOP1[family]


@pytest.mark.skipif(not internals.is_onednn_enabled(), reason="all tests already run without oneDNN")
def test_families_with_grouped_or_split_channels_converge_without_onednn(image_directory, tmp_path):
    overrides_by_run = {
        str(tmp_path / family): get_family_overrides(family) for family in ("resnext", "res2net", "densenet")
    }
    script = f"""
import keras_resnet as kr
from helpers import TINY_RECIPE

for run_directory, overrides in {overrides_by_run!r}.items():
    metrics = kr.train({str(image_directory)!r}, run_directory, TINY_RECIPE, epochs=6, **overrides)
    assert metrics["top1"] > 0.6, (run_directory, metrics)
"""
    wait_for_process(start_python("-c", script, TF_ENABLE_ONEDNN_OPTS="0"))
