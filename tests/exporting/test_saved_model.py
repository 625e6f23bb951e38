"""A classifier's SavedModel returns the predictions of its source model."""

import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from export_helpers import IMAGE, run_both_signatures
from helpers import (
    MODEL_FAMILIES,
    build_small_model,
    encode_image,
    encode_with_orientation,
    make_image,
    make_png_with_declared_size,
    require_precision,
    require_weights,
)
from server_loader import RUNTIMES, make_predict_request, read_warmup_requests, run_in_c_loader

import keras_resnet as kr
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.storage.export_directory import read_export_metadata

WORDNET_IDS = ["n01440764", "n02012849", "n03126707"]  # tench, crane (the bird), crane (the machine)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_model_family_matches_predict_in_every_server_runtime(family, tmp_path):
    model = build_small_model(family, classes=4)
    version_directory = kr.export(model, tmp_path)
    encoded_images = [
        encode_with_orientation(make_image(), 6),
        encode_image(make_image(seed=1).convert("P"), "GIF"),
        encode_image(make_image(seed=2).convert("LA"), "PNG"),
    ]
    paths = [tmp_path / f"{index}.jpg" for index in range(len(encoded_images))]
    for path, data in zip(paths, encoded_images, strict=True):
        path.write_bytes(data)
    expected_rows = kr.predict(model, paths)
    expected_scores = [row["scores"] for row in expected_rows]
    requests = [make_predict_request(*encoded_images), *read_warmup_requests(version_directory)]

    for runtime in RUNTIMES:
        response, *warmup_responses = run_in_c_loader(version_directory, requests, *runtime)
        assert response["classes"] == [row["classes"] for row in expected_rows], runtime
        np.testing.assert_allclose(response["scores"], expected_scores, atol=1e-4, err_msg=str(runtime))
        assert [outputs.get("error") for outputs in warmup_responses] == [None] * 3, runtime


@pytest.fixture(
    scope="module",
    params=RUNTIMES[::2],
    ids=lambda runtime: "newest" if runtime[0] == sys.executable else "oldest",
)
def batch_responses(request, classifier_saved_model):
    """Returns the C++ loader's responses to a "valid", a "mixed" and an "invalid" batch."""
    webp, png = encode_image(make_image(), "WEBP"), encode_image(make_image(), "PNG")
    oversized_png = make_png_with_declared_size(20_000, 20_000)
    truncated_jpeg = encode_image(make_image())[:-300]
    corrupt_png = png[:500] + bytes(20) + png[520:]
    animated_webp = encode_image(make_image(), "WEBP", save_all=True, append_images=[make_image(seed=1)])
    requests = {
        "valid": make_predict_request(webp, png),
        "mixed": make_predict_request(
            webp, oversized_png, b"text", b"", truncated_jpeg, corrupt_png, animated_webp
        ),
        "invalid": make_predict_request(oversized_png),
    }
    responses = run_in_c_loader(classifier_saved_model, requests.values(), *request.param)
    return dict(zip(requests, responses, strict=True))


@pytest.mark.slow
def test_valid_image_is_unaffected_by_invalid_images_in_its_batch(batch_responses):
    valid, mixed = batch_responses["valid"], batch_responses["mixed"]
    assert valid["indices"][1][0] >= 0
    assert mixed["scores"][0] == pytest.approx(valid["scores"][0], abs=1e-6)


@pytest.mark.slow
def test_invalid_image_gets_an_error_row(batch_responses):
    mixed = batch_responses["mixed"]
    assert mixed["indices"][1:] == [[-1] * 3] * 6
    assert all(class_names[0].startswith("refused") for class_names in mixed["classes"][1:])


@pytest.mark.slow
def test_batch_without_a_valid_image_fails_with_the_reason(batch_responses):
    assert "over the limit of 250 megapixels" in batch_responses["invalid"]["error"]


@pytest.mark.slow
def test_export_has_the_metrics_of_its_run(classifier_saved_model, classifier_run, image_directory):
    expected = kr.evaluate(classifier_run, image_directory)
    assert kr.evaluate(classifier_saved_model.parent, image_directory) == expected


def test_metadata_has_the_required_keys(classifier_saved_model):
    required_keys = {"format_version", "architecture", "preprocessing", "classes", "precision"}
    assert read_export_metadata(classifier_saved_model).keys() >= required_keys


