"""ResNet and its family for Keras: backbones, training, detection, segmentation and export."""

import importlib
import importlib.util
import os
import sys
import typing

from keras_resnet.cli import startup
from keras_resnet.cli.main import run_recipe as run_recipe
from keras_resnet.config import recipe_files
from keras_resnet.config.preprocessing import Preprocessing as Preprocessing
from keras_resnet.config.recipe import (
    Augment as Augment,
    Detector as Detector,
    Optimizer as Optimizer,
    Recipe as Recipe,
    Schedule as Schedule,
    Segmenter as Segmenter,
)
from keras_resnet.utils import cpu
from keras_resnet.utils.errors import InputError as InputError
from keras_resnet.version import __version__ as __version__

# ONNX Runtime and the Hugging Face client read these when they are imported, by this package or by another.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
cpu.disable_slow_onednn()
RECIPES = recipe_files.get_builtin_recipes()  # the recipe files import the names above

# Importing the package imports Keras, which registers the classes that saved models name. The command line defers
# that to `startup.load_tensorflow`, which suppresses TensorFlow's notices and is not called for --help.
if typing.TYPE_CHECKING or "keras" in sys.modules or not startup.is_command_line():
    from keras_resnet.api.public import *

    __all__ = [name for name, value in globals().items() if callable(value) and name[0] != "_"] + ["RECIPES"]
else:

    def __getattr__(name: str) -> object:
        """Returns a public name that needs Keras, importing Keras on first use."""
        if importlib.util.find_spec(f"{__name__}.{name}"):  # Python calls this before it imports a submodule
            raise AttributeError(name)
        return getattr(importlib.import_module("keras_resnet.api.public"), name)
