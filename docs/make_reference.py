"""Writes reference.md from the code: python docs/make_reference.py"""

import inspect
import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras_resnet
from keras_resnet.cli import flags, main
from keras_resnet.config import recipe_files

REFERENCE_PATH = Path(__file__).with_name("reference.md")
API_SECTIONS = {
    "Inference": "predict Predictor Predictor.__call__ Predictor.rows Predictor.embed embed evaluate",
    "Training and exporting": "inspect_dataset train export run_recipe",
    "Building and loading": "build list_models load UNet DeepLabV3Plus FasterRCNN Detr Preprocessing "
    "preprocessing_of preprocess_input decode_predictions",
    "Model inspection": "grad_cam layer_responses recompute_batch_norm count_parameters count_macs",
}
INTRODUCTION = """# Reference

This page lists the [commands](#commands), their [flags](#flags), the [Python calls](#python-calls),
the [recipes](#recipes) and the [values in a recipe](#recipe-values). `python docs/make_reference.py` writes it
from the code, and a test fails if it is out of date. [Models and weights](models.md#arguments) has the arguments
of the builders, such as `ResNet50`.

MODEL is a run directory, a `.keras` file, a SavedModel or a model's name. Results go to standard output, and
progress to standard error. Bad input ends a command with status 1, and raises `keras_resnet.InputError` in Python."""


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_commands() -> str:
    rows = [
        [
            f"`{name} {command.arguments}".strip() + "`",
            command.summary,
            ", ".join(f"`--{key.rpartition(':')[2]}`" for key in command.flags.split()),
        ]
        for name, command in main.COMMANDS.items()
    ]
    return format_table(["Command", "Description", "Flags"], rows)


def _get_sort_key(key: str) -> tuple[str, str]:
    return key.rpartition(":")[2], key


def format_flags() -> str:
    rows = []
    for key in sorted(
        {key for command in main.COMMANDS.values() for key in command.flags.split()}, key=_get_sort_key
    ):
        command_name, _, name = key.rpartition(":")
        choices, text = re.fullmatch(
            r"(?:<(.*?)>: )?(.*)", flags.get_flag_help(flags.define_flags([key])[name])
        ).groups()
        label = f"`--{name}`" + (f", for `{command_name}`" if command_name else "")
        rows.append([label, text + (f" Choices: {choices.replace('|', ', ')}." if choices else "")])
    return format_table(["Flag", "Description"], rows)


def format_api_entry(name: str) -> str:
    target: Any = keras_resnet
    for part in name.split("."):
        target = getattr(target, part)
    signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    declaration = textwrap.fill(name + str(inspect.Signature(parameters)), 110, subsequent_indent="    ")
    # The manual's pages have the examples, and `help` shows those of the docstrings.
    docstring = inspect.getdoc(target).partition("\n\nExample:")[0]
    heading = name.replace(".__call__", ", called")
    return f"#### {heading}\n\n```text\n{declaration}\n\n{docstring}\n```"


def format_recipes() -> str:
    rows = [
        [f"[`{name}`](../recipes/{name.replace('-', '_')}.py)", summary]
        for name, summary in recipe_files.get_recipe_summaries().items()
    ]
    return format_table(["Recipe", "Description"], rows)


def format_recipe_values() -> str:
    recipe = keras_resnet.Recipe(
        epochs=1, detector=keras_resnet.Detector(), segmenter=keras_resnet.Segmenter()
    )
    defaults = recipe.to_flat_dict() | {"epochs": None, "model_options": {}}
    rows = [
        [f"`{name}`", f"`{json.dumps(defaults[name])}`", text]
        for name, text in recipe.get_field_descriptions().items()
    ]
    return format_table(["Key", "Default", "Description"], rows)


def render_reference() -> str:
    parts = [INTRODUCTION, "## Commands", format_commands(), "## Flags", format_flags(), "## Python calls"]
    parts.append("Each is an attribute of `keras_resnet`.")
    for title, names in API_SECTIONS.items():
        parts += [f"### {title}", *map(format_api_entry, names.split())]
    parts += ["## Recipes", format_recipes(), "## Recipe values"]
    parts.append(
        "Set one with `--set NAME=VALUE`, or as a keyword of `train`. In a recipe's file, `optimizer.rate` is written "
        "`optimizer=Optimizer(rate=...)`, and likewise with `Schedule`, `Augment`, `Detector` and `Segmenter`. "
        "`keras-resnet recipes NAME` shows a recipe's own values, and `keras_resnet.RECIPES` holds the recipes by name."
    )
    return "\n\n".join([*parts, format_recipe_values()]) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
