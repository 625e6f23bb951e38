"""Parameter and MAC counts of the built-in architectures, compared with published figures."""

import json

import keras
import pytest
from helpers import REPOSITORY_ROOT
from model_helpers import make_slow_param, skip_weight_initialization

import keras_resnet
from keras_resnet.api.experiments import FAMILY_VARIANTS

MODEL_COSTS = json.loads((REPOSITORY_ROOT / "keras_resnet" / "models" / "model_costs.json").read_text())
UNPUBLISHED_MODELS = ("resnet8", "pooledresnet11")
# The suffixes with which reference-figures.json names the default variant of an architecture.
REFERENCE_SUFFIXES = ("", "_v1.5", "_32x4d", "_26w_4s", "_k32", "_option_a", "_8x64d", "_k12")
VGG16_MACS = 15_470_264_320
VGG19_MACS = 19_632_062_464


def compute_costs(name, **options):
    """Returns the entry of model_costs.json for a newly built model."""
    with skip_weight_initialization():
        model = keras_resnet.build(name, weights=None, **options)
    return {
        "size": model.input_shape[1],
        "parameters": keras_resnet.count_parameters(model),
        "macs": keras_resnet.count_macs(model),
    }


def find_published_costs(reference, name):
    key = name.replace("preact", "preact_").replace("bc", "_bc")
    if MODEL_COSTS[name]["size"] == 32:
        key = "cifar_" + key.replace("plain", "resnet")
    return next(reference[key + suffix] for suffix in REFERENCE_SUFFIXES if key + suffix in reference)


@pytest.mark.slow
def test_cost_table_matches_built_models():
    assert {name: compute_costs(name) for name in keras_resnet.list_models()} == MODEL_COSTS


@pytest.mark.slow
def test_cost_table_matches_published_figures(shared_directory):
    reference = json.loads((shared_directory / "reference" / "reference-figures.json").read_text())["models"]
    for name, costs in MODEL_COSTS.items():
        if name in UNPUBLISHED_MODELS:
            continue
        expected = find_published_costs(reference, name)
        assert costs["parameters"] == expected["trainable_params"], name
        assert costs["macs"] == expected["macs"], name


@pytest.mark.parametrize(
    ("name", "options", "parameter_count", "mac_count"),
    [
        ("resnet18", {"shortcut": "A"}, 11_515_688, 1_794_805_760),
        ("resnet34", {"shortcut": "C"}, 22_716_840, 3_830_747_136),
        ("resnet50", {}, 25_557_032, 4_089_184_256),
        ("resnet50", {"stride_in": "1x1"}, 25_557_032, 3_857_973_248),
        make_slow_param("resnet56", {"shortcut": "B"}, 855_770, 125_747_840),
        make_slow_param("preactresnet110", {"shortcut": "B"}, 1_730_522, 253_149_824),
        ("resnext29", {"cardinality": 16}, 68_155_210, 10_688_866_304),
        make_slow_param("res2net50", {"base_width": 14, "scale": 8}, 25_059_816, 4_178_898_944),
        ("res2net50", {"base_width": 4, "cardinality": 8}, 24_671_464, 4_172_677_120),
        make_slow_param(
            "densenetbc100",
            {"depths": (12,) * 3, "stem_width": 16, "bottleneck": False, "compression": 1},
            1_019_722,
            264_812_928,
        ),
    ],
)
def test_variant_costs_match_published_figures(name, options, parameter_count, mac_count):
    costs = compute_costs(name, **options)
    assert costs["parameters"] == parameter_count
    assert costs["macs"] == mac_count


@pytest.mark.parametrize(("builder_name", "expected"), [("VGG16", VGG16_MACS), ("VGG19", VGG19_MACS)])
def test_count_macs_supports_keras_applications(builder_name, expected):
    with skip_weight_initialization():
        mac_count = keras_resnet.count_macs(getattr(keras.applications, builder_name)(weights=None))
    assert mac_count == expected


def test_resnet34_has_18_percent_of_vgg19_macs():
    assert 0.18 < MODEL_COSTS["resnet34"]["macs"] / VGG19_MACS < 0.19


def test_resnet152_has_fewer_macs_than_vgg16():
    assert MODEL_COSTS["resnet152"]["macs"] < VGG16_MACS


@pytest.mark.parametrize("variant", FAMILY_VARIANTS)
def test_family_experiment_variant_has_macs_similar_to_resnet20(variant):
    name, options = FAMILY_VARIANTS[variant]
    assert compute_costs(name, **options)["macs"] == pytest.approx(MODEL_COSTS["resnet20"]["macs"], rel=0.15)
