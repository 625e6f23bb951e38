"""Resolves a detection recipe's `auto` values from the training boxes. docs/detection.md gives the rules."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.analysis.features import compute_edge_features, standardize_features
from keras_resnet.analysis.flip_symmetry import has_swapped_classes
from keras_resnet.config.preprocessing import InputRange, parse_value_range
from keras_resnet.config.recipe import Detector, Recipe
from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER
from keras_resnet.data.pipeline import Batch, iter_examples
from keras_resnet.image.decode import round_to_uint8, wrap_image_tensor
from keras_resnet.models.detectors.base import DetectorModel
from keras_resnet.models.detectors.faster_rcnn_forward import SIZE_DIVISOR
from keras_resnet.models.initialization import ModelInit
from keras_resnet.tasks import auto_config, dense
from keras_resnet.tasks.base import AutoConfig
from keras_resnet.tasks.detection.runner import DEFAULT_IMAGE_SIZE, compute_detector_input_size
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils.errors import format_count
from keras_resnet.utils.types import Tensor

DETECTION_AUTO_KEYS = (
    "image_size",
    "epochs",
    "optimizer.backbone_rate",
    "augment.flip",
    "augment.window",
    "detector.longest_side",
    "detector.anchor_sizes",
    "detector.anchor_ratios",
)
_TARGET_SMALL_OBJECT_SIZE = 31  # in pixels, after resizing
_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE, _MAX_UPSCALE_FACTOR = 256, 1024, 1.25
_MIN_WINDOW_SIZE = 320
_LR_SCALE_PER_KERNEL_STD = 5.0
_REFERENCE_PIXELS = 320 * 420
_MIN_TRAINING_SAMPLES, _SAMPLES_PER_IMAGE, _LARGE_DATASET_SIZE = 600, 5.7, 1000
_EPOCH_RANGE = (3, 60)

_FLIP_OBJECTS_PER_CLASS, _FLIP_MAX_IMAGES = 40, 300
_FLIP_IMAGE_QUOTA = 4  # the maximum number of objects of one class from one image
_FLIP_MIN_OBJECTS_PER_CLASS = 16  # images beyond _FLIP_MAX_IMAGES are read only to reach this count
_FLIP_IMAGE_SIZE, _CROP_SIZE, _CROP_MARGIN, _CROP_BATCH_SIZE = 384, 64, 0.4, 64


def _sample_objects_per_class(split: DetectionDataset) -> dict[int, list[Any]]:
    """Returns a class-balanced sample of the annotations, spread over many images, by image index."""
    counts: collections.Counter[str] = collections.Counter()
    selected: dict[int, list[Any]] = collections.defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(split)).tolist():
        image_counts: collections.Counter[str] = collections.Counter()
        quota = _FLIP_OBJECTS_PER_CLASS if len(selected) < _FLIP_MAX_IMAGES else _FLIP_MIN_OBJECTS_PER_CLASS
        for annotation in split.samples[index].objects:
            name = annotation.name
            if counts[name] < quota and image_counts[name] < _FLIP_IMAGE_QUOTA and not annotation.crowd:
                counts[name] += 1
                image_counts[name] += 1
                selected[index].append(annotation)
    return dict(sorted(selected.items()))


def _crop_objects(split: DetectionDataset, value_range: InputRange) -> tuple[np.ndarray, ...]:
    """Returns sampled objects' uint8 crops with context, horizontal offsets from the image center, and classes.

    The tuple is empty if no object could be cropped.
    """
    selected = _sample_objects_per_class(split)
    image_indices = list(selected)
    images = split.select_subset(np.isin(np.arange(len(split)), image_indices)).images

    def load_image(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        source = wrap_image_tensor(images.read_encoded(content, value_range))
        return {"image": source.resize(tf.constant([_FLIP_IMAGE_SIZE] * 2)), "label": label}

    rows = []
    for example in iter_examples(images.read_examples(SEQUENTIAL_ORDER), load_image):
        index = image_indices[example["label"]]
        boxes = np.array([annotation.box for annotation in selected[index]])[:, [1, 0, 3, 2]]
        boxes /= np.tile(split.samples[index].size, 2)  # normalized yxyx
        margins = _CROP_MARGIN * (boxes[:, 2:] - boxes[:, :2])
        windows = np.float32(boxes + np.hstack([-margins, margins]))
        crops = tf.image.crop_and_resize(example["image"][None], windows, [0] * len(boxes), [_CROP_SIZE] * 2)
        labels = [annotation.name for annotation in selected[index]]
        rows.append((round_to_uint8(crops), boxes[:, 1::2].mean(1) - 0.5, labels))
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


def is_detection_flip_sensitive(backbone: Any, split: DetectionDataset, precision: str) -> bool:
    """Returns whether a horizontal flip turns one class into another, as with left and right doors."""
    class_names = {annotation.name for sample in split.samples for annotation in sample.objects}
    value_range = parse_value_range(None, backbone.inputs[0].shape[-1])
    if len(class_names) < 2 or not (objects := _crop_objects(split, value_range)):
        return False
    crops, offsets, labels = objects
    extract_feature_maps = auto_config.build_mid_level_extractor(backbone, precision)

    @tf.function(input_signature=[tf.TensorSpec([None, *crops.shape[1:]], tf.uint8)], autograph=False)
    def pool_halves(images: Tensor) -> Tensor:
        """Returns the mean features of each image's left half and right half, as one row."""
        pooled = tf.image.resize(extract_feature_maps(images), [1, 2], "area")
        return tf.reshape(pooled, [tf.shape(images)[0], -1])

    def compute_backbone_features(images: np.ndarray) -> np.ndarray:
        starts = range(0, len(images), _CROP_BATCH_SIZE)
        return np.concatenate([pool_halves(images[start : start + _CROP_BATCH_SIZE]) for start in starts])

    def detect_swap(extract: Callable[[np.ndarray], np.ndarray]) -> bool:
        features, mean, scale = standardize_features(extract(crops))
        flipped = np.column_stack([(extract(crops[:, :, ::-1]) - mean) / scale, -offsets])
        return has_swapped_classes(np.column_stack([features, offsets]), flipped, labels)

    # The edge features do not depend on the backbone, which may be untrained.
    return detect_swap(compute_backbone_features) or detect_swap(compute_edge_features)


