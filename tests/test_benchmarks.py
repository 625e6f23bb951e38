"""The benchmark scripts that produce the figures in the docs."""

import pytest
from helpers import read_run_history, start_python, wait_for_process, write_classification_dataset

import keras_resnet
from benchmarks import harness, input_pipeline

pytestmark = pytest.mark.slow


def test_jax_run_has_the_same_accuracy_in_tensorflow(tmp_path):
    pytest.importorskip("jax")
    data = write_classification_dataset(tmp_path / "data", (("train", 3), ("test", 7)), image_size=(32, 32))
    arguments = [data, tmp_path, "resnet8-B", "--epochs", 15]
    wait_for_process(start_python("-m", "benchmarks.jax_cifar", *arguments, KERAS_BACKEND="jax"))
    first_epoch, *_, last_epoch = read_run_history(tmp_path / "resnet8-B")
    assert last_epoch["loss"] < first_epoch["loss"] / 2
    metrics = keras_resnet.evaluate(tmp_path / "resnet8-B", data)
    assert metrics["top1"] == pytest.approx(last_epoch["val_top1"], abs=0.1)
    assert metrics["top1"] > 0.6


@pytest.mark.parametrize(("recipe", "image_size"), [("imagenet-modern", 176), ("imagenet-fast", 224)])
def test_rate_per_core_is_measured_at_the_final_image_size(recipe, image_size, image_directory):
    measurement = next(input_pipeline.measure_rate_per_core(recipe, image_directory / "train", size=2))
    assert measurement["pixels"] == image_size


def test_serial_rate_is_bounded_by_every_reported_stage(image_directory, tmp_path):
    recipe, stage_names = "imagenet-modern", ("listing files", "reading TFRecords", "batching")
    rates = next(
        input_pipeline.measure_serial_stages(recipe, image_directory / "train", tmp_path / "records", size=2)
    )
    assert rates["rate"] <= min(rates[name] for name in stage_names)
    table = harness.format_table(harness.Case("Stages", {}), {recipe: ([rates], 0)}, peak_flops=1)
    for name in (*stage_names, "finishing"):
        assert name in table
