"""`train` with a user's Keras model: a model file, a backbone, a Sequential model or a subclassed model."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASS_COLORS, build_small_model
from user_model_helpers import (
    SHORT_RUN_OVERRIDES,
    SubclassedCNN,
    build_resnet_with_custom_head,
    build_small_cnn,
    make_labeled_arrays,
)

import keras_resnet as kr
from keras_resnet.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[3, 5], ids=lambda units: f"{units}-outputs")
def custom_head_model(request, image_directory, tmp_path_factory):
    """Trains a model file with a custom head on three classes through the CLI, and loads the result."""
    directory = tmp_path_factory.mktemp("custom_head")
    model_path, run_directory = directory / "user_model.keras", directory / "run"
    build_resnet_with_custom_head(request.param).save(model_path)
    arguments = ["train", "--data", image_directory, "--run_dir", run_directory, "--model", model_path]
    assert main.run_cli(list(map(str, arguments))) == 0
    return kr.load(run_directory)


def test_custom_head_keeps_hidden_layer(custom_head_model):
    assert custom_head_model.get_layer("hidden").units == 8


def test_custom_head_has_one_output_per_class(custom_head_model):
    assert custom_head_model.get_layer("logits").units == 3


def test_custom_head_model_gets_metadata(custom_head_model):
    assert custom_head_model.resnet_metadata.task == "classification"
    assert custom_head_model.class_names == list(CLASS_COLORS)


def test_custom_head_model_converges(custom_head_model, image_directory):
    assert kr.evaluate(custom_head_model, image_directory)["top1"] > 0.9


@pytest.fixture(scope="module")
def compiled_file_run(image_directory, tmp_path_factory):
    """Trains a model file that was saved with a frozen `conv1` and a focal loss."""
    directory = tmp_path_factory.mktemp("compiled_file")
    model = build_small_model("resnet", classes=3)
    model.get_layer("conv1").trainable = False
    model.compile(loss=keras.losses.CategoricalFocalCrossentropy())
    model.save(directory / "user_model.keras")
    kr.train(image_directory, directory / "run", model=directory / "user_model.keras", **SHORT_RUN_OVERRIDES)
    return SimpleNamespace(source_model=model, directory=directory / "run")


def test_model_file_keeps_frozen_layers(compiled_file_run):
    kernel = kr.load(compiled_file_run.directory).get_layer("conv1").kernel
    np.testing.assert_array_equal(kernel, compiled_file_run.source_model.get_layer("conv1").kernel)


def test_model_file_keeps_compiled_loss(compiled_file_run):
    assert "Focal" in (compiled_file_run.directory / "run.json").read_text()


@pytest.fixture(scope="module")
def backbone_run(image_directory, tmp_path_factory):
    backbone = build_small_model("resnet", include_top=False)
    batch_norm = backbone.get_layer("bn1")
    initial_moving_mean = batch_norm.moving_mean.numpy()
    directory = tmp_path_factory.mktemp("backbone")
    metrics = kr.train(image_directory, directory, model=backbone, image_size=16, **SHORT_RUN_OVERRIDES)
    return SimpleNamespace(backbone=backbone, initial_moving_mean=initial_moving_mean, metrics=metrics)


def test_backbone_gets_classification_head(backbone_run):
    assert backbone_run.metrics["top1"] > 0.9


def test_backbone_batch_norm_is_frozen_during_training(backbone_run):
    moving_mean = backbone_run.backbone.get_layer("bn1").moving_mean
    np.testing.assert_array_equal(moving_mean, backbone_run.initial_moving_mean)


def test_backbone_batch_norm_is_trainable_after_training(backbone_run):
    assert backbone_run.backbone.get_layer("bn1").trainable


@pytest.fixture(scope="module")
def subclassed_run(tmp_path_factory):
    """Trains a subclassed model on two replicas, with class names as the labels."""
    keras.utils.set_random_seed(0)
    model = SubclassedCNN()
    images, class_indices = make_labeled_arrays()
    labels = np.array(list(CLASS_COLORS))[class_indices]
    directory = tmp_path_factory.mktemp("subclassed")
    overrides = SHORT_RUN_OVERRIDES | {"epochs": 8, "optimizer.rate": 0.05}
    metrics = kr.train((images, labels), directory, model=model, cpu_replicas=2, **overrides)
    return SimpleNamespace(model=model, images=images, labels=labels, directory=directory, metrics=metrics)


def test_subclassed_model_converges(subclassed_run):
    assert subclassed_run.metrics["top1"] == 1


def test_evaluation_on_training_arrays_uses_holdout_split(subclassed_run):
    metrics = kr.evaluate(subclassed_run.directory, (subclassed_run.images, subclassed_run.labels))
    assert metrics["examples"] == subclassed_run.metrics["examples"]
    assert metrics["examples"] < 12


def test_export_matches_subclassed_model(subclassed_run, tmp_path):
    saved_model = tf.saved_model.load(str(kr.export(subclassed_run.directory, tmp_path / "export")))
    outputs = saved_model.signatures["pixels"](tf.constant(subclassed_run.images))
    expected = subclassed_run.model(np.float32(subclassed_run.images))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)


@pytest.fixture(scope="module", params=["resnet", "sequential"])
def in_place_run(request, image_directory, tmp_path_factory):
    """Trains a model object whose class names differ from the data's, or one that has none."""
    if request.param == "resnet":
        model = build_small_model("resnet", class_names=["cat", "dog", "fox"])
    else:
        model = build_small_cnn()
    metrics = kr.train(
        image_directory, tmp_path_factory.mktemp("in_place"), model=model, **SHORT_RUN_OVERRIDES
    )
    return SimpleNamespace(model=model, metrics=metrics)


def test_model_object_reproduces_run_metrics(in_place_run, image_directory):
    assert kr.evaluate(in_place_run.model, image_directory) == in_place_run.metrics


def test_model_object_predicts_new_class_names(in_place_run, image_directory):
    (prediction,) = kr.predict(in_place_run.model, image_directory / "val/red/000.jpg")
    assert set(prediction["classes"]) == set(CLASS_COLORS)


def test_model_object_detects_data_leakage(in_place_run, image_directory):
    with pytest.raises(kr.InputError, match="was trained on all"):
        kr.evaluate(in_place_run.model, image_directory / "train")


def test_model_built_under_another_strategy_trains(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = build_small_cnn()
    kr.train(make_labeled_arrays(), tmp_path, model=model, cpu_replicas=2, **SHORT_RUN_OVERRIDES)


def test_resume_rejects_changed_layer_config(tmp_path):
    model = build_small_cnn(kernel_regularizer=keras.regularizers.L2(0.1))
    kr.train(make_labeled_arrays(), tmp_path, model=model, **SHORT_RUN_OVERRIDES)
    changed_model = build_small_cnn(kernel_regularizer=keras.regularizers.L2(0.2))
    with pytest.raises(kr.InputError, match="model structure: "):
        kr.train(make_labeled_arrays(), tmp_path, model=changed_model, **SHORT_RUN_OVERRIDES)