def _collect_box_sizes(split: DetectionDataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each non-crowd object's (height, width), its image's (height, width), and its class name."""
    rows = [
        (annotation.box, sample.size, annotation.name)
        for sample in split.samples
        for annotation in sample.objects
        if not annotation.crowd
    ]
    boxes, image_sizes, labels = map(np.array, zip(*rows, strict=True))
    return (boxes[:, 2:] - boxes[:, :2])[:, ::-1], image_sizes, labels


def _round_to_size_divisor(size: float) -> int:
    return max(1, round(size / SIZE_DIVISOR)) * SIZE_DIVISOR


def _resolve_image_size(box_sizes: np.ndarray, image_sizes: np.ndarray, labels: Any) -> tuple[int, str]:
    """Returns the `image_size` that suits the small objects, and the reason. As in AP, classes have equal weight."""
    counts = collections.Counter(labels.tolist())
    weights = [1 / counts[label] for label in labels]
    fractions = np.sqrt(box_sizes.prod(1)) / image_sizes.min(1)
    fraction = float(np.quantile(fractions, 0.2, weights=weights, method="inverted_cdf"))
    max_size = min(_MAX_IMAGE_SIZE, _MAX_UPSCALE_FACTOR * np.median(image_sizes.min(1)))
    size = _round_to_size_divisor(max(_MIN_IMAGE_SIZE, min(_TARGET_SMALL_OBJECT_SIZE / fraction, max_size)))
    reason = f"The smaller objects span {fraction:.0%} of an image, so its shorter side is resized to {size}."
    return size, reason


def _resolve_anchors(box_sizes: np.ndarray, level_count: int) -> dict[str, Any]:
    """Returns anchors that fit `box_sizes`, in resized pixels, within bounds that suit each level's stride."""
    min_size, max_size = np.quantile(np.sqrt(box_sizes.prod(1)), [0.05, 0.99])
    sizes = np.geomspace(np.clip(min_size, 8, 32), np.clip(max_size, 128, 1024), level_count).round()
    low, median, high = np.quantile(box_sizes[:, 0] / box_sizes[:, 1], [0.1, 0.5, 0.9]).clip(1 / 8, 8)
    ratios = np.array([min(low, median / 1.4), median, max(high, median * 1.4)]).round(2)
    return {"detector.anchor_sizes": sizes.astype(int).tolist(), "detector.anchor_ratios": ratios.tolist()}


def _resolve_window_size(box_sizes: np.ndarray, input_size: np.ndarray) -> int | None:
    """Returns the size of the training crops, or None unless the objects are small relative to the images."""
    size = _round_to_size_divisor(max(_MIN_WINDOW_SIZE, 2.5 * np.quantile(box_sizes.max(1), 0.95)))
    return size if np.minimum(input_size, size).prod() < 0.65 * input_size.prod() else None


def _resolve_epochs(image_count: int, pixels_per_sample: float, is_pretrained: bool) -> int:
    """Returns the epoch count: lower for a large dataset, and higher for small samples, which cost less."""
    effective_image_count = min(image_count, math.sqrt(image_count * _LARGE_DATASET_SIZE))
    sample_count = max(_MIN_TRAINING_SAMPLES, _SAMPLES_PER_IMAGE * effective_image_count)
    sample_count *= np.clip(_REFERENCE_PIXELS / pixels_per_sample, 0.8, 1.1) * (1 if is_pretrained else 4)
    return int(np.clip(round(sample_count / image_count), *_EPOCH_RANGE))


def resolve_auto_values(
    recipe: Recipe, model_init: ModelInit, split: DetectionDataset, cluster: Cluster, precision: str
) -> AutoConfig:
    """Returns values for the keys in `recipe.auto`, from the training `split`."""
    values: dict[str, Any] = {}
    reasons = []
    box_sizes, source_sizes, labels = _collect_box_sizes(split)
    image_sizes = np.array([sample.size for sample in split.samples])
    backbone = dense.build_base_model(model_init)
    if is_built := isinstance(backbone, DetectorModel):
        shorter_side, longest_side = backbone.image_size, backbone.longest_side
        backbone = backbone.backbone
    else:
        shorter_side = recipe.image_size or DEFAULT_IMAGE_SIZE
        longest_side = (recipe.detector or Detector()).longest_side
        if "image_size" in recipe.auto:
            shorter_side, reason = _resolve_image_size(box_sizes, source_sizes, labels)
            reasons.append(reason)
        if "detector.longest_side" in recipe.auto:
            aspect_ratio = np.quantile(image_sizes.max(1) / image_sizes.min(1), 0.9)
            longest_side = round(shorter_side * float(np.clip(aspect_ratio, 4, 8)))
    box_sizes *= compute_detector_input_size(source_sizes, shorter_side, longest_side).numpy() / source_sizes
    if not is_built:
        architecture = model_init.architecture
        level_count = len(architecture.depths) + 1 if architecture else len(Detector().anchor_sizes)
        values |= {"image_size": shorter_side, "detector.longest_side": longest_side}
        values |= _resolve_anchors(box_sizes, level_count)

    input_size = np.median(compute_detector_input_size(image_sizes, shorter_side, longest_side), axis=0)
    window = recipe.augment.window
    if "augment.window" in recipe.auto:
        window = _resolve_window_size(box_sizes, input_size)
    pixels_per_sample = np.minimum(input_size, window or input_size).prod()
    epochs = _resolve_epochs(len(split), pixels_per_sample, model_init.is_pretrained)
    values |= {"augment.window": window, "epochs": epochs}
    if window:
        reasons.append(f"It trains on crops of {window} pixels.")
    if "epochs" in recipe.auto:
        reasons.append(f"{len(split):,} images get {format_count(epochs, 'epoch')}.")
    if model_init.is_pretrained:
        lr_scale = auto_config.compute_backbone_lr_scale(backbone, _LR_SCALE_PER_KERNEL_STD)
        values["optimizer.backbone_rate"] = lr_scale
    if "augment.flip" in recipe.auto:
        flip = auto_config.resolve_flip(not is_detection_flip_sensitive(backbone, split, precision), cluster)
        values |= flip.values
        reasons += flip.reasons
    return AutoConfig({key: value for key, value in values.items() if key in recipe.auto}, reasons)
