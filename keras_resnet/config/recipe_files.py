"""Loads recipes from Python files: the built-in ones in recipes/, and the user's."""

import functools
import os
import runpy
from dataclasses import replace
from pathlib import Path

from keras_resnet.config.recipe import RECIPE_DEFAULTS, Recipe
from keras_resnet.utils.errors import InputError, make_unknown_name_error

_RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"  # in a wheel, it is inside the package
if not _RECIPE_DIRECTORY.is_dir():
    _RECIPE_DIRECTORY = Path(__file__).parents[2] / "recipes"


def _load_recipe_file(path: Path) -> tuple[Recipe, str]:
    """Runs a file. Returns its RECIPE, named after the file by default, and the first line of its docstring."""
    namespace = runpy.run_path(str(path))
    recipe = namespace.get("RECIPE")
    if not isinstance(recipe, Recipe):
        raise InputError(f"{path} must define RECIPE = keras_resnet.Recipe(...), as recipes/cifar10.py does.")
    if recipe.name == RECIPE_DEFAULTS["name"]:
        recipe = replace(recipe, name=path.stem.replace("_", "-"))
    return recipe, (namespace["__doc__"] or "").partition("\n")[0]


@functools.cache
def _load_builtin_recipes() -> list[tuple[Recipe, str]]:
    return [_load_recipe_file(path) for path in sorted(_RECIPE_DIRECTORY.glob("*.py"))]


def get_builtin_recipes() -> dict[str, Recipe]:
    """Returns the built-in recipes by name."""
    return {recipe.name: recipe for recipe, _ in _load_builtin_recipes()}


def get_recipe_summaries() -> dict[str, str]:
    """Returns the one-line summary of each built-in recipe, by name."""
    return {recipe.name: summary for recipe, summary in _load_builtin_recipes()}


def load_recipe(recipe: str | os.PathLike[str] | Recipe) -> Recipe:
    """Returns the recipe for a built-in name, or for the path of a .py file, which is executed."""
    if isinstance(recipe, Recipe):
        return recipe
    name = os.fspath(recipe)
    if name.endswith(".py"):
        path = Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"There is no recipe file {path}.")
        try:
            return _load_recipe_file(path)[0]
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"Cannot load the recipe {path}. {type(error).__name__}: {error}") from error
    recipes = get_builtin_recipes()
    if builtin_recipe := recipes.get(name.replace("_", "-")):
        return builtin_recipe
    raise make_unknown_name_error("recipe", name, recipes)
