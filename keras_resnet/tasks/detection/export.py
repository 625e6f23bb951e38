"""Exports a detector as a SavedModel, and verifies the export against the model."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange, get_band_count, is_per_band
from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.exporting import signatures
from keras_resnet.exporting.publishing import SignatureRunner, check_outputs_close, make_export_check_error
from keras_resnet.exporting.saved_model import build_export_executor
from keras_resnet.graph.executor import ExportExecutor, GraphExecutor
from keras_resnet.graph.introspection import preprocessing_of
from keras_resnet.graph.steps import Graph, build_graph
from keras_resnet.image.decode import ImageFunction
from keras_resnet.models.detectors.base import DetectorForward, DetectorModel
from keras_resnet.models.detectors.faster_rcnn_forward import MIN_DETECTION_SCORE
from keras_resnet.tasks.detection import evaluation
from keras_resnet.tasks.detection.average_precision import compute_coco_iou
from keras_resnet.tasks.detection.runner import DetectionRunner, build_detection_runner, resize_for_detector
from keras_resnet.tasks.export import Agreement, DenseExporter
from keras_resnet.utils.types import Tensor

ALL_BOXES_SIGNATURE = "all_boxes"  # the signature that ignores the model's score threshold
# The minimum IoU and maximum score difference of matching detections, and the fraction that must match.
_BOX_MATCH_TOLERANCES = {"float32": (0.99, 0.01, 0.98), "bfloat16": (0.5, 0.2, 0.9)}
# Relative to the largest logit or offset.
_RAW_SCORE_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.25, "int8": 0.75}
_RAW_SCORE_IMAGE_COUNT = 4


def _build_box_signatures(runner: DetectionRunner, max_detections: int) -> dict[str, Any]:
    """Returns the signatures that detect objects. Each image runs at its own size, independently of its batch."""
    input_spec = signatures.make_input_spec(runner.value_range)

    def serve_all_boxes(images: Tensor) -> dict[str, Tensor]:
        empty_output = {
            "boxes": tf.zeros([max_detections, 4]),
            "scores": tf.zeros([max_detections]),
            "indices": tf.fill([max_detections], -1),
            "count": tf.constant(0),
        }
        outputs, errors = signatures.map_input_images(
            images, runner.value_range, runner.detect_objects, empty_output
        )
        return signatures.add_class_outputs(outputs, runner.class_names, errors)

    all_boxes_fn = signatures.make_tf_function(serve_all_boxes, input_spec)

    def serve_above_threshold(images: Tensor) -> dict[str, Tensor]:
        outputs = all_boxes_fn(images)
        is_dropped = (outputs["indices"] >= 0) & (outputs["scores"] < (runner.score_threshold or 0.0))
        return {
            "boxes": tf.where(is_dropped[..., None], 0.0, outputs["boxes"]),
            "scores": tf.where(is_dropped, 0.0, outputs["scores"]),
            "indices": tf.where(is_dropped, -1, outputs["indices"]),
            "classes": tf.where(is_dropped, "", outputs["classes"]),
            "count": outputs["count"] - tf.reduce_sum(tf.cast(is_dropped, tf.int32), 1),
        }

    default_fn = signatures.make_tf_function(serve_above_threshold, input_spec)
    return {"serving_default": default_fn, ALL_BOXES_SIGNATURE: all_boxes_fn}


def _build_raw_scores_fn(model: DetectorModel, forward: DetectorForward) -> ImageFunction:
    """Returns the function that maps one image to `forward.compute_raw_scores`."""
    band_count = get_band_count(model.value_range)
    return ImageFunction(
        lambda image: forward.compute_raw_scores(resize_for_detector(image, model)), band_count
    )


def _build_raw_scores_signature(score_image: ImageFunction, value_range: InputRange) -> Any:
    function = score_image.decoded_fn if is_per_band(value_range) else score_image.encoded_fn
    dtypes = dict.fromkeys(function.get_concrete_function().structured_outputs, tf.float32)

    def serve_raw_scores(images: Tensor) -> dict[str, Tensor]:
        return tf.map_fn(
            function, signatures.scale_input_bands(images, value_range), fn_output_signature=dtypes
        )

    return signatures.make_tf_function(serve_raw_scores, signatures.make_input_spec(value_range))


class DetectorExporter(DenseExporter[DetectionRunner]):
    """Exports a detector. For int8, only the trunk is quantized."""

    metric_name, metric_title = "ap", "AP"
    check_image_count = 16

    def get_value_range(self) -> InputRange:
        return self.model.value_range

    def compute_metric(self, runner: DetectionRunner, split: DetectionDataset) -> float:
        return evaluation.evaluate_detector(runner, split)[0].metrics["ap"]

    def publish_model(self) -> Path:
        """Writes and verifies the SavedModel, and returns the directory of its version."""
        model, precision = self.model, self.target.precision
        trunk_graph = build_graph(model.trunk)
        resize = functools.partial(resize_for_detector, model=model)

        @functools.cache  # all signatures share one copy of the weights
        def get_executor(graph: Graph, *_: Any) -> GraphExecutor:
            if self.target.is_int8 and graph != trunk_graph:
                return ExportExecutor(graph)
            tiles = self.calibration_samples.make_center_tiles(resize)
            return build_export_executor(graph, self.target, tiles)

        preprocessing = preprocessing_of(model.backbone)
        architecture = model.backbone.resnet_metadata.architecture
        metadata = {
            "kind": "detector",
            "architecture": {**architecture, "detector": model.get_structure()},
            "preprocessing": {
                "mean": preprocessing.mean,
                "std": preprocessing.std,
                "value_range": self.value_range,
                "shorter_side": model.image_size,
            },
            "classes": list(model.class_names),
            "score_threshold": model.score_threshold,
            "precision": precision,
        }
        runner = build_detection_runner(model, precision, get_executor)
        functions = _build_box_signatures(runner, model.max_detections)
        forward = model.build_forward(precision, executor_factory=get_executor)
        functions["raw_scores"] = _build_raw_scores_signature(
            _build_raw_scores_fn(model, forward), self.value_range
        )
        return self.publish_saved_model(functions, self._verify_export, metadata)

    def _verify_export(self, run_signature: SignatureRunner) -> Agreement:
        def detect_objects(image: Tensor) -> dict[str, Tensor]:
            response = run_signature(
                signatures.make_image_request(ALL_BOXES_SIGNATURE, image, self.value_range)
            )
            return {name: tf.constant(value[0]) for name, value in response.items()}

        source = build_detection_runner(self.model)
        agreement = self.describe_check_samples() | self._compare_raw_scores(run_signature)
        if self.should_compare_metric:
            return agreement | self.compare_metric(source, replace(source, detect_objects=detect_objects))
        return agreement | self._compare_boxes(source, run_signature)

    def _compare_raw_scores(self, run_signature: SignatureRunner) -> Agreement:
        def call_trunk(images: Tensor) -> Any:
            """Calls the Keras model directly, so that batch norm folding is verified too."""
            return self.model.trunk(tf.cast(images, tf.float32), training=False)

        samples = self.check_samples[:_RAW_SCORE_IMAGE_COUNT]
        forward = replace(self.model.build_forward(), trunk=call_trunk)
        score_image = _build_raw_scores_fn(self.model, forward)
        rows = [score_image(tf.constant(image)) for image in samples.images]
        expected = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        if not expected["logits"].any():
            raise make_export_check_error("the model's logits are all 0, so there is nothing to compare")
        actual = samples.compute_outputs(run_signature, "raw_scores")
        pairs = [(value, actual[name]) for name, value in expected.items()]
        difference = check_outputs_close("box scores", pairs, _RAW_SCORE_TOLERANCES[self.target.precision])
        return {"boxes": len(samples) * expected["logits"].shape[1], "largest_difference": difference}

    def _compare_boxes(self, source: DetectionRunner, run_signature: SignatureRunner) -> Agreement:
        min_iou, score_tolerance, min_fraction = _BOX_MATCH_TOLERANCES[self.target.precision]
        response = self.check_samples.compute_outputs(run_signature, ALL_BOXES_SIGNATURE)
        is_matched = []
        for row, image in enumerate(map(tf.constant, self.check_samples.images)):
            expected = {name: value.numpy() for name, value in source.detect_objects(image).items()}
            actual = {name: value[row] for name, value in response.items()}
            # Rounding may move a detection across the score threshold or the detection limit.
            min_score = max(MIN_DETECTION_SCORE, expected["scores"][-1]) + score_tolerance
            for index in np.flatnonzero(expected["scores"] > min_score):
                is_candidate = actual["indices"] == expected["indices"][index]
                is_candidate &= np.abs(actual["scores"] - expected["scores"][index]) <= score_tolerance
                ious = compute_coco_iou(expected["boxes"][index], actual["boxes"][is_candidate])
                is_matched.append((ious >= min_iou).any())
            count, expected_count = int(actual["count"]), int(expected["count"])
            if self.target.precision == "float32" and abs(count - expected_count) > 2:
                raise make_export_check_error(f"it finds {count} objects, and the model {expected_count}")
        fraction = float(np.mean(is_matched)) if is_matched else None
        if fraction is not None and fraction < min_fraction and len(is_matched) - sum(is_matched) > 1:
            raise make_export_check_error(f"it finds only {fraction:.0%} of the model's boxes")
        return {"detections": len(is_matched), "same_boxes": fraction}
