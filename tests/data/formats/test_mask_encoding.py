"""Tests for the inference of classes from mask pixel values."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from layouts import MASK_COLORS, make_class_mask, read_masks, to_palette_image, write_mask_dataset
from PIL import Image, ImageFilter

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

INDEX_NAMES = ["0", "1", "2"]
COLOR_NAMES = ["0", "#0000c8", "#00a000"]
BINARY_NAMES = ["background", "foreground"]


class MaskCase(NamedTuple):
    """A way to store class indices. `tolerance` is the maximum fraction of misclassified pixels."""

    to_image: Callable[[np.ndarray], Image.Image]
    suffix: str
    class_names: list[str]
    tolerance: float = 0


def to_shuffled_palette_image(mask):
    order = np.random.default_rng(int(mask.argmax())).permutation(3).astype(np.uint8)
    return to_palette_image(order[mask], MASK_COLORS[np.argsort(order)])


def to_binary_image(mask):
    return Image.fromarray(255 * mask)


def to_blurred_image(pixels):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(0.7))


MASK_CASES = {
    "indices": MaskCase(Image.fromarray, "png", INDEX_NAMES),
    "uint16_indices": MaskCase(lambda mask: Image.fromarray(mask.astype(np.uint16)), "tif", INDEX_NAMES),
    "rgb_indices": MaskCase(lambda mask: Image.fromarray(mask).convert("RGB"), "png", INDEX_NAMES),
    "palette": MaskCase(to_palette_image, "png", INDEX_NAMES),
    "per_file_palette": MaskCase(to_shuffled_palette_image, "png", COLOR_NAMES),
    "colors": MaskCase(lambda mask: Image.fromarray(MASK_COLORS[mask]), "bmp", COLOR_NAMES),
    "gray_levels": MaskCase(
        lambda mask: Image.fromarray(np.uint8([0, 128, 255])[mask]), "png", ["0", "128", "255"]
    ),
    "binary": MaskCase(to_binary_image, "png", BINARY_NAMES),
    "one_bit": MaskCase(lambda mask: Image.fromarray(mask > 0), "png", BINARY_NAMES),
    "gif": MaskCase(to_binary_image, "gif", BINARY_NAMES),
    "alpha": MaskCase(lambda mask: Image.fromarray(np.dstack([0 * mask, 255 * mask])), "png", BINARY_NAMES),
    "antialiased_binary": MaskCase(lambda mask: to_blurred_image(255 * mask), "png", BINARY_NAMES, 0.003),
    "antialiased_colors": MaskCase(
        lambda mask: to_blurred_image(MASK_COLORS[mask]), "png", COLOR_NAMES, 0.003
    ),
    "jpeg": MaskCase(to_binary_image, "jpg", BINARY_NAMES),
}


def write_mask_case(root, case, mask_count):
    """Writes a dataset in the encoding of `case`, and returns its class index arrays."""
    masks = [make_class_mask(seed, len(case.class_names)) for seed in range(mask_count)]
    write_mask_dataset(root, map(case.to_image, masks), case.suffix)
    return masks


@pytest.mark.parametrize("case", MASK_CASES.values(), ids=MASK_CASES)
def test_encoding_is_decoded_to_class_indices(case, tmp_path):
    expected = write_mask_case(tmp_path, case, 5)
    class_names, masks = read_masks(tmp_path)
    assert class_names == case.class_names
    assert np.mean(np.array(masks) != expected) <= case.tolerance


@pytest.fixture(params=range(10))
def sparse_index_masks(request, tmp_path):
    """Writes to `tmp_path`, and returns, masks with the values 0, a random class index and 255."""
    rng = random.Random(request.param)
    values = np.uint8([0, rng.randint(1, 30), 255])
    colors = np.random.default_rng(request.param).integers(0, 256, (256, 3), np.uint8)
    to_image = rng.choice([Image.fromarray, functools.partial(to_palette_image, colors=colors)])
    masks = np.array([values[make_class_mask(seed)] for seed in range(4)])
    write_mask_dataset(tmp_path, map(to_image, masks))
    return masks


def test_sparse_class_indices_name_the_classes(sparse_index_masks, tmp_path):
    class_names, masks = read_masks(tmp_path)
    values = np.unique(sparse_index_masks)
    assert class_names == [str(value) for value in values[:2]]
    np.testing.assert_array_equal(np.where(np.equal(masks, 1), values[1], masks), sparse_index_masks)


def test_ignore_index_is_excluded_from_pixel_counts(sparse_index_masks, tmp_path):
    counts_by_split = inspect_dataset(tmp_path)["by_class"]
    pixel_count = sum(sum(counts.values()) for counts in counts_by_split.values())
    assert pixel_count == np.sum(sparse_index_masks != 255)


@pytest.mark.parametrize(
    ("encoding", "content", "expected"),
    [
        ("indices", "\ufeffsky\r\n\r\nroad\r\ncar\r\n", ["sky", "road", "car"]),
        ("gray_levels", "plasma\ncell\nnucleus", ["plasma", "cell", "nucleus"]),
        ("binary", "crack", ["background", "crack"]),
        (
            "colors",
            "# name:colour\nsky:0,0,0::\nsea:0,0,200::\nold trees:0,160,0::",
            ["sky", "sea", "old trees"],
        ),
        ("colors", "sky\nsea\ntrees", COLOR_NAMES),
    ],
    ids=["indices", "gray_levels", "binary", "color_map", "colors_without_map"],
)
def test_class_file_is_used_if_unambiguous(encoding, content, expected, tmp_path):
    write_mask_case(tmp_path, MASK_CASES[encoding], 4)
    (tmp_path / "classes.txt").write_text(content)
    class_names, _ = read_masks(tmp_path)
    assert class_names == expected


def test_class_file_with_too_few_names_is_rejected(tmp_path):
    write_mask_case(tmp_path, MASK_CASES["indices"], 4)
    (tmp_path / "classes.txt").write_text("road\ncar")
    with pytest.raises(InputError, match=r"up to 2, but .* has 2 names"):
        read_masks(tmp_path)


def test_multiclass_jpeg_masks_are_rejected(tmp_path):
    masks = [Image.fromarray(120 * make_class_mask(seed)) for seed in range(4)]
    with pytest.raises(InputError, match="again as PNG"):
        read_masks(write_mask_dataset(tmp_path, masks, "jpg"))
