"""`predict` and `Predictor` on files and in-memory images."""

import errno
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from helpers import build_small_model, encode_image, encode_with_orientation, limit_file_size, make_image
from PIL import Image
from prediction_helpers import build_classifier
from stored_models import extract_stored_models

import keras_resnet
from keras_resnet import InputError, Predictor
from keras_resnet.graph.introspection import update_preprocessing

IMAGE = make_image((90, 70))
TRAINED_PREDICTORS = ["classifier_predictor", "detector_predictor", "segmenter_predictor"]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(build_classifier())


@pytest.fixture(scope="module")
def classifier_predictor(classifier_run):
    return Predictor(classifier_run)


@pytest.fixture(scope="module")
def detector_predictor(detector_run):
    return Predictor(detector_run)


@pytest.fixture(scope="module")
def segmenter_predictor(segmenter_run):
    return Predictor(segmenter_run)


@pytest.fixture
def png_path(detection_directory, tmp_path):
    """A 96x64 image of two objects, in a lossless format so that all decoders agree."""
    path = tmp_path / "image.png"
    Image.open(detection_directory / "JPEGImages" / "0.jpg").save(path)
    return path


def assert_rows_close(rows, expected_rows):
    """Compares all fields except "file"."""
    assert [row.keys() for row in rows] == [row.keys() for row in expected_rows]
    for row, expected in zip(rows, expected_rows, strict=True):
        for key in row.keys() - {"file"}:
            if key in ("classes", "error"):
                assert row[key] == expected[key]
            else:
                np.testing.assert_allclose(row[key], expected[key], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("predictor_name", TRAINED_PREDICTORS)
def test_every_input_type_matches_the_file(predictor_name, png_path, request):
    predictor = request.getfixturevalue(predictor_name)
    data, image = png_path.read_bytes(), Image.open(png_path)
    array = np.array(image)
    (expected,) = predictor(png_path)
    rows = predictor(
        [str(png_path), data, io.BytesIO(data), image, array, np.float32(array), tf.constant(array)]
    )
    assert len(expected["classes"]) > 1
    assert_rows_close(rows, [expected] * 7)
    assert [row["file"] for row in rows] == [str(png_path)] + [None] * 6


@pytest.mark.slow
@pytest.mark.parametrize("predictor_name", TRAINED_PREDICTORS)
def test_batched_array_matches_the_file(predictor_name, png_path, request):
    predictor = request.getfixturevalue(predictor_name)
    batch = np.stack([Image.open(png_path)] * 2)
    assert_rows_close(predictor(batch), predictor(png_path) * 2)


@pytest.mark.slow
def test_segmenter_outputs_have_the_size_of_an_in_memory_image(segmenter_predictor, png_path, tmp_path):
    (row,) = segmenter_predictor(Image.open(png_path), masks=True, draw=tmp_path)
    assert row["mask"].shape == (64, 96)
    assert Image.open(row["picture"]).size == (96, 64)
    assert np.mean(row["mask"] == row["indices"][0]) == pytest.approx(row["shares"][0])


def test_scores_match_the_model_at_construction():
    model, image = build_classifier(), np.array(make_image((32, 32)))
    predictor = Predictor(model, top=4)
    expected = model(np.float32(image[None]))[0].numpy()
    model.set_weights([2 * weight for weight in model.get_weights()])
    (row,) = predictor(image)
    np.testing.assert_allclose(row["scores"], expected[row["indices"]], atol=1e-5)


def test_call_option_overrides_constructor_option():
    (row,) = Predictor(build_classifier(), top=4)(IMAGE, top=1)
    assert len(row["classes"]) == 1


def test_first_heat_map_uses_the_weights_at_construction(tmp_path):
    model = build_classifier()
    predictor = Predictor(model)
    (expected,) = keras_resnet.predict(model, IMAGE, explain=tmp_path)
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    (row,) = predictor(IMAGE, explain=tmp_path)
    np.testing.assert_array_equal(Image.open(row["picture"]), Image.open(expected["picture"]))


def test_in_memory_images_of_any_mode_match_their_files(predictor):
    rgba_image, palette_image = IMAGE.convert("RGBA"), IMAGE.convert("P")
    rgba_image.putalpha(make_image((90, 70), 1).convert("L"))
    gray_8_bit = np.array(IMAGE.convert("L"))
    gray_16_bit = np.uint16(gray_8_bit) * 16
    images = [rgba_image, palette_image, Image.fromarray(gray_16_bit), Image.fromarray(gray_8_bit)]
    files = [encode_with_orientation(IMAGE, 6, "PNG"), *(encode_image(image, "PNG") for image in images)]
    arrays = [np.int64(IMAGE), np.array(rgba_image), np.array(palette_image.convert("RGB"))]
    expected = predictor(files)
    assert_rows_close(predictor(Image.open(io.BytesIO(data)) for data in files), expected)
    assert_rows_close(predictor([*arrays, gray_16_bit, gray_8_bit]), expected)


@pytest.mark.slow
def test_float_array_is_scaled_by_the_value_range(tmp_path):
    model, temperatures = build_classifier(), np.float32(IMAGE.convert("L")) / 10 + 280
    update_preprocessing(model, value_range=(270, 320))
    tifffile.imwrite(tmp_path / "image.tif", temperatures)
    predictor = Predictor(model)
    assert_rows_close(predictor(temperatures), predictor(tmp_path / "image.tif"))


def test_error_rows_keep_the_input_order(predictor, tmp_path):
    jpeg, png = encode_image(IMAGE), encode_image(IMAGE, "PNG")
    corrupt_png, truncated_jpeg = png[:500] + bytes(20) + png[520:], jpeg[:-400]
    missing_path, truncated_image = tmp_path / "missing.jpg", Image.open(io.BytesIO(truncated_jpeg))
    rows = predictor([b"", jpeg, corrupt_png, missing_path, jpeg, truncated_jpeg, truncated_image])
    assert ["error" in row for row in rows] == [True, False, True, True, False, True, True]
    assert rows[3]["file"] == str(missing_path)


def test_empty_list_returns_no_rows(predictor):
    assert predictor([]) == []


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.float32(IMAGE) / 255, {}, "from 0 to 255"),
        (np.float32(IMAGE) - 128, {}, "from 0 to 255"),
        (np.full((8, 8, 3), np.nan), {}, "from 0 to 255"),
        (np.zeros((3, 20, 20), np.uint8), {}, r"uint8 \(3, 20, 20\)"),
        (None, {}, "not a NoneType"),
        ([[1, 2]], {}, "not a list"),
        (IMAGE, {"topp": 1}, "Did you mean top"),
        (IMAGE, {"masks": True}, "does not apply to a classifier"),
    ],
)
def test_invalid_argument_is_rejected(images, options, message, predictor):
    with pytest.raises(InputError, match=message):
        predictor(images, **options)


