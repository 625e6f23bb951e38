"""Resolves a segmentation recipe's `auto` values: the image scale, the crops, the epochs and horizontal flips."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.analysis.flip_symmetry import has_swapped_classes
from keras_resnet.config.preprocessing import parse_value_range
from keras_resnet.config.recipe import Recipe, Segmenter
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.pipeline import Batch, sample_examples
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.image.decode import round_to_uint8
from keras_resnet.models.initialization import ModelInit, select_fine_tuning_weights
from keras_resnet.tasks import auto_config, dense
from keras_resnet.tasks.base import AutoConfig
from keras_resnet.tasks.segmentation.input_pipeline import decode_image_and_mask, resize_mask
from keras_resnet.tasks.segmentation.runner import MAX_STRIDE, ResizeConfig
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils.errors import format_count
from keras_resnet.utils.types import Tensor

SEGMENTATION_AUTO_KEYS = (
    "weights",
    "image_size",
    "epochs",
    "optimizer.backbone_rate",
    "augment.flip",
    "segmenter.scale",
    "segmenter.shorter_side",
    "segmenter.crops",
    "model_options.frozen_stages",
)
_IMAGE_SIZE_RANGE = (160, 512)  # images are scaled into this range, unless that degrades thin classes
_MIN_ROUND_TRIP_IOU = 0.8  # of each class with itself, after its mask is downscaled and upscaled again
_MAX_CROP_SIZE, _TARGET_EPOCHS = 192, 5
_LR_SCALE_PER_KERNEL_STD = 3.7
_ROUND_TRIP_MASK_COUNT, _FLIP_MASK_COUNT, _FLIP_MIN_MASKS_PER_CLASS = 12, 48, 16


def _can_downscale_masks(masks: list[np.ndarray], scale: float) -> bool:
    def count_pixels(labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels.ravel(), minlength=IGNORE_INDEX + 1)

    intersection, total = np.zeros((2, IGNORE_INDEX + 1))
    for mask in masks:
        size = np.array(mask.shape)
        restored = resize_mask(resize_mask(mask, np.maximum(1, size * scale)), size)
        intersection += count_pixels(mask[mask == restored])
        total += count_pixels(mask) + count_pixels(restored)
    return bool(np.all((intersection >= _MIN_ROUND_TRIP_IOU * (total - intersection))[:IGNORE_INDEX]))


def _resolve_resize_config(split: SegmentationDataset) -> tuple[ResizeConfig, str]:
    """Returns how to resize the images, and the reason."""
    sizes = split.manifest.image_sizes
    mean_sides = np.sqrt(sizes.prod(1, float))
    low, median, high = np.quantile(mean_sides, [0.1, 0.5, 0.9])
    scale = initial_scale = float(np.clip(median, *_IMAGE_SIZE_RANGE) / median)
    if scale < 1:
        mask_count = math.ceil(_ROUND_TRIP_MASK_COUNT * min(1, (2000 / median) ** 2))
        indices = np.argsort(np.abs(mean_sides - median), kind="stable")[:mask_count]
        masks = [split.read_mask(index) for index in indices]
        while scale < 1 and not _can_downscale_masks(masks, scale):
            scale = min(1.0, 1.25 * scale)
    suffix = ", since a lower resolution would degrade thin classes." if scale > initial_scale else "."
    if high > 2 * low:
        shorter_side = round(float(np.median(sizes.min(1))) * scale)
        reason = f"The images differ in size, so each one's shorter side is resized to {shorter_side}{suffix}"
        return ResizeConfig(shorter_side=shorter_side), reason
    scale = round(scale, 2) or scale
    return ResizeConfig(scale), f"The images are scaled to {scale:.0%} of their size{suffix}"


def _sample_masks_per_class(split: SegmentationDataset) -> SegmentationDataset:
    """Returns a random subset of the images, with enough of each class to compare, however rare it is."""
    shuffled = np.random.default_rng(0).permutation(len(split))
    is_selected = np.isin(np.arange(len(split)), shuffled[:_FLIP_MASK_COUNT])
    for has_class in (split.pixel_counts[shuffled] > 0).T:
        is_selected[shuffled[has_class][:_FLIP_MIN_MASKS_PER_CLASS]] = True
    return split.select_subset(is_selected)


def _is_flip_sensitive(
    backbone: Any, split: SegmentationDataset, resize_config: ResizeConfig, precision: str
) -> bool:
    """Returns whether a horizontal flip turns one class into another."""
    split = _sample_masks_per_class(split)
    value_range = parse_value_range(None, backbone.inputs[0].shape[-1])
    extract_feature_maps = auto_config.build_mid_level_extractor(backbone, precision)

    @tf.function(autograph=False, reduce_retracing=True)
    def compute_class_features(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each class's mask-pooled features and horizontal centroid, and whether the class is present."""
        feature_maps = extract_feature_maps(image)
        one_hot = tf.one_hot(mask, len(split.class_names))
        x_moments = tf.reduce_sum(one_hot, 1) * tf.linspace(-0.5, 0.5, _MAX_CROP_SIZE)[:, None]
        weights = tf.image.resize(one_hot, tf.shape(feature_maps)[1:3], "area")
        pooled = tf.math.l2_normalize(tf.einsum("nhwc,nhwf->ncf", weights, feature_maps), 2)
        pixel_counts = tf.reduce_sum(one_hot, [1, 2])
        centroids = tf.math.divide_no_nan(tf.reduce_sum(x_moments, 1), pixel_counts)
        return tf.concat([pooled, centroids[..., None]], 2)[0], pixel_counts[0] > 0

    def load_example(content: Tensor, index: Tensor, seed: Tensor) -> Batch:
        image, mask = decode_image_and_mask(split, content, index, resize_config, value_range)
        size = [_MAX_CROP_SIZE] * 2
        image = round_to_uint8(tf.image.resize(image, size, antialias=True))
        return {"image": image, "mask": tf.image.resize(mask[..., None], size, "nearest")[..., 0]}

    rows = []
    for example in sample_examples(split.images, load_example, len(split)):
        image, mask = example["image"][None], example["mask"][None]
        features, is_present = (output.numpy() for output in compute_class_features(image, mask))
        flipped = compute_class_features(image[:, :, ::-1], mask[:, :, ::-1])[0].numpy()
        rows.append((features[is_present], flipped[is_present], np.flatnonzero(is_present)))
    return bool(rows) and has_swapped_classes(*map(np.concatenate, zip(*rows, strict=True)))


