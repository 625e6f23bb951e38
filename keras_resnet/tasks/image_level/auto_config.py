"""Resolves the `auto` values of a fine-tuning recipe from the training data.

docs/fine-tuning.md lists the rules and the data sets that they were tuned on.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import keras
from keras.layers import BatchNormalization

from keras_resnet.config.recipe import Recipe
from keras_resnet.data.arrays import InMemorySplit
from keras_resnet.data.image_dataset import Split
from keras_resnet.graph.introspection import preprocessing_of, update_preprocessing
from keras_resnet.models.initialization import ModelInit, select_fine_tuning_weights
from keras_resnet.tasks.auto_config import compute_backbone_lr_scale, resolve_flip
from keras_resnet.tasks.base import AutoConfig
from keras_resnet.tasks.image_level import dataset_probe, flip_check, user_model
from keras_resnet.tasks.image_level.dataset_probe import FeatureExtractor, FeatureSample
from keras_resnet.tasks.image_level.evaluation import add_thumbnails
from keras_resnet.training.learner import estimate_input_scaling
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import internals
from keras_resnet.utils.errors import format_count

IMAGE_LEVEL_AUTO_KEYS = (
    "weights",
    "image_size",
    "epochs",
    "batch_size",
    "optimizer.backbone_rate",
    "model_options.frozen_stages",
    "frozen_norm",
    "augment.flip",
    "augment.small_until",
    "augment.small_scale",
    "head_scale",
    "label_smoothing",
    "balance",
    "calibrate",
)
# Without pretrained weights, only these keys need a forward pass over the images.
_PROBED_KEYS = frozenset(IMAGE_LEVEL_AUTO_KEYS) - {"augment.flip", "calibrate"}
_MAX_PROBE_IMAGES, _MAX_DUPLICATE_QUERIES, _MAX_DISPLAYED_PAIRS = 20_000, 128, 8
_SMALL_IMAGE_SIZE = 128
_SMALL_DATASET_IMAGES, _LARGE_DATASET_IMAGES = 400, 3000
_MAX_IN_DOMAIN_ERROR = 0.06  # the balanced error of a linear probe
_MIN_FINE_TUNING_STEPS, _MAX_EPOCHS = 70, 30
_SMALL_MODEL_BLOCK_COUNT = 8
_MIN_NORM_BATCH_SIZE = 8  # a smaller batch gives noisy batch norm statistics
_LR_SCALE_PER_KERNEL_STD = 9.5
_BACKBONE_LR_REDUCTION = 0.4


class ProbeEvaluator:
    """A task's analysis of the frozen features of a training sample. This base class measures nothing."""

    fine_tuning_values: ClassVar[dict[str, Any]] = {}  # the task's data-independent recipe values

    def __init__(self, sample: FeatureSample, train_split: Split) -> None:
        self.sample = sample
        self.train_split = train_split

    def compute_probe_error(self) -> float | None:
        """Returns a linear probe's held-out error from 0 to 1, or None if the task has no such measure."""
        return None

    def is_few_shot_separable(self) -> bool:
        """Returns whether a few examples of each class suffice to fit a head."""
        return False

    def inspect_labels(self) -> dict[str, Any]:
        """Returns the label statistics for the report."""
        return {}


@dataclass(frozen=True)
class _ProbeTrial:
    """The result of probing the training images with one checkpoint."""

    model_init: ModelInit
    model: keras.Model
    extractor: FeatureExtractor
    evaluator: ProbeEvaluator
    probe_error: float | None
    is_in_domain: bool  # whether the data is so close to ImageNet that fine-tuning gains little

    @property
    def is_low_resolution(self) -> bool:
        return self.extractor.preprocessing.crop <= _SMALL_IMAGE_SIZE

    @property
    def epoch_fraction(self) -> float:
        """The factor on the default number of epochs."""
        if not self.is_in_domain:
            return 1
        return 0.25 if (self.probe_error or 0) < _MAX_IN_DOMAIN_ERROR / 2 else 0.5


