"""Deferred import of TensorFlow for the command line."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from keras_resnet.config import recipe_files
from keras_resnet.utils.errors import InputError

# Keras and TensorFlow import these if they are installed, for features that no command uses.
_OPTIONAL_MODULES = ("jax", "matplotlib", "pandas", "scipy", "sklearn", "torch")


def is_command_line() -> bool:
    """Returns whether this process is `keras-resnet`, `python -m keras_resnet` or a built-in `recipes/NAME.py`."""
    program, *arguments = sys.argv or [""]
    if program == "-m":  # while Python locates the module, only `orig_argv` has its name
        return sys.orig_argv[-len(arguments) - 1].removeprefix("-m") == "keras_resnet"
    path = Path(program).absolute()
    if path.parent.name == "recipes":
        return path.stem.replace("_", "-") in recipe_files.get_builtin_recipes()
    return path.stem == "keras-resnet"


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirects file descriptor 2, since TensorFlow's C++ code writes notices before any log level applies."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    with open(os.devnull, "w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


@contextlib.contextmanager
def _block_optional_imports() -> Iterator[None]:
    """Makes importing any of `_OPTIONAL_MODULES` fail, unless it is imported already."""
    blocked_names = [name for name in _OPTIONAL_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]


def load_tensorflow() -> None:
    """Imports TensorFlow, Keras and the public API, with TensorFlow's logs suppressed unless TF_CPP_MIN_LOG_LEVEL=0."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Otherwise each process allocates all GPU memory, and `evaluate` cannot run beside `train`.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    gc.disable()  # the imports allocate many long-lived objects, and little garbage
    try:
        with _suppress_stderr() if is_quiet else contextlib.nullcontext():
            with _block_optional_imports():
                import keras
                import tensorflow as tf

            importlib.import_module("keras_resnet.api.public")
            tf.config.list_physical_devices()
    finally:
        gc.freeze()
        gc.enable()
    if (backend := keras.backend.backend()) != "tensorflow":
        raise InputError(f"This command needs KERAS_BACKEND=tensorflow, but Keras's backend is {backend}.")
    if is_quiet:
        for name in ("tensorflow", "absl", "huggingface_hub"):
            logging.getLogger(name).setLevel(logging.ERROR)
