"""Loads a split of a detected dataset, and validates its images and its labels."""

from dataclasses import replace

import numpy as np

from keras_resnet.data.formats import box_labels, mask_labels, polygons
from keras_resnet.data.formats.candidates import DatasetCandidate
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT
from keras_resnet.utils.errors import InputError, format_truncated


def load_split(candidate: DatasetCandidate, dataset_name: str, split_name: str) -> Manifest:
    """Returns the split's valid images, with the labels validated for the candidate's task."""
    manifest = candidate.splits[split_name]().validate_images(f"{dataset_name}:{split_name}")
    if not len(manifest):
        errors = format_truncated((f"{file} ({error})" for file, error in manifest.left_out.items()), 3)
        message = f"{dataset_name} has no usable labeled image in its split {split_name!r}. {errors}"
        raise InputError(message.strip())
    match candidate.task:
        case "detection":
            return box_labels.clip_manifest_boxes(manifest)
        case "segmentation" if isinstance(manifest.labels[0], box_labels.AnnotatedImage):
            return polygons.rasterize_manifest_polygons(manifest)
        case "segmentation":
            return mask_labels.align_manifest_masks(manifest)
        case "classification":
            return _drop_empty_classes(manifest, is_training=split_name in ("train", ALL_SPLIT))
    return manifest


def _drop_empty_classes(manifest: Manifest, is_training: bool) -> Manifest:
    """Returns `manifest` without the classes that have no image, and with notes on what it lacks."""
    class_indices, labels = np.unique(manifest.labels, return_inverse=True)
    class_names = [manifest.class_names[index] for index in class_indices.tolist()]
    notes = list(manifest.notes)
    if empty_classes := sorted(set(manifest.class_names) - set(class_names)):
        notes.append(f"Dropped classes with no usable image: {format_truncated(empty_classes)}.")
    if is_training and len(class_names) == 1:
        notes.append("There is only one class, and training needs two.")
    return replace(manifest, labels=labels.astype(np.int32), class_names=class_names, notes=notes)
