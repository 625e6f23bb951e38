"""The detection learner: builds, warm-starts, trains and validates a Faster R-CNN."""

import collections
import functools
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np

from keras_resnet.config.recipe import Augment, Detector, Recipe
from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig
from keras_resnet.data.thumbnails import render_thumbnails
from keras_resnet.graph.introspection import update_preprocessing
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.detectors.faster_rcnn import FasterRCNN
from keras_resnet.models.warm_start import HeadWeights, WarmStart, remap_head_columns
from keras_resnet.tasks import dense
from keras_resnet.tasks.detection import error_analysis, evaluation, losses, runner
from keras_resnet.tasks.detection.average_precision import Detections
from keras_resnet.tasks.detection.error_analysis import ERROR_TYPES, DetectionOutcomes, match_detections
from keras_resnet.tasks.detection.input_pipeline import DetectionPipeline
from keras_resnet.training.learner import Devices, EvaluationResult, Objective
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated
from keras_resnet.utils.types import Dataset

_CLASS_LAYER_NAME, _OFFSET_LAYER_NAME = "box_classes", "box_offsets"
# The `Detector` settings that determine the shapes of the weights.
_STRUCTURE_KEYS = ("neck", "width", "head_width", "pool_size", "shared_offsets", "anchor_ratios")
_MAX_ERROR_SAMPLES, _THUMBNAIL_SIZE = 8, 480


def read_detector_warm_start(model: keras.Model) -> WarmStart | None:
    """Returns a Faster R-CNN's classes, head and settings, or None if its class biases are still zero."""
    head = HeadWeights(*model.head.get_layer(_CLASS_LAYER_NAME).get_weights())
    if not head.bias.any():
        return None
    settings = {f"detector.{name}": value for name, value in asdict(model.settings).items()}
    settings["image_size"] = model.image_size
    fixed_keys = [f"detector.{name}" for name in _STRUCTURE_KEYS]
    if model.settings.neck == "c4":  # C4 has RPN outputs for each anchor size, whereas FPN has a level
        fixed_keys.append("detector.anchor_sizes")
    return WarmStart(model, list(model.class_names), head, settings, fixed_keys)


def check_has_objects(recipe: Recipe, train_split: DetectionDataset) -> None:
    """Raises `InputError` if `train_split` has no annotation other than crowds."""
    if all(annotation.crowd for sample in train_split.samples for annotation in sample.objects):
        raise InputError(f"The training images of {recipe.data} have no annotated object.")


