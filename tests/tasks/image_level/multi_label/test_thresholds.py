"""The fitted threshold of each label of a multi-label model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn import metrics

import keras_resnet as kr
from keras_resnet.tasks.image_level.multi_label.thresholds import fit_thresholds


def make_dataset(image_count, seed):
    """Returns images in which a label brightens one channel, and the labels. The last is on 2.4% of the images."""
    rng = np.random.default_rng(seed)
    labels = np.column_stack([rng.random((image_count, 2)) < 0.5, np.arange(image_count) % 42 == 0])
    colors = 100 + 40 * labels + rng.normal(0, 8, (image_count, 3))
    return np.uint8(colors[:, None, None] + rng.integers(-9, 10, (image_count, 8, 8, 3))), labels


def build_model(activation="sigmoid", is_pretrained=False):
    """Returns a model whose outputs follow the channels, with biases that are too low for the rare label."""
    variance = keras.initializers.Constant(1600 if is_pretrained else 1)
    norm = layers.BatchNormalization(moving_variance_initializer=variance, trainable=False)
    scaling = layers.Rescaling(1, -100) if is_pretrained else layers.Rescaling(1 / 40, -2.5)
    head = layers.Dense(3, activation)
    model = keras.Sequential([keras.Input((8, 8, 3)), scaling, norm, layers.GlobalAveragePooling2D(), head])
    head.set_weights([3 * np.eye(3), np.array([-1.5, -1.5, -5.0])])
    return model


def train_calibration_only(model, run_directory, validation_data=None):
    """Trains at a negligible learning rate, so that only threshold calibration changes `model`."""
    overrides = {"epochs": 1, "optimizer.rate": 1e-9, "augment.crop": "centre", "precision": "float32"}
    validation_data = validation_data or make_dataset(126, seed=1)
    kr.train(
        make_dataset(420, seed=0), run_directory, model=model, validation_data=validation_data, **overrides
    )


def fit_threshold(logits, labels, is_training):
    return fit_thresholds(logits[:, None], labels[:, None], is_training)[0]


def compute_rare_f1(probabilities, labels):
    return metrics.f1_score(labels[:, 2], np.asarray(probabilities)[:, 2] >= 0.5)


@pytest.fixture(scope="module")
def calibrated_run(directory_copy_factory):
    def train(run_directory):
        train_calibration_only(build_model(), run_directory)

    return directory_copy_factory("calibrated_run", train)


@pytest.mark.slow
def test_rare_label_is_predicted_at_the_default_threshold(calibrated_run):
    images, labels = make_dataset(1000, seed=2)
    assert compute_rare_f1(kr.load(calibrated_run)(np.float32(images)), labels) > 0.8


@pytest.mark.slow
def test_calibration_is_idempotent(calibrated_run, tmp_path):
    model = kr.load(calibrated_run)
    expected_bias = model.get_weights()[-1]
    train_calibration_only(model, tmp_path)
    np.testing.assert_allclose(model.get_weights()[-1], expected_bias, atol=1e-3)


@pytest.mark.slow
def test_pretrained_logits_are_calibrated_without_validation_positives(tmp_path):
    images, labels = make_dataset(1000, seed=2)
    model, is_negative = build_model(None, is_pretrained=True), ~labels[:100, 2]
    train_calibration_only(model, tmp_path, (images[:100][is_negative], labels[:100][is_negative]))
    assert compute_rare_f1(tf.sigmoid(model(np.float32(images))), labels) > 0.8


@pytest.mark.parametrize("prevalence", [0.024, 0.3])
def test_threshold_approximately_maximizes_f1(prevalence):
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < prevalence
    logits = rng.normal(-6 + 2.5 * labels)
    precision, recall, _ = metrics.precision_recall_curve(labels, logits)
    threshold = fit_threshold(logits, labels, np.zeros(len(labels), bool))
    best_f1 = np.max(2 * precision * recall / (precision + recall + 1e-12))
    assert metrics.f1_score(labels, logits >= threshold) > best_f1 - 0.02


def test_validation_outweighs_memorized_training_images():
    rng = np.random.default_rng(0)
    labels, is_training = rng.random(3000) < 0.2, np.arange(3000) >= 500
    logits = rng.normal(np.where(labels, np.where(is_training, 8, -2), -6))
    assert -5 < fit_threshold(logits, labels, is_training) < -3


def test_label_without_validation_positives_uses_those_of_other_labels():
    rng = np.random.default_rng(0)
    is_training = np.arange(1000) >= 150
    labels = np.column_stack([rng.random(1000) < 0.4, is_training & (np.arange(1000) % 42 == 0)])
    logits = rng.normal(np.where(labels, np.where(is_training, 8, 2)[:, None], -8), 1.5)
    held_out_positives = rng.normal(-2, 1.5, 200)
    assert np.mean(held_out_positives >= fit_thresholds(logits, labels, is_training)[1]) > 0.6


@pytest.mark.parametrize(
    ("logits", "labels"),
    [([1.0, 2.0], [False, False]), ([1.0, 2.0], [True, True]), ([1.0, 1.0], [True, False])],
    ids=["no positives", "no negatives", "constant logits"],
)
def test_degenerate_label_keeps_the_default_threshold(logits, labels):
    assert fit_threshold(np.array(logits), np.array(labels), np.zeros(2, bool)) == 0
