"""A `Network` keeps its outputs and metadata when it is cloned or saved."""

import keras
import pytest
from helpers import build_small_model, require_weights
from model_helpers import assert_tensors_close, call_unfolded, mark_slow_except

import keras_resnet


def clone_with_weights(model, directory):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def reload_from_h5(model, directory):
    model.save(directory / "model.h5")
    return keras.saving.load_model(directory / "model.h5")


def reload_from_nested_h5(model, directory):
    return reload_from_h5(keras.Sequential([keras.Input((16, 16, 3)), model]), directory).layers[0]


@pytest.fixture(scope="module", params=mark_slow_except(["resnet-d-se", "res2net", "densenet"], "densenet"))
def source_model(request):
    return build_small_model(request.param, input_shape=(16, 16, 3), class_names=["a", "b"], norm="frozen")


@pytest.mark.parametrize("copy_model", [clone_with_weights, reload_from_h5, reload_from_nested_h5])
def test_copy_is_equivalent_to_its_source(source_model, copy_model, tmp_path):
    copied_model = copy_model(source_model, tmp_path)
    assert_tensors_close(call_unfolded(copied_model), call_unfolded(source_model))
    assert copied_model.class_names == ["a", "b"]
    assert copied_model.pyramid_outputs.keys() == source_model.pyramid_outputs.keys()
    assert len(copied_model.trainable_weights) == len(source_model.trainable_weights)


@pytest.mark.slow
def test_keras_file_keeps_checkpoint_metadata(tmp_path):
    require_weights("resnet18.a1_in1k")
    keras_resnet.ResNet18().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    expected = keras_resnet.Preprocessing(resize=235, interpolation="bicubic")
    assert keras_resnet.preprocessing_of(model) == expected
    assert model.class_names[1] == "goldfish"
