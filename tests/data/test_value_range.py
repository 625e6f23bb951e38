"""Tests of estimating the value range of a split of 16-bit or float images."""

import numpy as np
from helpers import make_image
from PIL import Image

from keras_resnet.data.image_dataset import FileSplit
from keras_resnet.data.value_range import estimate_value_range


def write_tiff_split(directory, images):
    paths = [str(directory / f"{index}.tif") for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    indices = np.arange(len(paths), dtype=np.int32)
    return FileSplit(class_names=(), paths=paths, labels=indices, digests=indices)


def test_range_includes_small_objects_but_not_outliers(tmp_path):
    arrays = [np.float32(make_image((100, 100), seed).convert("L")).clip(50, 200) for seed in range(60)]
    for array in arrays[:30]:
        array[5:8, 5:8] = 900  # a small object
        array[20, 20] = 65535  # a hot pixel
        array[30:40] = np.nan
    arrays[-1] += 10**6  # an outlier image
    split = write_tiff_split(tmp_path, [Image.fromarray(array) for array in arrays])
    assert estimate_value_range(split) == (50, 900)


def test_range_is_none_if_the_majority_of_images_are_8_bit(tmp_path):
    float_image = Image.fromarray(280 + np.float32(make_image((24, 24)).convert("L")) / 50)
    split = write_tiff_split(tmp_path, [make_image(), make_image(), float_image])
    assert estimate_value_range(split) is None
