"""Tests for `inspect --preview`."""

import base64
import html
import io
import json
import re

import layouts
import numpy as np
import pytest
import tifffile
from data_helpers import write_tfrecord
from helpers import encode_image, encode_with_orientation, make_image
from html_page import HtmlPage
from PIL import Image

from keras_resnet import InputError, inspect_dataset
from keras_resnet.analysis.preview_samples import select_samples
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.cli.main import run_cli
from keras_resnet.data.value_range import estimate_value_range
from keras_resnet.tasks.segmentation.mask_rendering import MASK_PALETTE


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def write_preview(data, **options):
    path = data.parent / "preview.html"
    inspect_dataset(data, preview=path, **options)
    return path


def to_plain_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def read_figures(path):
    """Returns each sample's caption, and its thumbnails as arrays."""
    figures = []
    for figure in re.findall(r"<figure>(.*?)</figure>", path.read_text(), re.DOTALL):
        payloads = map(base64.b64decode, re.findall(r'base64,([^"]+)', figure))
        thumbnails = [np.array(Image.open(io.BytesIO(payload)), int) for payload in payloads]
        figures.append((to_plain_text(figure.partition("<figcaption>")[2]), thumbnails))
    return figures


def read_legend(path):
    rows = [re.findall(r"<td.*?</td>", row) for row in re.findall(r"<tr.*?</tr>", path.read_text())]
    return {to_plain_text(row[0]): list(map(to_plain_text, row[1:])) for row in rows if row}


def test_samples_cover_rare_classes_within_the_limits():
    strata = [[0]] * 500 + [[1, 2], [3], []]
    indices = select_samples(strata, 6, 10)
    assert len(set(indices)) == len(indices) == 6
    assert {500, 501, 502} <= set(indices)
    assert indices == select_samples(strata, 6, 10)
    assert len(select_samples([[index] for index in range(5000)], 6, 10)) == 10
    assert sorted(select_samples([[0], [0]], 6, 10)) == [0, 1]


def test_page_is_self_contained_and_deterministic(data):
    layouts.write_class_directories(data, [f"class{index}" for index in range(20)], images_per_class=5)
    path = write_preview(data)
    content = path.read_bytes()
    assert all(url.startswith("data:image/jpeg") for url in HtmlPage(path).urls)
    captions = [caption.split() for caption, _ in read_figures(path)]
    assert len({name for name, *_ in captions[:20]}) == 20
    assert all(file.startswith(f"{name}/") for name, file, _ in captions)
    assert write_preview(data).read_bytes() == content


@pytest.mark.parametrize("has_test_split", [False, True])
def test_held_out_samples_are_those_of_training(data, has_test_split):
    layouts.write_class_directories(data / "train" if has_test_split else data, images_per_class=20)
    if has_test_split:
        layouts.write_class_directories(data / "test")
    section = write_preview(data).read_text().split("<h2><bdi>validation (held out)")[1].split("<h2>")[0]
    sample_files = re.findall(r"\S+\.jpg", to_plain_text(section))
    _, validation = open_task_splits(data).reserve_test_split(True).get_train_val_splits()
    assert [str(data / file) for file in sample_files] == list(validation.paths)


def test_class_colors_and_counts_are_matched_by_name_across_splits(data):
    layouts.write_class_directories(data / "train", ["ant", "bee"], images_per_class=5)
    layouts.write_class_directories(data / "val", ["Bee"], images_per_class=3)
    path = write_preview(data)
    assert read_legend(path) == {"ant": ["5", "0"], "bee": ["5", "3"]}
    assert len(set(re.findall(r'(#\w{6})"></i> <bdi>bee', path.read_text()))) == 1


@pytest.mark.parametrize(
    ("table", "expected_caption"),
    [
        (layouts.format_table("tags", "sea;sun", "sea", "sun", "sea"), "sea sun images/0.jpg, 96\u00d764"),
        (layouts.format_table("age", 1.5, 20.25, 3.5, 4.5), "age 20.25 images/1.jpg, 96\u00d764"),
    ],
)
def test_captions_show_tags_and_targets(data, table, expected_caption):
    layouts.write_table_dataset(data, table)
    assert expected_caption in [caption for caption, _ in read_figures(write_preview(data))]