def _resolve_schedule(
    recipe: Recipe, split: SegmentationDataset, resize_config: ResizeConfig, is_pretrained: bool
) -> tuple[int, int, int]:
    """Returns the crop size, the number of crops per image in an epoch, and the epoch count."""
    median_size = np.median(split.manifest.image_sizes, axis=0)
    scale = resize_config.compute_scale(median_size)
    aligned_size = round(median_size.min() * scale / MAX_STRIDE) * MAX_STRIDE
    crop_size = recipe.image_size or int(np.clip(aligned_size, 2 * MAX_STRIDE, _MAX_CROP_SIZE))
    # The total number of crops grows sublinearly with the number that would cover the dataset.
    crops_to_cover = len(split) * max(1, median_size.prod() * (scale / crop_size) ** 2)
    total_crops = (1 if is_pretrained else 4) * max(1000, 90 * math.sqrt(crops_to_cover), 3 * len(split))
    crop_count = (recipe.segmenter or Segmenter()).crops
    if "segmenter.crops" in recipe.auto:
        crop_count = max(1, round(total_crops / _TARGET_EPOCHS / len(split)))
    return crop_size, crop_count, recipe.epochs or max(1, round(total_crops / crop_count / len(split)))


def resolve_auto_values(
    recipe: Recipe, model_init: ModelInit, split: SegmentationDataset, cluster: Cluster, precision: str
) -> AutoConfig:
    """Returns values for the keys in `recipe.auto`, from the training `split`."""
    values: dict[str, Any] = {}
    reasons = []
    if "weights" in recipe.auto:
        model_init, reason = select_fine_tuning_weights(model_init)
        values["weights"] = model_init.weights
        reasons.append(reason)
    resize_config = ResizeConfig.from_recipe(recipe)
    if {"segmenter.scale", "segmenter.shorter_side"} <= set(recipe.auto):
        resize_config, reason = _resolve_resize_config(split)
        values |= resize_config.to_recipe_values()
        reasons.append(reason)
    size, crop_count, epochs = _resolve_schedule(recipe, split, resize_config, model_init.is_pretrained)
    values |= {"image_size": size, "segmenter.crops": crop_count, "epochs": epochs}
    crops = format_count(crop_count, "crop")
    reasons.append(f"An epoch takes {crops} of {size} pixels from each of the {len(split):,} images.")
    backbone = dense.build_base_model(model_init)
    if model_init.is_pretrained:
        if model_init.architecture:
            values["model_options.frozen_stages"] = 1
        lr_scale = auto_config.compute_backbone_lr_scale(backbone, _LR_SCALE_PER_KERNEL_STD)
        values["optimizer.backbone_rate"] = lr_scale
    if "augment.flip" in recipe.auto:
        is_sensitive = _is_flip_sensitive(backbone, split, resize_config, precision)
        flip = auto_config.resolve_flip(not is_sensitive, cluster)
        values |= flip.values
        reasons += flip.reasons
    return AutoConfig({key: value for key, value in values.items() if key in recipe.auto}, reasons)
