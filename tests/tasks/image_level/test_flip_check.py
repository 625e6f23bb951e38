"""The resolution of `augment.flip` from the training images. A mirrored pair is two classes that a flip swaps."""

import numpy as np
import pytest
import tensorflow as tf
from task_helpers import build_pretrained_backbone, make_flip_dataset, resolve_auto_recipe


@pytest.mark.parametrize(
    "overrides",
    [{"model": "resnet8"}, pytest.param({"model": "resnet18", "weights": None}, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("has_mirrored_pair", [True, False])
def test_training_from_scratch_flips_only_if_labels_are_invariant(overrides, has_mirrored_pair):
    dataset = make_flip_dataset(0 if has_mirrored_pair else 3, has_mirrored_pair, class_size=40)
    assert resolve_auto_recipe(dataset, **overrides).augment.flip is not has_mirrored_pair


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_pretrained", "has_mirrored_pair"), [(True, True), (False, True), (False, False)]
)
def test_one_mirrored_pair_among_100_classes_disables_flips(is_pretrained, has_mirrored_pair):
    model = build_pretrained_backbone() if is_pretrained else "resnet8"
    recipe = resolve_auto_recipe(make_flip_dataset(98, has_mirrored_pair), model=model)
    assert recipe.augment.flip is not has_mirrored_pair


@pytest.mark.slow
def test_mirrored_pair_of_label_columns_disables_flips():
    images, class_indices = make_flip_dataset(8, has_mirrored_pair=True, class_size=20)
    unrelated_labels = np.arange(len(images)) % 2 == 0
    labels = np.column_stack([np.eye(10, dtype=bool)[class_indices], unrelated_labels])
    assert not resolve_auto_recipe((images, labels), model=build_pretrained_backbone()).augment.flip


def test_mirrored_pair_in_a_tf_dataset_disables_flips():
    dataset = tf.data.Dataset.from_tensor_slices(make_flip_dataset(0, has_mirrored_pair=True, class_size=40))
    assert not resolve_auto_recipe(dataset, model="resnet8").augment.flip


def test_alternate_flips_override_the_flip_check():
    dataset = make_flip_dataset(0, has_mirrored_pair=True)
    augment = resolve_auto_recipe(dataset, model="resnet8", **{"augment.alternate_flips": True}).augment
    assert augment.flip
    assert augment.alternate_flips


@pytest.mark.slow
def test_training_from_scratch_flips_satellite_images(archive_extractor):
    assert resolve_auto_recipe(archive_extractor("eurosat"), model="resnet8").augment.flip
