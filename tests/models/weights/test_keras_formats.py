"""Loading of weights from a Keras model, a .keras file or an .h5 file."""

import os
import re

import keras
import numpy as np
import pytest
from helpers import SMALL_MODEL_OPTIONS, build_small_model, make_random_pixels
from model_helpers import assert_weights_copied, mark_slow_except

import keras_resnet
from keras_resnet.graph.network import Network
from keras_resnet.image import perceptual_hash

IMAGES = make_random_pixels(2, 32, 32, 3)
# "model" is the model object. The others are file suffixes.
WEIGHT_FORMATS = ["model", ".keras", ".weights.h5", ".h5"]


def convert_to_weights_argument(model, weight_format, directory):
    """Returns `model` itself for the format "model", and otherwise the path of a new file in `directory`."""
    if weight_format == "model":
        return model
    path = directory / f"model{weight_format}"
    if weight_format == ".weights.h5":
        model.save_weights(path)
    else:
        model.save(path)
    return path


def build_with_weights(weights, **options):
    return keras_resnet.ResNet20(weights=weights, **(SMALL_MODEL_OPTIONS | options))


def compute_features(model, images):
    return keras.Model(model.input, model.pyramid_outputs["P1"])(images).numpy()


def build_user_model(backbone, nested, model_class=keras.Model):
    """Returns `backbone` with a dense head. `train` saves such a model as a `Network` without an architecture."""
    if nested:
        inputs = keras.Input((32, 32, 3))
        features = backbone(inputs)
    else:
        inputs, features = backbone.input, backbone.output
    return model_class(inputs, keras.layers.Dense(2)(features))


@pytest.fixture(scope="module")
def source_model():
    return build_small_model("resnet")


@pytest.fixture(scope="module", params=mark_slow_except(WEIGHT_FORMATS, ".h5"))
def source_weights(request, source_model, tmp_path_factory):
    """Returns `source_model` as a `weights` argument, in each format."""
    return convert_to_weights_argument(source_model, request.param, tmp_path_factory.mktemp("weights"))


def test_classifier_is_loaded_by_default(source_model, source_weights):
    np.testing.assert_array_equal(build_with_weights(source_weights)(IMAGES), source_model(IMAGES))


@pytest.mark.parametrize("classes", [None, 3])
def test_new_top_loads_only_the_backbone(classes, source_model, source_weights):
    model = build_with_weights(source_weights, new_top=True, classes=classes)
    np.testing.assert_array_equal(compute_features(model, IMAGES), compute_features(source_model, IMAGES))
    assert not model.get_layer("fc").bias.numpy().any()


def test_include_top_false_ignores_the_stored_classifier(source_model, source_weights):
    model = build_with_weights(source_weights, include_top=False)
    np.testing.assert_array_equal(compute_features(model, IMAGES), compute_features(source_model, IMAGES))


def test_different_class_count_requires_new_top(source_weights):
    with pytest.raises(keras_resnet.InputError, match=r"wrong shape: fc.*new_top=True"):
        build_with_weights(source_weights, classes=3)


@pytest.mark.parametrize(
    ("depths", "message"), [((2, 1), "unexpected: layer2_1"), ((2, 3), "missing: layer2_2")]
)
def test_h5_file_of_another_depth_is_rejected(depths, message, source_model, tmp_path):
    path = convert_to_weights_argument(source_model, ".weights.h5", tmp_path)
    with pytest.raises(keras_resnet.InputError, match=message):
        build_with_weights(path, depths=depths)


def test_h5_file_loads_the_layers_upstream_of_input_tensor(tmp_path):
    def build_input_tensor():
        return keras.layers.Conv2D(3, 1, name="projection")(keras.Input((8, 8, 5)))

    source_model = build_small_model("resnet", input_tensor=build_input_tensor())
    path = convert_to_weights_argument(source_model, ".weights.h5", tmp_path)
    model = build_with_weights(path, input_tensor=build_input_tensor())
    images = make_random_pixels(1, 8, 8, 5)
    np.testing.assert_array_equal(model(images), source_model(images))


