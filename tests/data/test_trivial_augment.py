"""TrivialAugment's operations, compared with Pillow's."""

import numpy as np
import tensorflow as tf
from helpers import make_image
from PIL import ImageOps

from keras_resnet.data import trivial_augment

IMAGE = make_image((64, 64), noise=50)


def test_histogram_equalization_matches_pillow():
    output = trivial_augment.equalize_histogram(tf.constant(np.asarray(IMAGE)))
    np.testing.assert_array_equal(output, ImageOps.equalize(IMAGE))


def test_autocontrast_matches_pillow():
    output = trivial_augment.apply_autocontrast(tf.constant(np.asarray(IMAGE)))
    np.testing.assert_allclose(output, np.float32(ImageOps.autocontrast(IMAGE)), rtol=0, atol=1)
