"""Warm starts: `train --model RUN` updates a trained model, and keeps its head and its preprocessing."""

import contextlib
import io
import json
import shlex
import shutil
import signal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import (
    CLASS_COLORS,
    SMALL_SEGMENTER_RECIPE,
    TINY_RECIPE,
    compute_max_weight_difference,
    interrupt_after_steps,
    make_image,
    read_run_history,
    write_classification_dataset,
)
from PIL import Image

import keras_resnet as kr
from keras_resnet.cli import main
from keras_resnet.graph.introspection import preprocessing_of

pytestmark = pytest.mark.slow

# One step at a negligible learning rate, so that the saved weights are the initial weights of the update.
NO_TRAINING_OVERRIDES = {"iterations": 1, "optimizer.rate": 1e-12, "frozen_norm": True, "calibrate": False}


def read_run_metadata(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def copy_with_new_images(source, destination, class_name="red", color=CLASS_COLORS["red"], image_count=4):
    """Copies a classification dataset, and adds `image_count` images of `class_name` to each split."""
    shutil.copytree(source, destination)
    for split_index, split in enumerate(("train", "val")):
        class_directory = destination / split / class_name
        class_directory.mkdir(exist_ok=True)
        for index in range(image_count):
            seed = 1000 + 100 * split_index + index
            make_image((40, 32), seed, color, 40).save(class_directory / f"new{index}.jpg")
    return destination


def make_color_arrays(image_count, seed):
    """Returns noisy images of one color each, and those colors with shape (image_count, 3)."""
    colors = np.random.default_rng(seed).uniform(40, 215, (image_count, 3))
    images = [make_image((16, 16), 100 * seed + index, color, 20) for index, color in enumerate(colors)]
    return np.stack(images), colors


@pytest.fixture(scope="module")
def suggested_update(classifier_run, image_directory, tmp_path_factory):
    """Runs the command that `train` suggests when the data of a finished run has changed."""
    keras.utils.set_random_seed(0)
    root = tmp_path_factory.mktemp("suggested_update")
    data = copy_with_new_images(image_directory, root / "new images")  # the space needs shell quoting
    source_run = shutil.copytree(classifier_run, root / "source")
    with pytest.raises(kr.InputError, match="To update its model") as error:
        kr.train(data, source_run, TINY_RECIPE, epochs=8)
    command = str(error.value).splitlines()[-1]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_status = main.run_cli(shlex.split(command)[1:])
    assert exit_status == 0, stderr.getvalue()
    return SimpleNamespace(data=data, directory=root / "source-2", log=stderr.getvalue())


def test_update_logs_kept_classes(suggested_update):
    expected = "kept all layers, and the head for blue, green, red. The preprocessing is unchanged."
    assert expected in suggested_update.log


def test_update_keeps_preprocessing(suggested_update, classifier_run):
    assert preprocessing_of(kr.load(suggested_update.directory)) == preprocessing_of(kr.load(classifier_run))


def test_update_starts_at_source_model_accuracy(suggested_update, classifier_run):
    evaluation = json.loads((suggested_update.directory / "evaluation.json").read_text())
    initial_top1 = evaluation["scoring"]["head_alone"]["top1"]
    assert initial_top1 == kr.evaluate(classifier_run, suggested_update.data)["top1"]
    assert initial_top1 > 0.9


def test_update_scales_down_source_schedule(suggested_update):
    recipe = read_run_metadata(suggested_update.directory)["recipe"]
    assert recipe["epochs"] == 2
    assert recipe["optimizer.rate"] == 0.015


def test_update_inherits_source_augmentation(suggested_update):
    assert read_run_metadata(suggested_update.directory)["recipe"]["augment.pad"] == 2


def test_diverged_update_saves_source_model(classifier_run, image_directory, tmp_path):
    kr.train(image_directory, tmp_path, model=classifier_run, epochs=1, **{"optimizer.rate": 30.0})
    assert read_run_history(tmp_path)[0]["val_top1"] < 0.9
    assert compute_max_weight_difference(tmp_path, classifier_run) == 0
    assert "the model before the update" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def changed_classes_update(classifier_run, image_directory, tmp_path_factory):
    """Updates the classifier on two replicas, with data that adds the class cyan and lacks the class red."""
    keras.utils.set_random_seed(0)
    root = tmp_path_factory.mktemp("changed_classes")
    data = copy_with_new_images(image_directory, root / "data", "cyan", (40, 200, 200), image_count=12)
    shutil.rmtree(data / "train/red")
    shutil.rmtree(data / "val/red")
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        metrics = kr.train(data, root / "run", model=classifier_run, cpu_replicas=2, **NO_TRAINING_OVERRIDES)
    return SimpleNamespace(model=kr.load(root / "run"), metrics=metrics, log=stderr.getvalue())


def test_shared_classes_keep_their_head_columns(changed_classes_update, classifier_run):
    model = changed_classes_update.model
    assert model.class_names == ["blue", "cyan", "green"]
    kernel = model.get_layer("fc").kernel.numpy()
    source_kernel = kr.load(classifier_run).get_layer("fc").kernel.numpy()
    np.testing.assert_allclose(kernel[:, [0, 2]], source_kernel[:, :2], atol=1e-6)


def test_added_class_is_fitted_before_training(changed_classes_update):
    assert changed_classes_update.metrics["balanced_top1"] > 0.85


def test_added_class_is_logged(changed_classes_update):
    assert "Added 1 output: cyan." in changed_classes_update.log


def test_removed_class_is_logged(changed_classes_update):
    assert "no example of red, which the updated model will no longer predict" in changed_classes_update.log


def test_disjoint_classes_disable_warm_start(classifier_run, tmp_path, capsys):
    data = write_classification_dataset(
        tmp_path / "data", (("train", 4),), class_names=("cat", "dog"), image_size=(36, 36)
    )
    kr.train(data, tmp_path / "run", TINY_RECIPE, model=classifier_run, epochs=1)
    assert "warm_start" not in read_run_metadata(tmp_path / "run")
    assert "No warm start: none of the data's classes" in capsys.readouterr().err


@pytest.fixture(scope="module")
def resumed_update(classifier_run, image_directory, tmp_path_factory):
    """Interrupts an update with SIGTERM after step 3, and resumes it."""
    keras.utils.set_random_seed(0)
    root = tmp_path_factory.mktemp("resumed_update")
    data = copy_with_new_images(image_directory, root / "data")
    with pytest.MonkeyPatch.context() as monkeypatch:
        interrupt_after_steps(monkeypatch, {3: signal.SIGTERM})
        with pytest.raises(SystemExit):
            kr.train(data, root / "run", model=classifier_run)
    kr.train(data, root / "run", model=classifier_run)
    return SimpleNamespace(data=data, directory=root / "run")


def test_resumed_update_matches_uninterrupted_update(resumed_update, classifier_run, tmp_path):
    kr.train(resumed_update.data, tmp_path, model=classifier_run)
    assert compute_max_weight_difference(resumed_update.directory, tmp_path) < 1e-6


def test_second_update_does_not_shorten_schedule_again(resumed_update, tmp_path):
    kr.train(resumed_update.data, tmp_path, model=resumed_update.directory)
    first_recipe = read_run_metadata(resumed_update.directory)["recipe"]
    second_recipe = read_run_metadata(tmp_path)["recipe"]
    assert second_recipe["epochs"] == first_recipe["epochs"]
    assert second_recipe["optimizer.rate"] == first_recipe["optimizer.rate"]


def build_two_output_cnn():
    return keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            keras.layers.Rescaling(1 / 64, -2),
            keras.layers.Conv2D(6, 3),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(2),
        ]
    )


