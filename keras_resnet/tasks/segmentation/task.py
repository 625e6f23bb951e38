"""The semantic segmentation task: a class for each pixel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.analysis.visualization import ImageWriter
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.prediction_inputs import InputImageGroup
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.exporting.loading import load_export, parse_export_value_range
from keras_resnet.exporting.signatures import make_image_request
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.image.decode import EncodedImage, convert_to_rgb, wrap_image_tensor
from keras_resnet.models.initialization import ModelInit
from keras_resnet.tasks import base
from keras_resnet.tasks.base import AutoConfig, Predictions, Task
from keras_resnet.tasks.dense import get_single_runner
from keras_resnet.tasks.segmentation import auto_config, evaluation, mask_rendering
from keras_resnet.tasks.segmentation.export import SegmenterExporter, decode_first_mask
from keras_resnet.tasks.segmentation.learner import SegmenterLearner
from keras_resnet.tasks.segmentation.runner import ResizeConfig, SegmentationRunner, build_segmentation_runner
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import files
from keras_resnet.utils.types import Tensor

_MAX_OVERLAY_SIZE = 4096
_USED_CLASSIFIER_KEYS = ("augment.flip", "augment.turn", "balance", "calibrate")


def _draw_overlay(source: EncodedImage, mask: np.ndarray) -> Image.Image:
    size = source.size.numpy()
    size = np.maximum(1, size * min(1, _MAX_OVERLAY_SIZE / size.max())).astype(np.int32)
    pixels = convert_to_rgb(source.resize(tf.constant(size)))
    return mask_rendering.overlay_mask(Image.fromarray(pixels.numpy()), mask)


class SegmentationTask(Task[SegmentationDataset, SegmentationRunner]):
    """Semantic segmentation. A prediction has "classes", "indices" and "shares" of the pixels, largest first."""

    name, model_kind, label_description = "segmentation", "segmenter", "masks"
    option_names = ("masks", "draw", "max_drop")
    auto_keys = auto_config.SEGMENTATION_AUTO_KEYS
    default_recipe_name = "segment"
    unused_keys = base.get_classifier_only_keys(*_USED_CLASSIFIER_KEYS) | base.DETECTION_ONLY_KEYS
    learner_class = SegmenterLearner

    def build_split(self, manifest: Manifest) -> SegmentationDataset:
        return SegmentationDataset(manifest, manifest.class_names)

    def supports_recipe(self, recipe: Recipe) -> bool:
        return recipe.segmenter is not None

    def should_keep_layers(self, model: keras.Model) -> bool:
        return super().should_keep_layers(model) or model.resnet_metadata.task == self.name

    def read_preprocessing_settings(self, model: keras.Model) -> dict[str, Any]:
        return ResizeConfig.from_model(model).to_recipe_values()

    def resolve_auto_values(
        self,
        recipe: Recipe,
        model_init: ModelInit,
        train_split: SegmentationDataset,
        eval_split: SegmentationDataset,
        cluster: Cluster,
        precision: str,
    ) -> AutoConfig:
        return auto_config.resolve_auto_values(recipe, model_init, train_split, cluster, precision)

    def build_runner(self, model: keras.Model, precision: str) -> SegmentationRunner:
        return build_segmentation_runner(model, precision, FrozenExecutor)

    def load_export_runner(self, version_directory: Path) -> SegmentationRunner:
        saved_model, metadata = load_export(version_directory, classes=list, preprocessing=dict)
        value_range = parse_export_value_range(version_directory, metadata)

        def predict_mask(image: Tensor) -> Tensor:
            request = make_image_request("serving_default", image, value_range)
            return decode_first_mask(saved_model.signatures["serving_default"](tf.constant(request.value)))

        return SegmentationRunner(metadata["classes"], predict_mask, value_range)

    def evaluate(
        self, runners: Sequence[SegmentationRunner], split: SegmentationDataset, **options: Any
    ) -> EvaluationResult:
        return evaluation.evaluate_segmenter(get_single_runner(runners, self.model_kind), split)

    def predict(self, runner: SegmentationRunner, images: InputImageGroup, **options: Any) -> Predictions:
        writers = {
            name: ImageWriter(files.to_local_path(directory, f"--{name}"))
            for name, directory in options.items()
            if not isinstance(directory, bool)
        }
        masks = images.map_images(lambda tensor: runner.predict_mask(tensor).numpy(), runner.value_range)
        for image, mask in masks:
            palette_image = mask_rendering.to_palette_image(mask)
            fractions = np.array(palette_image.histogram()) / mask.size
            indices = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)].tolist()
            class_names = [runner.class_names[index] for index in indices]
            row = {"classes": class_names, "indices": indices, "shares": fractions[indices].tolist()}
            if options.get("masks") is True:
                row["mask"] = mask
            elif options.get("masks"):
                row["mask"] = str(writers["masks"].write_image(image.file, palette_image))
            if "draw" in writers:
                overlay = _draw_overlay(wrap_image_tensor(image.load_tensor(runner.value_range)), mask)
                row["picture"] = str(writers["draw"].write_image(image.file, overlay))
            yield image, row

    def export(
        self, model: keras.Model, target: ExportTarget, split: SegmentationDataset | None, **options: Any
    ) -> Path:
        return SegmenterExporter(model, target, split, options.get("max_drop")).publish_model()


TASK = SegmentationTask()
