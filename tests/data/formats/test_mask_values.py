"""Tests for `--mask_values`, and for the rejection of masks whose values are ambiguous."""

import numpy as np
import pytest
import tifffile
from layouts import MASK_COLORS, make_class_mask, read_masks, to_palette_image, write_file, write_mask_dataset
from PIL import Image

from keras_resnet import InputError
from keras_resnet.data.formats import masks
from keras_resnet.data.formats.candidates import DataOptions, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryTree

CLASS_MASKS = np.array([make_class_mask(seed) for seed in range(6)])
BINARY_MASKS = np.uint8(CLASS_MASKS > 0)
BINARY_NAMES = ["background", "foreground"]


def write_arrays(root, arrays):
    return write_mask_dataset(root, map(Image.fromarray, arrays))


def write_tiff_masks(root, arrays, **options):
    write_mask_dataset(root, map(Image.fromarray, CLASS_MASKS), "tif")
    for index, array in enumerate(arrays):
        tifffile.imwrite(root / "masks" / f"{index}.tif", array, **options)


def assert_masks_equal(root, expected_names, expected_masks, **options):
    class_names, actual = read_masks(root, task="segmentation", **options)
    assert class_names == expected_names
    np.testing.assert_array_equal(actual, expected_masks)


def get_first_alternative(root, message):
    """Asserts that the masks are rejected with `message`, and returns the first proposed flags."""
    with pytest.raises(InputError, match=message):
        read_masks(root)
    [candidate] = masks.find_candidates(ScanContext(DirectoryTree(root), DataOptions()))
    return candidate.list_alternatives()[0]


@pytest.mark.parametrize(
    ("mask_values", "class_names", "indices"),
    [
        ("2=pond, 1=Portland, OR,0=field", ["field", "pond", "Portland, OR"], [0, 2, 1]),
        ("0=background,1-255=cell", ["background", "cell"], [0, 1, 1]),
        ("0-9=other,2=pond", ["other", "pond"], [0, 0, 1]),
        ("1=road,7=absent,0=background,*=ignore", ["background", "road", "absent"], [0, 1, 255]),
        ("#000000=field,#0000C8=pond,2=pond", ["field", "pond"], [0, 1, 1]),
    ],
)
def test_mask_values_override_the_label_map(mask_values, class_names, indices, tmp_path):
    write_mask_dataset(tmp_path, map(to_palette_image, CLASS_MASKS))
    write_file(tmp_path / "classes.txt", "a\nb\nc")
    assert_masks_equal(tmp_path, class_names, np.take(indices, CLASS_MASKS), mask_values=mask_values)


