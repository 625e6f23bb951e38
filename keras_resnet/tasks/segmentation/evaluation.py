"""Evaluates a segmenter: IoU, Dice and pixel accuracy over all non-ignored pixels, at the original resolution."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_resnet.analysis.bootstrap import compute_bootstrap_interval
from keras_resnet.config.preprocessing import get_band_count
from keras_resnet.data.file_index import check_failure_rate
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.pipeline import DECODE_FAILURE_MESSAGE, catch_decode_errors
from keras_resnet.data.prediction_inputs import InputImage
from keras_resnet.data.segmentation_dataset import SegmentationDataset
from keras_resnet.tasks.segmentation.runner import SegmentationRunner
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError

_MAX_WORST_MASKS = 8
_CONFUSION_CHUNK_PIXELS = 2**22


def iter_predicted_masks(
    runner: SegmentationRunner, paths: Sequence[str], failures: dict[str, str]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each image's index in `paths` and its predicted mask. Undecodable images are recorded in `failures`."""

    @catch_decode_errors
    def predict_mask(image: InputImage) -> np.ndarray:
        return runner.predict_mask(image.load_tensor(runner.value_range)).numpy()

    for index, path in enumerate(console.create_progress_bar("Segmenting", len(paths), iterable=paths)):
        if (mask := predict_mask(InputImage(index, path))) is None:
            failures[path] = DECODE_FAILURE_MESSAGE
        else:
            yield index, mask


def _compute_confusion(true_mask: np.ndarray, predicted_mask: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the confusion matrix of the non-ignored pixels, with a row for each true class."""
    labels, predictions = true_mask.ravel(), predicted_mask.ravel()
    counts = np.zeros((IGNORE_INDEX + 1) * class_count, np.int64)
    for start in range(0, labels.size, _CONFUSION_CHUNK_PIXELS):
        chunk = slice(start, start + _CONFUSION_CHUNK_PIXELS)
        cells = labels[chunk] * np.intp(class_count) + predictions[chunk]
        counts += np.bincount(cells, minlength=len(counts))
    return counts.reshape(-1, class_count)[:class_count]


def _compute_overlap(confusion: np.ndarray) -> np.ndarray:
    """Returns the (2, classes) pixel counts of each class's intersection and union."""
    intersection = np.diag(confusion)
    return np.stack([intersection, confusion.sum(0) + confusion.sum(1) - intersection])


def _compute_class_metrics(confusion: np.ndarray, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the IoU and Dice of each class that is present or predicted."""
    intersection, union = _compute_overlap(confusion)
    return [
        {
            "class": class_names[index],
            "pixels": int(confusion[index].sum()),
            "iou": float(intersection[index] / union[index]),
            "dice": float(2 * intersection[index] / (intersection[index] + union[index])),
        }
        for index in np.flatnonzero(union).tolist()
    ]


def _compute_mean_iou(overlap: np.ndarray) -> float:
    intersection, union = overlap
    return float(np.mean(intersection[union > 0] / union[union > 0])) if union.any() else 1.0


def evaluate_segmenter(runner: SegmentationRunner, split: SegmentationDataset) -> EvaluationResult:
    """Returns the metrics and the report's details. `split` must have the classes of `runner`."""
    split.images.check_band_count(get_band_count(runner.value_range))
    class_names, paths = runner.class_names, split.manifest.paths
    failures: dict[str, str] = {}
    confusion = np.zeros((len(class_names), len(class_names)), np.int64)
    overlaps = {}
    for index, predicted_mask in iter_predicted_masks(runner, paths, failures):
        image_confusion = _compute_confusion(split.read_mask(index), predicted_mask, len(class_names))
        confusion += image_confusion
        overlaps[index] = _compute_overlap(image_confusion)
    check_failure_rate(failures, len(overlaps))
    if not confusion.any():
        raise InputError(f"Every pixel of the evaluation masks is {IGNORE_INDEX}, the ignore index.")
    per_class = _compute_class_metrics(confusion, class_names)
    metrics = {
        "miou": float(np.mean([row["iou"] for row in per_class])),
        "dice": float(np.mean([row["dice"] for row in per_class])),
        "pixel_accuracy": float(np.trace(confusion) / confusion.sum()),
        "examples": len(overlaps),
    }
    per_image = [{"file": paths[index], "miou": _compute_mean_iou(overlaps[index])} for index in overlaps]
    stacked_overlaps = np.array(list(overlaps.values()), float)
    details = {
        "classes": list(class_names),
        "per_class": per_class,
        "confusion": confusion.tolist(),
        "interval": compute_bootstrap_interval(
            lambda weights: _compute_mean_iou(np.tensordot(weights, stacked_overlaps, 1)), len(overlaps)
        ),
        "worst": sorted(per_image, key=operator.itemgetter("miou"))[:_MAX_WORST_MASKS],
    }
    return EvaluationResult(metrics, metrics["miou"], details, split.left_out | failures)
