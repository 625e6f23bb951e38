"""Evaluates a detector on annotated images."""

import collections
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.file_index import check_failure_rate
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, Split
from keras_resnet.data.pipeline import DECODE_FAILURE_MESSAGE, BatchLoader, catch_decode_errors
from keras_resnet.tasks.detection import average_precision
from keras_resnet.tasks.detection.average_precision import Detections
from keras_resnet.tasks.detection.runner import DetectionRunner
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_METRIC_NAMES = ("ap50", "ap", "voc07_ap", "voc_ap")


def _iter_detections(
    runner: DetectionRunner, images: Split, failures: dict[str, str]
) -> Iterator[tuple[int, Detections]]:
    """Yields each image's index and detections. Undecodable images are recorded in `failures`."""

    def read_example(content: Tensor, index: Tensor, seed: Tensor) -> dict[str, Tensor]:
        return {"data": images.read_encoded(content, runner.value_range), "label": index}

    loader = BatchLoader()
    examples = images.read_examples(SEQUENTIAL_ORDER)
    batches = loader.build_batches(
        examples, SEQUENTIAL_ORDER, read_example, 1
    )  # decoded images may differ in size
    rows = batches.unbatch().prefetch(2 * runner.device_count)

    detect = catch_decode_errors(runner.predict_detections, (tf.errors.InvalidArgumentError,))
    progress_bar = console.create_progress_bar("Detecting", len(images))
    with ThreadPoolExecutor(runner.device_count) as pool, progress_bar:
        for group in itertools.batched(rows, runner.device_count):
            for row, result in zip(group, pool.map(detect, [row["data"] for row in group]), strict=True):
                progress_bar.update()
                if result is None:
                    failures[os.fsdecode(row["name"].numpy())] = DECODE_FAILURE_MESSAGE
                else:
                    yield int(row["label"]), result
    failures |= loader.get_failures(finished=True)


def evaluate_detector(
    runner: DetectionRunner, split: DetectionDataset
) -> tuple[EvaluationResult, dict[int, Detections]]:
    """Returns the AP metrics, and the detections by sample index. `split` must have the classes of `runner`."""
    failures: dict[str, str] = {}
    detections_by_index = dict(_iter_detections(runner, split.images, failures))
    check_failure_rate(failures, len(detections_by_index))
    samples = [split.samples[index] for index in detections_by_index]
    detections = list(detections_by_index.values())
    precision = average_precision.compute_coco_precision(samples, detections, runner.class_names)
    counts = collections.Counter(annotation.name for sample in samples for annotation in sample.objects)
    per_class: list[dict[str, Any]] = []
    curves = {}
    for index in map(int, np.flatnonzero(precision[0, 0] >= 0)):
        name = runner.class_names[index]
        coco_aps = float(precision[0, :, index].mean()), float(precision[..., index].mean())
        voc_aps = average_precision.compute_voc_ap(samples, detections, name, index)
        class_metrics = dict(zip(_METRIC_NAMES, coco_aps + voc_aps, strict=True))
        per_class.append({"class": name, "objects": counts[name], **class_metrics})
        curves[name] = precision[0, :, index].round(3).tolist()
    if not per_class:
        raise InputError("The evaluation images have no annotated object.")
    metrics = {key: float(np.mean([row[key] for row in per_class])) for key in _METRIC_NAMES}
    metrics["examples"] = len(samples)
    details = {"classes": list(runner.class_names), "per_class": per_class, "precision_recall": curves}
    return EvaluationResult(metrics, metrics["ap"], details, split.left_out | failures), detections_by_index