@pytest.mark.parametrize("task", ["multi_label", "regression"])
@pytest.mark.parametrize("is_user_model", [False, True])
def test_outputs_are_matched_by_name(task, is_user_model, tmp_path):
    def make_labels(colors):
        return colors > 128 if task == "multi_label" else colors * [1, 100, 0.01]

    model = build_two_output_cnn() if is_user_model else "resnet8"
    source_run, updated_run = tmp_path / "source", tmp_path / "updated"
    images, colors = make_color_arrays(32, seed=1)
    labels = make_labels(colors)[:, :2]
    kr.train(
        (images, labels), source_run, model=model, task=task, class_names=["r", "g"], epochs=2, image_size=16
    )

    images, colors = make_color_arrays(32, seed=2)
    labels = make_labels(colors)[:, ::-1]
    overrides = NO_TRAINING_OVERRIDES | {"frozen_norm": not is_user_model}
    kr.train(
        (images, labels), updated_run, model=source_run, task=task, class_names=["b", "g", "r"], **overrides
    )

    source_outputs = kr.load(source_run)(np.float32(images)).numpy()
    updated_outputs = kr.load(updated_run)(np.float32(images)).numpy()
    np.testing.assert_allclose(updated_outputs[:, [2, 1]], source_outputs, rtol=1e-3, atol=1e-4)
    assert np.corrcoef(updated_outputs[:, 0], labels[:, 0])[0, 1] > 0.6


