"""Evaluating and inspecting classifiers: test-time augmentation, ensembles, Grad-CAM and batch norm statistics."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model, make_image, make_random_pixels
from PIL import Image

import keras_resnet as kr
from keras_resnet.models.architecture import Architecture
from keras_resnet.tasks.image_level.evaluation import extract_ten_crops
from keras_resnet.tasks.image_level.runner import build_classification_runner


def test_ten_crops_match_torchvision():
    functional = pytest.importorskip("torchvision.transforms.functional")
    image = make_image((41, 32))
    five_crops = [np.asarray(crop) for crop in functional.five_crop(image, 24)]
    expected = {view.tobytes() for crop in five_crops for view in (crop, crop[:, ::-1])}

    crops = extract_ten_crops(tf.constant(np.asarray(image)), 24).numpy()

    assert {crop.tobytes() for crop in crops} == expected


def test_dense_scores_average_the_classifier_over_every_window():
    model = build_small_model("resnet", input_shape=(8, 8, 3))
    images = np.uint8(make_random_pixels(1, 8, 12, 3))
    backbone = build_small_model("resnet", include_top=False)
    backbone.set_weights(model.get_weights()[:-2])
    feature_map = backbone(np.float32(images)).numpy()[0]
    window_features = np.stack([feature_map[:, left : left + 4].mean((0, 1)) for left in range(3)])
    expected = tf.nn.softmax(model.get_layer("fc")(window_features)).numpy().mean(0)

    scores = build_classification_runner(model).dense_score_fn(images)[0]

    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("views", ["ten_crop", "multi_scale"])
def test_tta_scores_every_example(views, classifier_run, image_directory):
    metrics = kr.evaluate(classifier_run, image_directory, views)
    assert metrics == {"top1": 1.0, "balanced_top1": 1.0, "top5": 1.0, "examples": 15}


@pytest.mark.slow
def test_ensemble_aligns_classes_by_name(classifier_run, image_directory):
    model = kr.load(classifier_run)
    architecture = Architecture.from_config(model.resnet_metadata.architecture)
    permuted_names = model.class_names[1:] + model.class_names[:1]
    permuted_model = architecture(weights=model, input_shape=(16, 16, 3), class_names=permuted_names)
    head_weights = model.get_layer("fc").get_weights()
    permuted_model.get_layer("fc").set_weights([np.roll(weight, -1, -1) * 10 for weight in head_weights])
    assert kr.evaluate([model, permuted_model, permuted_model], image_directory)["top1"] == 1


def test_class_that_is_never_predicted_has_no_precision(classifier_run, image_directory):
    model = kr.load(classifier_run)
    model.get_layer("fc").bias.assign([0, 0, 1000])  # always predicts "red"
    rows = kr.evaluate(model, image_directory, per_class=True, batch_size=4)["per_class"]
    assert [(row["class"], row["top1"], row["precision"]) for row in rows] == [
        ("blue", 0, None),
        ("green", 0, None),
        ("red", 1, 1 / 3),
    ]


def test_grad_cam_of_a_nested_backbone_equals_its_class_activation_map():
    backbone, head = build_small_model("resnet", include_top=False), keras.layers.Dense(3, "softmax")
    model = keras.Sequential(
        [keras.Input((16, 16, 3)), backbone, keras.layers.GlobalAveragePooling2D(), head]
    )
    head.kernel.assign(np.abs(head.kernel.numpy()) * 1000)
    images = make_random_pixels(2, 16, 16, 3)
    activation_maps = backbone(images).numpy() @ head.kernel.numpy()[:, 1:2]
    expected = tf.image.resize(activation_maps, (16, 16)).numpy()[..., 0]
    expected /= expected.max((1, 2), keepdims=True)
    np.testing.assert_allclose(kr.grad_cam(model, images, 1), expected, atol=1e-4)


def test_grad_cam_files_are_distinct_for_equal_file_names(classifier_run, image_directory, tmp_path):
    rows = kr.predict(classifier_run, sorted(image_directory.glob("val/*/000.jpg")), explain=tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert len({Image.open(row["picture"]).tobytes() for row in rows}) == 3


def test_layer_responses_are_standard_deviations_after_batch_norm():
    model, images = build_small_model("resnet"), make_random_pixels(70, 32, 32, 3)

    responses = kr.layer_responses(model, images)

    norm_outputs = [model.get_layer(name.replace("conv", "bn")).output for name in responses]
    expected = [np.std(output) for output in keras.Model(model.input, norm_outputs)(images)]
    assert len(responses) == 9
    assert list(responses.values()) == pytest.approx(expected, rel=1e-3)


def test_recomputed_batch_norm_statistics_match_training_mode():
    frozen_model, reference_model = build_small_model("resnet", norm="frozen"), build_small_model("resnet")
    images = make_random_pixels(16, 32, 32, 3)
    dataset = tf.data.Dataset.from_tensor_slices((images, np.zeros(16))).batch(16)

    kr.recompute_batch_norm(frozen_model, dataset)

    np.testing.assert_allclose(frozen_model(images), reference_model(images, training=True), atol=1e-4)
