"""Exports a segmenter as a SavedModel or for another runtime, and verifies the export against the model."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange, get_band_count
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.exporting import conversion, publishing, signatures
from keras_resnet.exporting.embedded_resize import ResizeSpec
from keras_resnet.exporting.runtimes.resampling import ResampleFn
from keras_resnet.exporting.saved_model import build_export_executor
from keras_resnet.graph.outputs import has_probability_output
from keras_resnet.image.decode import EncodedImage, convert_channels
from keras_resnet.tasks.export import Agreement, DenseExporter
from keras_resnet.tasks.segmentation import evaluation, runner as inference
from keras_resnet.tasks.segmentation.runner import ResizeConfig, SegmentationRunner
from keras_resnet.training.learner import get_value_range
from keras_resnet.utils.types import Tensor

# The fraction of pixels that must keep their class. Synthetic images have many near ties.
_MIN_PIXEL_AGREEMENT = {"float32": 0.999, "bfloat16": 0.98}
_MIN_SYNTHETIC_PIXEL_AGREEMENT = {"float32": 0.999, "bfloat16": 0.9}


def _build_mask_signature(runner: SegmentationRunner) -> Any:
    def predict_png(image: Tensor) -> Tensor:
        return tf.io.encode_png(runner.predict_mask(image)[..., None], compression=1)

    def serve_masks(images: Tensor) -> dict[str, Tensor]:
        empty = tf.constant(b"")
        masks, errors = signatures.map_input_images(images, runner.value_range, predict_png, empty)
        # TF Serving's REST API sends an output as base64 if its name ends in _bytes.
        return {"mask_bytes": masks, "error": errors}

    return signatures.make_tf_function(serve_masks, signatures.make_input_spec(runner.value_range))


def decode_first_mask(response: dict[str, Any]) -> Tensor:
    """Returns the first mask of a `serving_default` response, as uint8 (height, width) class indices."""
    return tf.io.decode_png(response["mask_bytes"][0])[..., 0]


def _build_source_runner(model: keras.Model) -> SegmentationRunner:
    """Returns a runner that calls the Keras model directly, so that batch norm folding is verified too."""
    channels = model.inputs[0].shape[-1]
    from_logits = not has_probability_output(model)

    def compute_logits(images: Tensor) -> Tensor:
        outputs = model.call(tf.cast(convert_channels(images, channels), tf.float32), training=False)
        return inference.to_multiclass_logits(keras.tree.flatten(outputs)[0], from_logits)

    return inference.build_runner_from_logits(model, inference.with_stride_padding(model, compute_logits))


def _build_resize_spec(resize_config: ResizeConfig) -> ResizeSpec:
    def resize_images(images: Tensor, resample: ResampleFn) -> Tensor:
        size = resize_config.compute_resized_size(tf.shape(images)[1:3])
        return resample(images, size, size, "bilinear")

    def resize_reference(image: EncodedImage) -> Tensor:
        return image.resize(resize_config.compute_resized_size(image.size))

    return ResizeSpec(resize_images, resize_reference, has_pixel_logits=True)


class SegmenterExporter(DenseExporter[SegmentationRunner]):
    """Exports a segmenter. A SavedModel returns PNG masks, and other formats return per-pixel probabilities."""

    metric_name, metric_title = "miou", "mean IoU"
    check_image_count = 8

    def get_value_range(self) -> InputRange:
        return get_value_range(self.model)

    def compute_metric(self, runner: SegmentationRunner, split: SegmentationDataset) -> float:
        return evaluation.evaluate_segmenter(runner, split).metrics["miou"]

    def publish_model(self) -> Path:
        """Writes and verifies the export, and returns its path."""
        model, target = self.model, self.target
        resize_config = ResizeConfig.from_model(model)
        resize_spec = _build_resize_spec(resize_config)
        tiles = self.calibration_samples.make_center_tiles(resize_spec.resize_reference)
        batches = [np.asarray(convert_channels(tile, model.inputs[0].shape[-1])) for tile in tiles]
        logits_fn = inference.build_pixel_logits_fn(
            model, target.precision, lambda graph, *_: build_export_executor(graph, target, batches)
        )
        logits_fn = inference.with_stride_padding(model, logits_fn)
        runner = inference.build_runner_from_logits(model, logits_fn)
        if target.runtime:
            # The file applies the scale, so a caller must not. Resizing to `shorter_side` is idempotent.
            resize_config = replace(resize_config, scale=1.0)
        metadata = {
            "kind": "segmenter",
            "architecture": {**model.resnet_metadata.architecture, "segmenter": model.name},
            "preprocessing": {**asdict(resize_config), "value_range": self.value_range},
            "classes": list(runner.class_names),
            "precision": target.precision,
        }

        def verify_runtime_model(run_model: Callable[[np.ndarray], np.ndarray]) -> Agreement:
            def compute_scores(images: Tensor) -> Tensor:
                scores = tf.numpy_function(run_model, [images], tf.float32)
                return tf.ensure_shape(scores, [None, None, None, len(runner.class_names)])

            return self._verify_export(inference.build_runner_from_logits(model, compute_scores))

        def verify_saved_model(run_signature: publishing.SignatureRunner) -> Agreement:
            def predict_mask(image: Tensor) -> Tensor:
                request = signatures.make_image_request("serving_default", image, self.value_range)
                return decode_first_mask(run_signature(request))

            return self._verify_export(replace(runner, predict_mask=predict_mask))

        if target.runtime:
            shape = (None, None, get_band_count(self.value_range))
            return conversion.publish_runtime_model(
                target, logits_fn, shape, "probabilities", tiles, verify_runtime_model, metadata, resize_spec
            )
        functions = {"serving_default": _build_mask_signature(runner)}
        return self.publish_saved_model(functions, verify_saved_model, metadata)

    def _verify_export(self, exported: SegmentationRunner) -> Agreement:
        source = _build_source_runner(self.model)
        match_count = pixel_count = 0
        classes = set()
        for image in map(tf.constant, self.check_samples.images):
            expected = source.predict_mask(image).numpy()
            match_count += int((exported.predict_mask(image).numpy() == expected).sum())
            pixel_count += expected.size
            classes.update(np.unique(expected).tolist())
        fraction = match_count / pixel_count
        agreement = self.describe_check_samples() | {"classes_seen": len(classes), "same_pixels": fraction}
        if self.should_compare_metric:
            return agreement | self.compare_metric(source, exported)
        min_fractions = _MIN_PIXEL_AGREEMENT if self.eval_split else _MIN_SYNTHETIC_PIXEL_AGREEMENT
        if fraction < min_fractions[self.target.precision]:
            raise publishing.make_export_check_error(f"only {fraction:.2%} of the pixels keep their class")
        return agreement
