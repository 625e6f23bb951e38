"""Small data sets, models and recipes, and subprocess helpers."""

import contextlib
import io
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image, ImageDraw

import keras_resnet
from keras_resnet import Augment, InputError, Optimizer, Recipe, Schedule, Segmenter
from keras_resnet.exporting import requirements
from keras_resnet.image import pillow_io
from keras_resnet.models.weights.sources import fetch_checkpoint
from keras_resnet.runs.recipe_resolution import resolve_recipe
from keras_resnet.tasks.registry import get_task
from keras_resnet.training import loop

REPOSITORY_ROOT = Path(__file__).parent.parent
CLASS_COLORS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}
SMALL_MODEL_OPTIONS = {"stem": "cifar", "stem_width": 8, "widths": (8, 16), "depths": (2, 2)}
# The model name and options of a small member of each family.
MODEL_FAMILIES = {
    "resnet": ("resnet20", SMALL_MODEL_OPTIONS),
    "highway": ("resnet20", {**SMALL_MODEL_OPTIONS, "shortcut": "highway"}),
    "resnet-d-se": (
        "resnet50",
        {**SMALL_MODEL_OPTIONS, "stem": "deep", "shortcut": "D", "se_ratio": 0.25, "stochastic_depth": 0.1},
    ),
    "preact": ("preactresnet50", SMALL_MODEL_OPTIONS),
    "resnext": ("resnext50", {**SMALL_MODEL_OPTIONS, "cardinality": 4, "base_width": 32}),
    "densenet": ("densenetbc100", {"depths": (2, 2), "growth": 4, "stem_width": 8}),
    "res2net": ("res2net50", SMALL_MODEL_OPTIONS),
    "iresnet": ("iresnet50", {**SMALL_MODEL_OPTIONS, "depths": (2, 4)}),
    "pooled": ("pooledresnet11", {**SMALL_MODEL_OPTIONS, "depths": (1, 1)}),
}
TINY_RECIPE = Recipe(
    name="tiny",
    model="resnet8",
    image_size=16,
    epochs=2,
    reference_batch=8,
    optimizer=Optimizer(rate=0.05),
    schedule=Schedule("cosine"),
    augment=Augment("centre", pad=2),
)


def resolve_test_recipe(recipe, overrides, task="classification"):
    """Returns the recipe as a run would record it, its architecture, and its weights."""
    recipe, model_init = resolve_recipe(recipe, get_task(task), overrides)
    return recipe, model_init.architecture, model_init.weights


def build_small_model(family, **options):
    name, structure = MODEL_FAMILIES[family]
    keras.utils.set_random_seed(0)
    model = keras_resnet.build(name, weights=None, **{**structure, **options})
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1:
            is_positive = weight.name in ("gamma", "moving_variance")
            weight.assign(
                rng.uniform(0.5, 1.2, weight.shape) if is_positive else rng.normal(0, 0.2, weight.shape)
            )
    return model


def make_random_pixels(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0, 255, shape).astype(np.float32)


def make_image(size=(96, 64), seed=0, color=(128, 128, 128), noise=100):
    coarse = np.random.default_rng(seed).integers(-noise, noise, (4, 6, 3)) + color
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize(size, Image.BICUBIC)


