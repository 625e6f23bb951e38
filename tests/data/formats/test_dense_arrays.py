"""Tests for arrays of images with masks or boxes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import keras_resnet
from keras_resnet import InputError
from keras_resnet.api.datasets import open_data
from keras_resnet.data.loading import DataOptions


def make_arrays(image_count=12, band_count=5, seed=0):
    """Returns uint16 images, with a square that shows only in the last band, and its masks and boxes."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 2000, (image_count, 64, 64, band_count), np.uint16)
    masks, labels = np.zeros((image_count, 64, 64), np.int64), []
    for image, mask, (x, y) in zip(
        images, masks, rng.integers(2, 36, (image_count, 2)).tolist(), strict=True
    ):
        image[y : y + 24, x : x + 24, -1] += 6000
        mask[y : y + 24, x : x + 24] = 1
        labels.append({"boxes": [[x, y, x + 24, y + 24]], "labels": [0]})
    return images, masks, labels


@pytest.mark.parametrize("band_count", [1, 2, 3, 4, 5])
def test_masks_and_16_bit_images_are_unchanged(band_count):
    images, masks, _ = make_arrays(3, band_count)
    dataset = open_data((images, masks), DataOptions(), class_names=["soil", "crop"])
    manifest = dataset.get_split("all")
    assert dataset.task == "segmentation"
    assert manifest.class_names == ["soil", "crop"]
    assert set(manifest.band_counts) == {3 if band_count == 1 else band_count}
    np.testing.assert_array_equal([mask.load_class_indices() for mask in manifest.labels], masks)
    np.testing.assert_array_equal([np.atleast_3d(tifffile.imread(path)) for path in manifest.paths], images)


def test_boxes_of_float_images_in_several_sizes_are_unchanged():
    images = [np.random.default_rng(size).uniform(0, 255, (size, 40, 3)) for size in (30, 50)]
    labels = [{"boxes": [[1, 2, 20, 25]], "labels": [1]}, {"boxes": [], "labels": []}]
    dataset = open_data((images, labels), DataOptions(), class_names=["cat", "dog"])
    manifest = dataset.get_split("all")
    assert dataset.task == "detection"
    objects = [[(item.name, item.box) for item in sample.objects] for sample in manifest.labels]
    assert objects == [[("dog", (1, 2, 20, 25))], []]
    np.testing.assert_array_equal(Image.open(manifest.paths[1]), np.rint(images[1]))


@pytest.mark.parametrize(
    ("make_labels", "message"),
    [
        (lambda masks: masks * 255, "only 0 and 255"),
        (lambda masks: masks * 0.5, "must hold class indices"),
        (lambda masks: masks * 2, "need 3 class_names"),
        (lambda masks: np.stack([masks, masks], -1), "must have its image's shape"),
        (lambda masks: masks[:2], "N images and N labels"),
        (lambda masks: [{"boxes": [[30, 30, 5, 5]], "labels": [0]}] * 3, "rows of x0, y0, x1, y1"),
        (lambda masks: [{"bbox": []}] * 3, "rows of x0, y0, x1, y1"),
    ],
)
def test_invalid_labels_are_rejected(make_labels, message):
    images, masks, _ = make_arrays(3)
    with pytest.raises(InputError, match=message):
        open_data((images, make_labels(masks)), DataOptions(), class_names=["soil", "crop"])


@pytest.mark.slow
def test_segmenter_learns_the_last_band_of_arrays(tmp_path):
    images, masks, _ = make_arrays(16)
    test_images, test_masks, _ = make_arrays(4, seed=1)
    settings = {"model": "resnet8", "weights": None, "image_size": 64, "batch_size": 4, "iterations": 60}
    keras_resnet.train((images, masks), tmp_path, **settings)
    assert keras_resnet.evaluate(tmp_path, (test_images, test_masks))["miou"] > 0.8
