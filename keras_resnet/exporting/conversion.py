"""Converts a model for another runtime, verifies it in that runtime, and only then moves it to its path."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import BandRanges, Preprocessing, is_per_band
from keras_resnet.exporting import embedded_resize
from keras_resnet.exporting.embedded_resize import ResizeSpec
from keras_resnet.exporting.runtimes.base import INPUT_NAME, SOURCE_INPUT_NAME, InferenceFn
from keras_resnet.exporting.runtimes.resampling import ResampleFn
from keras_resnet.exporting.signatures import TensorFn, make_tf_function
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.introspection import get_display_names
from keras_resnet.image import graph_bands
from keras_resnet.storage import export_directory
from keras_resnet.utils import console, overwrite_guard
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor
from keras_resnet.version import __version__

_NORMALIZATION_FIELDS = ("mean", "std", "mean_image")
_GRAPH_OVERHEAD_BYTES = 2**20  # an estimate of a file's size without its weights


def _build_model_properties(metadata: dict[str, Any]) -> dict[str, str]:
    """Returns the metadata to embed in a file. An image resized as its "preprocessing" says is not resized again."""
    preprocessing = metadata["preprocessing"]
    resizing = {key: value for key, value in preprocessing.items() if key not in _NORMALIZATION_FIELDS}
    return {
        overwrite_guard.MODEL_FILE_MARKER: __version__,
        "kind": metadata["kind"],
        "precision": metadata["precision"],
        "classes": json.dumps(get_display_names(metadata.get("classes", []))),
        "preprocessing": json.dumps(resizing),
    }


def _get_embedded_band_ranges(metadata: dict[str, Any]) -> BandRanges | None:
    """Returns the ranges by which the file scales float32 raw values, or None if it takes uint8 pixels."""
    value_range = metadata["preprocessing"]["value_range"]
    return value_range if is_per_band(value_range) and any(value_range) else None


def _wrap_with_pixel_input(run_model: InferenceFn, band_ranges: BandRanges | None) -> InferenceFn:
    """Returns `run_model`, which starts with the resizer, as a function of uint8 pixels."""
    if not band_ranges:
        return run_model
    return lambda pixels: run_model(graph_bands.to_raw_values(pixels, band_ranges))


def _trace_stages(
    network: TensorFn,
    shape: Sequence[int | None],
    resizing: ResizeSpec,
    resample: ResampleFn,
    band_ranges: BandRanges | None,
) -> list[Any]:
    """Returns the `tf.function`s that a file runs in order: the resizer, the network, and any postprocessing."""

    def scale_and_resize(images: Tensor) -> Tensor:
        pixels = graph_bands.scale_raw_values(images, band_ranges) if band_ranges else images
        return resizing.resize_images(pixels, resample)

    source_spec = tf.TensorSpec(
        [None, None, None, shape[-1]], tf.float32 if band_ranges else tf.uint8, INPUT_NAME
    )
    resizer = make_tf_function(scale_and_resize, source_spec)
    traced_network = make_tf_function(network, tf.TensorSpec([None, *shape], tf.uint8, INPUT_NAME))
    if not resizing.has_pixel_logits:
        return [resizer, traced_network]

    def postprocess(images: Tensor, source_images: Tensor) -> Tensor:
        """Returns the softmax of the logits in `images`, resized to the size of `source_images`."""
        size = tf.shape(source_images)[1:3]
        return tf.nn.softmax(resample(images, size, size, "bilinear"))

    class_count = traced_network.get_concrete_function().structured_outputs.shape[-1]
    logits_spec = tf.TensorSpec([None, None, None, class_count], tf.float32, INPUT_NAME)
    source_spec = tf.TensorSpec.from_spec(source_spec, SOURCE_INPUT_NAME)
    return [resizer, traced_network, make_tf_function(postprocess, logits_spec, source_spec)]


@contextlib.contextmanager
def _create_temp_directory(output_path: Path) -> Iterator[Path]:
    """Yields a temporary directory beside `output_path`, and reports an OSError as a failure to write that path."""
    try:
        with export_directory.create_temp_directory(output_path.parent) as directory:
            yield directory
    except OSError as error:
        raise InputError(
            f"Could not write {output_path}: {error}. Free some space there and in {tempfile.gettempdir()}, "
            "or choose another --to."
        ) from error


@contextlib.contextmanager
def _translate_converter_errors(runtime_name: str, directory: Path, byte_count: int) -> Iterator[None]:
    """If the block fails, raises an OSError if `directory` has no room for `byte_count` bytes, else an InputError.

    The converters report a failed write with their own error types, or only when the truncated file is read.
    """
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the converters print their progress
            yield
    except (OSError, InputError):
        raise
    except Exception as error:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(byte_count))  # a file system may compress zeros
            file.flush()
            os.fsync(file.fileno())
        raise InputError(
            f"The converter for {runtime_name} failed, so nothing was written: {str(error)[:500]}\n"
            "Replace the layer that it names, or use another --format."
        ) from error


def _replace_files(temp_paths: Sequence[Path], destinations: Sequence[Path]) -> None:
    """Renames all `temp_paths` to their `destinations`, or on an error restores the previous files."""
    for temp_path in temp_paths:
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only here
    with contextlib.ExitStack() as rollback:
        for temp_path, destination in zip(temp_paths[:-1], destinations[:-1], strict=True):
            if destination.exists():
                backup = destination.replace(temp_path.with_name(f"backup{temp_path.suffix}"))
                rollback.callback(backup.replace, destination)
            temp_path.replace(destination)
            rollback.callback(destination.unlink)
        temp_paths[-1].replace(destinations[-1])
        rollback.pop_all()


def publish_runtime_model(
    target: ExportTarget,
    network: TensorFn,
    shape: Sequence[int | None],
    output_name: str,
    calibration: Sequence[np.ndarray],
    compare: Callable[[InferenceFn], dict[str, Any]],
    metadata: dict[str, Any],
    resizing: ResizeSpec | None = None,
) -> Path:
    """Writes and verifies a file that resizes its input and runs `network`, and returns its path.

    Args:
        target: The destination. It must have a runtime.
        network: Maps uint8 `[batch, *shape]` to the output.
        shape: `(height, width, channels)`, with None for a dynamic dimension.
        output_name: The name of the file's output.
        calibration: Batches of network inputs for int8 quantization. Empty for any other precision.
        compare: Returns the agreement of the converted network with the model, or raises if it is too low.
        metadata: The export's metadata, part of which is embedded in the file.
        resizing: Defaults to the crop in `metadata`. It is converted separately, so it is never quantized.
    """
    runtime = target.runtime
    assert runtime
    resizing = resizing or embedded_resize.build_crop_resize_spec(Preprocessing(**metadata["preprocessing"]))
    band_ranges = _get_embedded_band_ranges(metadata)
    functions = _trace_stages(network, shape, resizing, runtime.resample, band_ranges)
    network_fn = functions[1]
    weight_count = sum(weight.shape.num_elements() for weight in network_fn.get_concrete_function().variables)
    default_shape = [1, *(size or embedded_resize.DEFAULT_INPUT_SIZE for size in shape)]
    samples = [image[None] for batch in calibration for image in batch]
    properties = _build_model_properties(metadata)

    def write_and_load(stages: Sequence[Any], path: Path) -> InferenceFn:
        runtime.save_model(runtime.link_stages(stages, output_name, default_shape), path, properties)
        return runtime.load_model(path, target.precision)

    with _create_temp_directory(target.path) as directory:
        temp_path = directory / f"model{runtime.suffix}"
        with _translate_converter_errors(runtime.name, directory, 4 * weight_count + _GRAPH_OVERHEAD_BYTES):
            stages = [
                runtime.convert_function(function, samples if function is network_fn else [], directory)
                for function in functions
            ]
            run_resizer = write_and_load(stages[:1], temp_path.with_stem("resizer"))
            run_network = write_and_load(stages[1:2], temp_path)
            run_file = write_and_load(stages, temp_path)  # a loaded model does not read its file again
            run_resizer, run_file = (
                _wrap_with_pixel_input(fn, band_ranges) for fn in (run_resizer, run_file)
            )
            resize_error = embedded_resize.check_resizing(
                resizing, run_resizer, run_network, run_file, tuple(shape), target.precision
            )
        agreement = compare(run_network) | {"largest_resizing_difference": resize_error}
        console.log_info(f"Checked in the runtime, against the model: {json.dumps(agreement)}")
        target.check_overwrite()
        _replace_files(runtime.list_model_files(temp_path), runtime.list_model_files(target.path))
    return target.path