@pytest.mark.parametrize(
    ("mask_values", "message"),
    [
        ("0=a,1=b", r"does not cover the values 2 .*0\.png"),
        ("0=a,1", "without a class"),
        ("red=a", "VALUE=CLASS"),
        ("0=a,0=b", "both 'a' and 'b'"),
        ("0-2=a,1-5=b", "two ranges"),
        ("5-1=a", "empty range"),
        ("*=ignore", "0 classes"),
    ],
)
def test_invalid_mask_values_are_rejected(mask_values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_masks(write_arrays(tmp_path, CLASS_MASKS), mask_values=mask_values)


@pytest.mark.parametrize("outlier_value", [1, 9, 200])
def test_outlier_value_is_rejected_and_then_ignored(outlier_value, tmp_path):
    arrays, expected = 255 * BINARY_MASKS, BINARY_MASKS.copy()
    arrays[3, 0, :3], expected[3, 0, :3] = outlier_value, 255
    flags = get_first_alternative(write_arrays(tmp_path, arrays), r"3 pixels, as in .*3\.png")
    if outlier_value == 1:  # It is also the usual index of a foreground.
        expected[3, 0, :3] = 1
    assert_masks_equal(tmp_path, BINARY_NAMES, expected, **flags)


@pytest.mark.parametrize("white_count", [1, 5])
def test_mixed_binary_encodings_are_rejected_and_then_merged(white_count, tmp_path):
    write_arrays(tmp_path, [*(255 * BINARY_MASKS[:white_count]), *BINARY_MASKS[white_count:]])
    flags = get_first_alternative(tmp_path, "the only foreground is 255")
    assert_masks_equal(tmp_path, BINARY_NAMES, BINARY_MASKS, **flags)


def test_mixed_binary_encodings_are_rejected_beside_a_longer_class_list(tmp_path):
    write_arrays(tmp_path, [*(255 * BINARY_MASKS[:-1]), BINARY_MASKS[-1]])
    (tmp_path / "classes.txt").write_text("background\nroad\npond")
    flags = get_first_alternative(tmp_path, "the only foreground is 255")
    assert_masks_equal(tmp_path, BINARY_NAMES, BINARY_MASKS, **flags)


@pytest.mark.parametrize("has_global_ids", [False, True])
def test_instance_ids_are_rejected_and_then_merged(has_global_ids, tmp_path):
    arrays = np.zeros((6, 64, 96), np.uint16)
    for index, array in enumerate(arrays):
        for number in range(1, index + 3):
            array[10:30, 10 * number : 10 * number + 8] = number + has_global_ids * 100 * index
    flags = get_first_alternative(write_arrays(tmp_path, arrays), "instance ids")
    assert_masks_equal(tmp_path, BINARY_NAMES, arrays > 0, **flags)


def test_one_based_indices_have_no_class_zero(tmp_path):
    assert_masks_equal(write_arrays(tmp_path, CLASS_MASKS + 1), ["1", "2", "3"], CLASS_MASKS)


@pytest.mark.parametrize("band_count", [2, 5])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_each_page_or_band_is_a_class(band_count, is_interleaved, tmp_path):
    layers = np.uint8(CLASS_MASKS[:, None] == np.arange(1, band_count + 1)[:, None, None])
    options = {"planarconfig": "contig"} if is_interleaved else {"metadata": None}
    arrays = np.moveaxis(layers, 1, 3) if is_interleaved else layers
    write_tiff_masks(tmp_path, arrays, photometric="minisblack", **options)
    assert_masks_equal(tmp_path, ["background", "1", "2"], CLASS_MASKS)


def test_varying_page_count_is_rejected_and_then_merged(tmp_path):
    arrays = [
        np.uint8([mask == 1, mask == 2, 0 * mask][: 2 + index % 2]) for index, mask in enumerate(CLASS_MASKS)
    ]
    write_tiff_masks(tmp_path, arrays, photometric="minisblack")
    assert_masks_equal(
        tmp_path, BINARY_NAMES, BINARY_MASKS, **get_first_alternative(tmp_path, "number varies")
    )


def test_pages_of_class_indices_are_rejected(tmp_path):
    write_tiff_masks(
        tmp_path, [np.stack([mask, mask[::-1]]) for mask in CLASS_MASKS], photometric="minisblack"
    )
    with pytest.raises(InputError, match=r"2 pages or bands, and number \d is not binary"):
        read_masks(tmp_path)


@pytest.mark.parametrize(
    ("colors", "class_names"),
    [
        ([(0, 0, 0, 0), (0, 0, 0, 255), (200, 0, 0, 255)], ["transparent", "0", "#c80000"]),
        ([(255, 255, 255, 0), (0, 0, 200, 102), (200, 0, 0, 255)], ["0", "#0000c8", "#c80000"]),
        ([(255, 0, 0, 0), (0, 255, 0, 0), (0, 0, 0, 255)], ["1", "2", "4"]),
    ],
    ids=["black_on_transparency", "translucent", "one_hot"],
)
def test_rgba_masks_keep_every_class(colors, class_names, tmp_path):
    assert_masks_equal(write_arrays(tmp_path, np.uint8(colors)[CLASS_MASKS]), class_names, CLASS_MASKS)


@pytest.mark.parametrize(
    "values", [[0, 60, 120, 180, 255], [(0, 0, 0), (0, 0, 90), (0, 90, 0), (90, 0, 0), (200, 200, 0)]]
)
def test_classes_of_one_pixel_width_are_not_antialiasing(values, tmp_path):
    expected = 4 * BINARY_MASKS
    expected[:, 57], expected[:, 59], expected[:, 61] = 1, 2, 3
    _, actual = read_masks(write_arrays(tmp_path, np.uint8(values)[expected]))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("filename", "content", "values"),
    [
        ("classes.txt", "__ignore__\nfield\nroad\npond", [0, 1, 2]),
        ("classes.txt", "2 pond\n0 field\n1 road", [0, 1, 2]),
        ("_classes.csv", "Pixel Value, Class\n0, field\n255, pond\n90, road", [0, 90, 255]),
        ("class_dict.csv", "name,r,g,b\nfield,0,0,0\nroad, 0, 0, 200\npond,0,160,0", MASK_COLORS),
        ("colors.csv", "hex,class\n#000000,field\n#0000c8,road\n00A000,pond", MASK_COLORS),
        ("data.yaml", "names: [field, road, pond]", [0, 1, 2]),
    ],
)
def test_label_map_names_the_classes(filename, content, values, tmp_path):
    write_arrays(tmp_path, np.uint8(values)[CLASS_MASKS])
    write_file(tmp_path / filename, content)
    assert_masks_equal(tmp_path, ["field", "road", "pond"], CLASS_MASKS)


def test_indexed_class_list_need_not_name_the_background(tmp_path):
    write_file(write_arrays(tmp_path, CLASS_MASKS) / "classes.txt", "2 pond\n1 road")
    assert_masks_equal(tmp_path, ["background", "road", "pond"], CLASS_MASKS)
