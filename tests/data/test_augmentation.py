"""The random image transforms."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import encode_image, make_image
from PIL import Image

from keras_resnet.data import augmentation
from keras_resnet.data.rng import StatelessRng
from keras_resnet.image.decode import EncodedImage

FILL_COLOR = (10, 200, 30)


def make_rng(seed=0):
    return StatelessRng(tf.constant([seed, 0], tf.int64))


def test_shifted_crops_cover_all_windows_of_the_padded_image():
    image = np.asarray(make_image((8, 8)))
    padded = np.full((12, 12, 3), FILL_COLOR, np.uint8)
    padded[2:10, 2:10] = image
    expected_windows = {padded[y : y + 8, x : x + 8].tobytes() for y in range(5) for x in range(5)}
    images, is_flipped = tf.constant(np.stack([image] * 400)), np.arange(400) % 2 == 1
    crops = np.array(
        augmentation.apply_shift_and_flip(images, 2, FILL_COLOR, tf.constant(is_flipped), make_rng())
    )
    crops[is_flipped] = crops[is_flipped, :, ::-1]
    assert {crop.tobytes() for crop in crops} == expected_windows


@pytest.mark.slow
def test_scale_jitter_resizes_the_shorter_side_from_256_to_480():
    gradient = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (256, 256, 3))
    data = encode_image(Image.fromarray(gradient), "PNG")

    @tf.function(autograph=False)
    def sample_crop(seed):
        return augmentation.apply_scale_jitter_crop(EncodedImage(tf.constant(data)), 224, StatelessRng(seed))

    # A crop's range of values is its width in source pixels.
    crop_widths = np.array(
        [np.ptp(sample_crop(tf.constant([0, seed], tf.int64))) + 1.0 for seed in range(200)]
    )
    resized_sizes = 256 * 224 / crop_widths
    assert 254 < resized_sizes.min() < 266
    assert 465 < resized_sizes.max() < 485
    assert resized_sizes.mean() == pytest.approx(368, abs=12)


def test_color_noise_follows_the_first_principal_component():
    images = tf.fill([2000, 1, 2, 3], np.uint8(128))
    outputs = augmentation.apply_pca_color_noise(images, 0.1, make_rng()).numpy()
    np.testing.assert_array_equal(outputs[:, 0, 0], outputs[:, 0, 1])
    assert outputs[:, 0, 0].std(0) == pytest.approx([0.1 * 255 * 0.2175 * 0.577] * 3, rel=0.08)


def test_random_erasing_fills_one_rectangle_per_selected_image():
    images = tf.fill([200, 32, 32, 3], np.uint8(77))
    outputs = augmentation.apply_random_erasing(images, 0.5, FILL_COLOR, make_rng()).numpy()
    is_erased = (outputs != 77).any(-1)
    assert (outputs[is_erased] == FILL_COLOR).all()
    erased_rows, erased_columns = is_erased.any(2), is_erased.any(1)
    np.testing.assert_array_equal(is_erased, erased_rows[:, :, None] & erased_columns[:, None, :])
    area_fractions = is_erased.mean((1, 2))
    assert 80 < (area_fractions > 0).sum() < 120
    assert 0.28 < area_fractions.max() < 0.37


@pytest.mark.parametrize("seed", range(6))
def test_mix_weight_equals_the_pixel_fraction(seed):
    images = tf.constant(np.uint8([np.full((32, 32, 3), 250), np.zeros((32, 32, 3))]))
    outputs, mix_weight = augmentation.apply_mixup_or_cutmix(images, 1.0, 1.0, make_rng(seed))
    assert outputs[0].numpy().mean() / 250 == pytest.approx(float(mix_weight), abs=0.01)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0.0), (0.0, 1.0)])
def test_image_is_mixed_with_the_previous_image(mixup, cutmix):
    intensities = np.uint8([0, 100, 250])
    images = tf.constant(np.broadcast_to(intensities[:, None, None, None], (3, 32, 32, 3)))
    outputs, mix_weight = map(
        np.asarray, augmentation.apply_mixup_or_cutmix(images, mixup, cutmix, make_rng())
    )
    assert 0.05 < mix_weight < 0.95
    expected = mix_weight * intensities + (1 - mix_weight) * np.roll(intensities, 1)
    assert outputs.mean((1, 2, 3)) == pytest.approx(expected, abs=0.51)
