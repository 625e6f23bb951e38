"""The package's import order and public names."""

import ast

from helpers import REPOSITORY_ROOT

import keras_resnet
from keras_resnet.tasks import registry

PACKAGE_ROOT = REPOSITORY_ROOT / "keras_resnet"
# A subpackage may import only from the lines above its own.
IMPORT_ORDER = [
    "utils version",
    "config",
    "migrations",
    "storage",
    "layers image report",
    "graph data",
    "models",
    "training analysis",
    "exporting",
    "tasks server",
    "runs",
    "api",
    "cli",
    "__main__ __init__",
]
RANKS = {name: rank for rank, line in enumerate(IMPORT_ORDER) for name in line.split()}


def iter_modules():
    """Yields each module's path, top-level subpackage and syntax tree."""
    for path in sorted(PACKAGE_ROOT.rglob("*.py")):
        subpackage = path.relative_to(PACKAGE_ROOT).parts[0].removesuffix(".py")
        yield path, subpackage, ast.parse(path.read_text())


def iter_imported_names(tree):
    """Yields the dotted names that a module imports from the package, without the `keras_resnet.` prefix."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_resnet"):
            for alias in node.names:
                yield f"{node.module}.{alias.name}".removeprefix("keras_resnet.")


def test_subpackages_import_in_one_direction():
    for path, subpackage, tree in iter_modules():
        dependencies = {name.partition(".")[0] for name in iter_imported_names(tree)} - {subpackage}
        assert [name for name in dependencies if RANKS[name] >= RANKS[subpackage]] == [], path


def test_only_the_registry_imports_a_specific_task():
    task_packages = tuple(f"tasks.{package}." for package in registry.TASK_PACKAGES.values())
    for path, subpackage, tree in iter_modules():
        if subpackage != "tasks":
            assert [name for name in iter_imported_names(tree) if name.startswith(task_packages)] == [], path


def test_code_outside_the_tasks_does_not_branch_on_the_task():
    task_names = {*registry.TASK_NAMES, *(task.model_kind for task in registry.list_tasks())}
    for path, subpackage, tree in iter_modules():
        if subpackage == "tasks" or path.parent.name == "formats":  # a format determines its data's task
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare | ast.MatchValue):
                constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert not constants & task_names, path


def test_star_import_gives_only_the_public_names():
    namespace = {}
    exec("from keras_resnet import *", namespace)
    del namespace["__builtins__"]
    assert {"ResNet50", "ResNet", "FasterRCNN", "Recipe", "RECIPES", "train", "load"} <= namespace.keys()
    assert set(keras_resnet.list_models()) <= {name.lower() for name in namespace}
    del namespace["RECIPES"]
    assert all(value.__module__.startswith("keras_resnet") for value in namespace.values())