def encode_image(image, image_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


_INVERSE_EXIF_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


def encode_with_orientation(image, orientation, image_format="JPEG", **options):
    """Returns a file with an EXIF `orientation` that viewers display as `image`."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(_INVERSE_EXIF_TRANSPOSES[orientation]) if orientation > 1 else image
    return encode_image(stored, image_format, exif=exif, **options)


def write_classification_dataset(
    root, splits=(("train", 16), ("val", 5)), class_names=tuple(CLASS_COLORS), image_size=(40, 32)
):
    seed = 0
    for split, count in splits:
        for name, color in zip(class_names, CLASS_COLORS.values(), strict=False):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                seed += 1
                make_image(image_size, seed, color, 40).save(root / split / name / f"{index:03}.jpg")
    return root


def format_voc_xml(objects, image_size=(96, 64), filename="x.jpg"):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, x0, y0, x1, y1 in objects
    )
    size_xml = f"<size><width>{image_size[0]}</width><height>{image_size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size_xml}{objects}</annotation>"


SMALL_DETECTOR_OVERRIDES = {
    "model": "resnet8",
    "image_size": 64,
    "optimizer.rate": 3e-3,
    "detector.anchor_sizes": [8, 16, 24, 32],
    "detector.regions": 32,
    "detector.proposals": 40,
    "detector.width": 16,
    "detector.head_width": 64,
}


def write_detection_dataset(root, image_count=24):
    """Writes a Pascal VOC data set of red and blue rectangles."""
    rng = np.random.default_rng(0)
    for directory in ("JPEGImages", "Annotations"):
        (root / directory).mkdir(parents=True)
    for index in range(image_count):
        image, objects = make_image(seed=index, noise=20), []
        for name, left in zip(rng.permutation(["red", "blue"]), (2, 50), strict=True):
            x, y, width, height = (
                int(value) for value in rng.integers((left, 2, 20, 20), (left + 12, 24, 32, 36))
            )
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), CLASS_COLORS[name])
            objects.append((name, x + 1, y + 1, x + width, y + height))
        image.save(root / "JPEGImages" / f"{index}.jpg")
        (root / "Annotations" / f"{index}.xml").write_text(format_voc_xml(objects))
    return root


def require_precision(precision):
    try:
        requirements.check_precision_support(precision)
    except InputError as error:
        pytest.skip(str(error))


def require_weights(name):
    try:
        return fetch_checkpoint(name)
    except InputError:
        pytest.skip(f"{name} cannot be downloaded")


def start_python(*arguments, executable=sys.executable, **environment):
    """Starts a Python subprocess that can import the checkout and the test helpers."""
    return subprocess.Popen(
        [executable, *map(str, arguments)],
        env={
            **os.environ,
            "PYTHONPATH": f"{REPOSITORY_ROOT}{os.pathsep}{REPOSITORY_ROOT / 'tests'}",
            **environment,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process, expected_status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == expected_status, errors[-3000:]
    return output, errors


def read_run_history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def compute_max_weight_difference(first_run, second_run):
    first, second = (keras_resnet.load(run).get_weights() for run in (first_run, second_run))
    return max(np.abs(a - b).max() for a, b in zip(first, second, strict=True))


def write_tfds_dataset(name, data_dir, splits, shard_count=1):
    """Writes an offline TFDS data set from lists of feature dictionaries."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    from keras_resnet.data.formats.tfds import get_tfds_builder

    builder = get_tfds_builder(name, str(data_dir))
    Path(builder.data_dir).mkdir(parents=True)
    infos = []
    for split, examples in splits.items():
        size = len(examples) // shard_count
        for shard in range(shard_count):
            path = f"{builder.data_dir}/{builder.name}-{split}.tfrecord-{shard:05}-of-{shard_count:05}"
            with tf.io.TFRecordWriter(path) as writer:
                for example in examples[shard * size : (shard + 1) * size]:
                    writer.write(builder.info.features.serialize_example(example))
        infos.append(tfds.core.SplitInfo(split, [size] * shard_count, 0))
    tfds.folder_dataset.write_metadata(
        data_dir=builder.data_dir, features=builder.info.features, split_infos=infos, check_data=False
    )


def make_png_with_declared_size(width, height):
    data = encode_image(Image.new("L", (1, 1)), "PNG")
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def kill_after_checkpoint(process, run, delay_seconds):
    """Sends SIGKILL `delay_seconds` after the process writes its next checkpoint."""

    def get_modification_time():
        return run.checkpoint_file.exists() and run.checkpoint_file.stat().st_mtime_ns

    initial_time = get_modification_time()
    while get_modification_time() == initial_time and process.poll() is None:
        time.sleep(0.01)
    time.sleep(delay_seconds)
    process.kill()
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL, errors


SMALL_SEGMENTER_RECIPE = Recipe(
    model="resnet20",
    model_options=SMALL_MODEL_OPTIONS,
    image_size=32,
    epochs=3,
    reference_batch=4,
    optimizer=Optimizer("adamw", rate=1e-2),
    balance=0.25,
    segmenter=Segmenter(crops=6),
)


def write_segmentation_dataset(root):
    """Writes images and masks of a green field, a blue pond and a thin white road. The top rows are ignored."""
    rng = np.random.default_rng(0)
    for index in range(16):
        split, size = "train" if index < 12 else "val", (61 + index, 47)
        image, mask = make_image(size, index, CLASS_COLORS["green"], 20), Image.new("L", size)
        x, y, end = rng.integers((2, 8, 0), (36, 26, 60)).tolist()
        for target, (pond, road) in ((image, (CLASS_COLORS["blue"], "white")), (mask, (1, 2))):
            ImageDraw.Draw(target).ellipse((x, y, x + 20, y + 16), pond)
            ImageDraw.Draw(target).line((end, 0, 60 - end, 47), road, 3)
        mask.paste(255, (0, 0, size[0], 3))
        for directory, content in (("images", image), ("masks", mask)):
            (root / split / directory).mkdir(parents=True, exist_ok=True)
            content.save(root / split / directory / f"{index}.png")
    (root / "classes.txt").write_text("field\n<b>pond\nroad")
    return root


def interrupt_after_steps(monkeypatch, signals_by_step):
    """Raises each signal once, so that the run stops after the step that is its key."""
    step, signals_by_step = loop.TrainingLoop._run_train_step, dict(signals_by_step)

    def run_step(self, iterator):
        if signal_number := signals_by_step.pop(self.state.step + 1, None):
            signal.raise_signal(signal_number)
        return step(self, iterator)

    monkeypatch.setattr(loop.TrainingLoop, "_run_train_step", run_step)


def decode_with_pillow(data):
    return np.asarray(Image.open(io.BytesIO(pillow_io.transcode_bytes(data, None))))


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes writes past `byte_count` fail in the kernel, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
