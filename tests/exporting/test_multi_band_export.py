"""The exports of multi-band models, which take arrays of raw values."""

import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import require_precision
from multi_band_models import (
    BAND_RANGES,
    TASK_NAMES,
    build_band_model,
    export_band_model,
    make_band_image,
    write_band_tiff,
)
from runtime_helpers import predict_probabilities, require_runtime, run_model_file
from server_loader import RUNTIMES as SERVER_RUNTIMES, SERVER_PYTHON, run_in_c_loader

import keras_resnet as kr
from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.exporting.target import RUNTIMES
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.image import bands, graph_bands
from keras_resnet.storage.export_directory import read_export_metadata


def make_raw_values():
    """Returns a float32 image in which some pixels have no data."""
    values = np.float32(make_band_image())
    values[10:14, 20:24] = np.reshape([np.nan, np.inf, -9999, 3e38], (4, 1, 1))
    return values


def test_graph_scaling_matches_numpy():
    values = make_raw_values()
    np.testing.assert_array_equal(
        graph_bands.scale_raw_values(tf.constant(values), BAND_RANGES), bands.scale_bands(values, BAND_RANGES)
    )


def test_raw_values_scale_back_to_their_pixels():
    band_ranges = (None, (0, 65535), (-0.003, 0.004), (273.1, 274.9), (-1e9, 1e9))
    pixels = np.arange(256, dtype=np.uint8)[:, None].repeat(len(band_ranges), 1)
    values = tf.constant(graph_bands.to_raw_values(pixels, band_ranges))
    np.testing.assert_array_equal(graph_bands.scale_raw_values(values, band_ranges), pixels)


@pytest.mark.slow
@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_model_export_and_default_signature_agree(task_name, cached_directory_factory, tmp_path):
    model, version_directory = (
        build_band_model(task_name),
        export_band_model(task_name, cached_directory_factory),
    )
    values = make_raw_values()
    path = write_band_tiff(tmp_path / "scene.tif", values)
    options = {"masks": True} if task_name == "segmentation" else {}
    (expected,) = kr.predict(model, path, **options)
    (row,) = kr.predict(version_directory, path, **options)
    with open_serving_session(version_directory) as run_signature:
        response = run_signature(
            SignatureRequest("serving_default", "images", np.stack([values[::-1], values]))
        )

    assert read_export_metadata(version_directory)["preprocessing"]["value_range"] == list(
        map(list, BAND_RANGES)
    )
    if task_name == "segmentation":
        assert len(np.unique(expected["mask"])) > 1
        for mask in (row["mask"], tf.io.decode_png(response["mask_bytes"][1])[..., 0]):
            assert np.mean(mask == expected["mask"]) > 0.998
        return
    key = {"regression": "values", "detection": "boxes"}.get(task_name, "scores")
    assert expected[key]
    np.testing.assert_allclose(row[key], expected[key], atol=1e-3)
    np.testing.assert_allclose(response[key][1][: len(expected[key])], expected[key], atol=1e-3)


@pytest.mark.slow
def test_serving_runtime_rejects_another_band_count(cached_directory_factory):
    model, version_directory = (
        build_band_model("classification"),
        export_band_model("classification", cached_directory_factory),
    )
    images = np.float32(make_band_image())[None]
    requests = [
        SignatureRequest("embedding", "images", images),
        SignatureRequest("serving_default", "images", np.ascontiguousarray(images[..., :1])),
    ]
    embedding, rejected = run_in_c_loader(
        version_directory, requests, *SERVER_RUNTIMES[2 if SERVER_PYTHON else 0]
    )
    np.testing.assert_allclose(embedding["embedding"], kr.embed(model, images)["vectors"], atol=1e-4)
    assert "[?,?,?,13]" in rejected["error"]


@pytest.mark.slow
def test_export_check_detects_incorrect_band_scaling(monkeypatch, tmp_path):
    scale_raw_values = graph_bands.scale_raw_values
    monkeypatch.setattr(
        graph_bands,
        "scale_raw_values",
        lambda values, ranges: scale_raw_values(values, (*ranges[:-1], ranges[0])),
    )
    with pytest.raises(kr.InputError, match="its two signatures disagree"):
        kr.export(build_band_model("classification"), tmp_path)


@pytest.mark.slow
def test_backbone_export_embeds_like_the_model(tmp_path):
    model, values = build_band_model("classification"), make_band_image()
    version_directory = kr.export(model, tmp_path, backbone=True)
    np.testing.assert_allclose(
        kr.embed(version_directory, values)["vectors"], kr.embed(model, values)["vectors"], atol=1e-4
    )


@pytest.mark.slow
def test_int8_export_is_calibrated_and_evaluated_on_tiffs(tmp_path):
    require_precision("int8")
    model, data_directory = build_band_model("classification"), tmp_path / "data"
    for index in range(12):
        write_band_tiff(
            data_directory / "abc"[index % 3] / f"{index}.tif", make_band_image(30 + 2 * index, seed=index)
        )
    version_directory = kr.export(model, tmp_path / "export", "int8", data_directory, max_drop=1)
    agreement = read_export_metadata(version_directory)["agreement"]
    assert agreement["images"] == 6
    assert agreement["largest_difference"] < 0.05
    assert kr.evaluate(version_directory, data_directory)["examples"] == 12


@pytest.mark.slow
@pytest.mark.parametrize("runtime_name", RUNTIMES)
def test_classifier_file_scales_raw_values(runtime_name, tmp_path):
    require_runtime(runtime_name)
    model, values = build_band_model("classification"), make_raw_values()
    path = kr.export(model, tmp_path / f"net{RUNTIMES[runtime_name].suffix}")
    probabilities, properties = run_model_file(path, values[None])
    np.testing.assert_allclose(probabilities, predict_probabilities(model, values), atol=2e-4)
    assert json.loads(properties["preprocessing"])["value_range"] == list(map(list, BAND_RANGES))


@pytest.mark.slow
def test_segmenter_file_scales_raw_values(tmp_path):
    require_runtime("onnx")
    model, values = build_band_model("segmentation"), make_raw_values()
    probabilities, _ = run_model_file(kr.export(model, tmp_path / "net.onnx"), values[None])
    (expected,) = kr.predict(model, values, masks=True)
    assert np.mean(probabilities[0].argmax(-1) == expected["mask"]) > 0.995
