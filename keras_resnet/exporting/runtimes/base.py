"""The interface that each export runtime implements."""

import abc
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_resnet.exporting.runtimes.resampling import ResampleFn, resample_images
from keras_resnet.utils.errors import InputError

INPUT_NAME = "images"
SOURCE_INPUT_NAME = "source_images"  # the input through which a later stage receives the file's input
InferenceFn = Callable[[np.ndarray], np.ndarray]


class Runtime(abc.ABC):
    """Converts, links, saves and loads the models of one inference runtime."""

    name: str  # the value of --format, and the name of the package extra
    suffix: str
    modules: tuple[str, ...]  # the modules that the extra installs
    precisions: tuple[str, ...] = ("float32", "int8")
    resample: ResampleFn = staticmethod(resample_images)  # in ops that `convert_function` translates

    def check_installed(self) -> None:
        """Raises an InputError if the runtime's package extra is not installed."""
        if not all(map(importlib.util.find_spec, self.modules)):
            command = f'pip install ".[{self.name}]"'
            raise InputError(f"--format {self.name} needs its extra. In the clone, run: {command}")

    def list_model_files(self, path: Path) -> list[Path]:
        """Returns the files that `save_model` writes for `path`. The last one holds the properties."""
        return [path]

    def check_precision(self, precision: str) -> None:
        """Raises an InputError if a file cannot be written and checked in `precision` on this machine."""
        if precision not in self.precisions:
            raise InputError(f"--format {self.name} has no {precision}. Use {' or '.join(self.precisions)}.")

    @abc.abstractmethod
    def convert_function(self, function: Any, samples: list[np.ndarray], temp_directory: Path) -> Any:
        """Returns the runtime's model of a `tf.function` with one output.

        If there are calibration `samples`, each a batch of one image, the model is quantized to int8.
        """

    @abc.abstractmethod
    def link_stages(self, stages: Sequence[Any], output_name: str, default_shape: Sequence[int]) -> Any:
        """Returns one model that runs the converted `stages` in order, and leaves them unchanged.

        A stage's `INPUT_NAME` is the previous stage's output, and its `SOURCE_INPUT_NAME` is the model's input.
        `default_shape` is that input's shape until the caller sets one, in a runtime that has such a default.
        """

    @abc.abstractmethod
    def save_model(self, model: Any, path: Path, properties: dict[str, str]) -> None:
        """Writes `model` to `path`, with `properties` as its metadata."""

    @abc.abstractmethod
    def load_model(self, path: Path, precision: str) -> InferenceFn:
        """Returns a function that runs the file at `path` on the CPU, and does not read the file again."""
