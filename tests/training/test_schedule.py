"""Tests of the length and learning rate schedule of a run."""

import pytest
from helpers import resolve_test_recipe

import keras_resnet as kr
from keras_resnet.training.schedule import LRSchedule, TrainState

CIFAR_IMAGE_COUNT, IMAGENET_IMAGE_COUNT = 50_000, 1_281_167


def test_cifar_schedule_matches_the_paper():
    schedule = LRSchedule(kr.RECIPES["cifar10"], CIFAR_IMAGE_COUNT, replica_count=1)
    steps = (0, 31_999, 32_000, 47_999, 48_000)
    lr_factors = [schedule.compute_lr_factor(TrainState(examples=128 * step)) for step in steps]
    assert schedule.total_steps == 64_000
    assert schedule.batch_size == 128
    assert lr_factors == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_cifar_schedule_scales_with_epochs_and_batch_size():
    recipe = kr.RECIPES["cifar10"].changed({"epochs": 10, "batch_size": 256})
    schedule = LRSchedule(recipe, CIFAR_IMAGE_COUNT, replica_count=2)
    before_milestone = TrainState(history=[{}] * 4, epoch_examples=194 * 256)
    at_milestone = TrainState(history=[{}] * 5)
    assert schedule.total_steps == 1950
    assert schedule.compute_lr_factor(before_milestone) == 2
    assert schedule.compute_lr_factor(at_milestone) == 0.2


def test_resnet56_has_no_error_based_warmup():
    recipe, _, _ = resolve_test_recipe(kr.RECIPES["cifar10"], {"model": "resnet56"})
    assert not recipe.schedule.warmup_until_error


def test_resnet110_warms_up_until_the_error_first_falls_below_the_threshold():
    recipe, _, _ = resolve_test_recipe(kr.RECIPES["cifar10"], {"model": "ResNet110"})
    schedule, state = LRSchedule(recipe, CIFAR_IMAGE_COUNT, replica_count=1), TrainState()
    for error, expected_factor in ((0.85, 0.1), (0.75, 1), (0.9, 1)):
        for _ in range(50):
            schedule.record_step(state, {"error": error})
        assert schedule.compute_lr_factor(state) == expected_factor


def test_plateau_schedule_ends_after_three_learning_rate_drops():
    schedule = LRSchedule(kr.RECIPES["imagenet"], IMAGENET_IMAGE_COUNT, replica_count=8)
    state, lr_factors = TrainState(), []
    while not schedule.is_finished(state):
        lr_factors.append(schedule.compute_lr_factor(state))
        schedule.record_score(state, 0.5)
    assert schedule.total_steps == 600_000
    assert lr_factors == pytest.approx([1] * 6 + [0.1] * 5 + [0.01] * 5 + [0.001] * 5)
