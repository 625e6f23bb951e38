"""Agreement between workers on the values that are resolved from the data."""

import pytest
from task_helpers import build_pretrained_backbone, make_flip_dataset, resolve_auto_recipe

from keras_resnet.tasks.image_level.classification.leave_one_out import LeaveOneOutEvaluator
from keras_resnet.training.strategy import Cluster


class RecordingWorker(Cluster):
    """A worker that counts its collective operations, and receives `chief_values` from them in order."""

    def __init__(self, chief_values):
        super().__init__()
        self.chief_values, self.call_count = chief_values, 0

    def broadcast_from_chief(self, value):
        self.call_count += 1
        return self.chief_values[self.call_count - 1]


@pytest.mark.parametrize("local_error", [0.0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_worker_joins_every_collective_regardless_of_its_probe_error(local_error, monkeypatch):
    monkeypatch.setattr(LeaveOneOutEvaluator, "compute_probe_error", lambda self: local_error)
    worker = RecordingWorker([0.01, 1.0, 0.0])  # the probe error, the few-shot check and the flip check
    dataset = make_flip_dataset(2, has_mirrored_pair=False)

    recipe = resolve_auto_recipe(dataset, worker, model=build_pretrained_backbone())

    assert worker.call_count == 3
    assert recipe.augment.flip is False
