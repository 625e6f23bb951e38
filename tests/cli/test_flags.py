"""Conversion of command-line flags to recipe overrides."""

import pytest

from keras_resnet.cli import flags, main


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("--weights None --sync-bn", {"weights": None, "model_options.norm": "sync"}),
        ("--seed 0 --set augment.flip=False", {"seed": 0, "augment.flip": False}),
    ],
)
def test_only_explicit_flags_become_overrides(arguments, expected):
    flag_values = flags.define_flags(main.COMMANDS["train"].flags.split())
    flags.parse_flags(flag_values, arguments.split())
    assert flags.parse_recipe_overrides(flag_values) == expected