@pytest.fixture(scope="module")
def pretrained_export(request, archive_extractor, cached_directory_factory):
    """Returns the model and the version directory for a `(model_name, precision, image_count)` parameter."""
    model_name, precision, image_count = request.param
    require_precision(precision)
    require_weights(f"{model_name}.a1_in1k")
    class_directories = sorted(archive_extractor("imagenet-sample").glob("*/"))  # each has one image
    model = kr.build(model_name)

    def export_model(directory):
        for class_directory in class_directories[:image_count]:
            shutil.copytree(class_directory, directory / "data" / class_directory.name)
        kr.export(model, directory / "export", precision, directory / "data")

    return model, cached_directory_factory(f"{model_name}-{precision}-export", export_model) / "export" / "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pretrained_export", "min_image_count", "max_top1_drop", "min_same_top1"),
    [
        pytest.param(("resnet18", "float32", 32), 26, 0, 1, id="float32"),
        pytest.param(("resnet18", "bfloat16", 250), 201, 0.005, 0.98, id="bfloat16"),
        pytest.param(("resnet50", "int8", 250), 201, 0.01, 0.93, id="int8"),
    ],
    indirect=["pretrained_export"],
)
def test_pretrained_export_preserves_accuracy(
    pretrained_export, min_image_count, max_top1_drop, min_same_top1
):
    _, version_directory = pretrained_export
    agreement = read_export_metadata(version_directory)["agreement"]
    assert agreement["images"] >= min_image_count
    assert agreement["source_top1"] - agreement["top1"] <= max_top1_drop
    assert agreement["same_top1"] >= min_same_top1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pretrained_export", "bytes_per_weight"),
    [
        pytest.param(("resnet18", "float32", 32), 4, id="float32"),
        pytest.param(("resnet18", "bfloat16", 250), 2, id="bfloat16"),
        pytest.param(("resnet50", "int8", 250), 1, id="int8"),
    ],
    indirect=["pretrained_export"],
)
def test_pretrained_export_stores_each_weight_once(pretrained_export, bytes_per_weight):
    model, version_directory = pretrained_export
    byte_count = sum(path.stat().st_size for path in version_directory.rglob("*"))
    assert byte_count < 1.3 * bytes_per_weight * model.count_params()


@pytest.mark.slow
@pytest.mark.parametrize(("logit_count", "class_names"), [(1, ["<a>", "é"]), (3, ["<a>", "é", "c"])])
def test_custom_model_is_served_with_a_softmax(logit_count, class_names, tmp_path):
    backbone = build_small_model("resnext", include_top=False)
    model = keras.Sequential(
        [
            keras.Input((24, 24, 3)),
            keras.layers.RandomFlip(),
            backbone,
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(8, "gelu"),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(logit_count),
        ]
    )
    image = make_image((24, 24))
    with open_serving_session(kr.export(model, tmp_path, class_names=class_names)) as run_signature:
        response = run_signature(make_predict_request(encode_image(image, "PNG")))

    logits = model(np.float32(image)[None], training=False)[0].numpy()
    probabilities = tf.nn.softmax(logits if logit_count > 1 else [0, logits[0]]).numpy()
    expected = dict(zip(class_names, probabilities, strict=True))
    actual = dict(zip(map(bytes.decode, response["classes"][0]), response["scores"][0], strict=True))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def wordnet_export(cached_directory_factory):
    """Returns a model that ranks class 2 first and class 0 second, its export, and a data set of class 2."""
    model = build_small_model("resnet", depths=(1, 1), class_names=WORDNET_IDS, input_shape=(16, 16, 3))
    model.get_layer("fc").bias.assign([20, 0, 40])

    def export_model(directory):
        class_directory = directory / "data" / "val" / WORDNET_IDS[2]
        class_directory.mkdir(parents=True)
        IMAGE.save(class_directory / "a.png")
        kr.export(model, directory / "export")

    directory = cached_directory_factory("wordnet-export", export_model)
    return model, directory / "export" / "1", directory / "data"


@pytest.mark.slow
def test_wordnet_ids_are_displayed_as_words(wordnet_export):
    model, version_directory, data_directory = wordnet_export
    _, bytes_response = run_both_signatures(version_directory)
    assert bytes_response["classes"][0][1] == b"tench"
    for source in (model, version_directory):
        assert kr.predict(source, data_directory)[0]["classes"][1] == "tench"


@pytest.mark.slow
def test_wordnet_ids_match_class_directories(wordnet_export):
    model, version_directory, data_directory = wordnet_export
    for source in (model, version_directory):
        assert kr.evaluate(source, data_directory)["top1"] == 1
