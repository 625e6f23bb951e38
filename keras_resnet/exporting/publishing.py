"""Writes a SavedModel, verifies it against its source model, and only then publishes it as the next version."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.exporting import loading, op_check, requirements, warmup
from keras_resnet.exporting.signatures import build_trackable_module
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.image import perceptual_hash
from keras_resnet.storage import export_directory
from keras_resnet.utils import internals
from keras_resnet.utils.errors import InputError
from keras_resnet.version import __version__

_MAX_METRIC_DROP = {"float32": 0.0, "bfloat16": 0.01, "int8": 0.02}

SignatureRunner = Callable[[SignatureRequest], dict[str, np.ndarray]]


@contextlib.contextmanager
def use_strict_float32(model: keras.Model) -> Iterator[None]:
    """Temporarily disables TF32 and mixed precision, both globally and in the layers of `model`.

    A mixed-precision model already has float32 weights. Unlike cloning, this needs no `get_config` in custom layers.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy("float32")

        enable_tf32 = tf.config.experimental.enable_tensor_float_32_execution
        stack.callback(enable_tf32, tf.config.experimental.tensor_float_32_execution_enabled())
        enable_tf32(False)

        for layer in internals.flatten_layers(model):
            if layer.dtype_policy.name.startswith("mixed_"):
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        yield


def make_export_check_error(reason: str) -> InputError:
    """Returns the error for an export that does not agree with its source model."""
    return InputError(f"The export failed its check: {reason}. Nothing was published.")


def check_metric_drop(
    metric_name: str, before: float, after: float, image_count: int, precision: str, max_drop: float | None
) -> None:
    """Raises an InputError if `before - after` exceeds `max_drop`, whose default depends on `precision`."""
    if max_drop is None:
        # Allowing one image keeps a single near tie from failing the check on a small sample.
        max_drop = max(_MAX_METRIC_DROP[precision], 1 / image_count)
    if not before - after <= max_drop + 1e-9:
        raise make_export_check_error(
            f"{metric_name} falls from {before:.1%} to {after:.1%} on {image_count} images, "
            f"more than {max_drop:.1%}. Use a higher precision, or raise --max_drop"
        )


def check_outputs_close(
    description: str,
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
    tolerance: float,
    norm: Callable[[np.ndarray], Any] = lambda values: np.abs(values).max(),
) -> float:
    """Returns the largest relative error, `norm(actual - expected) / norm(expected)`, in `(expected, actual)` pairs.

    Raises an InputError that names the outputs by `description` if the error is NaN or exceeds `tolerance`.
    """
    errors = [norm(actual - expected) / (norm(expected) + 1e-9) for expected, actual in pairs]
    max_error = float(np.max(errors))  # unlike the built-in max, this propagates NaN
    if not max_error <= tolerance:
        reason = f"its {description} differ from the model's by a relative error of {max_error:.3g}"
        raise make_export_check_error(reason)
    return max_error


@contextlib.contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    """Raises a failed write as an InputError: TensorFlow uses its own error types, and OSError omits the path."""
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        reason = error.message if isinstance(error, tf.errors.OpError) else error
        raise InputError(
            f"Could not write the export to {directory}: {reason}. Free some space, or choose another --to."
        ) from error


def publish_saved_model(
    model: Any,
    directory: Path,
    signatures: dict[str, Any],
    requests: Sequence[SignatureRequest],
    compare: Callable[[SignatureRunner], dict[str, Any]],
    metadata: dict[str, Any],
    module: Any = None,
) -> Path:
    """Writes and verifies a SavedModel, and returns its new version directory.

    Args:
        model: The source model, whose training image hashes are stored in the export.
        directory: The parent directory of the versions.
        signatures: The `tf.function`s to serve, by name.
        requests: The warm-up requests.
        compare: Returns the agreement of the reloaded export with `model`, or raises if it is too low.
        metadata: The export's metadata. It must include "precision".
        module: The object to save. The default tracks only the variables of `signatures`.
    """
    precision = metadata["precision"]
    hashes = get_training_hashes(model)
    if precision != "float32":
        signatures = {**signatures, "self_check": requirements.build_self_check_signature(precision)}
        requests = [SignatureRequest("self_check", "ones", np.ones(1, np.uint8)), *requests]
    if module is None:
        module = build_trackable_module(signatures.values())
    with export_directory.create_staging_path(directory) as temp_path:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with _translate_write_errors(directory):
            tf.saved_model.save(module, str(temp_path), signatures, options)
            warmup.write_warmup_requests(temp_path, requests)
            assets_directory = temp_path / export_directory.EXPORT_METADATA_PATH.parent
            perceptual_hash.write_training_hashes(assets_directory, hashes.image_hashes)
        op_check.check_serving_ops(temp_path)
        with loading.open_serving_session(temp_path) as run_signature:
            for request in requests:
                run_signature(request)
            agreement = compare(run_signature)
        metadata = metadata | {
            "server_needs": requirements.SERVER_REQUIREMENTS[precision],
            "agreement": agreement,
            "trained_on": hashes.data_hashes,
            "made_with": {"keras_resnet": __version__, "tensorflow": tf.__version__},
        }
        with _translate_write_errors(directory):
            return export_directory.publish_version(temp_path, directory, metadata)
