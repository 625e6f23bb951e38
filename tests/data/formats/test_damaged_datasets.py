"""A seeded property test: a dataset with one defect gives the same examples, or is rejected."""

import csv
import itertools
import json
import random
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import layouts
import numpy as np
import pytest
from PIL import Image

from keras_resnet import InputError
from keras_resnet.data.loading import DataOptions, open_raw_splits

CLASS_NAMES = ("cat", "dog", "traffic light")
DAMAGED_PIXELS = np.s_[60:62, 2:4]  # background in every mask
TABLE_COLUMNS = {
    "class_table": ["label"],
    "tag_table": ["tags"],
    "flag_table": list(CLASS_NAMES),
    "number_table": ["age"],
    "box_table": ["xmin", "ymin", "xmax", "ymax", "class"],
}
MASK_VALUES = {"binary_masks": [0, 255], "index_masks": [0, 1, 2], "color_masks": layouts.MASK_COLORS}
SIDECAR_FORMATS = ("voc", "yolo", "labelme")
FORMATS = ("class_directories", *TABLE_COLUMNS, *MASK_VALUES, *SIDECAR_FORMATS, "coco")


@dataclass
class Example:
    index: int
    split: str
    image: Path
    label_file: Path | None = None

    @property
    def class_name(self):
        return CLASS_NAMES[self.index % 3]

    @property
    def box(self):
        return (6 + self.index, 8, 48 + self.index, 40)


@dataclass
class Dataset:
    """A dataset on disk. A defect sets `damaged` if that example may be left out."""

    root: Path
    format: str
    examples: list = field(default_factory=list)
    damaged: Example | None = None


def make_table_row(table_format, example):
    class_names = [example.class_name, *([CLASS_NAMES[example.index % 3 - 1]] if example.index % 2 else [])]
    cells = {
        "class_table": [example.class_name],
        "tag_table": [";".join(class_names)],
        "flag_table": [int(name in class_names) for name in CLASS_NAMES],
        "number_table": [20.25 + 1.5 * example.index],
        "box_table": [*example.box, example.class_name],
    }
    return [example.image.name, *cells[table_format]]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_mask(path, mask_format, index):
    values = np.uint8(MASK_VALUES[mask_format])
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(values[layouts.make_class_mask(index, len(values))]).save(path)
    return path


def write_label_file(path, dataset_format, example):
    """Writes the mask or the sidecar of `example`, at `path` with the format's suffix."""
    if dataset_format in MASK_VALUES:
        return write_mask(path.with_suffix(".png"), dataset_format, example.index)
    if dataset_format == "yolo":
        return layouts.write_yolo_file(path, example.index % 3, example.box)
    write_sidecar = layouts.write_voc_file if dataset_format == "voc" else layouts.write_labelme_file
    return write_sidecar(path, example.class_name, example.box)


def write_shared_label_file(path, dataset_format, examples):
    """Writes the table or the COCO file of `examples`, at `path` with the format's suffix."""
    if dataset_format == "coco":
        rows = [(example.image.name, example.class_name, example.box) for example in examples]
        return layouts.write_coco_file(path.with_suffix(".json"), rows)
    rows = [make_table_row(dataset_format, example) for example in examples]
    return write_rows(path.with_suffix(".csv"), [["image", *TABLE_COLUMNS[dataset_format]], *rows])


def write_split(directory, dataset_format, split, indices):
    examples = []
    for index in indices:
        subdirectory = CLASS_NAMES[index % 3] if dataset_format == "class_directories" else "images"
        examples.append(
            Example(index, split, layouts.write_image(directory / subdirectory / f"img{index:03}.jpg"))
        )
    if dataset_format in (*TABLE_COLUMNS, "coco"):
        label_file = write_shared_label_file(directory / "labels", dataset_format, examples)
        return [replace(example, label_file=label_file) for example in examples]
    if dataset_format != "class_directories":
        subdirectory = {"voc": "annotations", "yolo": "labels", "labelme": "images"}.get(
            dataset_format, "masks"
        )
        for example in examples:
            path = directory / subdirectory / example.image.name
            example.label_file = write_label_file(path, dataset_format, example)
    return examples


def write_dataset(root, dataset_format, has_splits):
    dataset = Dataset(root, dataset_format)
    if has_splits:
        dataset.examples += write_split(root / "train", dataset_format, "train", range(15))
        dataset.examples += write_split(root / "val", dataset_format, "validation", range(15, 24))
    else:
        dataset.examples += write_split(root, dataset_format, "all", range(24))
    if dataset_format == "yolo":
        layouts.write_file(root / "classes.txt", "\n".join(CLASS_NAMES))
    return dataset


def add_unknown_mask_value(dataset, example, rng):
    pixels = np.array(Image.open(example.label_file))
    pixels[DAMAGED_PIXELS] = value = rng.choice([7, 32, 100, 254])
    Image.fromarray(pixels).save(example.label_file)
    dataset.damaged = example
    return value


