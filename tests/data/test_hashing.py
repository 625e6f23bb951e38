"""Detection of leaked images in a split, by their hashes."""

import errno
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from data_helpers import build_file_split, compute_image_hashes, open_train_val_splits, write_file_split
from helpers import encode_with_orientation, make_image, write_classification_dataset
from PIL import Image, ImageOps

from keras_resnet.data import arrays, hashing
from keras_resnet.data.formats.label_arrays import parse_label_array
from keras_resnet.data.image_dataset import RecordSplit, SamplerConfig
from keras_resnet.image import pillow_io


def make_image_with_black_pixel(column):
    image = make_image((160, 120))
    image.putpixel((column, 7), (0, 0, 0))
    return image


def make_16_bit_image(offset):
    return Image.fromarray(np.uint16(make_image().convert("L")) + 300 + offset)


@pytest.mark.slow
def test_only_reencoded_training_images_are_leaked(tmp_path):
    images = [make_image((160, 120), seed) for seed in range(40)]
    train_hashes = compute_image_hashes(write_file_split(tmp_path / "train", images[:20]))
    for suffix, options in (("bmp", {}), ("jpg", {"quality": 90})):
        split = write_file_split(tmp_path / suffix, images, suffix, **options)
        assert hashing.find_leaked_examples(split, train_hashes).tolist() == [True] * 20 + [False] * 20


@pytest.mark.slow
def test_copy_is_leaked_with_or_without_its_exif_orientation(tmp_path):
    paths = [tmp_path / f"{orientation}.jpg" for orientation in range(1, 9)]
    for orientation, path in enumerate(paths, 1):
        path.write_bytes(encode_with_orientation(make_image(seed=orientation), orientation))
    images = [Image.open(path) for path in paths]
    split = write_file_split(tmp_path / "copies", [*map(ImageOps.exif_transpose, images), *images], "bmp")
    assert hashing.find_leaked_examples(split, compute_image_hashes(build_file_split(paths))).all()


@pytest.mark.slow
@pytest.mark.parametrize("make_variant", [make_image_with_black_pixel, make_16_bit_image])
def test_nearly_identical_images_are_distinguished(make_variant, tmp_path):
    split = write_file_split(tmp_path, [make_variant(index) for index in range(20)])
    is_train = np.arange(20) < 10
    train_hashes = compute_image_hashes(split.select_subset(is_train))
    np.testing.assert_array_equal(hashing.find_leaked_examples(split, train_hashes), is_train)


@pytest.mark.slow
def test_lossless_image_that_differs_in_one_pixel_is_not_leaked(tmp_path):
    train_images = [make_image((128, 128), seed) for seed in range(8)]
    modified_pixels = np.array(train_images[0])
    modified_pixels[60, 60] ^= 8
    for split_name, images in {"train": train_images, "val": [Image.fromarray(modified_pixels)]}.items():
        for index, image in enumerate(images):
            class_directory = tmp_path / split_name / str(index % 2)
            class_directory.mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"{index}.png")
    train_split, validation_split = open_train_val_splits(tmp_path)
    assert not hashing.find_leaked_examples(validation_split, compute_image_hashes(train_split)).any()


def test_hash_is_compatible_with_saved_models(tmp_path):
    image = Image.fromarray((np.arange(24 * 32 * 3).reshape(24, 32, 3) % 251).astype(np.uint8))
    image_hashes = compute_image_hashes(write_file_split(tmp_path, [image]))
    assert image_hashes.tobytes().hex() == "3fc0ed2a7a48105b3f0471dd"


@pytest.mark.slow
def test_leaked_records_are_excluded_in_any_order(image_directory):
    paths = sorted(image_directory.glob("val/*/*"))
    names = list(map(str, paths))
    columns = (names, [path.read_bytes() for path in paths], [0] * len(paths))
    split = RecordSplit(
        class_names=["a"],
        read_fn=lambda order: tf.data.Dataset.from_tensor_slices(columns),
        file_count=1,
        example_count=len(paths),
        source_id=str(image_directory),
        label_map=np.zeros(1, np.int32),
    )
    train_hashes = compute_image_hashes(build_file_split(paths[:10]))
    subset = split.select_subset(~hashing.find_leaked_examples(split, train_hashes))
    assert len(subset) == 5
    examples = subset.read_examples(SamplerConfig(3)).as_numpy_iterator()
    assert {name.decode() for name, _, _ in examples} == set(names[10:])


@pytest.mark.slow
def test_leaked_images_are_excluded_from_a_shuffled_dataset():
    images, labels = np.stack([make_image(seed=seed) for seed in range(12)]), np.arange(12)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(12)
    split = arrays.build_tf_data_split(dataset, parse_label_array)
    train_hashes = compute_image_hashes(arrays.build_array_split(images[:8], labels[:8], parse_label_array))
    subset = split.select_subset(~hashing.find_leaked_examples(split, train_hashes))
    assert sorted(int(label) for _, _, label in subset.read_examples(SamplerConfig())) == [8, 9, 10, 11]


@pytest.mark.slow
def test_transient_read_error_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_RESNET_CACHE", str(tmp_path / "cache"))
    data = write_classification_dataset(tmp_path / "data", (("train", 2), ("val", 1)))
    make_image().save(data / "train" / "red" / "scan.bmp")  # read by Pillow, where the error is injected
    train_split, _ = open_train_val_splits(data)

    def count_missing_hashes():
        with hashing.hash_in_background(train_split) as wait_for_hashes:
            return int((wait_for_hashes()["perceptual"][:, 0] == 0).sum())

    with mock.patch.object(pillow_io, "open", side_effect=OSError(errno.EIO, "I/O error"), create=True):
        assert count_missing_hashes() == 1
    assert count_missing_hashes() == 0
