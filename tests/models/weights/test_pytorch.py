"""Import of safetensors checkpoints, and numerical parity with timm."""

import json

import keras
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_random_pixels, require_weights

import keras_resnet
from keras_resnet.config.pretrained_weights import CHECKPOINTS

# These tests download weights, or import PyTorch and build full-size models.
pytestmark = pytest.mark.slow

PARITY_CHECKPOINTS = [
    "resnet18.a1_in1k",
    "resnet34.a1_in1k",
    "resnet50.a1_in1k",
    "resnet50.tv_in1k",
    "densenet121.ra_in1k",
]
RESNET_D_OPTIONS = {"stem": "deep", "shortcut": "D"}
SHALLOW_OPTIONS = {"depths": (2, 2, 2, 2)}
DENSENET_STAGE_NAMES = ("denseblock1", "denseblock2", "denseblock3", "norm5")


@pytest.fixture(scope="module")
def timm():
    return pytest.importorskip("timm")


def compute_timm_pyramid(timm_model, inputs):
    """Returns the channels-first outputs of the four stages."""
    if hasattr(timm_model, "forward_intermediates"):
        return timm_model.forward_intermediates(inputs, norm=True, intermediates_only=True)[-4:]
    # timm's DenseNet has no `forward_intermediates`.
    feature_maps, x = [], inputs
    for name, module in timm_model.features.named_children():
        x = module(x)
        if name in DENSENET_STAGE_NAMES:
            feature_maps.append(x)
    return feature_maps


def assert_matches_timm(model, timm_model):
    """Compares the logits and every pyramid level, at an even and at an odd input size."""
    import torch

    feature_extractor = keras.Model(model.input, [model.output, *model.pyramid_outputs.values()])
    for height, width in ((224, 224), (131, 137)):
        images = (make_random_pixels(1, height, width, 3) - 120) / 60
        with torch.no_grad():
            inputs = torch.from_numpy(images).permute(0, 3, 1, 2)
            pyramid = compute_timm_pyramid(timm_model, inputs)
            expected_outputs = [timm_model(inputs), *(level.permute(0, 2, 3, 1) for level in pyramid)]
        for actual, expected in zip(feature_extractor(images), expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-5)


def build_logits_model(name, weights, **options):
    """Returns a model that, like timm's, maps normalized images of any size to logits."""
    return keras_resnet.build(
        name,
        weights=weights,
        include_preprocessing=False,
        classifier_activation=None,
        input_shape=(None, None, 3),
        **options,
    )


def randomize_batch_norms(timm_model):
    """Sets nontrivial statistics. The small scale of each "bn3" keeps a deep model's activations bounded."""
    import torch

    torch.manual_seed(0)
    for name, module in timm_model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            scale_range = (0.1, 0.3) if name.endswith("bn3") else (0.5, 1.0)
            module.weight.data.uniform_(*scale_range)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.5)
    return timm_model.eval()


def save_state_dict(state_dict, directory):
    path = directory / "model.safetensors"
    safetensors.numpy.save_file({key: tensor.numpy() for key, tensor in state_dict.items()}, path)
    return path


@pytest.mark.parametrize("checkpoint_name", PARITY_CHECKPOINTS)
def test_pretrained_model_matches_timm(checkpoint_name, timm):
    path = require_weights(checkpoint_name)
    timm_model = timm.create_model(checkpoint_name, checkpoint_path=str(path)).eval()
    assert_matches_timm(build_logits_model(CHECKPOINTS[checkpoint_name].model, checkpoint_name), timm_model)


@pytest.mark.parametrize(
    ("timm_name", "timm_options", "name", "options"),
    [
        ("resnet101", {}, "resnet101", {}),
        ("resnet152", {}, "resnet152", {}),
        ("resnext50_32x4d", {}, "resnext50", {}),
        ("res2net50_26w_4s", {}, "res2net50", {}),
        (
            "res2next50",
            {"layers": [2] * 4},
            "res2net50",
            {**SHALLOW_OPTIONS, "base_width": 4, "cardinality": 8},
        ),
        (
            "res2net50d",
            {"layers": [2] * 4, "output_stride": 16},
            "res2net50",
            {**SHALLOW_OPTIONS, **RESNET_D_OPTIONS, "output_stride": 16},
        ),
        ("resnet18d", {}, "resnet18", RESNET_D_OPTIONS),
        (
            "resnet26d",
            {"output_stride": 8},
            "resnet50",
            {**SHALLOW_OPTIONS, **RESNET_D_OPTIONS, "output_stride": 8},
        ),
        ("resnet18", {"output_stride": 8}, "resnet18", {"output_stride": 8}),
        (
            "seresnext50_32x4d",
            {"layers": [2] * 4, "output_stride": 16},
            "resnext50",
            {**SHALLOW_OPTIONS, "se_ratio": 1 / 16, "output_stride": 16},
        ),
    ],
)
def test_imported_random_model_matches_timm(timm_name, timm_options, name, options, timm, tmp_path):
    timm_model = randomize_batch_norms(timm.create_model(timm_name, **timm_options))
    path = save_state_dict(timm_model.state_dict(), tmp_path)
    assert_matches_timm(build_logits_model(name, path, **options), timm_model)


