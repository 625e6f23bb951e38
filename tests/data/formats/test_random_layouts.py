"""Property test of format detection on random directory layouts. KERAS_RESNET_LAYOUTS sets their count."""

import os
import random

import pytest
from layouts import (
    read_labels_by_split,
    write_coco_file,
    write_file,
    write_image,
    write_images,
    write_labelme_file,
    write_mask,
    write_voc_file,
    write_yolo_file,
)

from keras_resnet import InputError

LAYOUT_COUNT = int(os.environ.get("KERAS_RESNET_LAYOUTS", "200"))
SPLIT_ALIASES = {
    "train": ["train", "Training", "train2019", "pets_train", "trainset", "TRAIN_data"],
    "validation": ["val", "Valid", "validation", "pets_val", "dev", "val set"],
    "test": ["test", "Testing", "test2019", "testset", "pets-test"],
}
# Pairs of an image directory and an annotation directory.
DIRECTORY_TEMPLATES = [
    ("{split}/images", "{split}/labels"),
    ("images/{split}", "labels/{split}"),
    ("JPEGImages/{split}", "Annotations/{split}"),
    ("{split}_images", "{split}_annotations"),
    ("{split}", "{split}"),
    ("{split}/{split}", "annots/{split}"),
]


def write_random_dataset(rng, root):
    """Writes a dataset in a random format and layout, and returns the expected `read_labels_by_split(root)`."""
    dataset_format = rng.choice(["folders", "table", "voc", "coco", "yolo", "labelme", "masks"])
    dataset_root = root / rng.choice(["", "archive", "data", "repo-main/dataset"])
    image_template, label_template = rng.choice(DIRECTORY_TEMPLATES)
    class_names = rng.sample(["cat", "dog", "train", "red fox", "7", "mask", "été"], 3)
    reuses_filenames = rng.random() < 0.5
    expected = {}
    for split in rng.choice([["train"], ["train", "validation"], ["train", "test"], list(SPLIT_ALIASES)]):
        alias = rng.choice(SPLIT_ALIASES[split])
        image_directory = dataset_root / image_template.format(split=alias)
        label_directory = dataset_root / label_template.format(split=alias)
        prefix = "" if reuses_filenames else split[:2]
        rows, expected[split] = [], {}
        for index in range(rng.randint(3, 6)):
            filename, class_name = f"{prefix}{index}.jpg", class_names[index % 3]
            box = (rng.randrange(40), 8, 60, rng.randrange(20, 60))
            rows.append((filename, class_name, box))
            subdirectory = class_name if dataset_format == "folders" else ""
            image_path = write_image(image_directory / subdirectory / filename)
            label_path = label_directory / filename
            label = class_name if dataset_format in ("folders", "table") else [(class_name, box)]
            if dataset_format == "masks":
                label = os.path.relpath(write_mask(label_path.with_suffix(".png")), root)
            elif dataset_format == "yolo":
                write_yolo_file(label_path, class_names.index(class_name), box)
                write_file(dataset_root / "classes.txt", "\n".join(class_names))
            elif dataset_format == "voc":
                write_voc_file(label_path, class_name, box)
            elif dataset_format == "labelme":
                write_labelme_file(label_path, class_name, box)
            expected[split][os.path.relpath(image_path, root)] = label
        if dataset_format == "coco":
            json_path = rng.choice([dataset_root / f"{alias}.json", label_directory / "boxes.json"])
            write_coco_file(json_path, rows)
        elif dataset_format == "table":
            table = [("id", "label"), *((filename.removesuffix(".jpg"), name) for filename, name, _ in rows)]
            delimiter = rng.choice(",;\t")
            write_file(dataset_root / f"{alias}.csv", "\n".join(map(delimiter.join, table)))
    if rng.random() < 0.5:
        write_images(root / rng.choice(["docs", "examples", "assets/img"]), 2)
    return expected


@pytest.mark.parametrize("layout_count", [25, pytest.param(LAYOUT_COUNT, marks=pytest.mark.slow)])
def test_random_layout_is_never_misread(layout_count, tmp_path):
    """Each layout is either read exactly or rejected, and fewer than 1 in 8 are rejected."""
    rejected_seeds = []
    for seed in range(layout_count):
        expected = write_random_dataset(random.Random(seed), tmp_path / str(seed))
        try:
            labels = read_labels_by_split(tmp_path / str(seed))
        except InputError:
            rejected_seeds.append(seed)
            continue
        if list(labels) == ["all"]:  # equivalent to a train split without other splits
            labels = {"train": labels["all"]}
        assert labels == expected, seed
    assert len(rejected_seeds) < layout_count / 8, rejected_seeds
