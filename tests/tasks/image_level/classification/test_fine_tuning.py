"""Transfer learning with the default recipe, whose values are resolved from the data."""

import json
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
from helpers import interrupt_after_steps, make_image, read_run_history, require_weights
from PIL import Image, ImageDraw

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir

pytestmark = pytest.mark.slow
NO_FLIPS_MESSAGE = "Horizontal flips would change labels, so they are off."


def fine_tune_resnet18(data_directory, run_directory, **overrides):
    require_weights("resnet18.tv_in1k")
    return kr.train(data_directory, run_directory, model="resnet18", **overrides)


def write_drawn_dataset(root, class_sizes, draw_image):
    """Writes `class_sizes[split, class_name]` images from `draw_image(class_name, rng)` to each class directory."""
    rng = np.random.default_rng(0)
    for (split, class_name), image_count in class_sizes.items():
        (root / split / class_name).mkdir(parents=True)
        for index in range(image_count):
            draw_image(class_name, rng).save(root / split / class_name / f"{index}.png")
    return root


def draw_arrow(class_name, rng):
    image = make_image((48, 48), int(rng.integers(10**6)), noise=30)
    x, y = rng.integers(14, 34, 2)
    tip_offset = 12 if class_name == "right" else -12
    vertices = [(x + tip_offset, y), (x - tip_offset, y - 9), (x - tip_offset, y + 9)]
    ImageDraw.Draw(image).polygon(vertices, "white")
    return image


def draw_shape_outside_center_crop(class_name, rng):
    image = make_image((96, 32), int(rng.integers(10**6)), noise=30)
    x = int(rng.choice([2, 76]))
    if class_name == "common":
        ImageDraw.Draw(image).ellipse((x, 6, x + 17, 25), "white")
    else:
        ImageDraw.Draw(image).rectangle((x, 6, x + 17, 25), "black")
    return image


def test_flips_stay_disabled_for_arrows_after_resuming(tmp_path, capsys, monkeypatch):
    class_sizes = {("train", "left"): 40, ("train", "right"): 40, ("val", "left"): 15, ("val", "right"): 15}
    data_directory = write_drawn_dataset(tmp_path / "data", class_sizes, draw_arrow)
    interrupt_after_steps(monkeypatch, {7: signal.SIGINT})
    with pytest.raises(KeyboardInterrupt):
        fine_tune_resnet18(data_directory, tmp_path / "run", epochs=3)
    assert NO_FLIPS_MESSAGE in capsys.readouterr().err

    metrics = fine_tune_resnet18(data_directory, tmp_path / "run", epochs=3)

    run = RunDir(tmp_path / "run")
    assert "from step 7" in capsys.readouterr().err
    assert run.read_metadata()["recipe"]["augment.flip"] is False
    assert NO_FLIPS_MESSAGE in run.report_file.read_text()
    assert metrics["top1"] >= 0.95
    assert metrics["top1"] >= run.read_evaluation_details()["scoring"]["head_alone"]["top1"]
    assert metrics["top1"] >= max(row["val_top1"] for row in read_run_history(run.path))


@pytest.fixture(scope="module")
def imbalanced_directory(directory_copy_factory):
    """A directory with `data`, whose objects are at the image edges and 5% "rare", and a `run` on it."""
    class_sizes = {("train", "common"): 95, ("train", "rare"): 5, ("val", "common"): 20, ("val", "rare"): 6}

    def train(directory):
        data_directory = write_drawn_dataset(directory / "data", class_sizes, draw_shape_outside_center_crop)
        fine_tune_resnet18(data_directory, directory / "run", epochs=2)

    return directory_copy_factory("imbalanced_fine_tuning", train)


def test_rare_class_at_the_image_edge_is_learned(imbalanced_directory):
    run_directory = imbalanced_directory / "run"
    assert RunDir(run_directory).read_metrics()["balanced_top1"] == 1
    rows = kr.predict(run_directory, imbalanced_directory / "data" / "val" / "rare")
    assert {row["classes"][0] for row in rows} == {"rare"}


def test_flips_are_enabled_for_symmetric_shapes(imbalanced_directory):
    assert RunDir(imbalanced_directory / "run").read_metadata()["recipe"]["augment.flip"] is True


def test_export_classifies_objects_at_the_image_edge(imbalanced_directory, tmp_path):
    module = tf.saved_model.load(str(kr.export(imbalanced_directory / "run", tmp_path / "export", "float32")))
    image_paths = (imbalanced_directory / "data" / "val" / "rare").iterdir()
    response = module.signatures["serving_default"](tf.constant([path.read_bytes() for path in image_paths]))
    assert set(response["classes"][:, 0].numpy()) == {b"rare"}


def write_corrupted_eurosat(source_directory, data_directory):
    """Copies EuroSAT with 50 wrong training labels and 4 near duplicates. Returns the mislabeled files."""
    shutil.copytree(source_directory, data_directory)
    rng = np.random.default_rng(0)
    class_names = sorted(path.name for path in (data_directory / "train").iterdir())
    for path in sorted(data_directory.glob("val/*/*"), reverse=True):
        if rng.random() > 0.05:  # a smaller validation split is faster to evaluate
            path.unlink()
    mislabeled_files = []
    for path in rng.choice(sorted(data_directory.glob("train/*/*")), 50, replace=False):
        wrong_class = rng.choice([name for name in class_names if name != path.parent.name])
        mislabeled_files.append(str(path.rename(data_directory / "train" / wrong_class / path.name)))
    for path in sorted(data_directory.glob("train/Industrial/*"))[:4]:
        darkened_image = Image.open(path).point(lambda value: 0.93 * value)
        darkened_image.save(data_directory / "val" / "Industrial" / f"dim-{path.stem}.png")
    return mislabeled_files


@pytest.fixture(scope="module")
def eurosat_directory(archive_extractor, cached_directory_factory):
    """A directory with a one-step `run` on corrupted EuroSAT data, and the list `mislabeled.json`."""
    source_directory = archive_extractor("eurosat")

    def train(directory):
        mislabeled_files = write_corrupted_eurosat(source_directory, directory / "data")
        (directory / "mislabeled.json").write_text(json.dumps(mislabeled_files))
        fine_tune_resnet18(directory / "data", directory / "run", iterations=1)

    return cached_directory_factory("corrupted_eurosat", train)


def test_label_errors_are_reported(eurosat_directory):
    run = RunDir(eurosat_directory / "run")
    mislabeled_files = set(json.loads((eurosat_directory / "mislabeled.json").read_text()))
    suspects = run.read_dataset_probe()["suspects"]
    assert len(suspects) <= 50
    assert len(mislabeled_files & {row["file"] for row in suspects}) >= 38
    assert "Some training labels may be wrong" in run.report_file.read_text()


def test_near_duplicates_across_splits_are_reported(eurosat_directory):
    run = RunDir(eurosat_directory / "run")
    duplicate_pairs = run.read_dataset_probe()["look_alikes"]
    assert sum("dim-" in pair[0]["file"] for pair in duplicate_pairs) >= 3
    assert "Data leakage between splits" in run.report_file.read_text()
