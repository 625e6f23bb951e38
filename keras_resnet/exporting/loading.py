"""Loads an exported SavedModel, either eagerly or in a graph-mode session as TF Serving does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_resnet.config.preprocessing import InputRange, Preprocessing, parse_value_range
from keras_resnet.exporting import requirements
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.storage import export_directory
from keras_resnet.utils.errors import InputError


def read_validated_metadata(version_directory: Path, **field_types: type) -> dict[str, Any]:
    """Returns an export's metadata, after checking its `field_types` and that this machine can run the export."""
    metadata = export_directory.read_export_metadata(version_directory)
    export_directory.check_metadata_fields(version_directory, metadata, precision=str, **field_types)
    requirements.check_precision_support(metadata["precision"])
    return metadata


def parse_export_preprocessing(version_directory: Path, metadata: dict[str, Any]) -> Preprocessing:
    """Returns the `Preprocessing` in `metadata`. Raises an InputError if it is invalid."""
    try:
        return Preprocessing(**metadata["preprocessing"])
    except (TypeError, ValueError):
        raise export_directory.make_corrupt_metadata_error(version_directory, "preprocessing") from None


def parse_export_value_range(version_directory: Path, metadata: dict[str, Any]) -> InputRange:
    """Returns the value range in the `metadata` of any task's export. Raises an InputError if it is invalid."""
    try:
        return parse_value_range(metadata.get("preprocessing", {}).get("value_range"))
    except (AttributeError, TypeError, ValueError):
        raise export_directory.make_corrupt_metadata_error(version_directory, "preprocessing") from None


@contextlib.contextmanager
def translate_load_errors(version_directory: Path) -> Iterator[None]:
    """Raises TensorFlow's errors for a corrupt SavedModel, whose type depends on the damage, as an InputError."""
    try:
        yield
    except (DecodeError, LookupError, OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
        raise InputError(
            f"TensorFlow cannot load {version_directory / 'saved_model.pb'} and its variables: "
            f"{str(error)[:200]}\nCopy the directory again, or export the model again."
        ) from error


def load_export(version_directory: Path, **field_types: type) -> tuple[Any, dict[str, Any]]:
    """Returns the SavedModel and its validated metadata. Its signatures work only while it is referenced."""
    metadata = read_validated_metadata(version_directory, **field_types)
    with translate_load_errors(version_directory):
        return tf.saved_model.load(str(version_directory)), metadata


@dataclass(frozen=True)
class ServingSession:
    """Runs signature requests in a session, from any number of threads. `signatures` has the SignatureDefs."""

    tf_session: Any
    signatures: dict[str, Any]

    def __call__(self, request: SignatureRequest) -> dict[str, np.ndarray]:
        signature = self.signatures[request.signature_name]
        fetches = {name: output.name for name, output in signature.outputs.items()}
        return self.tf_session.run(fetches, {signature.inputs[request.input_name].name: request.value})


@contextlib.contextmanager
def open_serving_session(
    version_directory: Path, use_gpus: bool = False, use_private_threads: bool = False
) -> Iterator[ServingSession]:
    """Yields a session of the SavedModel. With `use_private_threads`, it has its own inter-op thread pool."""
    config = tf.compat.v1.ConfigProto(device_count={} if use_gpus else {"GPU": 0}, allow_soft_placement=True)
    config.use_per_session_threads = use_private_threads
    with tf.Graph().as_default() as graph:
        session = tf.compat.v1.Session(graph=graph, config=config)
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(version_directory)).signature_def
    with contextlib.closing(session):
        yield ServingSession(session, dict(signatures))