def add_mask_page(dataset, example, rng):
    with Image.open(example.label_file) as mask:
        second_page = mask.transpose(Image.Transpose.ROTATE_180)
        pages = rng.sample([mask, second_page], 2)
        pages[0].save(example.label_file.with_suffix(".tif"), save_all=True, append_images=pages[1:])
    example.label_file.unlink()
    dataset.damaged = example


def convert_mask_to_zero_and_one(dataset, example, rng):
    Image.fromarray(np.array(Image.open(example.label_file)) // 255).save(example.label_file)
    dataset.damaged = example


def set_invalid_cell(dataset, example, rng):
    rows = read_rows(example.label_file)
    row = next(row for row in rows if row[0] == example.image.name)
    is_text_column = dataset.format in ("class_table", "tag_table")  # any other word would be a class
    row[1] = rng.choice(
        ["#N/A", "N/A", "#REF!"] if is_text_column else ["#DIV/0!", "n/a", "?", "", "unknown"]
    )
    write_rows(example.label_file, rows)
    dataset.damaged = example
    return row[1]


def add_column(dataset, example, rng):
    columns = {
        "id": lambda index: index,
        "source": lambda index: ("web", "phone")[index % 2],
        "score": lambda index: round(rng.random(), 3),
        "notes": lambda index: "check again" if index == 2 else "",
        "is_blurry": lambda index: index % 2,
    }
    if dataset.format == "flag_table":  # there, another column of flags is another class
        del columns["is_blurry"]
    name = rng.choice(list(columns))
    for path in dict.fromkeys(item.label_file for item in dataset.examples):
        header, *rows = read_rows(path)
        write_rows(path, [[*header, name], *([*row, columns[name](index)] for index, row in enumerate(rows))])
    return name


def add_duplicate_row(dataset, example, rng):
    write_rows(example.label_file, [*read_rows(example.label_file), make_table_row(dataset.format, example)])


def add_conflicting_row(dataset, example, rng):
    row = make_table_row(dataset.format, replace(example, index=example.index + 1))
    write_rows(example.label_file, [*read_rows(example.label_file), row])
    dataset.damaged = example


def add_duplicate_coco_image(dataset, example, rng):
    content = json.loads(example.label_file.read_text())
    content["images"].insert(
        rng.choice([0, len(content["images"])]), {"id": 99, "file_name": example.image.name}
    )
    example.label_file.write_text(json.dumps(content))
    dataset.damaged = example


def rename_directory(dataset, example, rng):
    new_names = {
        "images": ["photos", "frames", "Images"],
        "masks": ["gt", "targets", "Masks"],
        "labels": ["annotations", "boxes"],
        "annotations": ["xml", "boxes"],
        "train": ["Training", "train_set", "fit"],
        "val": ["valid", "Validation", "val2", "check"],
    }
    directories = sorted(path for path in dataset.root.rglob("*") if path.name in new_names)
    directory = rng.choice(directories)
    new_path = directory.rename(directory.with_name(rng.choice(new_names[directory.name])))
    return f"{directory.relative_to(dataset.root)} to {new_path.name}"


def add_second_annotations(dataset, example, rng):
    """Writes other labels for the images of one split, in a second file or directory."""
    examples = [
        replace(item, index=item.index + 1) for item in dataset.examples if item.split == example.split
    ]
    directory = example.image.parent.parent
    name = rng.choice(["labels_old", "annotations_v2", "a"])
    if dataset.format in (*TABLE_COLUMNS, "coco"):
        write_shared_label_file(directory / name, dataset.format, examples)
    else:
        for item in examples:
            write_label_file(directory / name / item.image.name, dataset.format, item)
    return name


def add_orphan_label_file(dataset, example, rng):
    write_label_file(example.label_file.with_name("img999.jpg"), dataset.format, example)


def add_label_file_copy(dataset, example, rng):
    name = example.image.stem + rng.choice([" copy", " (1)", "_old"]) + ".jpg"
    write_label_file(
        example.label_file.with_name(name), dataset.format, replace(example, index=example.index + 1)
    )
    return name


def truncate_label_file(dataset, example, rng):
    content = example.label_file.read_bytes()
    example.label_file.write_bytes(content[: len(content) // 3])
    dataset.damaged = example


def delete_label_file(dataset, example, rng):
    example.label_file.unlink()
    dataset.damaged = example


def delete_image(dataset, example, rng):
    example.image.unlink()
    dataset.damaged = example


def truncate_image(dataset, example, rng):
    example.image.write_bytes(example.image.read_bytes()[:200])
    dataset.damaged = example


def add_unrelated_file(dataset, example, rng):
    name = rng.choice(["README.txt", "Thumbs.db", "notes.json", "preview.html", "LICENSE"])
    path = rng.choice([dataset.root, example.image.parent]) / name
    layouts.write_file(path, '{"comment": "collected in spring"}')
    return path.relative_to(dataset.root)


def add_checkpoint_directory(dataset, example, rng):
    directory = example.image.parent / ".ipynb_checkpoints"
    directory.mkdir()
    shutil.copy(example.image, directory / f"{example.image.stem}-checkpoint.jpg")


def add_orphan_image(dataset, example, rng):
    return layouts.write_image(dataset.root / rng.choice(["cover.jpg", "docs/figure.jpg"])).name


LABELED_FORMATS = FORMATS[1:]
PER_IMAGE_FORMATS = (*MASK_VALUES, *SIDECAR_FORMATS)
# The formats to which each defect applies. It is left out where it would give another valid dataset: a second row
# adds a label or a box, and a YOLO image without a label file has no objects.
DEFECT_FORMATS = {
    add_unknown_mask_value: MASK_VALUES,
    add_mask_page: MASK_VALUES,
    convert_mask_to_zero_and_one: ["binary_masks"],
    set_invalid_cell: TABLE_COLUMNS,
    add_column: TABLE_COLUMNS,
    add_duplicate_row: ["class_table", "tag_table", "flag_table", "number_table"],
    add_conflicting_row: ["flag_table", "number_table"],
    add_duplicate_coco_image: ["coco"],
    rename_directory: FORMATS,
    add_second_annotations: LABELED_FORMATS,
    add_orphan_label_file: PER_IMAGE_FORMATS,
    add_label_file_copy: PER_IMAGE_FORMATS,
    truncate_label_file: (*PER_IMAGE_FORMATS, "coco"),
    delete_label_file: (*MASK_VALUES, "voc", "labelme"),
    delete_image: LABELED_FORMATS,
    truncate_image: FORMATS,
    add_unrelated_file: FORMATS,
    add_checkpoint_directory: FORMATS,
    add_orphan_image: FORMATS,
}
CASES = [(defect, name) for defect, formats in DEFECT_FORMATS.items() for name in formats]


def to_comparable_label(task, label, class_names):
    if task == "classification":
        return class_names[label]
    if task == "multi_label":
        return sorted(itertools.compress(class_names, label))
    if task == "regression":
        return dict(zip(class_names, label.tolist(), strict=True))
    if task == "detection":
        return [(item.name, np.round(item.box, 2).tolist()) for item in label.objects]
    mask = label.load_class_indices().copy()
    mask[DAMAGED_PIXELS] = 0
    return list(class_names), hash(mask.tobytes())


def read_examples(data, **options):
    """Returns the sorted `(image stem, split, task, label)` of each example, and the messages about the dataset."""
    messages = []
    dataset = replace(open_raw_splits(data, DataOptions(**options)), log_fn=messages.append)
    examples = []
    for split in dataset.splits:
        manifest = dataset.get_split(split)
        messages += [f"{name}: {reason}" for name, reason in manifest.left_out.items()]
        for path, label in zip(manifest.paths, manifest.labels, strict=True):
            comparable_label = to_comparable_label(dataset.task, label, manifest.class_names)
            examples.append((Path(path).stem, split, dataset.task, comparable_label))
    return sorted(examples, key=lambda example: example[:2]), "\n".join([*dataset.notes, *messages])


def check_suggested_commands(message):
    for command in re.findall(r"^\s*(--data .*)", message, re.MULTILINE):
        flags = {flag.removeprefix("--"): value for flag, value in itertools.batched(shlex.split(command), 2)}
        assert read_examples(**flags)[0], command


def check_damaged_dataset(root, seed):
    """Checks the dataset and the defect that `seed` selects. Returns whether the dataset was accepted."""
    rng = random.Random(seed)
    add_defect, dataset_format = CASES[seed % len(CASES)]
    has_splits = rng.random() < 0.5 or (
        add_defect is rename_directory and dataset_format == "class_directories"
    )
    dataset = write_dataset(root, dataset_format, has_splits)
    expected, _ = read_examples(root)
    assert [row[:2] for row in expected] == [(item.image.stem, item.split) for item in dataset.examples]
    detail = add_defect(dataset, rng.choice(dataset.examples), rng)
    description = f"{dataset_format}, {has_splits=}, {add_defect.__name__}: {detail}"
    try:
        actual, messages = read_examples(root)
    except InputError as error:
        check_suggested_commands(str(error))
        return False
    if dataset.damaged and (stem := dataset.damaged.image.stem) not in [row[0] for row in actual]:
        is_reported = stem in messages or f"{dataset.damaged.label_file}, line " in messages
        assert is_reported, f"{description}: the example is left out without a message"
        expected = [row for row in expected if row[0] != stem]
    assert actual == expected, description
    return True


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_damaged_dataset_gives_the_same_examples_or_is_rejected(tmp_path, seed):
    check_damaged_dataset(tmp_path / "data", seed)


@pytest.mark.slow
def test_at_least_half_of_the_damaged_datasets_are_accepted(tmp_path):
    seeds = range(0, len(CASES), 4)
    accepted_count = sum(check_damaged_dataset(tmp_path / f"data{seed}", seed) for seed in seeds)
    assert accepted_count >= len(seeds) / 2
