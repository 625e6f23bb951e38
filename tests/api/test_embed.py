"""`embed` and `Predictor.embed`."""

import errno
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import encode_image, limit_file_size, make_image
from prediction_helpers import build_classifier, run_command

import keras_resnet
from keras_resnet import InputError, Predictor
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.exporting.warmup import SignatureRequest

IMAGE = make_image((90, 70))
INPUT_SIZE_IMAGES = [make_image((32, 32), seed) for seed in range(3)]  # need no resizing


def compute_normalized_outputs(model):
    outputs = model(np.float32(INPUT_SIZE_IMAGES))
    return outputs / np.linalg.norm(outputs, axis=1, keepdims=True)


def assert_embeddings_close(model, expected):
    np.testing.assert_allclose(keras_resnet.embed(model, INPUT_SIZE_IMAGES)["vectors"], expected, atol=1e-5)


@pytest.fixture(scope="module")
def classifier():
    return build_classifier()


@pytest.fixture(scope="module")
def predictor(classifier):
    return Predictor(classifier)


@pytest.fixture(scope="module")
def backbone(classifier):
    """The classifier without its head."""
    model = build_classifier(include_top=False, pooling="avg", classes=None)
    model.set_weights(classifier.get_weights()[:-2])
    return model


@pytest.fixture(scope="module")
def pooled_features(backbone):
    return compute_normalized_outputs(backbone)


@pytest.fixture(scope="module")
def saved_model_path(classifier, tmp_path_factory):
    return keras_resnet.export(classifier, tmp_path_factory.mktemp("classifier"))


def test_classifier_embedding_is_the_pooled_features(predictor, pooled_features):
    np.testing.assert_allclose(predictor.embed(INPUT_SIZE_IMAGES), pooled_features, atol=1e-5)


def test_backbone_embedding_is_the_pooled_features(backbone, pooled_features):
    assert_embeddings_close(backbone, pooled_features)


@pytest.mark.slow
def test_exported_backbone_embedding_is_the_pooled_features(classifier, pooled_features, tmp_path):
    assert_embeddings_close(keras_resnet.export(classifier, tmp_path, backbone=True), pooled_features)


@pytest.mark.slow
def test_exported_classifier_embedding_is_the_pooled_features(saved_model_path, pooled_features):
    assert_embeddings_close(saved_model_path, pooled_features)


@pytest.mark.slow
def test_embedding_signature_returns_zeros_for_an_invalid_image(saved_model_path, pooled_features):
    encoded_images = np.array([encode_image(INPUT_SIZE_IMAGES[0], "PNG"), b"text"], object)
    with open_serving_session(saved_model_path) as run_request:
        response = run_request(SignatureRequest("embedding", "image_bytes", encoded_images))
    expected = [pooled_features[0], np.zeros_like(pooled_features[0])]
    np.testing.assert_allclose(response["embedding"], expected, atol=1e-5)
    assert response["error"][1].startswith(b"refused")


def test_user_model_embedding_is_its_normalized_output(backbone):
    user_model = keras.Sequential([keras.Input((32, 32, 3)), backbone, keras.layers.Dense(5)])
    assert_embeddings_close(user_model, compute_normalized_outputs(user_model))


def test_predictor_rejects_an_invalid_image(predictor):
    with pytest.raises(InputError, match="Image 1 cannot be used"):
        predictor.embed([INPUT_SIZE_IMAGES[0], b"text"])


def test_first_embedding_uses_the_weights_at_construction():
    model = build_classifier()
    predictor = Predictor(model)
    expected = keras_resnet.embed(model, IMAGE)["vectors"]
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    np.testing.assert_allclose(predictor.embed(IMAGE), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("run_name", ["classifier_run", "detector_run", "segmenter_run"])
def test_nearest_neighbors_have_the_same_class(run_name, image_directory, request, tmp_path, capsys):
    invalid_path, output_path = tmp_path / "invalid.jpg", tmp_path / "vectors.npz"
    invalid_path.write_text("text")
    run = request.getfixturevalue(run_name)
    assert run_command("embed", run, image_directory / "val", "--to", output_path, invalid_path) == 1
    assert "invalid.jpg" in capsys.readouterr().err
    with np.load(output_path) as archive:
        labels = np.array([Path(file).parent.name for file in archive["files"]])
        vectors = archive["vectors"]
    nearest_indices = (vectors @ vectors.T - np.eye(15)).argmax(1)
    assert np.mean(labels[nearest_indices] == labels) > 0.8


def test_only_an_earlier_output_file_is_overwritten(classifier, tmp_path):
    path = tmp_path / "vectors.npz"
    for image_count in (1, 2):
        keras_resnet.embed(classifier, [IMAGE] * image_count, path)
    assert len(np.load(path)["vectors"]) == 2
    np.savez(path, files=[], vectors=[])
    with pytest.raises(InputError, match="not replaced"):
        keras_resnet.embed(classifier, IMAGE, path)


@pytest.mark.slow
def test_failed_write_leaves_no_partial_file(classifier, tmp_path):
    image_path, output_path = tmp_path / "image.png", tmp_path / "output" / "vectors.npz"
    make_image().save(image_path)
    output_path.parent.mkdir()
    with pytest.raises(OSError) as error_info, limit_file_size(20):
        keras_resnet.embed(classifier, image_path, to=output_path)
    assert list(output_path.parent.iterdir()) == []
    assert error_info.value.errno == errno.EFBIG
    assert error_info.value.filename == str(output_path)
