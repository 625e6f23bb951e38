"""Selection of the best checkpoint on the validation split, and isolation of the test split from it."""

import signal

import pytest
from helpers import (
    TINY_RECIPE,
    compute_max_weight_difference,
    interrupt_after_steps,
    read_run_history,
    write_classification_dataset,
)

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training.schedule import LRSchedule

pytestmark = pytest.mark.slow
KEEP_BEST_RECIPE = TINY_RECIPE.changed({"keep_best": True, "epochs": 4})


def test_resumed_run_saves_the_best_checkpoint(image_directory, tmp_path, monkeypatch):
    compute_lr_factor = LRSchedule.compute_lr_factor

    def compute_divergent_lr_factor(self, state, *args, **kwargs):
        """Makes training diverge in the fourth epoch."""
        return compute_lr_factor(self, state, *args, **kwargs) * (3000 if state.step >= 18 else 1)

    monkeypatch.setattr(LRSchedule, "compute_lr_factor", compute_divergent_lr_factor)
    interrupt_after_steps(monkeypatch, {21: signal.SIGINT})
    with pytest.raises(KeyboardInterrupt):
        kr.train(image_directory, tmp_path, KEEP_BEST_RECIPE, precision="float32")

    metrics = kr.train(image_directory, tmp_path, KEEP_BEST_RECIPE, precision="float32")

    val_accuracies = [row["val_top1"] for row in read_run_history(tmp_path)]
    assert metrics["top1"] == max(val_accuracies)
    assert metrics["top1"] > val_accuracies[-1]
    assert kr.evaluate(tmp_path, image_directory) == metrics
    assert not RunDir(tmp_path).best_weights_file.exists()
    assert "so they may be optimistic" in (tmp_path / "report.html").read_text()


def swap_directories(first, second):
    temp_path = first.rename(first.with_name("temp"))
    second.rename(first)
    temp_path.rename(second)


@pytest.mark.parametrize(
    ("split_names", "test_metric_name"),
    [
        pytest.param(("train", "test"), "top1", id="train+test"),
        pytest.param(("train", "val", "test"), "test_top1", id="train+val+test"),
    ],
)
def test_test_split_affects_only_the_final_metrics(split_names, test_metric_name, tmp_path):
    class_sizes = [(name, 16 if name == "train" else 4) for name in split_names]
    data_directory = write_classification_dataset(tmp_path / "data", class_sizes)
    recipe, run_directory = KEEP_BEST_RECIPE.changed({"calibrate": True}), tmp_path / "run"

    metrics = kr.train(data_directory, run_directory, recipe, precision="float32")
    assert metrics[test_metric_name] > 0.9
    assert metrics[test_metric_name] == kr.evaluate(run_directory, data_directory, split="test")["top1"]
    assert metrics["top1"] == kr.evaluate(run_directory, data_directory)["top1"]
    report = (run_directory / "report.html").read_text()
    assert "on 12 test images" in report
    assert "The test images were not used for model selection" in report

    swap_directories(data_directory / "test" / "red", data_directory / "test" / "blue")
    swapped_metrics = kr.train(data_directory, tmp_path / "swapped", recipe, precision="float32")
    assert swapped_metrics[test_metric_name] < 0.4
    assert compute_max_weight_difference(run_directory, tmp_path / "swapped") == 0
