"""Fuzz test of the table and YOLO readers. KERAS_RESNET_FUZZ sets the number of mutated files."""

import collections
import os
import random

import pytest
from layouts import CLASSIFICATION_CSV, format_table, write_file, write_images, write_yolo_file

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

ITERATION_COUNT = int(os.environ.get("KERAS_RESNET_FUZZ", "400"))
MIN_ACCEPTED_FRACTION = 0.3
FUZZ_TOKENS = [
    *(b"\0", b'"', b",", b";", b"\t", b" ", b"\n", b"\r", b"-", b"\xff", b"1e999", b"nan", b"9" * 5000),
    *(b"[", b"{", b":", b"&a", b"../", b"0.jpg", b"train", "²٣".encode(), b"!!x ", b"? "),
]
# The dataset directory, the path of a file in it, and that file's valid content.
SEED_FILES = [
    ("table", "a.csv", CLASSIFICATION_CSV),
    ("table", "a.csv", format_table("kg;split", "1,5;train", "2;val", "3;train", delimiter=";")),
    ("table", "a.csv", format_table("sea,sun", "1,0", "1,1", "0,0")),
    ("table", "a.csv", format_table("class,xmin,ymin,xmax,ymax", "cat,1,2,30,40", "dog,1,2,30,40")),
    ("table", "a.csv", "0 a b\n1 b\n2 a\n"),
    ("yolo", "train/0.txt", "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.9 0.1 0.5 0.9\n"),
    ("yolo", "data.yaml", "train: /x/train\ntest: [a, b.txt]\nnames:\n  0: cat\n  1: dog\n"),
]


def mutate_bytes(rng, data):
    """Returns `data` after 1 to 6 random insertions, deletions or replacements."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 6)):
        start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        replacement = rng.choice([b"", data[source : source + 20], *FUZZ_TOKENS])
        data[start : start + rng.choice([0, 1, 9])] = replacement
    return bytes(data)


@pytest.fixture
def fuzz_root(tmp_path):
    write_images(tmp_path / "table")
    for path in write_images(tmp_path / "yolo" / "train"):
        write_yolo_file(path)
    return tmp_path


@pytest.mark.parametrize(("dataset", "filename", "content"), SEED_FILES, ids=range(len(SEED_FILES)))
def test_seed_file_is_accepted(dataset, filename, content, fuzz_root):
    write_file(fuzz_root / dataset / filename, content)
    assert inspect_dataset(fuzz_root / dataset)["format"] == dataset


@pytest.mark.slow
def test_mutated_files_raise_only_input_error(fuzz_root):
    accepted_counts, rejected_counts = collections.Counter(), collections.Counter()
    for seed in range(ITERATION_COUNT):
        rng = random.Random(seed)
        dataset, filename, content = seed_file = rng.choice(SEED_FILES)
        path = write_file(fuzz_root / dataset / filename, mutate_bytes(rng, content.encode()))
        try:
            summary = inspect_dataset(fuzz_root / dataset)
        except InputError:
            rejected_counts[seed_file] += 1
        else:
            accepted_counts[seed_file] += 1
            assert 0 < sum(summary["splits"].values()) <= 8, seed
        write_file(path, content)
    assert accepted_counts.total() >= MIN_ACCEPTED_FRACTION * ITERATION_COUNT
    assert set(accepted_counts) == set(SEED_FILES)
    assert set(rejected_counts) == set(SEED_FILES)
