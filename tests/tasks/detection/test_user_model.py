"""`train` with a `FasterRCNN` that the user has built."""

from types import SimpleNamespace

import keras
import pytest
from helpers import SMALL_DETECTOR_OVERRIDES, read_run_history

import keras_resnet as kr

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def user_detector_run(detection_directory, tmp_path_factory):
    """Trains for one epoch on two replicas, with a `History` callback and class names that are not sorted."""
    keras.utils.set_random_seed(0)
    detector_options = {
        key.removeprefix("detector."): value
        for key, value in SMALL_DETECTOR_OVERRIDES.items()
        if key.startswith("detector.")
    }
    backbone = kr.ResNet8(include_top=False)
    model = kr.FasterRCNN(backbone, ["red", "blue"], image_size=64, longest_side=96, **detector_options)
    initial_kernel = model.head.get_weights()[0]
    callback = keras.callbacks.History()
    directory = tmp_path_factory.mktemp("user_detector")
    kr.train(detection_directory, directory, model=model, callbacks=[callback], epochs=1, cpu_replicas=2)
    return SimpleNamespace(model=model, initial_kernel=initial_kernel, callback=callback, directory=directory)


def test_detector_is_trained_in_place(user_detector_run):
    kernel = user_detector_run.model.head.get_weights()[0]
    assert (kernel != user_detector_run.initial_kernel).any()


def test_callback_receives_validation_ap(user_detector_run):
    expected = read_run_history(user_detector_run.directory)[0]["val_ap"]
    assert user_detector_run.callback.history["val_ap"] == [expected]


def test_detector_keeps_class_order(user_detector_run):
    assert kr.load(user_detector_run.directory).class_names == ["red", "blue"]
