"""Interoperability with KerasCV and KerasHub. Needs the keras-cv and keras-hub extras, and so Keras 3.15."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import TINY_RECIPE, make_random_pixels, require_weights

import keras_resnet as kr

pytestmark = pytest.mark.slow

IMAGES = make_random_pixels(2, 128, 128, 3)
BOXES = np.float32([[[10, 20, 70, 90]], [[40, 30, 100, 80]]])
LABELS = np.float32([[0], [1]])


def build_keras_cv_retinanet(keras_cv, backbone):
    """Returns a compiled detector, and its training targets for `IMAGES`."""
    detector = keras_cv.models.RetinaNet(backbone=backbone, num_classes=2, bounding_box_format="xyxy")
    detector.compile(optimizer=keras.optimizers.SGD(1e-4), classification_loss="focal", box_loss="smoothl1")
    return detector, {"boxes": BOXES, "classes": LABELS}


def build_keras_hub_retinanet(keras_hub, backbone):
    """Returns a compiled detector, and its training targets for `IMAGES`."""
    pyramid = keras_hub.models.RetinaNetBackbone(
        image_encoder=backbone, min_level=3, max_level=7, use_p5=False
    )
    detector = keras_hub.models.RetinaNetObjectDetector(backbone=pyramid, num_classes=2, preprocessor=None)
    detector.compile(optimizer=keras.optimizers.SGD(1e-4))
    return detector, {"boxes": BOXES, "labels": LABELS}


RETINANET_BUILDERS = {"keras_cv": build_keras_cv_retinanet, "keras_hub": build_keras_hub_retinanet}


@pytest.fixture(scope="module", params=RETINANET_BUILDERS)
def retinanet(request):
    """Trains a RetinaNet with a pretrained ResNet-18 backbone for one step."""
    library = pytest.importorskip(request.param, exc_type=ImportError)
    require_weights("resnet18.a1_in1k")
    keras.utils.set_random_seed(0)
    backbone = kr.ResNet18(include_top=False, norm="frozen")
    detector, targets = RETINANET_BUILDERS[request.param](library, backbone)
    backbone_inputs = record_backbone_inputs(detector, backbone)
    losses = detector.fit(IMAGES, targets, verbose=0).history["loss"]
    return SimpleNamespace(detector=detector, backbone_inputs=backbone_inputs, losses=losses)


def record_backbone_inputs(detector, backbone):
    """Calls `detector` on `IMAGES`, and returns the input of each call of the backbone's normalization layer."""
    inputs = []
    layer_class = type(backbone.get_layer("normalize"))
    original_call = layer_class.call

    def record_call(layer, x):
        inputs.append(np.asarray(x))
        return original_call(layer, x)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(layer_class, "call", record_call)
        detector(IMAGES)
    return inputs


def test_retinanet_passes_raw_pixels_to_backbone_once(retinanet):
    assert len(retinanet.backbone_inputs) == 1
    np.testing.assert_array_equal(retinanet.backbone_inputs[0], IMAGES)


def test_retinanet_training_loss_is_finite(retinanet):
    assert np.isfinite(retinanet.losses).all()


def test_retinanet_outputs_are_unchanged_after_reload(retinanet, tmp_path):
    retinanet.detector.save(tmp_path / "detector.keras")
    loaded_detector = keras.saving.load_model(tmp_path / "detector.keras", compile=False)
    original_outputs = keras.tree.flatten(retinanet.detector(IMAGES))
    loaded_outputs = keras.tree.flatten(loaded_detector(IMAGES))
    for original, loaded in zip(original_outputs, loaded_outputs, strict=True):
        np.testing.assert_allclose(original, loaded, atol=1e-5)


def test_retinanet_predicts_boxes_for_each_image(retinanet):
    assert len(retinanet.detector.predict(IMAGES, verbose=0)["boxes"]) == 2


def test_training_accepts_keras_cv_augmentation_layer(image_directory, tmp_path):
    keras_cv = pytest.importorskip("keras_cv", exc_type=ImportError)
    layers = [keras_cv.layers.RandomSaturation((0.4, 0.6))]
    metrics = kr.train(image_directory, tmp_path, TINY_RECIPE, epochs=6, **{"augment.layers": layers})
    assert metrics["top1"] > 0.6
