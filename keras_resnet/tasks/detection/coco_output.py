"""Detections in COCO's formats: a results list, and an annotation file for a labeling tool or for `train`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.image import pillow_io
from keras_resnet.tasks.detection.average_precision import Detections, to_xywh
from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError


def _to_coco_bbox(box: Sequence[float]) -> list[float]:
    return [round(value, 2) for value in to_xywh(box)]


def to_coco_results(split: DetectionDataset, detections: dict[int, Detections]) -> list[dict[str, Any]]:
    """Returns `detections`, which are keyed by sample index, in COCO's results format.

    Images and categories have the dataset's IDs if it has any, and are otherwise numbered from 1.
    """
    category_ids = split.category_ids or {name: index for index, name in enumerate(split.class_names, 1)}
    return [
        {
            "image_id": index + 1 if split.samples[index].id is None else split.samples[index].id,
            "category_id": category_ids[split.class_names[class_index]],
            "bbox": _to_coco_bbox(box),
            "score": score,
        }
        for index, image_detections in detections.items()
        for box, score, class_index in image_detections.iter_rows()
        if split.class_names[class_index] in category_ids
    ]


def check_coco_output_path(path: Path) -> None:
    """Raises `InputError` unless `path` is a new .json file. An earlier output may have been corrected by hand."""
    if path.suffix.lower() != ".json":
        raise InputError(f"--coco must name a .json file, not {path}.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and may hold corrections. Move it away, or choose another --coco.")


def write_coco_annotations(path: Path, rows: Sequence[dict[str, Any]], class_names: Sequence[str]) -> None:
    """Writes the prediction `rows`, each of which has a "file", as a COCO annotation file.

    File names are relative to the directory of `path` if it contains all images, or else to their common parent.
    """
    image_paths = [Path(os.path.abspath(row["file"])) for row in rows]
    root = Path(os.path.abspath(path)).parent
    if not all(image_path.is_relative_to(root) for image_path in image_paths):
        root = Path(os.path.commonpath([image_path.parent for image_path in image_paths]))
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (row, image_path) in enumerate(zip(rows, image_paths, strict=True), 1):
        header = pillow_io.inspect_image_file(str(image_path))
        name = image_path.relative_to(root).as_posix()
        images.append({"id": image_id, "file_name": name, "width": header.width, "height": header.height})
        for box, index, score in zip(row["boxes"], row["indices"], row["scores"], strict=True):
            bbox = _to_coco_bbox(box)
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image_id, "category_id": index + 1, "bbox": bbox}
                | {"area": round(bbox[2] * bbox[3], 2), "iscrowd": 0, "segmentation": [], "score": score}
            )
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(class_names, 1)]
    dataset = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    check_coco_output_path(path)
    files.write_json(path, dataset)
