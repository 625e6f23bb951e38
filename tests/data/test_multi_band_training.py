"""Tests of training and evaluating on images with neither 1 nor 3 bands."""

import base64
import io
import signal
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from helpers import (
    SMALL_DETECTOR_OVERRIDES,
    SMALL_SEGMENTER_RECIPE,
    TINY_RECIPE,
    build_small_model,
    format_voc_xml,
    interrupt_after_steps,
    make_image,
)
from PIL import Image

import keras_resnet
from keras_resnet import Augment, InputError
from keras_resnet.api.datasets import open_data
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.data import hashing
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.data.loading import DataOptions
from keras_resnet.data.thumbnails import render_thumbnails
from keras_resnet.data.value_range import estimate_band_statistics
from keras_resnet.image.perceptual_hash import merge_hashes
from keras_resnet.tasks.image_level.input_pipeline import TrainingPipeline

BAND_COUNT = 5


def make_noise_bands(rng, size, band_count=BAND_COUNT):
    """Returns uint16 noise in which the last band has a hundredth of the scale of the others."""
    bands = rng.integers(2000, 12000, (size, size, band_count), np.uint16)
    bands[..., -1] //= 100
    return bands


def add_square(bands, rng, size):
    """Brightens a square in the last band only, and returns its (top, left)."""
    top, left = rng.integers(1, len(bands) - size, 2).tolist()
    bands[top : top + size, left : left + size, -1] += 200
    return top, left


def make_labeled_arrays(count, seed=0, band_count=BAND_COUNT):
    rng = np.random.default_rng(seed)
    images = np.stack([make_noise_bands(rng, 16, band_count) for _ in range(count)])
    for image in images[1::2]:
        add_square(image, rng, 10)
    return images, np.arange(count) % 2


def write_bands(path, bands):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")


def write_class_directories(root, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_bands(root / str(label) / f"{index}.tif", image)
    return root


def open_split(data):
    return open_data(data, DataOptions()).get_evaluation_split("all")


@pytest.fixture(scope="module")
def classifier_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("bands")
    write_class_directories(root / "data/train", *make_labeled_arrays(64))
    write_class_directories(root / "data/val", *make_labeled_arrays(32, seed=1))
    keras_resnet.train(root / "data", root / "run", recipe=TINY_RECIPE, epochs=3)
    return root / "run"


@pytest.mark.slow
def test_classifier_learns_class_in_last_band(classifier_run):
    assert keras_resnet.evaluate(classifier_run, classifier_run.parent / "data")["top1"] > 0.95
    images, labels = make_labeled_arrays(32, seed=2)
    assert keras_resnet.evaluate(classifier_run, (np.float64(images), labels), "ten_crop")["top1"] > 0.95


@pytest.mark.slow
def test_evaluate_rejects_other_band_count(classifier_run, tmp_path):
    write_class_directories(tmp_path, *make_labeled_arrays(4, band_count=6))
    with pytest.raises(InputError, match=r"takes 5 bands, but 4 of 4 images have 6 bands: .*0\.tif"):
        keras_resnet.evaluate(classifier_run, tmp_path)
    with pytest.raises(InputError, match="have 1 or 3 bands, but the model takes 5 bands"):
        keras_resnet.evaluate(classifier_run, (np.stack([make_image((16, 16))] * 2), [0, 1]))


@pytest.mark.slow
def test_resumed_warm_start_keeps_band_scaling(classifier_run, tmp_path, monkeypatch):
    images, labels = make_labeled_arrays(32, seed=3)
    data = write_class_directories(tmp_path / "data", images + 5, labels)
    interrupt_after_steps(monkeypatch, {1: signal.SIGINT})
    with pytest.raises(KeyboardInterrupt):
        keras_resnet.train(data, tmp_path / "run", model=classifier_run)
    keras_resnet.train(data, tmp_path / "run", model=classifier_run)
    source, updated = (keras_resnet.load(run) for run in (classifier_run, tmp_path / "run"))
    assert keras_resnet.preprocessing_of(updated) == keras_resnet.preprocessing_of(source)


@pytest.mark.slow
def test_user_model_regresses_from_tf_data(tmp_path):
    images, labels = make_labeled_arrays(32)
    dataset = tf.data.Dataset.from_tensor_slices((np.float32(images) / -1e4, np.float32(labels) + 0.5))
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16, 16, BAND_COUNT)), *layers])
    keras_resnet.train(dataset, tmp_path, model=model, epochs=1)
    band_ranges = keras_resnet.preprocessing_of(keras_resnet.load(tmp_path)).value_range
    np.testing.assert_allclose([band_ranges[0], band_ranges[-1]], [(-1.2, -0.2), (-0.032, -0.002)], rtol=0.05)


@pytest.mark.slow
def test_segmenter_learns_class_in_last_band(tmp_path):
    rng = np.random.default_rng(0)
    for index, split in enumerate(["train"] * 12 + ["val"] * 4):
        bands, mask = make_noise_bands(rng, 40), np.zeros((40, 40), np.uint8)
        top, left = add_square(bands, rng, 16)
        mask[top : top + 16, left : left + 16] = 1
        write_bands(tmp_path / "data" / split / "images" / f"{index}.tif", bands)
        (tmp_path / "data" / split / "masks").mkdir(exist_ok=True)
        Image.fromarray(mask).save(tmp_path / "data" / split / "masks" / f"{index}.png")
    assert (
        keras_resnet.train(tmp_path / "data", tmp_path / "run", recipe=SMALL_SEGMENTER_RECIPE)["miou"] > 0.8
    )


