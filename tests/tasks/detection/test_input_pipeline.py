"""Augmentation of images together with their boxes."""

import numpy as np
import pytest
from task_helpers import draw_rectangle, write_shape_dataset

import keras_resnet as kr
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.tasks.detection.input_pipeline import DetectionPipeline


def find_rectangle(image, class_name):
    """Returns the xyxy bounding box of the "red" or "blue" pixels of `image`."""
    red_minus_blue = image[..., 0].astype(int) - image[..., 2]
    rows, columns = np.nonzero(red_minus_blue > 85 if class_name == "red" else red_minus_blue < -85)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("window", "expected_size"), [pytest.param(None, (96, 160), marks=pytest.mark.slow), (64, (64, 64))]
)
def test_augmented_boxes_stay_aligned_with_their_objects(window, expected_size, tmp_path):
    split = write_shape_dataset(
        tmp_path, (200, 120), (30, 20), ["red", "blue"], draw_rectangle, image_count=12
    )
    recipe = kr.Recipe(epochs=1, reference_batch=1, augment=kr.Augment(zoom=0.5, lighting=0.1, window=window))
    model = kr.FasterRCNN(
        kr.ResNet8(include_top=False), split.class_names, image_size=96, width=8, head_width=8
    )
    batches = DetectionPipeline(split, recipe, model).build_batches(SamplerConfig(0), 1)

    box_widths = set()
    for batch in batches.take(24).as_numpy_iterator():
        image, boxes, labels = batch["image"][0], batch["boxes"][0], batch["labels"][0]
        assert image.shape[:2] == expected_size
        if window:
            assert labels.max() > 0  # each crop contains an object
        for box, label in zip(boxes[labels > 0], labels[labels > 0], strict=True):
            np.testing.assert_allclose(box, find_rectangle(image, split.class_names[label - 1]), atol=2)
            box_widths.add(round(box[2] - box[0]))
    assert len(box_widths) > 8