@pytest.mark.slow
def test_predictor_is_thread_safe_from_the_first_call():
    model, images = build_classifier(), [make_image((40 + seed, 50), seed) for seed in range(24)]
    inputs = [image if index % 2 else encode_image(image, "PNG") for index, image in enumerate(images)]
    with ThreadPoolExecutor(8) as pool:
        rows = [row for (row,) in pool.map(Predictor(model), inputs)]
    assert_rows_close(rows, keras_resnet.predict(model, images))


@pytest.mark.slow
def test_lazily_loaded_pil_image_can_repeat_in_one_call():
    data = encode_image(make_image((900, 700)), "PNG")
    lazy_image = Image.open(io.BytesIO(data))
    expected, *rows = keras_resnet.predict(build_classifier(), [data] + [lazy_image] * 4)
    assert_rows_close(rows, [expected] * 4)


@pytest.mark.slow
def test_repeated_calls_do_not_leak_objects(predictor):
    def count_objects_after_calls(sizes):
        for size in sizes:
            images = [make_image((size, 40))]
            if size % 2:
                images.append(encode_image(make_image((40, size))))
            predictor(images)
        gc.collect()
        return len(gc.get_objects())

    initial_count = count_objects_after_calls(range(20, 30))
    # Retracing for each image size would also exceed this limit.
    assert count_objects_after_calls(range(30, 230)) - initial_count < 100


@pytest.mark.parametrize(
    ("option", "model_name", "output_name"),
    [
        ("explain", None, ""),
        pytest.param("masks", "deeplab.keras", "", marks=pytest.mark.slow),
        pytest.param("coco", "detector", "boxes.json", marks=pytest.mark.slow),
    ],
)
def test_failed_write_leaves_no_partial_file(
    option, model_name, output_name, cached_directory_factory, tmp_path
):
    image_path, output_directory = tmp_path / "image.png", tmp_path / "output"
    make_image().save(image_path)
    output_directory.mkdir()
    if model_name:
        model = keras_resnet.load(
            cached_directory_factory("stored_models", extract_stored_models) / model_name
        )
    else:
        model = build_small_model("resnet", depths=(1, 1))
    with pytest.raises(OSError) as error_info, limit_file_size(20):
        keras_resnet.predict(model, image_path, **{option: output_directory / output_name})
    assert list(output_directory.iterdir()) == []
    assert error_info.value.errno == errno.EFBIG
    assert error_info.value.filename == str(output_directory / (output_name or "image.png"))
