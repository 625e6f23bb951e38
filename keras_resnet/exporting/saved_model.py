"""Exports image-level models, which have one output per image, as a SavedModel or for another runtime."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data.image_dataset import Split
from keras_resnet.exporting import conversion, publishing, samples, signatures
from keras_resnet.exporting.int8_calibration import calibrate_activations
from keras_resnet.exporting.int8_executor import Int8Executor
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.graph import introspection
from keras_resnet.graph.executor import ExportExecutor, GraphExecutor
from keras_resnet.graph.network import get_model_metadata
from keras_resnet.graph.steps import Graph, build_graph
from keras_resnet.utils.types import Tensor

_CHECK_IMAGE_COUNT = 512
_MIN_SPLIT_BATCH_SIZE = 12
# Relative to the L2 norm, since a low precision changes individual feature values by a large amount.
MAX_FEATURE_ERROR = {"float32": 1e-3, "bfloat16": 0.25, "int8": 0.5}
# Relative to the largest absolute value.
_MAX_RAW_OUTPUT_ERROR = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.1}

CompareFn = Callable[[np.ndarray, dict[str, np.ndarray] | None], dict[str, Any]]


def build_export_executor(
    graph: Graph, target: ExportTarget, calibration: Sequence[np.ndarray]
) -> GraphExecutor:
    """Returns an executor of `graph` in the target's precision, calibrated on the `calibration` batches for int8.

    For another runtime it is float32, since that runtime's converter lowers the precision.
    """
    if target.runtime:
        return ExportExecutor(graph)
    if target.is_int8:
        return Int8Executor(graph, calibrate_activations(graph, calibration))
    return ExportExecutor(graph, target.precision)


def build_model_metadata(model: keras.Model, preprocessing: Preprocessing, precision: str) -> dict[str, Any]:
    """Returns the metadata that the exports of image-level models and of backbones share."""
    architecture = get_model_metadata(model).architecture or {"name": model.name}
    return {"architecture": architecture, "preprocessing": asdict(preprocessing), "precision": precision}


def _wrap_with_batch_split(executor: GraphExecutor, shape: Sequence[int]) -> Callable[[Tensor], list[Tensor]]:
    """Returns a function that runs the halves of a large batch concurrently, which fills the idle time between ops."""
    spec = tf.TensorSpec([None, *shape], tf.uint8)
    # Without inlining, all callers share one copy of the kernels in oneDNN's layout.
    run_batch = tf.function(
        lambda images: executor(images), [spec], autograph=False, experimental_attributes={"_noinline": True}
    )

    def run_halves(images: Tensor) -> list[Tensor]:
        middle = tf.shape(images)[0] // 2
        output_pairs = zip(run_batch(images[:middle]), run_batch(images[middle:]), strict=True)
        return [tf.concat(pair, 0) for pair in output_pairs]

    return lambda images: tf.cond(
        tf.shape(images)[0] >= _MIN_SPLIT_BATCH_SIZE, lambda: run_halves(images), lambda: run_batch(images)
    )


@dataclass(frozen=True)
class FrozenNetwork:
    """A model that is ready for export, with the images to verify the export on.

    Attributes:
        executor: Returns the model's output and then, if `has_embedding`, its last feature map.
        check_batches: The crops of `check_samples`, as uint8 `[batch, crop, crop, channels]`.
    """

    model: keras.Model
    target: ExportTarget
    executor: GraphExecutor
    has_embedding: bool
    preprocessing: Preprocessing
    calibration_batches: list[np.ndarray]
    check_samples: samples.ExportSamples
    check_batches: list[np.ndarray]
    metadata: dict[str, Any]

    def compute_reference_outputs(self) -> np.ndarray:
        """Returns the outputs for `check_batches` from the Keras model itself, independently of the export code."""

        @tf.function(autograph=False, reduce_retracing=True)
        def call_model(images: Tensor) -> Any:
            return self.model(tf.cast(images, tf.float32), training=False)

        outputs = [keras.tree.flatten(call_model(batch))[0] for batch in self.check_batches]
        return np.concatenate(outputs).astype(np.float32)

    def publish_export(
        self,
        output_name: str,
        postprocess: signatures.TensorFn,
        build_response: signatures.ResponseFn,
        compare: CompareFn,
        metadata: dict[str, Any],
    ) -> Path:
        """Writes and verifies the export, and returns its path.

        Args:
            output_name: The name of the postprocessed output.
            postprocess: Maps the model's output to the exported one.
            build_response: Builds the outputs of a SavedModel's "serving_default" signature.
            compare: Takes the export's outputs for all check images, and the "serving_default" response for the
                first batch or None. Returns the agreement with the model, or raises if it is too low.
            metadata: The task's entries of the export's metadata.
        """
        target, batches = self.target, self.check_batches
        shape = batches[0].shape[1:]
        metadata = metadata | self.metadata
        uses_onednn = target.precision != "float32" and not target.runtime
        execute = _wrap_with_batch_split(self.executor, shape) if uses_onednn else self.executor

        def run_network(images: Tensor) -> Tensor:
            return postprocess(execute(images)[0])

        def compute_embeddings(images: Tensor) -> Tensor:
            return introspection.pool_embeddings(execute(images)[1])

        def compare_file(run_file: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
            return compare(np.concatenate([run_file(batch) for batch in batches]), None)

        if target.runtime:
            return conversion.publish_runtime_model(
                target, run_network, shape, output_name, self.calibration_batches, compare_file, metadata
            )
        embed = compute_embeddings if self.has_embedding else None
        functions = signatures.build_network_signatures(
            run_network, output_name, self.preprocessing, build_response, embed
        )
        return self._publish_saved_model(functions, output_name, compare, metadata)

    def _publish_saved_model(
        self, functions: dict[str, Any], output_name: str, compare: CompareFn, metadata: dict[str, Any]
    ) -> Path:
        first_batch = self.check_batches[0]
        warmup = [SignatureRequest("pixels", "images", np.zeros_like(first_batch[:1]))]
        synthetic_samples = samples.make_synthetic_images(self.preprocessing.value_range)
        for size in (1, 4):
            warmup += synthetic_samples[:size].make_requests("serving_default")

        def compare_export(run_signature: publishing.SignatureRunner) -> dict[str, Any]:
            requests = [SignatureRequest("pixels", "images", batch) for batch in self.check_batches]
            outputs = np.concatenate([run_signature(request)[output_name] for request in requests])
            response = self.check_samples[: len(first_batch)].compute_outputs(
                run_signature, "serving_default"
            )
            agreement = compare(outputs, response)
            if self.has_embedding:
                self._check_embedding(run_signature)
            return agreement

        path = self.target.path
        return publishing.publish_saved_model(self.model, path, functions, warmup, compare_export, metadata)

    def _check_embedding(self, run_signature: publishing.SignatureRunner) -> None:
        """Checks only the pixels signature, since a session takes seconds to prepare one that decodes images."""
        images = self.check_batches[0][:2]
        expected = introspection.pool_embeddings(GraphExecutor(self.executor.graph)(tf.constant(images))[1])
        response = run_signature(SignatureRequest(signatures.PIXELS_EMBEDDING_KEY, "images", images))
        pairs = [(expected.numpy(), response[signatures.EMBEDDING_KEY])]
        tolerance = MAX_FEATURE_ERROR[self.target.precision]
        publishing.check_outputs_close("embeddings", pairs, tolerance, np.linalg.norm)


def freeze_network(
    model: keras.Model, target: ExportTarget, split: Split | None, include_embedding: bool = False
) -> FrozenNetwork:
    """Folds the weights of `model` for `target`, and samples calibration and check images from `split`."""
    graph = build_graph(model)
    preprocessing = introspection.preprocessing_of(model)
    has_embedding = include_embedding and not target.runtime and bool(introspection.find_feature_maps(graph))
    if has_embedding:
        graph = replace(graph, outputs=(*graph.outputs, introspection.find_last_feature_map(graph)))
    calibration_samples, check_samples = samples.select_export_samples(
        split, target.is_int8, _CHECK_IMAGE_COUNT, preprocessing.value_range
    )
    metadata = build_model_metadata(model, preprocessing, target.precision)
    if target.is_int8:
        metadata["calibrated_on"] = [Path(name).name for name in calibration_samples.names]
    calibration = calibration_samples.make_crop_batches(preprocessing)
    batches = check_samples.make_crop_batches(preprocessing)
    executor = build_export_executor(graph, target, calibration)
    return FrozenNetwork(
        model, target, executor, has_embedding, preprocessing, calibration, check_samples, batches, metadata
    )


def export_raw_outputs(model: keras.Model, target: ExportTarget, split: Split | None) -> Path:
    """Exports a model whose output, such as an embedding, is served unchanged as float32 "values"."""
    network = freeze_network(model, target, split)

    def compare(actual: np.ndarray, response: dict[str, np.ndarray] | None) -> dict[str, Any]:
        expected = network.compute_reference_outputs()
        pairs = [(expected, actual)]
        if response:
            pairs.append((expected[: len(response["values"])], response["values"]))
        difference = publishing.check_outputs_close("values", pairs, _MAX_RAW_OUTPUT_ERROR[target.precision])
        return {"images": len(expected), "made_up_images": not split, "largest_difference": difference}

    return network.publish_export(
        "values", lambda x: tf.cast(x, tf.float32), signatures.add_error_output, compare, {"kind": "values"}
    )