def test_crowd_boxes_are_marked(data):
    rows = [(path.name, "cat", layouts.DEFAULT_BOX) for path in layouts.write_images(data, 30)]
    annotation_file = layouts.write_coco_file(data / "boxes.json", rows)
    content = json.loads(annotation_file.read_text())
    content["annotations"][17]["iscrowd"] = 1
    annotation_file.write_text(json.dumps(content))
    page = write_preview(data).read_text()
    [crowd] = re.findall(r'<rect class="unscored"(.*?)</rect>', page)
    assert list(map(float, re.findall(r'"([\d.]+)"', crowd))) == [12, 16, 36, 24]
    assert "cat (crowd)" in crowd


def test_mask_overlay_shows_thin_classes_and_unscored_pixels(data):
    mask = np.zeros((640, 1280), np.uint8)
    mask[:, 400:800], mask[:, 101], mask[:, 1200:] = 1, 2, 255
    for index in range(3):
        layouts.write_file(data / f"masks/{index}.png", encode_image(Image.fromarray(mask), "PNG"))
        image = Image.new("RGB", (1280, 640), (100 + index,) * 3)
        layouts.write_file(data / f"images/{index}.png", encode_image(image, "PNG"))
    layouts.write_file(data / "classes.txt", "soil\nfield\nwire")
    path = write_preview(data)
    caption, (_, overlay) = read_figures(path)[0]
    assert "field 31.2% wire <0.1% 6.2% not scored" in caption
    assert read_legend(path)["not scored"] == ["102,400", "51,200"]
    np.testing.assert_allclose(overlay[80, 150], 50 + MASK_PALETTE[1] / 2, atol=6)
    np.testing.assert_allclose(overlay[80, 25], 50 + MASK_PALETTE[2] / 2, atol=25)
    assert np.ptp(overlay[:, 310]) > 150


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied(data, image_format):
    image = make_image((224, 112))
    for orientation in range(1, 9):
        content = encode_with_orientation(image, orientation, image_format)
        layouts.write_file(data / ("cat", "dog")[orientation % 2] / f"{orientation}.{image_format}", content)
    errors = [
        np.abs(thumbnail - np.array(image)).mean() for _, [thumbnail] in read_figures(write_preview(data))
    ]
    assert len(errors) == 8
    assert max(errors) < 4


def test_transparent_pixels_are_gray(data):
    for index in range(8):
        image = Image.new("RGBA", (16, 16), (index, 0, 0, 0))
        layouts.write_file(data / ("cat", "dog")[index % 2] / f"{index}.png", encode_image(image, "PNG"))
    assert {thumbnail.mean() for _, [thumbnail] in read_figures(write_preview(data))} == {128}


def write_tiff_dataset(root, make_pixels, **options):
    for index in range(12):
        directory = root / ("train" if index < 8 else "val") / ("cat", "dog")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"{index}.tif", make_pixels(index), photometric="minisblack", **options)


def test_16_bit_images_are_scaled_by_the_range_of_the_model(data):
    write_tiff_dataset(data, lambda index: np.full((16, 16), 1000 + 100 * index, np.uint16))
    low, high = estimate_value_range(open_task_splits(data).get_train_val_splits()[0])
    figures = read_figures(write_preview(data))
    assert len(figures) == 12
    for caption, [thumbnail] in figures:
        value = 1000 + 100 * int(re.search(r"(\d+)\.tif", caption)[1])
        assert thumbnail.mean() == pytest.approx(min(255, 255 * (value - low) / (high - low)), abs=2)


