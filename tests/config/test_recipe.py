"""Tests of the type checks and conversions of recipe values."""

from dataclasses import fields

import numpy as np
import pytest
from helpers import TINY_RECIPE

import keras_resnet as kr
from keras_resnet.config import recipe_files

SECTION_NAMES = ("optimizer", "schedule", "augment", "detector", "segmenter")
ALL_SECTIONS_RECIPE = kr.Recipe(epochs=1, detector=kr.Detector(), segmenter=kr.Segmenter())


def test_numpy_and_path_values_become_builtin_types(tmp_path):
    assert kr.Recipe(epochs=np.int64(2), data=tmp_path) == kr.Recipe(epochs=2, data=str(tmp_path))


@pytest.mark.parametrize(
    "values", [{"epochs": "5"}, {"optimizer": "adamw"}, {"augment": kr.Augment(flip="no")}]
)
def test_value_of_an_invalid_type_is_rejected(values):
    with pytest.raises(kr.InputError, match="must be of type"):
        kr.Recipe(**{"epochs": 1, **values})


def iter_integer_assignments():
    """Yields (key, integer value) for each float field. The value of a tuple field is a list."""
    sections = {"": ALL_SECTIONS_RECIPE}
    sections |= {f"{name}.": getattr(ALL_SECTIONS_RECIPE, name) for name in SECTION_NAMES}
    for prefix, section in sections.items():
        for field in fields(section):
            if "float" in str(field.type):
                integer = 1 if field.name in ("scale", "anchor_ratios") else 0  # these two must be positive
                yield prefix + field.name, [integer] if "tuple" in str(field.type) else integer


def format_recipe_source(key, value):
    """Returns the source of a recipe file that passes `value` to the constructor that defines `key`."""
    section_name, _, field_name = key.rpartition(".")
    argument = f"{field_name}={value}"
    if section_name:
        argument = f"{section_name}=kr.{section_name.title()}({argument})"
    return f"import keras_resnet as kr\nRECIPE = kr.Recipe(epochs=1, {argument})"


@pytest.mark.parametrize("origin", ["changed", "constructor", "file"])
def test_integer_becomes_a_float_in_every_float_field(origin, tmp_path):
    assignments = dict(iter_integer_assignments())
    assert {"label_smoothing", "optimizer.rate", "schedule.drops"} < assignments.keys()
    for key, value in assignments.items():
        if origin == "changed":
            recipe = ALL_SECTIONS_RECIPE.changed({key: value})
        elif origin == "constructor":
            namespace = {}
            exec(format_recipe_source(key, value), namespace)
            recipe = namespace["RECIPE"]
        else:
            (tmp_path / "recipe.py").write_text(format_recipe_source(key, value))
            recipe = recipe_files.load_recipe(tmp_path / "recipe.py")
        assert repr(recipe.to_flat_dict()[key]) == repr(np.float64(value).tolist()), key


def test_numpy_numbers_in_a_tuple_become_builtin_floats():
    recipe = TINY_RECIPE.changed({"schedule.drops": [np.float32(0.5)]})
    assert repr(recipe.schedule.drops) == "(0.5,)"


def test_integer_beyond_the_float_range_is_rejected():
    with pytest.raises(kr.InputError, match="rate must be"):
        TINY_RECIPE.changed({"optimizer.rate": 10**400})
