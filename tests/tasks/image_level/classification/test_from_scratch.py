"""The default recipe for a classifier without pretrained weights."""

import pytest

import keras_resnet as kr
from keras_resnet.runs.recipe_resolution import apply_auto_values, resolve_recipe
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.registry import get_task


def resolve_optimizer(image_count, overrides):
    task = get_task("classification")
    recipe, model_init = resolve_recipe(None, task, {"model": "resnet20", "augment.flip": True, **overrides})
    if recipe.auto:
        auto_config = task.resolve_auto_values(recipe, model_init, range(image_count), None, None, "float32")
        recipe, _ = apply_auto_values(recipe, model_init, auto_config.values)
    recipe.check_consistency({})
    return recipe.optimizer


@pytest.mark.parametrize(
    ("image_count", "overrides", "expected"),
    [
        (10, {}, 0.1),
        (2000, {}, 0.075),
        (50_000, {}, 0.033),
        (50_000, {"epochs": 18}, kr.RECIPES["cifar10-94"].optimizer.muon_rate),
        (50_000, {"iterations": 250}, 0.074),
    ],
)
def test_muon_learning_rate_is_higher_for_shorter_runs(image_count, overrides, expected):
    assert resolve_optimizer(image_count, overrides).muon_rate == expected


def test_explicit_muon_learning_rate_is_kept():
    assert resolve_optimizer(2000, {"optimizer.muon_rate": 0.02}).muon_rate == 0.02


def test_adamw_does_not_inherit_muon_learning_rates():
    optimizer = resolve_optimizer(2000, {"optimizer.kind": "adamw"})
    assert optimizer.muon_rate == 0
    assert optimizer.offset_rate == 1


@pytest.fixture(scope="module")
def from_scratch_run(image_directory, directory_copy_factory):
    def train(run_directory):
        metrics = kr.train(image_directory, run_directory, model="resnet8", epochs=1)
        assert metrics == RunDir(run_directory).read_metrics()

    return directory_copy_factory("from_scratch_run", train)


@pytest.mark.slow
def test_run_records_the_resolved_learning_rate(from_scratch_run):
    assert RunDir(from_scratch_run).read_metadata()["recipe"]["optimizer.muon_rate"] == 0.1


@pytest.mark.slow
def test_report_explains_the_resolved_learning_rate(from_scratch_run):
    assert "48 images in all" in (from_scratch_run / "report.html").read_text()


@pytest.mark.slow
def test_repeating_a_finished_run_returns_its_metrics(from_scratch_run, image_directory):
    expected = RunDir(from_scratch_run).read_metrics()
    assert kr.train(image_directory, from_scratch_run, model="resnet8", epochs=1) == expected