@pytest.mark.slow
def test_detector_trains_and_evaluates_on_all_bands(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data/Annotations").mkdir(parents=True)
    for index in range(12):
        bands = make_noise_bands(rng, 64)
        top, left = add_square(bands, rng, 24)
        write_bands(tmp_path / "data/JPEGImages" / f"{index}.tif", bands)
        objects = [("ab"[index % 2], left + 1, top + 1, left + 24, top + 24)]
        xml = format_voc_xml(objects, (64, 64), f"{index}.tif")
        (tmp_path / "data/Annotations" / f"{index}.xml").write_text(xml)
    metrics = keras_resnet.train(tmp_path / "data", tmp_path / "run", epochs=1, **SMALL_DETECTOR_OVERRIDES)
    assert keras_resnet.evaluate(tmp_path / "run", tmp_path / "data")["examples"] == metrics["examples"]
    assert len(keras_resnet.load(tmp_path / "run").value_range) == BAND_COUNT


def test_train_rejects_model_or_split_with_other_band_count(tmp_path):
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    with pytest.raises(InputError, match="have 5 bands, but the model takes 1 or 3 bands"):
        keras_resnet.train(make_labeled_arrays(20), tmp_path / "first", model=model)
    validation_data = make_labeled_arrays(4, band_count=4)
    with pytest.raises(InputError, match="have 4 bands, but the model takes 5 bands"):
        keras_resnet.train(make_labeled_arrays(20), tmp_path / "second", validation_data=validation_data)


def test_channels_first_arrays_are_rejected():
    with pytest.raises(InputError, match="channels first"):
        open_split((np.ones((4, 13, 32, 32)), [0, 1, 0, 1]))


def test_band_statistics_ignore_no_data_and_hot_pixels():
    images = np.random.default_rng(0).integers(0, 2, (8, 16, 16, 4)) * [1.0, 1000, 0, 0] + [
        0,
        -500,
        7,
        np.nan,
    ]
    images[:, 0, :, 0], images[:, 5, 5, 0] = -9999, 1e6
    statistics = estimate_band_statistics(open_split((images, np.arange(8) % 2)))
    assert statistics["value_range"] == ((0, 1), (-500, 500), (7, 14), (0, 1))
    np.testing.assert_allclose([statistics["mean"][1], statistics["std"][1]], 127.5, atol=8)


def test_normalization_emphasizes_only_a_band_that_predicts_the_labels():
    images, labels = make_labeled_arrays(64)
    informed = estimate_band_statistics(open_split((images, labels)))["std"]
    uninformed = estimate_band_statistics(open_split((images, np.arange(64) // 32)))["std"]
    weights = np.divide(uninformed, informed)
    assert weights[-1] > 2 > 0.5 > weights[:-1].max()


def test_thumbnail_is_rgb():
    split = open_split(make_labeled_arrays(2))
    thumbnail = render_thumbnails(split, ["image 1"], split.default_value_range)["image 1"]
    assert Image.open(io.BytesIO(base64.b64decode(thumbnail))).mode == "RGB"


def test_hashes_match_files_to_arrays_and_depend_on_last_band(tmp_path):
    images, labels = make_labeled_arrays(4)
    with hashing.hash_in_background(open_split(write_class_directories(tmp_path, images, labels))) as wait:
        train_hashes = merge_hashes([wait()])
    images[2:, 0, 0, -1] += 1
    is_leaked = hashing.find_leaked_examples(open_split((np.float32(images), labels)), train_hashes)
    assert is_leaked.tolist() == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("crop", ["centre", "area"])
def test_every_augmentation_keeps_all_bands(crop):
    augment = Augment(crop, trivial=True, colour_noise=0.1, erase=0.5, mixup=0.2, cutmix=1.0, turn=True)
    augment = replace(augment, pad=2 if crop == "centre" else 0)
    preprocessing = Preprocessing(resize=16, crop=16).with_channels(BAND_COUNT)
    pipeline = TrainingPipeline(open_split(make_labeled_arrays(32)), augment, preprocessing)
    batches = list(pipeline.build_batches(SamplerConfig(seed=0), 32))
    assert [batch["image"].shape for batch in batches] == [(32, 16, 16, BAND_COUNT)] * 3
    assert not pipeline.get_failures()


@pytest.mark.parametrize("band_count", [2, 4, 13])
def test_adapted_stem_keeps_grayscale_features_and_stays_trainable(band_count):
    options = {"include_top": False, "include_preprocessing": False}
    source = build_small_model("resnet", **options)
    architecture = source.resnet_metadata.architecture
    options |= {key: architecture[key] for key in ("stem", "stem_width", "widths", "depths")}
    model = keras_resnet.build(
        source.name, weights=source, input_shape=(8, 8, band_count), frozen_stages=2, **options
    )
    grayscale = np.random.default_rng(0).normal(size=(1, 8, 8, 1))
    np.testing.assert_allclose(
        model(np.tile(grayscale, band_count)), source(np.tile(grayscale, 3)), atol=1e-4
    )
    assert [weight.path for weight in model.trainable_weights] == ["conv1/kernel"]