class DetectorLearner(dense.DenseLearner[DetectionDataset, runner.DetectionRunner]):
    """Trains a Faster R-CNN, and calibrates its score threshold on the validation split."""

    supports_xla = False  # the number of boxes varies
    supports_compiled_metrics = False
    display_metrics = ("val_ap50", "val_ap")

    def check_inputs(self) -> None:
        if self.user_loss is not None:
            raise InputError("A detector trains with Faster R-CNN's four losses. Leave loss out.")
        check_has_objects(self.recipe, self.train_split)

    def build(self) -> None:
        base_model = dense.build_base_model(self.model_init)
        if not isinstance(base_model, DetectorModel):
            self.model = self._build_detector(base_model)
        elif self.warm_start and None in self.warm_start.match_classes(self.train_split.class_names):
            self.model = self._build_detector(base_model.backbone)  # the data has new classes
        else:
            self._use_user_model(base_model)
        if self.warm_start:
            self.model.score_threshold = self.warm_start.model.score_threshold
        else:
            update_preprocessing(self.model.backbone, **self.resolve_input_scaling())
        self.pipeline = DetectionPipeline(self.train_split, self.recipe, self.model)
        self.activation_count = dense.ACTIVATIONS_PER_PIXEL * int(self.pipeline.bucket_sizes.prod(1).max())
        if self.model_init.is_pretrained:
            self.pretrained_variables = self.model.backbone.trainable_weights

    def _use_user_model(self, model: DetectorModel) -> None:
        keys = sorted(key for key in self.model_init.overrides if key.startswith(("detector", "image_size")))
        if keys:
            raise InputError(f"{model.name} is already built. Pass {format_truncated(keys)} to FasterRCNN.")
        self.train_split = self.train_split.remap_labels(model.class_names)
        self.validation_split = self.validation_split.remap_labels(model.class_names)
        self.model = model

    def _build_detector(self, backbone: Any) -> FasterRCNN:
        settings = asdict(self.recipe.detector or Detector())
        image_size = self.recipe.image_size or runner.DEFAULT_IMAGE_SIZE
        # Crowded images must not lose objects to a limit that the user has not set.
        max_objects = max(len(sample.objects) for sample in self.train_split.samples)
        minimums = {"max_detections": max_objects, "proposals": 2 * max_objects, "longest_side": image_size}
        for name, minimum in minimums.items():
            if settings[name] < minimum and f"detector.{name}" not in self.model_init.overrides:
                console.log_info(f"detector.{name} is raised from {settings[name]} to {minimum}.")
                settings[name] = minimum
        settings |= {"image_size": image_size, "frozen_norm": self.recipe.frozen_norm}
        return FasterRCNN(backbone, self.train_split.class_names, **settings)

    def apply_warm_start(self, precision: str) -> None:
        """Copies the neck, the RPN and the box head. `model` already has the source's backbone."""
        source, model = self.warm_start.model, self.model
        class_indices = self.warm_start.match_classes(model.class_names)
        source_layers = {layer.name: layer for layer in (*source.trunk.layers, *source.head.layers)}
        backbone_names = {layer.name for layer in model.backbone.layers}
        for layer in (*model.trunk.layers, *model.head.layers):
            if not layer.weights or layer.name in backbone_names:
                continue
            weights = source_layers[layer.name].get_weights()
            if layer.name == _CLASS_LAYER_NAME:
                weights = remap_head_columns(HeadWeights(*weights), class_indices, shared_columns=1)
            elif layer.name == _OFFSET_LAYER_NAME and not model.settings.shared_offsets:
                weights = remap_head_columns(HeadWeights(*weights), class_indices, columns_per_class=4)
            layer.set_weights(weights)

    def count_class_examples(self) -> np.ndarray:
        samples = self.train_split.samples
        counts = collections.Counter(annotation.name for sample in samples for annotation in sample.objects)
        return np.array([counts[name] for name in self.train_split.class_names])

    def build_train_dataset(
        self, sampler: SamplerConfig, batch_size: int, epoch: int, progress: float
    ) -> Dataset:
        return self.pipeline.build_batches(sampler, batch_size)

    def build_validation_dataset(self) -> Dataset:
        # The regions are sampled with a fixed seed, so that the epochs' losses are comparable.
        recipe = replace(self.recipe, augment=Augment(flip=False))
        return DetectionPipeline(self.validation_split, recipe, self.model).build_batches(SEQUENTIAL_ORDER, 1)

    def build_objective(self, precision: str, training: bool = True) -> Objective:
        forward = self.model.build_forward(precision, training=training)
        return functools.partial(losses.compute_rcnn_losses, forward)

    def build_runner(self, precision: str, devices: Devices) -> runner.DetectionRunner:
        return runner.build_detection_runner(self.model, precision, devices=devices)

    def calibrate(self, precision: str, devices: Devices) -> bool:
        detector = self.get_runner(precision, devices)
        _, detections = evaluation.evaluate_detector(detector, self.validation_split)
        self.model.score_threshold = error_analysis.select_score_threshold(self._match_detections(detections))
        return self.model.score_threshold is not None

    def evaluate(self, precision: str, devices: Devices, is_final: bool) -> EvaluationResult:
        detector = self.get_runner(precision, devices)
        result, detections = evaluation.evaluate_detector(detector, self.validation_split)
        if is_final:
            result.details.update(self._analyze_errors(self._match_detections(detections)))
        return result

    def _match_detections(self, detections: dict[int, Detections]) -> list[DetectionOutcomes]:
        samples, names = self.validation_split.samples, self.train_split.class_names
        return [match_detections(samples[index], detections[index], names) for index in detections]

    def _analyze_errors(self, outcomes: list[DetectionOutcomes]) -> dict[str, Any]:
        """Returns the report's details: the AP50 interval, the outcome counts, and the images with most errors."""
        threshold = self.model.score_threshold or runner.DEFAULT_SCORE_THRESHOLD
        class_names = self.train_split.class_names
        counts = [image.count_outcomes(threshold) for image in outcomes]
        error_counts = np.array([sum(counter[name] for name in ERROR_TYPES) for counter in counts])
        worst_indices = np.argsort(-error_counts, kind="stable")[:_MAX_ERROR_SAMPLES]
        worst = [outcomes[index] for index in worst_indices if error_counts[index]]
        paths = [image.sample.path for image in worst]
        images = self.validation_split.images
        thumbnails = render_thumbnails(images, paths, self.model.value_range, _THUMBNAIL_SIZE)
        outcome_types = (error_analysis.TRUE_POSITIVE, *ERROR_TYPES)
        totals = {name: sum(counter[name] for counter in counts) for name in outcome_types}
        entries = [
            {"picture": thumbnails.get(image.sample.path), **image.to_report_entry(threshold, class_names)}
            for image in worst
        ]
        interval = error_analysis.compute_ap50_interval(outcomes, class_names)
        return {"threshold": threshold, "interval": interval, "outcomes": totals, "scenes": entries}
