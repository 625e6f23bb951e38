"""The detection task: a box and a class for each object."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from PIL import Image

from keras_resnet.analysis.visualization import ImageWriter, draw_boxes
from keras_resnet.config import recipe_files
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.band_counts import resolve_channel_count
from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.prediction_inputs import InputImageGroup
from keras_resnet.data.segmentation_dataset import build_indexed_split
from keras_resnet.exporting.loading import load_export, parse_export_value_range
from keras_resnet.exporting.signatures import make_image_request
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.introspection import get_display_names
from keras_resnet.image.decode import convert_to_rgb, wrap_image_tensor
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.detectors.faster_rcnn_forward import MIN_DETECTION_SCORE
from keras_resnet.models.initialization import ModelInit
from keras_resnet.models.warm_start import WarmStart
from keras_resnet.tasks.base import AutoConfig, Predictions, Task, get_classifier_only_keys
from keras_resnet.tasks.dense import get_single_runner
from keras_resnet.tasks.detection import auto_config, coco_output, evaluation, learner
from keras_resnet.tasks.detection.export import ALL_BOXES_SIGNATURE, DetectorExporter
from keras_resnet.tasks.detection.runner import DetectionRunner, build_detection_runner
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import files, overwrite_guard
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor


class DetectionTask(Task[DetectionDataset, DetectionRunner]):
    """Object detection. A prediction has "classes", "indices", "scores" and xyxy "boxes", best first."""

    name, model_kind, label_description = "detection", "detector", "boxes"
    option_names = ("coco_results", "min_score", "draw", "coco", "max_drop")
    auto_keys = auto_config.DETECTION_AUTO_KEYS
    unused_keys = get_classifier_only_keys("augment.flip", "calibrate")
    learner_class = learner.DetectorLearner

    def build_split(self, manifest: Manifest) -> DetectionDataset:
        images = build_indexed_split(manifest.paths, manifest.digests, resolve_channel_count([manifest]))
        samples, class_names = list(manifest.labels), manifest.class_names
        return DetectionDataset(images, samples, class_names, manifest.category_ids, manifest.left_out)

    def get_default_recipe(self, overrides: dict[str, Any]) -> Recipe:
        return recipe_files.load_recipe("detect-c4" if overrides.get("detector.neck") == "c4" else "detect")

    def supports_recipe(self, recipe: Recipe) -> bool:
        return recipe.detector is not None

    def should_keep_layers(self, model: keras.Model) -> bool:
        return False

    def read_warm_start(self, model: keras.Model) -> WarmStart | None:
        return learner.read_detector_warm_start(model)

    def resolve_auto_values(
        self,
        recipe: Recipe,
        model_init: ModelInit,
        train_split: DetectionDataset,
        eval_split: DetectionDataset,
        cluster: Cluster,
        precision: str,
    ) -> AutoConfig:
        learner.check_has_objects(recipe, train_split)
        return auto_config.resolve_auto_values(recipe, model_init, train_split, cluster, precision)

    def supports_model(self, model: keras.Model) -> bool:
        return isinstance(model, DetectorModel)

    def build_runner(self, model: keras.Model, precision: str) -> DetectionRunner:
        return build_detection_runner(model, precision, FrozenExecutor)

    def load_export_runner(self, version_directory: Path) -> DetectionRunner:
        saved_model, metadata = load_export(version_directory, classes=list)
        # Format 1 has no score threshold, so its default signature returns all boxes.
        name = ALL_BOXES_SIGNATURE if ALL_BOXES_SIGNATURE in saved_model.signatures else "serving_default"
        value_range = parse_export_value_range(version_directory, metadata)

        def detect_objects(image: Tensor) -> dict[str, Tensor]:
            request = make_image_request(name, image, value_range)
            outputs = saved_model.signatures[name](tf.constant(request.value))
            return {key: value[0] for key, value in outputs.items()}

        score_threshold = metadata.get("score_threshold")
        return DetectionRunner(metadata["classes"], detect_objects, value_range, score_threshold)

    def evaluate(
        self, runners: Sequence[DetectionRunner], split: DetectionDataset, **options: Any
    ) -> EvaluationResult:
        result, detections = evaluation.evaluate_detector(get_single_runner(runners, self.model_kind), split)
        if "coco_results" in options:
            coco_results = coco_output.to_coco_results(split, detections)
            overwrite_guard.write_coco_results(options["coco_results"], coco_results)
        return result

    def predict(self, runner: DetectionRunner, images: InputImageGroup, **options: Any) -> Predictions:
        writer = ImageWriter(files.to_local_path(options["draw"], "--draw")) if "draw" in options else None
        coco_path = files.to_local_path(options["coco"], "--coco") if "coco" in options else None
        display_threshold = options.get("min_score", runner.display_threshold)
        min_score = options.get("min_score", runner.score_threshold or MIN_DETECTION_SCORE)
        if coco_path:
            coco_output.check_coco_output_path(coco_path)
            if not all(image.file for image in images.valid_images):
                raise InputError("COCO annotations name files, so coco does not apply to images in memory.")
            min_score = display_threshold
        class_names = self.get_display_names(runner)
        coco_rows = []
        results = images.map_images(runner.predict_detections, runner.value_range)
        for image, (boxes, scores, indices) in results:
            keep = scores >= min_score
            row = {
                "classes": [class_names[index] for index in indices[keep]],
                "indices": indices[keep].tolist(),
                "scores": scores[keep].tolist(),
                "boxes": boxes[keep].tolist(),
            }
            if writer:
                source = wrap_image_tensor(image.load_tensor(runner.value_range))
                canvas = Image.fromarray(convert_to_rgb(source.resize(source.size)).numpy())
                drawing = draw_boxes(canvas, row, display_threshold)
                row["picture"] = str(writer.write_image(image.file, drawing))
            if coco_path:
                coco_rows.append({"file": image.file, **row})
            yield image, row
        if coco_path and coco_rows:
            coco_output.write_coco_annotations(coco_path, coco_rows, class_names)

    def get_display_names(self, runner: DetectionRunner) -> list[str]:
        return get_display_names(runner.class_names)

    def get_text_options(self, runner: DetectionRunner) -> dict[str, Any]:
        return {"min_score": runner.display_threshold}

    def export(
        self, model: keras.Model, target: ExportTarget, split: DetectionDataset | None, **options: Any
    ) -> Path:
        if target.runtime:
            raise InputError(
                "A detector is exported as a SavedModel. Pass a directory as --to, without --format."
            )
        return DetectorExporter(model, target, split, options.get("max_drop")).publish_model()


TASK = DetectionTask()