@dataclass(frozen=True)
class AutoResolver:
    """Resolves the keys in `recipe.auto`. It runs collective operations, so every worker must call it."""

    recipe: Recipe
    train_split: Split
    cluster: Cluster
    precision: str
    evaluator_class: type[ProbeEvaluator]

    def resolve_values(self, model_init: ModelInit, eval_split: Split) -> AutoConfig:
        """Returns the values with their reasons. `eval_split` is only searched for near duplicates."""
        auto_keys, task_values = self.recipe.auto, self.evaluator_class.fine_tuning_values
        if not model_init.is_pretrained and _PROBED_KEYS.isdisjoint(auto_keys):
            flip = self._resolve_flip(model_init, None)
            task_values = {key: value for key, value in task_values.items() if key in auto_keys}
            return replace(flip, values=flip.values | task_values)
        image_size, size_reason = self._resolve_image_size(model_init)
        trial, weights_reason = self._select_checkpoint(model_init, image_size)
        sample = trial.evaluator.sample
        values = {"weights": trial.model_init.weights, "image_size": sample.preprocessing.crop, **task_values}
        values |= self._resolve_schedule(trial) | self._resolve_train_crop_size(trial)
        details: dict[str, Any] = {"examined": len(sample.names)}
        is_pretrained = trial.model_init.is_pretrained
        flip = self._resolve_flip(model_init, trial.extractor if is_pretrained else None)
        if is_pretrained:
            values |= self._resolve_backbone_settings(trial, values["batch_size"])
            details |= trial.evaluator.inspect_labels() | self._report_near_duplicates(trial, eval_split)
        values |= flip.values
        reasons = [size_reason, weights_reason, self._describe_fine_tuning(trial, values), *flip.reasons]
        values = {key: values[key] for key in auto_keys if key in values}
        return AutoConfig(values, list(filter(None, reasons)), details, sample)

    def _resolve_image_size(self, model_init: ModelInit) -> tuple[int | None, str]:
        """Returns the image size and the reason. The size is None if the model or in-memory arrays determine it."""
        architecture, model, split = model_init.architecture, model_init.user_model, self.train_split
        if architecture:
            is_fixed = architecture.stem == "cifar"
        else:
            is_fixed = isinstance(split, InMemorySplit) or user_model.has_fixed_image_size(model)
        if is_fixed or "image_size" not in self.recipe.auto:
            return self.recipe.image_size, ""
        median_size = dataset_probe.estimate_median_image_size(split)
        if median_size <= 48:
            size = 64
        elif median_size <= _SMALL_IMAGE_SIZE:
            # A user who selects a large model prefers accuracy to speed.
            size = 112 if architecture and sum(architecture.depths) > _SMALL_MODEL_BLOCK_COUNT else 96
        else:
            size = min(224 if len(split) <= _SMALL_DATASET_IMAGES else 192, math.ceil(median_size / 32) * 32)
        return size, f"The median image size is {median_size:,} pixels, so the model's input size is {size}."

    def _select_checkpoint(self, default_init: ModelInit, image_size: int | None) -> tuple[_ProbeTrial, str]:
        """Returns the trial of the checkpoint to fine-tune, and the reason for it."""
        scaling = estimate_input_scaling(self.train_split, default_init)
        if "weights" not in self.recipe.auto:
            return self._run_trial(default_init, image_size, scaling), ""
        preferred_init, reason = select_fine_tuning_weights(default_init)
        trial = self._run_trial(preferred_init, image_size, scaling)
        # If the head gives most of the accuracy, the checkpoint with the higher ImageNet accuracy may be better.
        is_small = len(self.train_split) < _LARGE_DATASET_IMAGES
        if preferred_init is not default_init and is_small and trial.is_in_domain and trial.probe_error:
            default_trial = self._run_trial(default_init, image_size, scaling)
            if default_trial.is_in_domain and (default_trial.probe_error or 0) < trial.probe_error:
                return default_trial, "It starts from the default ImageNet weights, which have a lower error."
        return trial, reason

    def _run_trial(self, init: ModelInit, size: int | None, scaling: dict[str, Any]) -> _ProbeTrial:
        if init.architecture:
            model = init.build_backbone()
            update_preprocessing(model, **scaling)
            preprocessing = preprocessing_of(model)
            preprocessing = preprocessing.with_image_size(size or preprocessing.crop)
        else:
            preprocessing = user_model.infer_user_preprocessing(init.user_model, size, self.train_split)
            model = keras.Model(*user_model.get_input_and_output(init.user_model, preprocessing))
        preprocessing = replace(preprocessing, stretch=self.recipe.whole_image, **scaling)
        extractor = FeatureExtractor(model, preprocessing, self.precision)
        sample = extractor.sample_features(self.train_split, _MAX_PROBE_IMAGES)
        sample = replace(sample, input_scaling=scaling)
        evaluator = self.evaluator_class(sample, self.train_split)
        error = evaluator.compute_probe_error() if init.is_pretrained else None
        is_in_domain = False
        # The broadcasts are collective operations, so each condition must be the same on all workers.
        if error is not None:
            error = self.cluster.broadcast_from_chief(error)
            # Several images of each object also give a low error, and such data gains much from fine-tuning.
            if error < _MAX_IN_DOMAIN_ERROR and init.band_count == 3:
                is_in_domain = bool(self.cluster.broadcast_from_chief(evaluator.is_few_shot_separable()))
        return _ProbeTrial(init, model, extractor, evaluator, error, is_in_domain)

    def _resolve_schedule(self, trial: _ProbeTrial) -> dict[str, Any]:
        """Returns "batch_size" and "epochs"."""
        batch_size, image_count = self.recipe.global_batch_size, len(self.train_split)
        if "batch_size" in self.recipe.auto:  # a short run gains more from many steps than from large batches
            threshold = 2 * _SMALL_DATASET_IMAGES if trial.is_low_resolution else _LARGE_DATASET_IMAGES
            min_batch_size = _MIN_NORM_BATCH_SIZE * self.cluster.replica_count
            batch_size = max(32 if image_count >= threshold else 16, min_batch_size)
        epochs = round((7 if trial.is_low_resolution else 5) * trial.epoch_fraction)
        if not trial.is_in_domain:
            epochs = max(epochs, math.ceil(_MIN_FINE_TUNING_STEPS / max(1, image_count // batch_size)))
        epochs = min(_MAX_EPOCHS, epochs) if trial.model_init.is_pretrained else _MAX_EPOCHS
        return {"batch_size": batch_size, "epochs": epochs}

    def _resolve_backbone_settings(self, trial: _ProbeTrial, batch_size: int) -> dict[str, Any]:
        """Returns which layers of a pretrained backbone are frozen, and its learning rate scale."""
        recipe, image_count = self.recipe, len(self.train_split)
        frozen_norm = recipe.frozen_norm
        if "frozen_norm" in recipe.auto:
            replica_batch_size = min(batch_size, image_count) / self.cluster.replica_count
            is_unstable = replica_batch_size < _MIN_NORM_BATCH_SIZE or _has_high_norm_momentum(trial.model)
            frozen_norm = (is_unstable or trial.epoch_fraction < 0.5) and "norm" not in recipe.model_options
        scale_per_std = _LR_SCALE_PER_KERNEL_STD * (1.9 if trial.is_low_resolution else 1)
        reduction = _BACKBONE_LR_REDUCTION ** sum([frozen_norm, trial.is_in_domain])
        lr_scale = compute_backbone_lr_scale(trial.model, scale_per_std, max_scale=2.0, multiplier=reduction)
        values = {"frozen_norm": frozen_norm, "optimizer.backbone_rate": lr_scale}
        architecture = trial.model_init.architecture
        if architecture and "model_options.frozen_stages" in recipe.auto:
            # Small images differ from ImageNet's even in the early layers, and are cheaper to train on.
            extra_stages = sum([trial.is_low_resolution, image_count >= _LARGE_DATASET_IMAGES])
            trained_stages = (1 if trial.is_in_domain else 2) + extra_stages
            values["model_options.frozen_stages"] = max(0, len(architecture.depths) - trained_stages)
        return values

    def _resolve_train_crop_size(self, trial: _ProbeTrial) -> dict[str, Any]:
        """Returns the values that train on smaller crops than the evaluation size, where that helps.

        Random resized crops magnify objects, so smaller crops match their size at test time, and train faster
        (FixRes: Touvron et al., arXiv:1906.06423).
        """
        is_auto = {"augment.small_until", "augment.small_scale"} <= set(self.recipe.auto)
        # A user's model may accept only one size, and an in-domain run is too short to adapt to another.
        is_resizable = trial.model_init.architecture and not trial.is_in_domain
        if not (is_auto and is_resizable and self.recipe.augment.crop == "area") or trial.is_low_resolution:
            return {}
        size = trial.extractor.preprocessing.crop
        return {"augment.small_until": 1.0, "augment.small_scale": round(0.85 * size / 16) * 16 / size}

    def _resolve_flip(self, model_init: ModelInit, extractor: FeatureExtractor | None) -> AutoConfig:
        """Resolves `augment.flip`, unless the user has set an augmentation that requires flips."""
        augment = self.recipe.augment
        requires_flips = augment.alternate_flips and "augment.alternate_flips" in model_init.overrides
        if "augment.flip" not in self.recipe.auto or augment.turn or requires_flips:
            return AutoConfig({}, [])
        return resolve_flip(flip_check.is_flip_invariant(self.train_split, extractor), self.cluster)

    def _describe_fine_tuning(self, trial: _ProbeTrial, values: dict[str, Any]) -> str:
        if not trial.model_init.is_pretrained:
            return "There are no pretrained weights, so every layer is trained."
        summary = "the model trains"
        architecture = trial.model_init.architecture
        if architecture and "model_options.frozen_stages" in values:
            stage_count = len(architecture.depths) - values["model_options.frozen_stages"]
            summary = "the last stage trains" if stage_count == 1 else f"the last {stage_count} stages train"
        if trial.is_in_domain:
            summary += " at a reduced learning rate"
        epochs = values["epochs"] if "epochs" in self.recipe.auto else self.recipe.epochs
        if epochs:
            summary += f" for {format_count(epochs, 'epoch')}"
        summary += f", with batch norm {'frozen' if values['frozen_norm'] else 'trainable'}."
        if trial.probe_error is None:
            return summary.capitalize()
        return f"A linear probe has a balanced error of {trial.probe_error:.0%}, so {summary}"

    def _report_near_duplicates(self, trial: _ProbeTrial, eval_split: Split) -> dict[str, Any]:
        """Returns the report's data leakage details: evaluation images that nearly duplicate a training image."""
        queries = trial.extractor.sample_features(eval_split, _MAX_DUPLICATE_QUERIES)
        pairs = dataset_probe.find_near_duplicates(queries, trial.evaluator.sample)
        rows = [[{"file": os.fsdecode(name)} for name in pair] for pair in pairs[:_MAX_DISPLAYED_PAIRS]]
        for column, split in enumerate((eval_split, self.train_split)):
            add_thumbnails([row[column] for row in rows], split, queries.preprocessing)
        return {"compared": len(queries.names), "look_alike_count": len(pairs), "look_alikes": rows}


def _has_high_norm_momentum(model: keras.Model) -> bool:
    """Returns whether a batch norm's moving statistics would lag behind a short run, as with Keras's default."""
    layers = internals.flatten_layers(model)
    return any(isinstance(layer, BatchNormalization) and layer.momentum > 0.95 for layer in layers)
