"""The segmentation learner: builds, trains, calibrates and validates a segmenter."""

import base64
import functools
import io
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.config.preprocessing import IMAGENET_PREPROCESSING, get_band_count
from keras_resnet.config.recipe import Segmenter
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.data.thumbnails import render_thumbnails
from keras_resnet.graph.introspection import update_preprocessing
from keras_resnet.graph.network import Network, get_model_metadata, get_training_hashes
from keras_resnet.graph.steps import build_graph
from keras_resnet.layers.normalize import Normalize
from keras_resnet.models import segmenters
from keras_resnet.tasks import dense
from keras_resnet.tasks.losses import compute_class_weights
from keras_resnet.tasks.segmentation import evaluation, losses, mask_rendering, runner as inference
from keras_resnet.tasks.segmentation.input_pipeline import SegmentationPipeline, load_full_size_batches
from keras_resnet.tasks.segmentation.runner import ResizeConfig, SegmentationRunner
from keras_resnet.training.learner import Devices, EvaluationResult, Objective, ResultObserver
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset

_DECODERS: dict[str, Callable[..., Network]] = {"unet": segmenters.UNet, "deeplab": segmenters.DeepLabV3Plus}
_THUMBNAIL_SIZE = 400
_MAX_CALIBRATION_IMAGES, _CALIBRATION_STEP, _MAX_CALIBRATION_STEPS = 64, 0.15, 4


