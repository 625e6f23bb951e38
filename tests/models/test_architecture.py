"""The builder arguments that all model families share, and their validation."""

import inspect

import keras
import numpy as np
import pytest
from helpers import MODEL_FAMILIES, build_small_model, make_random_pixels
from model_helpers import skip_weight_initialization

import keras_resnet


@pytest.fixture
def channels_first_format():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


def test_positional_arguments_match_keras_applications():
    actual = list(inspect.signature(keras_resnet.ResNet50).parameters)
    expected = list(inspect.signature(keras.applications.ResNet50).parameters)
    assert actual[:8] == expected[:8]


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_pyramid_level_is_log2_of_stride(family):
    name, options = MODEL_FAMILIES[family]
    with skip_weight_initialization():
        model = keras_resnet.build(name, False, None, input_shape=(32, 64, 3), **options)
    for level, feature_map in model.pyramid_outputs.items():
        stride = 2 ** int(level.removeprefix("P"))
        assert feature_map.shape[1:3] == (32 // stride, 64 // stride)


def test_source_of_input_tensor_becomes_the_model_input():
    inputs = keras.Input((32, 32, 3))
    model = keras_resnet.ResNet8(input_tensor=keras.layers.RandomFlip()(inputs), frozen_stages=1)
    assert model.input is inputs


@pytest.mark.slow
def test_frozen_norm_stays_frozen_in_a_reloaded_outer_model(tmp_path):
    backbone = build_small_model("resnet", include_top=False, pooling="avg", norm="frozen")
    assert {weight.name for weight in backbone.trainable_weights} == {"kernel"}
    keras.Sequential([keras.Input((8, 8, 3)), backbone, keras.layers.Dense(2)]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.trainable = False
    model.trainable = True
    initial_weights = model.get_weights()

    model.compile("sgd", "mse")
    model.fit(make_random_pixels(4, 8, 8, 3), np.ones((4, 2)), verbose=0)

    pairs = zip(model.weights, initial_weights, strict=True)
    updated_names = {weight.name for weight, initial in pairs if (weight.numpy() != initial).any()}
    assert updated_names == {"kernel", "bias"}


def test_frozen_stages_stay_frozen_after_reload(tmp_path):
    build_small_model("resnet", frozen_stages=1).save(tmp_path / "model.keras")
    model = keras_resnet.load(tmp_path / "model.keras")
    layer_names = {weight.path.split("/")[0] for weight in model.trainable_weights}
    assert {name.split("_")[0] for name in layer_names} == {"layer2", "fc"}


@pytest.mark.usefixtures("channels_first_format")
def test_channels_first_input_shape_is_rejected():
    with pytest.raises(keras_resnet.InputError, match="channels_last"):
        keras_resnet.ResNet8(input_shape=(3, 32, 32))


@pytest.mark.usefixtures("channels_first_format")
def test_channels_first_input_tensor_is_rejected():
    with pytest.raises(keras_resnet.InputError, match="channels_last"):
        keras_resnet.ResNet8(input_tensor=keras.Input((1, None, None)))


@pytest.mark.usefixtures("channels_first_format")
def test_default_input_shape_ignores_the_global_data_format():
    assert keras_resnet.ResNet8().input_shape == (None, 32, 32, 3)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: keras_resnet.build("resnet51"), "Did you mean resnet5"),
        (lambda: keras_resnet.ResNet34(shortcut="A"), "shortcut='B'.*weights=None"),
        (lambda: keras_resnet.ResNet50(stride_in="1x1"), "stride_in='3x3'"),
        (lambda: keras_resnet.ResNet50(classes=5), "1000 classes"),
        (lambda: keras_resnet.ResNet50(weights="resnet18.a1_in1k"), "the model resnet18"),
        (lambda: keras_resnet.Res2Net50(weights="imagenet"), "res2net50_26w_4s.in1k"),
        (lambda: keras_resnet.ResNet18(weights=None, stride_in="1x1"), "does not apply to basic blocks"),
        (lambda: keras_resnet.DenseNet121(output_stride=16), "Unknown option for densenet121"),
        (lambda: keras_resnet.IResNet18(zero_init_residual=True), "does not apply"),
        (lambda: keras_resnet.Plain20(stochastic_depth=0.1), "plain network"),
        (lambda: keras_resnet.ResNet(depths=(1, 1))(), "one positive width per stage"),
    ],
)
def test_invalid_argument_raises_input_error(build_model, message):
    with pytest.raises(keras_resnet.InputError, match=message):
        build_model()
