"""The flip check of the default segmentation recipe."""

import numpy as np
import pytest
from helpers import make_image, require_weights
from PIL import Image, ImageDraw

import keras_resnet as kr
from keras_resnet.api.datasets import open_data
from keras_resnet.data.loading import DataOptions
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.segmentation import auto_config


def train_one_step(data_directory, run_directory):
    """Returns the recipe that the run records."""
    require_weights("resnet18.tv_in1k")
    kr.train(data_directory, run_directory, iterations=1)
    return RunDir(run_directory).read_metadata()["recipe"]


@pytest.mark.slow
def test_flips_are_disabled_for_left_and_right_classes(tmp_path):
    data_directory = tmp_path / "lungs"
    for name in ("images", "masks"):
        (data_directory / name).mkdir(parents=True)
    for index in range(16):
        image, mask = make_image(seed=index, noise=30), Image.new("L", (96, 64))
        for class_index, x in ((1, 8 + index), (2, 66 - index)):
            ImageDraw.Draw(image).ellipse((x, 10, x + 22, 54), "white")
            ImageDraw.Draw(mask).ellipse((x, 10, x + 22, 54), class_index)
        image.save(data_directory / "images" / f"{index}.jpg")
        mask.save(data_directory / "masks" / f"{index}.png")
    assert train_one_step(data_directory, tmp_path / "run")["augment.flip"] is False


@pytest.mark.slow
def test_flips_are_enabled_for_flip_invariant_classes(segmentation_directory, tmp_path):
    assert train_one_step(segmentation_directory, tmp_path / "run")["augment.flip"] is True


def test_flip_check_samples_every_image_of_a_rare_class(tmp_path):
    rare_indices = range(0, 200, 20)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for index in range(200):
        mask = np.zeros((16, 16), np.uint8)
        mask[4:12, 4:12] = 2 if index in rare_indices else 1
        make_image((16, 16), index).save(tmp_path / "images" / f"{index}.png")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{index}.png")
    split = open_data(tmp_path, DataOptions()).get_evaluation_split()

    sample = auto_config._sample_masks_per_class(split)

    assert np.count_nonzero(sample.pixel_counts[:, 2]) == len(rare_indices)
    assert len(sample) < 70