@pytest.mark.parametrize("weight_format", mark_slow_except(["model", ".weights.h5"], "model"))
@pytest.mark.parametrize(("source_channels", "target_channels"), [(3, 1), (3, 6), (1, 3)])
def test_channel_adaptation_with_mean_image_preserves_grayscale_features(
    weight_format, source_channels, target_channels, tmp_path
):
    mean, std = (120,) * source_channels, (60,) * source_channels
    preprocessing = keras_resnet.Preprocessing(mean, std, 8, 8, mean_image=True)
    source_model = build_small_model("resnet", preprocessing=preprocessing)
    mean_image = np.tile(make_random_pixels(8, 8, 1, seed=1) / 4, source_channels)
    source_model.get_layer("normalize").offset.assign(mean_image)

    model = build_with_weights(
        convert_to_weights_argument(source_model, weight_format, tmp_path),
        input_shape=(8, 8, target_channels),
        preprocessing=None if weight_format == "model" else preprocessing,  # an .h5 file stores none
    )

    grayscale = make_random_pixels(2, 8, 8, 1)
    expected = compute_features(source_model, np.tile(grayscale, source_channels))
    np.testing.assert_allclose(
        compute_features(model, np.tile(grayscale, target_channels)), expected, atol=1e-3
    )


@pytest.mark.parametrize("weight_format", [".keras", ".weights.h5"])
def test_truncated_file_is_rejected(weight_format, source_model, tmp_path):
    path = convert_to_weights_argument(source_model, weight_format, tmp_path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(keras_resnet.InputError, match=re.escape(f"{path} is not a valid")):
        build_with_weights(path)


def test_keras_file_with_a_corrupt_weight_is_rejected(source_model, tmp_path):
    path = convert_to_weights_argument(source_model, ".keras", tmp_path)
    bias_bytes = source_model.get_layer("fc").bias.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(bias_bytes, bytes(len(bias_bytes))))
    with pytest.raises(keras_resnet.InputError, match=re.escape(f"{path} is not a valid")):
        keras_resnet.load(path)


@pytest.mark.parametrize("model_class", mark_slow_except([keras.Model, Network], keras.Model))
@pytest.mark.parametrize("nested", [True, False], ids=["nested", "flat"])
def test_backbone_weights_load_from_a_saved_user_model(nested, model_class, tmp_path):
    backbone = build_small_model("resnet", include_top=False, pooling="avg")
    path = convert_to_weights_argument(build_user_model(backbone, nested, model_class), ".keras", tmp_path)
    assert_weights_copied(build_with_weights(path, include_top=False), backbone)


@pytest.mark.parametrize(
    ("nested", "options", "message"),
    [
        (True, {"depths": (2, 1)}, "depths="),
        (False, {"depths": (2, 1)}, "unexpected: layer2_1"),
        (False, {"stride_in": "1x1"}, "stride_in"),
    ],
)
def test_user_model_with_another_backbone_is_rejected(nested, options, message):
    backbone_options = {"include_top": False, "block": "bottleneck", "shortcut": "B"}
    user_model = build_user_model(build_small_model("resnet", pooling="avg", **backbone_options), nested)
    with pytest.raises(keras_resnet.InputError, match=message):
        build_with_weights(user_model, **backbone_options, **options)


def test_training_image_hashes_are_copied_from_a_user_model():
    backbone = build_small_model("resnet", include_top=False, pooling="avg")
    user_model = build_user_model(backbone, nested=True, model_class=Network)
    user_model.train_image_hashes = np.array([(1, 2)], perceptual_hash.HASH_DTYPE)
    assert build_with_weights(user_model, include_top=False).train_image_hashes.tolist() == [(1, 2)]