def test_model_object_outputs_are_reordered_in_place(classifier_run, image_directory, tmp_path):
    model = kr.load(classifier_run)
    class_names = ["red", "blue", "green"]
    paths = sorted(image_directory.glob("val/*/*.jpg"))
    images = np.stack([Image.open(path).resize((16, 16)) for path in paths])
    labels = np.array([class_names.index(path.parent.name) for path in paths])
    source_outputs = model(np.float32(images)).numpy()
    kr.train((images, labels), tmp_path, model=model, class_names=class_names, **NO_TRAINING_OVERRIDES)
    np.testing.assert_allclose(model(np.float32(images)), source_outputs[:, [2, 0, 1]], atol=1e-4)


@pytest.fixture(scope="module")
def updated_detector(detector_run, detection_directory, tmp_path_factory):
    """Updates the detector with data that adds the class green, and loads the result."""
    keras.utils.set_random_seed(0)
    root = tmp_path_factory.mktemp("updated_detector")
    data = shutil.copytree(detection_directory, root / "data")
    for index in range(4):
        make_image(seed=100 + index).save(data / f"JPEGImages/new{index}.jpg")
        annotation = (data / f"Annotations/{index}.xml").read_text().replace("red", "green")
        (data / f"Annotations/new{index}.xml").write_text(annotation)
    kr.train(data, root / "run", model=detector_run, **NO_TRAINING_OVERRIDES)
    return kr.load(root / "run")


@pytest.fixture(scope="module")
def source_detector(detector_run):
    return kr.load(detector_run)


def test_detector_update_adds_class(updated_detector):
    assert updated_detector.class_names == ["blue", "green", "red"]


def test_detector_update_keeps_settings(updated_detector, source_detector):
    assert updated_detector.settings == source_detector.settings
    assert updated_detector.image_size == source_detector.image_size


def test_detector_update_keeps_detections(updated_detector, source_detector, detection_directory):
    image_path = detection_directory / "JPEGImages/0.jpg"
    (expected,) = kr.predict(source_detector, image_path)
    (actual,) = kr.predict(updated_detector, image_path)
    assert sorted(expected["classes"]) == ["blue", "red"]
    assert sorted(actual["classes"]) == ["blue", "red"]
    np.testing.assert_allclose(sorted(actual["boxes"]), sorted(expected["boxes"]), atol=1)


@pytest.fixture(scope="module")
def updated_segmenter_run(segmenter_run, segmentation_directory, tmp_path_factory):
    """Updates the segmenter with data that inserts a class at index 1."""
    keras.utils.set_random_seed(0)
    root = tmp_path_factory.mktemp("updated_segmenter")
    data = shutil.copytree(segmentation_directory, root / "data")
    (data / "classes.txt").write_text("field\nhouse\n<b>pond\nroad")
    for path in data.glob("*/masks/*.png"):
        mask = np.array(Image.open(path))
        mask[(mask > 0) & (mask < 255)] += 1
        mask[-4:, :4] = 1
        Image.fromarray(mask).save(path)
    kr.train(data, root / "run", model=segmenter_run, **NO_TRAINING_OVERRIDES)
    return root / "run"


def test_segmenter_update_keeps_masks(updated_segmenter_run, segmenter_run, segmentation_directory):
    image_path = segmentation_directory / "val/images/12.png"
    (source_prediction,) = kr.predict(segmenter_run, image_path, masks=True)
    (updated_prediction,) = kr.predict(updated_segmenter_run, image_path, masks=True)
    assert len(np.unique(source_prediction["mask"])) > 1
    new_class_indices = np.array([0, 2, 3])
    np.testing.assert_array_equal(updated_prediction["mask"], new_class_indices[source_prediction["mask"]])


def test_segmenter_update_keeps_image_size(updated_segmenter_run):
    recipe = read_run_metadata(updated_segmenter_run)["recipe"]
    assert recipe["image_size"] == SMALL_SEGMENTER_RECIPE.image_size
