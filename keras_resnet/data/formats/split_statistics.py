"""The class and image statistics of a split, for `inspect`."""

import collections
from typing import Any

import numpy as np

from keras_resnet.data.manifest import Manifest


def compute_class_stats(task: str, manifest: Manifest) -> dict[str, Any]:
    """Returns each class's count of images, boxes or pixels, or each regression target's min, mean and max."""
    labels = manifest.labels
    if not len(manifest):
        return {}
    if task == "detection":
        counts = collections.Counter(annotation.name for sample in labels for annotation in sample.objects)
        stats: list[Any] = [counts[name] for name in manifest.class_names]
    elif task == "segmentation":
        stats = np.sum([mask.count_pixels_by_class() for mask in labels], axis=0).tolist()
    elif task == "regression":
        stats = [{"min": float(y.min()), "mean": float(y.mean()), "max": float(y.max())} for y in labels.T]
    elif task == "multi_label":
        stats = labels.sum(axis=0).tolist()
    else:
        stats = np.bincount(labels, minlength=len(manifest.class_names)).tolist()
    return dict(zip(manifest.class_names, stats, strict=True))


def compute_image_stats(manifests: list[Manifest]) -> dict[str, Any]:
    """Returns the smallest, median and largest image size by area, and the image count of each bit depth."""
    if not manifests:
        return {}
    sizes = np.concatenate([manifest.image_sizes for manifest in manifests])
    by_area = sizes[np.argsort(sizes.prod(axis=1), kind="stable")].tolist()
    quantiles = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    bit_depths = collections.Counter(depth for manifest in manifests for depth in manifest.bit_depths)
    return {
        "sizes": {name: {"width": width, "height": height} for name, (height, width) in quantiles.items()},
        "depths": dict(bit_depths.most_common()),
    }
