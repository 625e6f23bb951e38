"""Which models use a center crop by default, and which stretch the whole image."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL_OPTIONS, build_small_model

import keras_resnet
from keras_resnet import preprocessing_of
from keras_resnet.config.pretrained_weights import CHECKPOINTS

PUBLISHED_PREPROCESSING = CHECKPOINTS["resnet18.a1_in1k"].preprocessing
MODEL_OPTIONS = {**SMALL_MODEL_OPTIONS, "depths": (1, 1)}


def build_resnet(**options):
    return keras_resnet.ResNet20(**{"weights": None, **MODEL_OPTIONS, **options})


def add_head(backbone):
    return keras.Sequential([keras.Input((32, 32, 3)), backbone, keras.layers.Dense(2, "softmax")])


@pytest.fixture(scope="module")
def pretrained_model():
    """A small classifier with the preprocessing of a published checkpoint."""
    return build_small_model("resnet", depths=(1, 1), preprocessing=PUBLISHED_PREPROCESSING)


@pytest.mark.slow
def test_user_model_predictions_match_keras_on_the_whole_image(pretrained_model, tmp_path):
    model = add_head(build_resnet(weights=pretrained_model, include_top=False, pooling="avg"))
    image = np.zeros((32, 96, 3), np.uint8)
    image[:, :24] = 255  # outside the center crop
    (tmp_path / "images").mkdir()
    keras.utils.save_img(tmp_path / "images" / "edge.png", image)
    dataset = keras.utils.image_dataset_from_directory(tmp_path / "images", None, image_size=(32, 32))
    expected = model(next(iter(dataset)))[0].numpy()
    for source in (model, keras_resnet.export(model, tmp_path / "export")):
        (row,) = keras_resnet.predict(source, tmp_path / "images")
        np.testing.assert_allclose(row["scores"], expected[row["indices"]], atol=5e-3)


def test_head_on_classifier_layers_stretches_the_image(pretrained_model):
    output = keras.layers.Dense(2, "softmax", name="fc")(pretrained_model.get_layer("avg_pool").output)
    assert preprocessing_of(keras.Model(pretrained_model.input, output)).stretch


def test_new_top_stretches_the_image(pretrained_model):
    assert preprocessing_of(build_resnet(weights=pretrained_model, new_top=True, classes=2)).stretch


def test_model_without_weights_stretches_the_image():
    assert preprocessing_of(build_resnet()).stretch


def test_weights_file_without_preprocessing_stretches_the_image(pretrained_model, tmp_path):
    pretrained_model.save_weights(tmp_path / "model.weights.h5")
    assert preprocessing_of(build_resnet(weights=tmp_path / "model.weights.h5")).stretch


def test_pretrained_head_keeps_its_crop(pretrained_model):
    assert preprocessing_of(build_resnet(weights=pretrained_model)) == PUBLISHED_PREPROCESSING


def test_wrapped_classifier_keeps_its_crop(pretrained_model):
    assert (
        preprocessing_of(keras.Sequential([keras.Input((224, 224, 3)), pretrained_model]))
        == PUBLISHED_PREPROCESSING
    )


def test_user_head_keeps_an_explicit_crop():
    preprocessing = replace(PUBLISHED_PREPROCESSING, resize=40, crop=32)
    backbone = build_resnet(include_top=False, pooling="avg", preprocessing=preprocessing)
    assert preprocessing_of(add_head(backbone)) == preprocessing