def test_every_band_is_counted_and_drawn(data, capsys):
    def make_pixels(index):
        pixels = np.random.default_rng(index).integers(0, 1000, (16, 16, 5), np.uint16)
        pixels[..., 4] = 5000 * (index % 2)
        return pixels

    write_tiff_dataset(data, make_pixels, planarconfig="contig")
    path = data.parent / "preview.html"
    assert run_cli(["inspect", f"--data={data}", f"--preview={path}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["channels"] == 5
    for caption, (_, band_grid) in read_figures(path):
        assert band_grid[25, 225] == pytest.approx(255 if caption.startswith("dog") else 0, abs=3)


def test_names_stay_text(data):
    name = '<script>"\u202e{{ 1 }}'
    rows = [(path.name, name, layouts.DEFAULT_BOX) for path in layouts.write_images(data, 4, "<u>{}.jpg")]
    layouts.write_coco_file(data / "<s>.json", rows)
    page = HtmlPage(write_preview(data, labels="<s>.json"))
    assert not {"script", "u", "s"} & set(page.tags)
    assert {'<script>"\\u202e{{ 1 }}', "<u>0.jpg", "--labels '<s>.json'"} <= set(page.texts)


@pytest.mark.slow
def test_page_size_is_bounded_with_thousands_of_classes(data):
    layouts.write_images(data / "images", 60)
    rows = [";".join(f"tag{(index * 100 + offset) % 3000}" for offset in range(100)) for index in range(60)]
    layouts.write_file(data / "labels.csv", layouts.format_table("tags", *rows))
    path = write_preview(data, task="multi_label", label_column="tags")
    assert len(read_legend(path)) == 300
    assert path.stat().st_size < 1_500_000


@pytest.mark.parametrize("location", ["preview.html", "cat/0.html"])
def test_preview_inside_the_data_does_not_change_the_summary(data, location):
    layouts.write_class_directories(data)
    expected = inspect_dataset(data, preview=data / location)
    assert inspect_dataset(data, preview=data / location) == expected


@pytest.mark.parametrize(
    ("name", "message"), [("notes.html", "is not replaced"), ("notes.txt", "an .html file")]
)
def test_other_files_are_not_overwritten(data, tmp_path, name, message):
    layouts.write_class_directories(data)
    path = layouts.write_file(tmp_path / name, "<p>notes")
    with pytest.raises(InputError, match=message):
        inspect_dataset(data, preview=path)
    assert path.read_text() == "<p>notes"


def test_no_directory_is_created_inside_the_data(data):
    layouts.write_class_directories(data)
    with pytest.raises(InputError, match="inside --data"):
        inspect_dataset(data, preview=data / "val" / "preview.html")
    assert not (data / "val").exists()


def test_tfds_preview_is_rejected_before_loading(tmp_path):
    with pytest.raises(InputError, match="Omit --preview"):
        inspect_dataset("tfds:mnist", preview=tmp_path / "preview.html")


def test_tfrecord_preview_is_rejected(data):
    data.mkdir()
    rows = [
        (encode_image(make_image(seed=index)), index % 2, ("cat", "dog")[index % 2]) for index in range(8)
    ]
    for split in ("train", "validation"):
        write_tfrecord(data / f"{split}-00000-of-00001", rows)
    with pytest.raises(InputError, match="Omit --preview"):
        write_preview(data)


def test_image_that_fails_to_decode_is_named(data):
    for index in range(8):
        content = bytearray(encode_image(make_image(seed=index), "PNG"))
        if index == 3:
            content[100:200] = b"\xff" * 100
        layouts.write_file(data / ("cat", "dog")[index % 2] / f"{index}.png", bytes(content))
    [caption] = [caption for caption, thumbnails in read_figures(write_preview(data)) if not thumbnails]
    assert caption.startswith("This image cannot be decoded. dog/3.png")


def test_pattern_and_mask_value_flags_select_the_previewed_labels(data):
    for index in range(4):
        layouts.write_image(data / f"case{index}/scan.jpg")
        layouts.write_mask(data / f"case{index}/outline.png")
    flags = [
        "--image_pattern={id}/scan.jpg",
        "--label_pattern={id}/outline.png",
        "--mask_values=0=skin,1=wound",
    ]
    path = data.parent / "preview.html"
    assert run_cli(["inspect", f"--data={data}", f"--preview={path}", *flags]) == 0
    assert list(read_legend(path)) == ["skin", "wound"]
