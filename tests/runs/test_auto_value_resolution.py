"""How a recipe's `auto` values interact with overrides and with the recipe that a resumed run recorded."""

from dataclasses import replace

import pytest

import keras_resnet as kr
from keras_resnet.runs.recipe_resolution import resolve_recipe
from keras_resnet.tasks.registry import get_task


def make_format_1_metadata(recipe, missing_keys):
    """Returns the run metadata of format 1, whose recipes lack `missing_keys`."""
    values = {key: value for key, value in recipe.to_flat_dict().items() if key not in missing_keys}
    return {"format_version": 1, "recipe": values}


def test_explicit_value_for_an_auto_key_is_rejected(image_directory, tmp_path):
    with pytest.raises(kr.InputError, match="Remove epochs from the recipe's auto"):
        kr.train(image_directory, tmp_path, replace(kr.RECIPES["finetune"], epochs=3))


def test_override_removes_its_key_from_auto():
    assert "epochs" not in kr.RECIPES["finetune"].changed({"epochs": 3}).auto


@pytest.mark.parametrize("recipe_name", ["cifar10", "imagenet", "voc", "coco"])
def test_published_recipes_always_flip(recipe_name):
    recipe = kr.RECIPES[recipe_name]
    assert recipe.augment.flip
    assert "augment.flip" not in recipe.auto


@pytest.mark.parametrize(
    ("task_name", "recorded_values"),
    [
        ("classification", {"augment.flip": True}),
        ("classification", {"augment.flip": False}),
        ("multi_label", {"calibrate": False}),
    ],
)
def test_from_scratch_run_resumes_with_its_recorded_values(task_name, recorded_values):
    task, overrides = get_task(task_name), {"model": "resnet8", "optimizer.kind": "adamw"}
    expected = resolve_recipe(None, task, overrides | recorded_values)[0].changed({"auto": ()})
    metadata = {"format_version": 2, "recipe": expected.to_flat_dict()}
    assert resolve_recipe(None, task, overrides, metadata)[0] == expected


def test_format_1_from_scratch_run_resumes_with_its_recorded_recipe():
    expected = replace(
        kr.RECIPES["cifar10-fast"], model="resnet20", model_options={}, epochs=30, batch_size=64
    )
    expected = expected.changed({"augment.pad": 3})
    metadata = make_format_1_metadata(expected, missing_keys=["optimizer.offset_rate"])
    recipe, _ = resolve_recipe(None, get_task("classification"), {"model": "resnet20"}, metadata)
    assert recipe == expected


def test_format_1_fine_tuning_run_resumes_with_its_recorded_recipe():
    expected = kr.Recipe(
        "finetune",
        weights="imagenet",
        epochs=4,
        reference_batch=16,
        optimizer=kr.Optimizer("adamw", rate=1e-3, backbone_rate=0.03, weight_decay=0),
        schedule=kr.Schedule("cosine", warmup=0.1),
        augment=kr.Augment("area", least_area=0.4),
        probe=True,
        frozen_norm=True,
    )
    missing_keys = ["auto", "balance", "calibrate", "head_scale", "keep_best", "whole_image", "augment.turn"]
    metadata = make_format_1_metadata(expected, missing_keys)

    recipe, model_init = resolve_recipe(None, get_task("classification"), {}, metadata)

    assert recipe == expected
    assert model_init.weights == "imagenet"
    assert model_init.architecture.norm == "frozen"
