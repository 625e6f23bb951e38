"""Untrained 13-band models of every task, and images in their units."""

from dataclasses import replace

import numpy as np
import tifffile
from helpers import build_small_model

import keras_resnet as kr

BAND_COUNT = 13
# Each band has its own offset and width, so that a range applied to the wrong band changes the outputs.
BAND_RANGES = tuple((1000.0 * band + 100, 1000.0 * band + 400 + 50 * band) for band in range(BAND_COUNT))
TASK_NAMES = ("classification", "multi_label", "regression", "detection", "segmentation")


def build_band_model(task_name, band_ranges=BAND_RANGES):
    """Returns a model with a channel for each of `band_ranges`. An image-level one crops 16 of 20 pixels."""
    band_count = len(band_ranges)
    preprocessing = kr.Preprocessing((120,) * band_count, (30,) * band_count, 20, 16, value_range=band_ranges)
    options = {"depths": (1, 1), "preprocessing": preprocessing}
    if task_name in ("detection", "segmentation"):
        input_shape = (None, None, band_count)
        backbone = build_small_model("resnet", include_top=False, input_shape=input_shape, **options)
        if task_name == "segmentation":
            return kr.UNet(backbone, 3, widths=(8, 8, 8, 8))
        return kr.FasterRCNN(backbone, 2, image_size=32, proposals=8, width=8, head_width=8)
    options |= {"input_shape": (16, 16, band_count), "class_names": ["a", "b", "c"]}
    if task_name == "classification":
        return build_small_model("resnet", **options)
    model = build_small_model("resnet", classifier_activation=None, **options)
    model.resnet_metadata = replace(model.resnet_metadata, task=task_name)
    return model


def export_band_model(task_name, cached_directory_factory):
    """Returns the version directory of `build_band_model(task_name)`, which is exported once per test run."""
    return (
        cached_directory_factory(
            f"bands-{task_name}", lambda path: kr.export(build_band_model(task_name), path)
        )
        / "1"
    )


def make_band_image(height=30, width=44, seed=0):
    """Returns uint16 noise in blocks of 2x2 pixels, which overshoots both ends of each of `BAND_RANGES`."""
    lows, highs = np.transpose(BAND_RANGES)
    blocks = np.random.default_rng(seed).uniform(lows - 20, highs + 20, (height // 2, width // 2, BAND_COUNT))
    return blocks.repeat(2, 0).repeat(2, 1).astype(np.uint16)


def write_band_tiff(path, values):
    """Writes `values`, `[height, width, bands]`, as a compressed TIFF with a plane for each band."""
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = np.moveaxis(values, 2, 0)
    tifffile.imwrite(path, planes, photometric="minisblack", planarconfig="separate", compression="zlib")
    return path
