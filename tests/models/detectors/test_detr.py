"""DETR: parity with transformers, pseudo-labeling, saving and export."""

import json
import shutil

import keras
import numpy as np
import pytest
from helpers import build_small_model, make_random_pixels, require_weights
from PIL import Image
from server_loader import RUNTIMES, make_predict_request, run_in_c_loader

import keras_resnet
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.config.pretrained_weights import DETR_CHECKPOINT
from keras_resnet.utils import coco


@pytest.fixture(scope="module")
def pretrained_detr():
    require_weights(DETR_CHECKPOINT.name)
    return keras_resnet.load("DETR-ResNet50")


@pytest.fixture(scope="module")
def transformers_detr(pretrained_detr):
    """Depends on `pretrained_detr`, which skips the test if the checkpoint is unavailable."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    return transformers.DetrForObjectDetection.from_pretrained(DETR_CHECKPOINT.repository).eval()


@pytest.fixture(scope="module")
def coco_image_paths(archive_extractor):
    return sorted(archive_extractor("coco-yolo").rglob("*.jpg"))


@pytest.fixture(scope="module")
def pseudo_labeled_dataset(pretrained_detr, coco_image_paths, tmp_path_factory):
    """Returns a directory with two images and the COCO file that `predict` wrote, and the rows it returned."""
    directory = tmp_path_factory.mktemp("pseudo_labels")
    image_directory = directory / "new images"
    image_directory.mkdir()
    for path in coco_image_paths[:2]:
        shutil.copy(path, image_directory)
    drawing_directory = tmp_path_factory.mktemp("drawings") / "annotated images"
    rows = keras_resnet.predict(
        pretrained_detr, image_directory, coco=directory / "labels.json", draw=drawing_directory
    )
    return directory, rows


@pytest.fixture(scope="module")
def small_detr():
    """Returns a DETR with random weights, scaled so that some queries have high scores."""
    model = keras_resnet.Detr(build_small_model("resnet", include_top=False), depth=1)
    model.image_size = 32
    for layer_name, scale in (("class_labels_classifier", 3), ("query_position_embeddings", 20)):
        layer = model.trunk.get_layer(layer_name)
        layer.set_weights([scale * weight for weight in layer.get_weights()])
    return model


@pytest.fixture(scope="module")
def small_detr_path(small_detr, tmp_path_factory):
    path = tmp_path_factory.mktemp("detr") / "detr.keras"
    small_detr.save(path)
    return path


@pytest.mark.slow
def test_raw_outputs_match_transformers(pretrained_detr, transformers_detr, coco_image_paths):
    import torch

    images = np.float32(Image.open(coco_image_paths[0]).convert("RGB").resize((611, 483)))[None]
    preprocessing = keras_resnet.preprocessing_of(pretrained_detr.backbone)
    normalized_images = np.float32((images - preprocessing.mean) / preprocessing.std)
    with torch.inference_mode():
        expected = transformers_detr(torch.tensor(normalized_images).permute(0, 3, 1, 2))
    logits, boxes = pretrained_detr.trunk(images)
    np.testing.assert_allclose(logits, expected.logits, atol=1e-3)
    np.testing.assert_allclose(boxes, expected.pred_boxes, atol=1e-3)


@pytest.mark.slow
def test_class_names_match_transformers(pretrained_detr, transformers_detr):
    expected = [transformers_detr.config.id2label[category_id] for category_id in coco.COCO_CATEGORY_IDS]
    assert pretrained_detr.class_names == expected


@pytest.mark.slow
def test_predict_returns_detections_above_the_score_threshold(pretrained_detr, pseudo_labeled_dataset):
    _, rows = pseudo_labeled_dataset
    for row in rows:
        assert row["classes"]
        assert min(row["scores"]) >= pretrained_detr.score_threshold


@pytest.mark.slow
def test_pseudo_labels_form_a_detection_dataset(pseudo_labeled_dataset):
    directory, _ = pseudo_labeled_dataset
    summary = inspect_dataset(directory)
    assert summary["task"] == "detection"
    assert sum(summary["splits"].values()) == 2


@pytest.mark.slow
def test_pseudo_labels_have_one_annotation_per_detection(pseudo_labeled_dataset):
    directory, rows = pseudo_labeled_dataset
    annotations = json.loads((directory / "labels.json").read_text())["annotations"]
    assert len(annotations) == sum(len(row["boxes"]) for row in rows)


@pytest.mark.slow
def test_evaluation_on_pseudo_labels_gives_full_ap(pretrained_detr, pseudo_labeled_dataset):
    directory, _ = pseudo_labeled_dataset
    assert keras_resnet.evaluate(pretrained_detr, directory, split="all")["ap"] > 0.99


@pytest.mark.slow
def test_existing_pseudo_labels_are_not_overwritten(pretrained_detr, pseudo_labeled_dataset):
    directory, _ = pseudo_labeled_dataset
    with pytest.raises(keras_resnet.InputError, match="may hold corrections"):
        keras_resnet.predict(pretrained_detr, directory / "new images", coco=directory / "labels.json")


@pytest.mark.slow
def test_checkpoint_loads_into_a_resnet50_backbone(pretrained_detr):
    backbone = keras_resnet.ResNet50(include_top=False, weights=DETR_CHECKPOINT.name)
    images = make_random_pixels(1, 40, 40, 3)
    np.testing.assert_allclose(backbone(images), pretrained_detr.backbone(images), atol=1e-4)


def test_checkpoint_is_rejected_for_a_classifier():
    with pytest.raises(keras_resnet.InputError, match="no classifier"):
        keras_resnet.ResNet50(weights=DETR_CHECKPOINT.name)


def test_reloaded_model_predicts_the_same_boxes(small_detr, small_detr_path):
    images = make_random_pixels(2, 20, 24, 3)
    reloaded_model = keras.saving.load_model(small_detr_path)
    np.testing.assert_allclose(reloaded_model(images)["boxes"], small_detr(images)["boxes"])


@pytest.mark.parametrize("fixture_name", ["small_detr", "small_detr_path"])
def test_training_error_suggests_the_backbone_checkpoint(
    fixture_name, detection_directory, tmp_path, request
):
    model = request.getfixturevalue(fixture_name)
    with pytest.raises(keras_resnet.InputError, match=r"cannot be fine-tuned.*--weights resnet50\.detr_coco"):
        keras_resnet.train(detection_directory, tmp_path / "run", model=model)


@pytest.mark.slow
def test_saved_model_matches_predict(small_detr, detection_directory, tmp_path, monkeypatch):
    image_path = detection_directory / "JPEGImages" / "1.jpg"
    scores = keras_resnet.predict(small_detr, image_path, min_score=0)[0]["scores"]
    # The threshold is in the widest gap between scores, so rounding errors cannot change the count.
    count = 1 + int(np.argmin(np.diff(scores)))
    monkeypatch.setattr(small_detr, "score_threshold", (scores[count - 1] + scores[count]) / 2)

    version_directory = keras_resnet.export(small_detr, tmp_path)
    (response,) = run_in_c_loader(
        version_directory, [make_predict_request(image_path.read_bytes())], *RUNTIMES[-1]
    )

    assert response["count"] == [count]
    assert set(response["indices"][0][count:]) == {-1}
    expected_scores = keras_resnet.predict(small_detr, image_path)[0]["scores"]
    np.testing.assert_allclose(response["scores"][0][:count], expected_scores, atol=1e-4)
