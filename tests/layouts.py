"""Writers of small datasets in each annotation format, and readers that return the parsed labels."""

import functools
import itertools
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_image, format_voc_xml, make_image
from PIL import Image

from keras_resnet import InputError
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.api.inspect import inspect_dataset
from keras_resnet.data.loading import DataOptions, open_raw_splits

_IMAGE_COUNTER = itertools.count()
DEFAULT_BOX = (12, 16, 48, 40)
DEFAULT_OBJECTS = [("cat", DEFAULT_BOX)]
MASK_COLORS = np.uint8([(0, 0, 0), (0, 0, 200), (0, 160, 0)])
CLASSIFICATION_CSV = "image,label\n0.jpg,café\n1.jpg,thé\n2.jpg,café\n3.jpg,thé\n"


@functools.cache
def _make_base_jpeg():
    return encode_image(make_image())


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path):
    """Writes a 96x64 JPEG with a unique comment segment, so that no two files are duplicates."""
    index = next(_IMAGE_COUNTER)
    comment = b"%08d" % index + b" " * (index % 200)
    return write_file(
        path, b"\xff\xd8\xff\xfe\0" + bytes([len(comment) + 2]) + comment + _make_base_jpeg()[2:]
    )


def write_images(directory, image_count=4, name_template="{}.jpg"):
    return [write_image(directory / name_template.format(index)) for index in range(image_count)]


def write_class_directories(directory, class_names=("cat", "dog"), images_per_class=4):
    for name in class_names:
        write_images(directory / name, images_per_class)


def write_mask(path):
    values = np.zeros((64, 96), np.uint8)
    values[16:40, 12:48] = 1
    return write_file(path, encode_image(Image.fromarray(values), "PNG"))


def write_voc_file(path, class_name="cat", box=DEFAULT_BOX):
    return write_file(
        path.with_suffix(".xml"), format_voc_xml([(class_name, box[0] + 1, box[1] + 1, box[2], box[3])])
    )


def write_yolo_file(path, class_index=0, box=DEFAULT_BOX):
    x0, y0, x1, y1 = box
    line = f"{class_index} {(x0 + x1) / 192} {(y0 + y1) / 128} {(x1 - x0) / 96} {(y1 - y0) / 64}\n"
    return write_file(path.with_suffix(".txt"), line)


def write_labelme_file(path, class_name="cat", box=DEFAULT_BOX):
    shape = {"label": class_name, "points": [box[2:], box[:2]], "shape_type": "rectangle"}
    return write_file(path.with_suffix(".json"), json.dumps({"shapes": [shape], "imagePath": path.name}))


def write_coco_file(path, rows, **overrides):
    """Writes one image and annotation per `(filename, class_name, box)` row. `overrides` update each annotation."""
    class_names = sorted({class_name for _, class_name, _ in rows})
    images, annotations = [], []
    for index, (filename, class_name, (x0, y0, x1, y1)) in enumerate(rows):
        images.append({"id": index, "file_name": filename})
        ids = {"id": index, "image_id": index, "category_id": class_names.index(class_name)}
        annotations.append({**ids, "bbox": [x0, y0, x1 - x0, y1 - y0], **overrides})
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_file(path, json.dumps(content))


def make_class_mask(seed, class_count=3):
    """Returns uint8 class indices of shape (64, 96), with one random rectangle per class other than 0."""
    rng, mask = np.random.default_rng(seed), np.zeros((64, 96), np.uint8)
    for class_index in range(1, class_count):
        y, x = rng.integers(4, 30), rng.integers(4, 14) + 44 * (class_index - 1)
        mask[y : y + 24, x : x + 28] = class_index
    return mask


def to_palette_image(mask, colors=MASK_COLORS):
    image = Image.fromarray(mask)
    image.putpalette(np.pad(colors, [(0, 256 - len(colors)), (0, 0)], constant_values=200).tobytes())
    return image


def write_mask_dataset(root, masks, suffix="png", image_directory="images", mask_directory="masks"):
    """Writes the PIL images in `masks`, and a 96x64 JPEG for each."""
    for directory in (image_directory, mask_directory):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        make_image(seed=index).save(root / image_directory / f"{index}.jpg")
        mask.save(root / mask_directory / f"{index}.{suffix}")
    return root


def format_table(header, *rows, delimiter=","):
    """Returns CSV text with a first column `file` of 0.jpg, 1.jpg and so on, followed by `header` and `rows`."""
    lines = [f"{index}.jpg{delimiter}{row}" for index, row in enumerate(rows)]
    return "\n".join([f"file{delimiter}{header}", *lines])


def write_table_dataset(root, content):
    """Writes images/0.jpg to images/3.jpg and labels.csv, and returns the path of labels.csv."""
    write_images(root / "images")
    return write_file(root / "labels.csv", content)


def read_labels_by_split(data, **options):
    """Returns `{split: {relative image path: label}}`.

    Depending on the task, a label is a class name, a set of class names, a list of regression targets, a list of
    `(class_name, box)` pairs or a relative mask path.
    """
    dataset = open_raw_splits(data, DataOptions(**options))
    root = data if data.is_dir() else data.parent

    def convert_label(label, class_names):
        if dataset.task == "classification":
            return class_names[label]
        if dataset.task == "multi_label":
            return set(itertools.compress(class_names, label))
        if dataset.task == "detection":
            return [(item.name, tuple(round(value, 3) for value in item.box)) for item in label.objects]
        return os.path.relpath(label, root) if dataset.task == "segmentation" else label.tolist()

    manifests = {split: dataset.get_split(split) for split in dataset.splits}
    return {
        split: {
            os.path.relpath(path, root): convert_label(label, manifest.class_names)
            for path, label in zip(manifest.paths, manifest.labels, strict=True)
        }
        for split, manifest in manifests.items()
    }


def read_labels(data, **options):
    """Returns the labels of a dataset without splits, in image order."""
    return list(read_labels_by_split(data, **options)["all"].values())


def read_masks(data, **options):
    """Returns the class names and the class index arrays of a segmentation dataset without splits."""
    manifest = open_raw_splits(data, DataOptions(**options)).get_split("all")
    return list(manifest.class_names), [mask.load_class_indices() for mask in manifest.labels]


def open_detection_split(data):
    dataset = open_task_splits(data)
    assert dataset.task == "detection"
    return dataset.get_evaluation_split()


def read_objects(data):
    """Returns the `(class_name, box)` pairs of all the images in the evaluation split."""
    samples = open_detection_split(data).samples
    return [(annotation.name, annotation.box) for sample in samples for annotation in sample.objects]


def read_problems(data, **options):
    """Returns the problems that `inspect_dataset` reports, one per line."""
    return "\n".join(inspect_dataset(data, **options)["problems"])


def read_suggested_flags(data, **options):
    """Asserts that `data` is rejected, and returns the flags of each command in the error, with `data` as a path."""
    with pytest.raises(InputError) as error:
        inspect_dataset(data, **options)
    commands = []
    for command in re.findall(r"^    --data (.*)", str(error.value), re.MULTILINE):
        path, *arguments = shlex.split(command)
        flags = {flag.removeprefix("--"): value for flag, value in itertools.batched(arguments, 2)}
        commands.append({"data": Path(path), **flags})
    return commands


def run_suggested_commands(data, **options):
    """Asserts that `data` is rejected, and returns the `inspect_dataset` result of each command in the error."""
    return [inspect_dataset(**flags) for flags in read_suggested_flags(data, **options)]
