"""Sampling and augmentation of the training crops for segmentation."""

import shutil

import numpy as np
import pytest
from helpers import SMALL_SEGMENTER_RECIPE
from PIL import Image
from sklearn import metrics
from task_helpers import open_train_split

from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.tasks.segmentation.input_pipeline import SegmentationPipeline
from keras_resnet.tasks.segmentation.runner import ResizeConfig

POND_LABEL = 1  # the blue class of `segmentation_directory`


def test_augmented_masks_stay_aligned_with_their_images(segmentation_directory):
    recipe = SMALL_SEGMENTER_RECIPE.changed({"image_size": 96, "augment.turn": True, "augment.zoom": 0.3})
    pipeline = SegmentationPipeline(open_train_split(segmentation_directory), recipe, ResizeConfig(1.5), None)

    batch = next(pipeline.build_batches(SamplerConfig(0), 16, 2).as_numpy_iterator())

    assert set(np.unique(batch["mask"])) == {0, 1, 2, 255}
    is_blue = batch["image"][..., 2].astype(int) - batch["image"][..., 0] > 90
    assert metrics.jaccard_score(is_blue.ravel(), (batch["mask"] == POND_LABEL).ravel()) > 0.85


@pytest.mark.slow
def test_image_with_a_rare_class_is_oversampled(segmentation_directory, tmp_path):
    data_directory = shutil.copytree(segmentation_directory, tmp_path / "data")
    for path in sorted(data_directory.glob("train/masks/*"))[1:]:  # 1 of the 12 images keeps its pond
        Image.open(path).point(lambda label: 0 if label == POND_LABEL else label).save(path)
    pipeline = SegmentationPipeline(
        open_train_split(data_directory), SMALL_SEGMENTER_RECIPE, ResizeConfig(), None
    )

    masks = next(pipeline.build_batches(SamplerConfig(0), 120, 10).as_numpy_iterator())["mask"]

    assert (masks == POND_LABEL).any((1, 2)).mean() > 3 / 12
