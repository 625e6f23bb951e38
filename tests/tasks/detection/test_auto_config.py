"""The values of the default detection recipe that are resolved from the training boxes."""

import pytest
from helpers import format_voc_xml, require_weights
from PIL import Image
from task_helpers import draw_rectangle, make_flip_dataset, open_train_split, write_shape_dataset

import keras_resnet as kr
from keras_resnet.runs.recipe_resolution import resolve_recipe
from keras_resnet.tasks.detection import auto_config
from keras_resnet.tasks.registry import get_task
from keras_resnet.training.strategy import Cluster


def draw_arrow(canvas, class_name, box):
    x0, y0, x1, y1 = box
    tip_x, base_x = (x0, x1) if class_name == "left" else (x1, x0)
    canvas.polygon([(tip_x, (y0 + y1) / 2), (base_x, y0), (base_x, y1)], "white")


def resolve_auto_values(split, **overrides):
    require_weights("resnet18.a1_in1k")
    task = get_task("detection")
    recipe, model_init = resolve_recipe(None, task, overrides)
    return task.resolve_auto_values(recipe, model_init, split, split, Cluster(), "float32").values


@pytest.fixture(scope="module")
def small_object_values(tmp_path_factory):
    """The auto values for 10x30 red and blue rectangles in 900x700 images."""
    root = tmp_path_factory.mktemp("rectangles")
    return resolve_auto_values(
        write_shape_dataset(root, (900, 700), (10, 30), ["red", "blue"], draw_rectangle)
    )


@pytest.fixture(scope="module")
def large_object_values(tmp_path_factory):
    """The auto values for 60x40 left and right arrows in 200x120 images."""
    root = tmp_path_factory.mktemp("arrows")
    return resolve_auto_values(write_shape_dataset(root, (200, 120), (60, 40), ["left", "right"], draw_arrow))


@pytest.mark.slow
def test_image_size_is_larger_for_small_objects(small_object_values, large_object_values):
    assert small_object_values["image_size"] >= 700
    assert large_object_values["image_size"] <= 320


@pytest.mark.slow
def test_training_crops_are_enabled_only_for_small_objects(small_object_values, large_object_values):
    assert small_object_values["augment.window"] < 400
    assert large_object_values["augment.window"] is None


@pytest.mark.slow
def test_anchors_fit_the_boxes(small_object_values, large_object_values):
    assert small_object_values["detector.anchor_sizes"][0] < 24
    assert large_object_values["detector.anchor_sizes"][0] > 24
    assert small_object_values["detector.anchor_ratios"][1] == pytest.approx(3, abs=0.1)
    assert large_object_values["detector.anchor_ratios"][1] == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.slow
def test_flips_are_disabled_only_for_mirrored_classes(small_object_values, large_object_values):
    assert small_object_values["augment.flip"] is True
    assert large_object_values["augment.flip"] is False


@pytest.mark.slow
def test_overrides_constrain_the_remaining_auto_values(detection_directory):
    overrides = {"image_size": 64, "epochs": 2, "augment.flip": False}
    values = resolve_auto_values(open_train_split(detection_directory), **overrides)
    assert not overrides.keys() & values.keys()
    assert 20 <= values["detector.anchor_sizes"][0] < 30


def test_untrained_backbone_detects_a_mirrored_pair_among_many_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(auto_config, "_FLIP_MAX_IMAGES", 12)  # two for each class
    images, labels = make_flip_dataset(4, has_mirrored_pair=True)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        annotation = format_voc_xml([(f"class {label}", 5, 5, 28, 28)], (32, 32), f"{index}.png")
        (tmp_path / f"{index}.xml").write_text(annotation)
    backbone = kr.ResNet8(include_top=False, widths=(4, 4, 4), stem_width=4)
    assert auto_config.is_detection_flip_sensitive(backbone, open_train_split(tmp_path), "float32")
