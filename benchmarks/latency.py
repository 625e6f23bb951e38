"""Latency of each command and public function, and start-up time on large datasets."""

import io
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.end_to_end import time_command
from benchmarks.harness import Case

FUNCTIONS = {
    "ResNet50()": "kr.ResNet50()",
    "ResNet110()": "kr.ResNet110()",
    "ResNet1202()": "kr.ResNet1202()",
    "grad_cam, ResNet-50, 16 images": "kr.grad_cam(model, images)",
    "layer_responses, the same": "kr.layer_responses(model, images)",
    "recompute_batch_norm, the same": "kr.recompute_batch_norm(model, images)",
}


def time_functions() -> Iterator[dict[str, float]]:
    import numpy as np

    import keras_resnet as kr

    namespace = {
        "kr": kr,
        "model": kr.ResNet50(),
        "images": np.random.default_rng(0).uniform(0, 255, (16, 224, 224, 3)),
    }
    while True:
        seconds = {}
        for title, code in FUNCTIONS.items():
            start = time.perf_counter()
            eval(code, namespace)
            seconds[title] = time.perf_counter() - start
        yield {"seconds": sum(seconds.values()), **seconds}


def build_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    image_directory, run = data / "imagenet-sample", temp_directory / "run"
    for directory in sorted(image_directory.iterdir())[:16]:
        (temp_directory / "few").mkdir(exist_ok=True)
        (temp_directory / "few" / directory.name).symlink_to(directory)
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "models": ["models"],
        "inspect, 1,000 images": ["inspect", "--data", data / "eurosat" / "train"],
        "quickstart": ["quickstart", "--run_dir", run],
        "report": ["report", run, "--to", temp_directory / "report.html"],
        "predict resnet50, one photo": ["predict", "resnet50", next(image_directory.glob("*/*"))],
        "evaluate resnet50, 250 photos": ["evaluate", "resnet50", "--data", image_directory],
        **{
            f"evaluate --views {views}, 16 photos": [
                "evaluate",
                "resnet50",
                "--data",
                temp_directory / "few",
                "--views",
                views,
            ]
            for views in ("ten_crop", "multi_scale")
        },
        "export resnet50": ["export", "resnet50", "--to", temp_directory / "out"],
        "export --backbone": ["export", "resnet50", "--to", temp_directory / "out", "--backbone"],
        "train, ants-bees": [
            "train",
            "--data",
            data / "ants-bees",
            "--run_dir",
            temp_directory / "ants-bees",
        ],
    }
    contenders = {
        title: partial(time_command, "-m", "keras_resnet", *arguments)
        for title, arguments in commands.items()
    }
    contenders["Python calls"] = time_functions
    yield Case("Waits", contenders, is_end_to_end=True, max_rounds=dict.fromkeys(contenders, 1))


def time_first_step(directory: Path, runs: Path) -> Iterator[dict[str, float]]:
    """Yields the time until the `imagenet` recipe starts training. Later rounds use the cached file index."""
    for index in itertools.count():
        arguments = ["train", "--recipe", "imagenet", "--data", directory, "--run_dir", runs / str(index)]
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "keras_resnet", *map(str, arguments)],
            env={**os.environ, "KERAS_RESNET_CACHE": str(runs / "cache")},
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            next(line for line in process.stderr or () if "Training resnet50" in line)
            result = {"seconds": time.perf_counter() - start}
            process.kill()
        yield result


def build_scale_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    jpeg = io.BytesIO()
    Image.open(next((data / "cifar10-jpeg").glob("test/*/*"))).save(jpeg, "JPEG")
    contenders = {}
    for class_count in (100, 1000):
        for index in range(class_count * 1300):
            directory = temp_directory / str(class_count) / f"class{index % class_count}"
            if index < class_count:
                directory.mkdir(parents=True)
            # A comment segment makes each file's content unique.
            (directory / f"{index}.jpg").write_bytes(
                b"\xff\xd8\xff\xfe\0\x0a%08d" % index + jpeg.getvalue()[2:]
            )
        contenders[f"{class_count * 1300:,} files, {class_count:,} classes"] = partial(
            time_first_step, directory.parent, temp_directory / f"runs{class_count}"
        )
    yield Case(
        "Start of training: first time, then again",
        contenders,
        is_end_to_end=True,
        max_rounds=dict.fromkeys(contenders, 2),
    )