def test_preact_resnet_matches_timm_resnetv2(timm, tmp_path):
    """timm normalizes after the stem's max pooling and PreActResNet before it. For gamma > 0 they commute."""
    timm_model = randomize_batch_norms(timm.create_model("resnetv2_50", layers=[2] * 4))
    key_renames = {
        "stem.conv": "conv1",
        "stages.0.blocks.0.norm1": "bn1",
        "head.fc": "fc",
        "downsample.conv": "downsample.0",
        **{f"stages.{index}.blocks": f"layer{index + 1}" for index in range(4)},
        **{f"norm{index + 1}": f"bn{index}" for index in range(3)},
    }
    state_dict = {}
    for key, tensor in timm_model.state_dict().items():
        for old, new in key_renames.items():
            key = key.replace(old, new)
        state_dict[key] = tensor.flatten(1) if key == "fc.weight" else tensor
    path = save_state_dict(state_dict, tmp_path)
    assert_matches_timm(build_logits_model("preactresnet50", path, **SHALLOW_OPTIONS), timm_model)


def test_checkpoint_metadata_matches_timm(timm):
    for name, checkpoint in CHECKPOINTS.items():
        if checkpoint.detector_repository:
            continue
        config = timm.get_pretrained_cfg(name)
        assert checkpoint.resize == int(224 / config.crop_pct), name
        assert checkpoint.interpolation == config.interpolation, name
        assert checkpoint.preprocessing.mean == pytest.approx([255 * value for value in config.mean]), name
        assert checkpoint.license.lower().startswith(config.license), name


@pytest.mark.parametrize("checkpoint_name", PARITY_CHECKPOINTS)
def test_top1_predictions_on_imagenet_files_agree_with_timm(
    checkpoint_name, shared_directory, archive_extractor
):
    require_weights(checkpoint_name)
    reference = json.loads((shared_directory / "data" / "imagenet-sample.json").read_text())
    image_directory = archive_extractor("imagenet-sample")
    rows = keras_resnet.predict(checkpoint_name, [image_directory / file for file in reference["files"]])
    assert len(rows) == 250
    top1_indices = [row["indices"][0] for row in rows]
    assert np.mean(np.equal(top1_indices, reference["models"][checkpoint_name]["indices"])) >= 0.99


def test_transformers_checkpoint_loads():
    """microsoft/resnet-50 is a conversion of resnet50.a1_in1k, so their weights are equal."""
    huggingface_hub = pytest.importorskip("huggingface_hub")
    require_weights("resnet50.a1_in1k")
    path = huggingface_hub.hf_hub_download("microsoft/resnet-50", "model.safetensors")
    actual_weights = keras_resnet.ResNet50(weights=path).get_weights()
    for actual, expected in zip(actual_weights, keras_resnet.ResNet50().get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("key", "replacement", "message"),
    [
        ("extra.weight", np.zeros(1), "unexpected: extra_weight"),
        ("bn1.bias", None, "missing: bn1_bias"),
        ("fc.bias", np.zeros(7), "wrong shape: fc_bias"),
    ],
    ids=["unexpected", "missing", "wrong_shape"],
)
def test_mismatched_tensor_is_rejected(key, replacement, message, tmp_path):
    tensors = safetensors.numpy.load_file(require_weights("resnet18.a1_in1k"))
    if replacement is None:
        del tensors[key]
    else:
        tensors[key] = replacement
    safetensors.numpy.save_file(tensors, tmp_path / "invalid.safetensors")
    with pytest.raises(keras_resnet.InputError, match=message):
        keras_resnet.ResNet18(weights=tmp_path / "invalid.safetensors")


@pytest.mark.parametrize("channels", [1, 6])
def test_channel_adaptation_preserves_grayscale_features(channels):
    require_weights("resnet18.a1_in1k")
    grayscale = make_random_pixels(1, 32, 32, 1) / 128 - 1
    options = {"include_top": False, "include_preprocessing": False}
    adapted_model = keras_resnet.ResNet18(input_shape=(32, 32, channels), **options)
    expected = keras_resnet.ResNet18(**options)(np.tile(grayscale, 3))
    np.testing.assert_allclose(adapted_model(np.tile(grayscale, channels)), expected, atol=1e-3)
