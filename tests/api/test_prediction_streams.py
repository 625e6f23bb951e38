"""An iterator of images is read one item at a time, and a multi-frame file is reported."""

import gc
import io
import itertools
import json
import weakref

import numpy as np
import pytest
import tifffile
from helpers import encode_image, make_image
from PIL import Image, ImageSequence
from prediction_helpers import build_classifier
from stored_models import extract_stored_models

import keras_resnet

FRAMES = [make_image((96, 64), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def model():
    return build_classifier()


@pytest.fixture(scope="module")
def classifier_predictor(model):
    return keras_resnet.Predictor(model)


@pytest.fixture(scope="module")
def detector_predictor(stored_models):
    return keras_resnet.Predictor(stored_models / "detector", min_score=0.0)


@pytest.fixture(scope="module")
def segmenter_predictor(stored_models):
    return keras_resnet.Predictor(stored_models / "deeplab.keras")


@pytest.fixture(scope="module")
def stored_models(cached_directory_factory):
    return cached_directory_factory("stored_models", extract_stored_models)


def generate_frames_in_one_buffer():
    buffer = np.zeros((64, 96, 3), np.uint8)
    for frame in FRAMES:
        buffer[:] = frame
        yield buffer


def encode_frames(image_format):
    first_frame, *other_frames = (
        frame.copy() for frame in FRAMES
    )  # Pillow keeps encoder settings on an image
    return encode_image(first_frame, image_format, save_all=True, append_images=other_frames)


def get_scores(rows):
    return [row.get("scores", row.get("shares")) for row in rows]


def assert_rows_match(rows, expected_rows):
    scores, expected = get_scores(rows), get_scores(expected_rows)
    assert expected[0] != expected[-1]
    assert scores == [pytest.approx(values, abs=1e-5) for values in expected]


@pytest.mark.parametrize(
    "model_kind",
    [
        "classifier",
        pytest.param("detector", marks=pytest.mark.slow),
        pytest.param("segmenter", marks=pytest.mark.slow),
    ],
)
def test_reused_buffer_is_predicted_per_frame(model_kind, request):
    predictor = request.getfixturevalue(f"{model_kind}_predictor")
    assert_rows_match(list(predictor.rows(generate_frames_in_one_buffer())), predictor(FRAMES))


def test_image_sequence_is_predicted_per_page(classifier_predictor):
    pages = ImageSequence.Iterator(Image.open(io.BytesIO(encode_frames("TIFF"))))
    assert_rows_match(classifier_predictor(pages), classifier_predictor(FRAMES))


@pytest.mark.slow
def test_overwritten_file_is_predicted_per_version(model, classifier_predictor, tmp_path):
    def generate_paths():
        for frame in FRAMES:
            frame.save(tmp_path / "frame.png")
            yield tmp_path / "frame.png"

    assert_rows_match(keras_resnet.predict(model, generate_paths()), classifier_predictor(FRAMES))


def test_reused_buffer_is_embedded_per_frame(model, classifier_predictor):
    expected = classifier_predictor.embed(FRAMES)
    result = keras_resnet.embed(model, generate_frames_in_one_buffer())
    np.testing.assert_allclose(
        classifier_predictor.embed(generate_frames_in_one_buffer()), expected, atol=1e-5
    )
    np.testing.assert_allclose(result["vectors"], expected, atol=1e-5)
    assert result["files"] == ["image 0", "image 1", "image 2"]


@pytest.mark.parametrize("frame", [FRAMES[0], b"not an image"], ids=["valid", "invalid"])
def test_row_is_yielded_before_the_next_frame_is_requested(frame, classifier_predictor):
    frames = itertools.repeat(frame, 100)
    next(classifier_predictor.rows(frames))
    assert len(list(frames)) == 99


def test_earlier_frames_are_released(classifier_predictor):
    references = []

    def generate_frames():
        for _ in range(20):
            frame = FRAMES[0].copy()
            references.append(weakref.ref(frame))
            yield frame

    rows = classifier_predictor.rows(generate_frames())
    assert len(list(itertools.islice(rows, 15))) == 15
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 2


def test_empty_directory_in_an_iterator_is_skipped(classifier_predictor, tmp_path):
    assert len(classifier_predictor(iter([tmp_path, FRAMES[0]]))) == 1


def test_iterator_of_only_empty_directories_is_an_error(classifier_predictor, tmp_path):
    with pytest.raises(keras_resnet.InputError, match="no images"):
        classifier_predictor(iter([tmp_path]))


@pytest.mark.slow
def test_path_iterator_writes_one_coco_file(detector_predictor, tmp_path):
    for index, frame in enumerate(FRAMES):
        frame.save(tmp_path / f"{index}.png")
    detector_predictor(tmp_path.glob("*.png"), coco=tmp_path / "boxes.json")
    assert len(json.loads((tmp_path / "boxes.json").read_text())["images"]) == 3


def test_coco_rejects_an_in_memory_stream_at_its_first_frame(detector_predictor, tmp_path):
    frames = itertools.repeat(FRAMES[0], 100)
    with pytest.raises(keras_resnet.InputError, match="images in memory"):
        detector_predictor(frames, coco=tmp_path / "boxes.json")
    assert len(list(frames)) == 99


@pytest.mark.parametrize(
    "image_format", ["TIFF", *(pytest.param(name, marks=pytest.mark.slow) for name in ("GIF", "PNG", "WEBP"))]
)
def test_only_a_multi_frame_file_has_a_frame_count(image_format, classifier_predictor):
    multi_frame, single_frame = classifier_predictor(
        [encode_frames(image_format), encode_image(FRAMES[0], image_format)]
    )
    assert multi_frame["frame_count"] == 3
    assert "frame_count" not in single_frame


def test_previews_are_not_counted_as_frames(classifier_predictor, tmp_path):
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as writer:
        writer.write(np.array(FRAMES[0]))
        writer.write(np.array(FRAMES[0])[::2, ::2], subfiletype=1)
    rows = classifier_predictor([tmp_path / "pyramid.tif", encode_frames("MPO")])
    assert ["frame_count" in row or "error" in row for row in rows] == [False, False]