class SegmenterLearner(dense.DenseLearner[SegmentationDataset, SegmentationRunner]):
    """Trains a segmenter on random crops, and validates it on full images."""

    display_metrics = ("val_miou", "val_pixel_accuracy")

    @property
    def settings(self) -> Segmenter:
        """The recipe's `segmenter` section."""
        return self.recipe.segmenter or Segmenter()

    @property
    def epoch_size(self) -> int:
        return len(self.train_split) * self.settings.crops

    def check_inputs(self) -> None:
        if np.count_nonzero(self.count_class_examples()) < 2:
            raise InputError(f"The training masks of {self.recipe.data} have fewer than two classes.")
        if not self.recipe.image_size:
            raise InputError("A segmenter's recipe needs an image_size, the size of its training crops.")

    def build(self) -> None:
        model_init, class_names = self.model_init, list(self.train_split.class_names)
        base_model = dense.build_base_model(model_init)
        if model_init.architecture or segmenters.is_backbone(base_model):
            self.model = _DECODERS[self.settings.decoder](base_model, class_names)
        else:
            self._use_user_model(base_model)
        if self.warm_start and self.model.resnet_metadata.pyramid:
            # The decoder keeps the full learning rate, as in the run that trained it.
            features = list(self.model.pyramid_outputs.values())[-1]
            self.pretrained_variables = keras.Model(self.model.inputs[0], features).weights
        elif model_init.weights is not None:
            self.pretrained_variables = base_model.weights
        else:
            self.pretrained_variables = model_init.get_pretrained_weights()
        resize_config = ResizeConfig.from_recipe(self.recipe)
        metadata = replace(self.model.resnet_metadata, class_names=class_names, sizing=asdict(resize_config))
        self.model.resnet_metadata = metadata
        scaling = self.resolve_input_scaling()
        update_preprocessing(self.model, **scaling)
        self.pipeline = SegmentationPipeline(
            self.train_split, self.recipe, resize_config, scaling["value_range"]
        )
        crop_pixels = (self.recipe.image_size or 0) ** 2
        self.activation_count = (dense.ACTIVATIONS_PER_PIXEL + 8 * len(class_names)) * crop_pixels
        # The user's loss and metrics receive the non-ignored pixels, whose number varies.
        self.supports_xla = self.user_loss is None and self.compiled_model is None

    def _use_user_model(self, model: Any) -> None:
        """Trains the user's segmenter, with a new mask head if its number of classes differs from the data's."""
        class_count = len(self.train_split.class_names)
        graph = build_graph(model)
        if "segmenter.decoder" in self.model_init.overrides:
            raise InputError(f"{model.name} already has its decoder. Leave segmenter.decoder out.")
        shape = model.outputs[0].shape
        if len(model.outputs) == 1 and len(shape) == 4 and max(2, shape[-1]) == class_count:
            metadata = get_model_metadata(model)
            value_ranges = [layer.preprocessing.value_range for layer in graph.get_layers(Normalize)]
            if self.model_init.band_count not in map(get_band_count, value_ranges):
                # No layer can store the value range, so the metadata must.
                preprocessing = IMAGENET_PREPROCESSING.with_channels(self.model_init.band_count)
                metadata = replace(metadata, preprocessing=asdict(preprocessing))
            self.user_model = model
            self.model = Network(model.inputs[0], model.outputs[0], name=model.name, card=metadata)
            self.model.train_image_hashes = get_training_hashes(model).image_hashes
            self._check_output_size()
        elif any(layer.name == segmenters.MASK_HEAD_NAME for layer in model.layers):
            if not self.warm_start:
                console.log_info(f"{model.name} gets a new mask head for the data's {class_count} classes.")
            self.model = segmenters.replace_mask_head(model, self.train_split.class_names)
        else:
            raise InputError(
                f"{model.name} returns {shape[1:]}, and the data needs {class_count} scores for each pixel. "
                "Change its output, or pass a backbone built with include_top=False."
            )

    def _check_output_size(self) -> None:
        name, size = self.model.name, self.recipe.image_size
        logits_fn = tf.function(inference.build_pixel_logits_fn(self.model, "float32"), autograph=False)
        spec = tf.TensorSpec([1, size, size, self.model_init.band_count], tf.uint8)
        try:
            shape = logits_fn.get_concrete_function(spec).output_shapes
        except ValueError as error:
            raise InputError(f"{name} does not take crops of {size} pixels. Pass an image_size.") from error
        if not shape[1:3].is_compatible_with([size, size]):
            raise InputError(f"{name} must return a mask of its input's size. End it with a resizing layer.")

    @functools.cached_property
    def _class_weights(self) -> np.ndarray:
        return compute_class_weights(self.count_class_examples(), self.recipe.balance)

    def _get_head_bias(self) -> Any:
        """Returns the bias of the built-in mask head, or None unless it is trainable and multi-class."""
        heads = [layer for layer in self.model.layers if layer.name == segmenters.MASK_HEAD_NAME]
        return heads[0].bias if heads and heads[0].filters > 1 and heads[0].trainable else None

    def initialize_from_data(self, precision: str, devices: Devices, on_result: ResultObserver) -> None:
        """Sets a new head's bias to the log class priors. Otherwise the first steps would suppress rare classes."""
        bias = self._get_head_bias()
        if bias is not None and not bias.numpy().any():
            log_priors = np.log((self.count_class_examples() + 1) * self._class_weights)
            bias.assign(log_priors - log_priors.mean())

    def apply_warm_start(self, precision: str) -> None:
        self.warm_start.copy_head_to(self.model, self.train_split.class_names)

    def count_class_examples(self) -> np.ndarray:
        return self.train_split.count_pixels_by_class()

    def calibrate(self, precision: str, devices: Devices) -> bool:
        """Shifts the head's bias toward the class priors for as long as the mean IoU does not fall.

        Class balancing makes the predicted regions of rare classes too large.
        """
        if (bias := self._get_head_bias()) is None:
            return False
        stride = math.ceil(len(self.validation_split) / _MAX_CALIBRATION_IMAGES)
        subset = self.validation_split.select_subset(np.arange(len(self.validation_split)) % stride == 0)
        trained_bias = bias.numpy()
        step = _CALIBRATION_STEP * np.log(self.count_class_examples() + 1)
        step -= step.mean()
        scores = []
        for step_count in range(_MAX_CALIBRATION_STEPS + 1):
            bias.assign(trained_bias + step_count * step)
            scores.append(evaluation.evaluate_segmenter(self.get_runner(precision, devices), subset).score)
            if scores[-1] < max(scores):
                break
        bias.assign(trained_bias + np.argmax(scores) * step)
        return True

    def build_train_dataset(
        self, sampler: SamplerConfig, batch_size: int, epoch: int, progress: float
    ) -> Dataset:
        return self.pipeline.build_batches(sampler, batch_size, self.settings.crops)

    def build_validation_dataset(self) -> Dataset:
        return load_full_size_batches(self.validation_split, self.model)

    def build_objective(self, precision: str, training: bool = True) -> Objective:
        has_metrics = self.compiled_model is not None
        return losses.build_objective(
            self.model, precision, training, self._class_weights, self.user_loss, has_metrics
        )

    def build_runner(self, precision: str, devices: Devices) -> SegmentationRunner:
        return inference.build_segmentation_runner(self.model, precision)

    def evaluate(self, precision: str, devices: Devices, is_final: bool) -> EvaluationResult:
        runner = self.get_runner(precision, devices)
        result = evaluation.evaluate_segmenter(runner, self.validation_split)
        if is_final:
            self._add_overlays(result.details["worst"], runner)
        return result

    def _add_overlays(self, rows: list[dict[str, Any]], runner: SegmentationRunner) -> None:
        """Adds base64 JPEGs of the "truth" and "prediction" masks, drawn over the image, to each row."""
        split = self.validation_split
        paths = [row["file"] for row in rows]
        thumbnails = render_thumbnails(split.images, paths, runner.value_range, _THUMBNAIL_SIZE)
        for index, predicted_mask in evaluation.iter_predicted_masks(runner, paths, {}):
            image = Image.open(io.BytesIO(base64.b64decode(thumbnails[paths[index]])))
            true_mask = split.read_mask(split.manifest.paths.index(paths[index]))
            for key, mask in (("truth", true_mask), ("prediction", predicted_mask)):
                jpeg = io.BytesIO()
                mask_rendering.overlay_mask(image, mask).save(jpeg, "JPEG", quality=85)
                rows[index][key] = base64.b64encode(jpeg.getvalue()).decode()
