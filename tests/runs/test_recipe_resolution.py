"""Tests that resolving a recipe applies each of its values, or reports the value as unused."""

from dataclasses import replace

import pytest
from helpers import TINY_RECIPE, resolve_test_recipe

import keras_resnet as kr

WEIGHTS_FILE = "custom.safetensors"


def get_task_name(recipe):
    if recipe.detector:
        return "detection"
    return "segmentation" if recipe.segmenter else "classification"


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "expected_name", "expected_weights", "expected_options"),
    [
        (None, {}, "finetune", "imagenet", {"norm": "batch"}),
        (None, {"weights": None}, "imagenet-fast", None, {"norm": "batch"}),
        (None, {"model": "resnet20"}, "cifar10-fast", None, {"widths": (16, 32, 64)}),
        ("imagenet", {}, "imagenet", None, {"stride_in": "1x1"}),
        ("imagenet", {"model": "resnet101"}, "imagenet", None, {"stride_in": "1x1"}),
        ("imagenet", {"model": "resnet18"}, "imagenet", None, {"stride_in": "3x3"}),
        ("imagenet", {"model": "densenet121"}, "imagenet", None, {"norm": "batch"}),
        ("imagenet", {"weights": "imagenet"}, "imagenet", "imagenet", {"stride_in": "3x3"}),
        ("finetune", {"model": "iresnet18"}, "finetune", None, {"norm": "batch"}),
    ],
)
def test_recipe_adapts_to_the_model(
    recipe_name, overrides, expected_name, expected_weights, expected_options
):
    user_recipe = kr.RECIPES[recipe_name] if recipe_name else None
    recipe, architecture, weights = resolve_test_recipe(user_recipe, overrides)
    assert recipe.name == expected_name
    assert weights == expected_weights
    assert expected_options.items() <= architecture.to_config().items()


@pytest.mark.parametrize(
    ("recipe_values", "overrides", "expected_options", "expected_weights"),
    [
        ({"model": "ResNet8", "model_options": {"shortcut": None}}, {}, {"shortcut": None}, None),
        ({"model": "ResNet8", "weights": WEIGHTS_FILE}, {}, {}, WEIGHTS_FILE),
        (
            {"model_options": {"stride_in": "1x1"}, "weights": WEIGHTS_FILE},
            {},
            {"stride_in": "1x1"},
            WEIGHTS_FILE,
        ),
        (
            {"model_options": {"stride_in": "1x1"}},
            {"weights": WEIGHTS_FILE},
            {"stride_in": "1x1"},
            WEIGHTS_FILE,
        ),
        ({"model_options": {"frozen_stages": 1}}, {}, {"frozen_stages": 1}, None),
        ({"model_options": {"se_ratio": 0.25}}, {"model": "resnet18"}, {"se_ratio": 0.25}, None),
        (
            {"weights": "auto", "frozen_norm": True},
            {"model_options.norm": "sync"},
            {"norm": "sync"},
            "imagenet",
        ),
    ],
)
def test_explicit_model_settings_are_applied(recipe_values, overrides, expected_options, expected_weights):
    recipe, architecture, weights = resolve_test_recipe(kr.Recipe(epochs=1, **recipe_values), overrides)
    assert expected_options.items() <= architecture.to_config().items()
    assert weights == expected_weights
    assert not recipe.frozen_norm


def test_run_directory_as_the_recipe_model_provides_the_weights(classifier_run):
    _, _, weights = resolve_test_recipe(replace(TINY_RECIPE, model=str(classifier_run)), {})
    assert weights.class_names == ["blue", "green", "red"]


def test_ignored_model_option_is_logged(capsys):
    resolve_test_recipe(kr.RECIPES["imagenet"], {"model": "resnet18"})
    assert "stride_in" in capsys.readouterr().err


def test_depth_warmup_does_not_depend_on_the_recipe_name():
    recipe, _, _ = resolve_test_recipe(replace(kr.RECIPES["cifar10"], name="custom"), {"model": "resnet110"})
    assert recipe.schedule.warmup_until_error == 0.8


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "message"),
    [
        ("cifar10", {"optimizer.kind": "muon"}, "needs an optimizer.muon_rate"),
        ("cifar10", {"optimizer.muon_rate": 0.1}, "needs optimizer.kind=muon"),
        ("cifar10", {"epochs": 2, "iterations": 10}, "needs epochs=None"),
        ("cifar10", {"schedule.drops": [30, 60]}, "fraction"),
        ("cifar10", {"schedule.drops": ["half"]}, "must be of type"),
        ("cifar10", {"schedule.patience": 2}, "needs schedule.kind=plateau"),
        ("cifar10", {"probe": True}, "needs pretrained weights"),
        ("cifar10", {"epochs": True}, "must be of type"),
        ("finetune", {"augment.pad": 4}, "needs augment.crop=centre"),
        ("finetune", {"augment": kr.Augment("area", pad=4)}, "needs augment.crop=centre"),
        ("finetune", {"mean_image": True}, "needs weights=None"),
        ("finetune", {"optimizer.nesterov": True}, "needs optimizer.kind=sgd"),
        ("finetune", {"augment.small_scale": 0.5}, "needs augment.small_until"),
        ("detect", {"augment.mixup": 0.2}, "needs a classifier"),
        ("voc", {"detector.head_width": 64}, "needs detector.neck=fpn"),
    ],
)
def test_invalid_or_unused_override_is_rejected(recipe_name, overrides, message):
    recipe = kr.RECIPES[recipe_name]
    with pytest.raises(kr.InputError, match=message):
        resolve_test_recipe(recipe, overrides, get_task_name(recipe))


@pytest.mark.parametrize("recipe_name", kr.RECIPES)
def test_builtin_recipe_has_no_unused_values(recipe_name):
    recipe = kr.RECIPES[recipe_name]
    resolved_recipe, _, _ = resolve_test_recipe(recipe, {}, get_task_name(recipe))
    assert resolved_recipe.model_options == recipe.model_options
