"""A minimal classifier and an in-process command line, for the tests of the API and the commands."""

from helpers import build_small_model

from keras_resnet.cli import main


def build_classifier(**options):
    return build_small_model("resnet", depths=(1, 1), **{"classes": 4, **options})


def run_command(*arguments):
    """Runs `keras-resnet` with `arguments` in this process, and returns its exit status."""
    return main.run_cli(list(map(str, arguments)))
