"""The reduce-on-plateau schedule with a metric that can be negative, such as R²."""

from helpers import TINY_RECIPE

from keras_resnet.training.schedule import LRSchedule, TrainState


def test_plateau_schedule_tracks_negative_scores():
    schedule = LRSchedule(TINY_RECIPE.changed({"schedule.kind": "plateau", "schedule.patience": 1}), 64, 1)
    state = TrainState()

    for score in (-9.0, -5.0, -2.0):
        schedule.record_score(state, score)
    assert state.drops == 0
    assert state.best_score == -2.0

    schedule.record_score(state, -3.0)
    assert state.drops == 1
