"""Conversion to ONNX, LiteRT and OpenVINO files, which are run with each runtime's API."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from helpers import CLASS_COLORS, MODEL_FAMILIES, build_small_model, limit_file_size, make_image
from PIL import Image
from runtime_helpers import read_directory_files, require_runtime, run_model_file

import keras_resnet as kr
from keras_resnet.cli.main import run_cli
from keras_resnet.exporting.target import RUNTIMES

pytestmark = pytest.mark.slow

CLASS_NAMES = ['<a href="x">', "é & ü", "c"]  # these need escaping in XML and JSON
IMAGES = np.stack([make_image((32, 32), seed) for seed in range(3)])


@pytest.fixture(params=RUNTIMES)
def output_path(request, tmp_path):
    """Returns a path with the suffix of each runtime."""
    require_runtime(request.param)
    return tmp_path / f"net{RUNTIMES[request.param].suffix}"


def build_family_model(family):
    depths = (2, 2) if family == "iresnet" else (1, 1)
    return build_small_model(family, class_names=CLASS_NAMES, input_shape=(32, 32, 3), depths=depths)


@pytest.fixture(scope="module")
def family_file_factory(cached_directory_factory):
    """Returns `get_family_file(runtime_name, family)`, which returns the path of a converted model."""

    def get_family_file(runtime_name, family):
        require_runtime(runtime_name)
        file_name = f"net{RUNTIMES[runtime_name].suffix}"

        def export_model(directory):
            assert kr.export(build_family_model(family), directory / file_name) == directory / file_name

        return cached_directory_factory(f"{runtime_name}-{family}", export_model) / file_name

    return get_family_file


@pytest.mark.parametrize("family", MODEL_FAMILIES)
@pytest.mark.parametrize("runtime_name", RUNTIMES)
def test_converted_family_matches_its_source_model(runtime_name, family, family_file_factory):
    path = family_file_factory(runtime_name, family)
    probabilities, properties = run_model_file(path, IMAGES)
    np.testing.assert_allclose(probabilities, build_family_model(family)(np.float32(IMAGES)), atol=1e-4)
    assert json.loads(properties["classes"]) == CLASS_NAMES
    assert json.loads(properties["preprocessing"])["crop"] == 32


@pytest.mark.parametrize("family", MODEL_FAMILIES)
@pytest.mark.parametrize("runtime_name", RUNTIMES)
def test_conversion_leaves_no_temporary_files(runtime_name, family, family_file_factory):
    directory = family_file_factory(runtime_name, family).parent
    assert {path.stem for path in directory.iterdir()} == {"net"}


# In these families, every batch norm follows a convolution.
@pytest.mark.parametrize("family", ["resnet", "resnext", "res2net"])
def test_batch_norm_is_folded_in_onnx_files(family, family_file_factory):
    assert b"BatchNormalization" not in family_file_factory("onnx", family).read_bytes()


def test_converted_deeplab_accepts_any_image_size(output_path):
    backbone = build_small_model(
        "resnet", stem="imagenet", depths=(1, 1), include_top=False, input_shape=(None, None, 3)
    )
    model = kr.DeepLabV3Plus(backbone, 3, width=8, rates=(2,))
    kr.export(model, output_path)
    images = np.array(make_image((75, 49)))[None]
    probabilities, _ = run_model_file(output_path, images)
    np.testing.assert_allclose(probabilities, model(np.float32(images)), atol=1e-4)


@pytest.fixture(scope="module", params=RUNTIMES)
def int8_classifier_path(request, classifier_run, image_directory, cached_directory_factory):
    require_runtime(request.param)
    file_name = f"net{RUNTIMES[request.param].suffix}"

    def export_model(directory):
        flags = ["--to", str(directory / file_name), "--precision=int8", f"--data={image_directory}"]
        assert run_cli(["export", str(classifier_run), *flags]) == 0

    return cached_directory_factory(f"{request.param}-int8-classifier", export_model) / file_name


def test_int8_classifier_predicts_the_correct_classes(int8_classifier_path, image_directory):
    image_paths = sorted(image_directory.glob("val/*/000.jpg"))
    images = np.stack([Image.open(path).resize((16, 16)) for path in image_paths])
    probabilities, _ = run_model_file(int8_classifier_path, images)
    assert probabilities.argmax(1).tolist() == [0, 1, 2]


def test_int8_classifier_is_smaller_than_its_float32_weights(int8_classifier_path, classifier_run):
    byte_count = sum(path.stat().st_size for path in int8_classifier_path.parent.iterdir())
    assert byte_count < 0.75 * 4 * kr.load(classifier_run).count_params()


def test_int8_unet_preserves_the_mask(output_path, segmenter_run, segmentation_directory):
    kr.export(segmenter_run, output_path, "int8", segmentation_directory, max_drop=0.05)
    image_path = segmentation_directory / "val" / "images" / "12.png"
    (expected,) = kr.predict(segmenter_run, image_path, masks=True)
    probabilities, _ = run_model_file(output_path, np.array(Image.open(image_path))[None])
    assert np.mean(probabilities[0].argmax(-1) == expected["mask"]) > 0.95


def read_int8_kernels(path):
    """Returns the int8 convolution kernels of an ONNX or OpenVINO file."""
    if path.suffix == ".onnx":
        import onnx

        arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    else:
        import openvino

        operations = openvino.Core().read_model(path).get_ops()
        arrays = [operation.get_data() for operation in operations if operation.get_type_name() == "Constant"]
    return [array for array in arrays if array.dtype == np.int8 and array.ndim == 4]


@pytest.mark.parametrize("output_path", ["onnx", "openvino"], indirect=True)
def test_int8_kernels_cannot_saturate_without_vnni(output_path, image_directory):
    class_names = list(CLASS_COLORS)
    model = build_small_model("resnet", depths=(1, 1), input_shape=(16, 16, 3), class_names=class_names)
    kr.export(model, output_path, "int8", image_directory, max_drop=1)
    max_weight = max(np.abs(kernel.astype(int)).max() for kernel in read_int8_kernels(output_path))
    # Without VNNI, two products of a uint8 and an int8 are summed in an int16.
    assert 2 * 255 * max_weight <= np.iinfo(np.int16).max


@pytest.mark.parametrize("runtime_name", RUNTIMES)
def test_failed_check_keeps_the_previous_file(runtime_name, model_file_factory, tmp_path, request):
    model, previous_path = model_file_factory(runtime_name, "crop")
    shutil.copytree(previous_path.parent, tmp_path, dirs_exist_ok=True)
    request.getfixturevalue("incorrect_folding")  # only now, since the factory may have had to export
    with pytest.raises(kr.InputError, match="a probability differs"):
        kr.export(model, tmp_path / previous_path.name)
    assert read_directory_files(tmp_path) == read_directory_files(previous_path.parent)


@pytest.mark.parametrize("runtime_name", RUNTIMES)
@pytest.mark.usefixtures("capsys")  # the file size limit would also apply to pytest's capture file
def test_failed_write_keeps_the_previous_file(runtime_name, model_file_factory, tmp_path):
    model, previous_path = model_file_factory(runtime_name, "crop")
    shutil.copytree(previous_path.parent, tmp_path, dirs_exist_ok=True)
    message = f"Could not write .*{previous_path.name}.*{os.strerror(errno.EFBIG)}"
    with pytest.raises(kr.InputError, match=message), limit_file_size(4096):
        kr.export(model, tmp_path / previous_path.name)
    assert read_directory_files(tmp_path) == read_directory_files(previous_path.parent)
