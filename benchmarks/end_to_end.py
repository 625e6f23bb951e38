"""End-to-end benchmarks: time to a trained model, or to the last prediction."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Case


def time_process(*arguments: object) -> tuple[float, str]:
    """Runs Python with `arguments`, and returns the elapsed seconds and the standard output."""
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-3000:])
    return time.perf_counter() - start, process.stdout


def time_training(data: Path, runs: Path, *flags: object) -> Iterator[dict[str, float]]:
    """Yields training seconds without start-up and validation, as the peers count them."""
    for seed in itertools.count():
        run = runs / str(seed)
        total_seconds, output = time_process(
            "-m", "keras_resnet", "train", "--data", data, "--run_dir", run, "--seed", seed, "--json", *flags
        )
        history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
        scores = {name: value for name, value in json.loads(output).items() if name in ("top1", "ap50", "ap")}
        yield {"seconds": sum(row["seconds"] for row in history), **scores, "whole command": total_seconds}


def time_peer_script(name: str, *arguments: object) -> Iterator[dict[str, float]]:
    for seed in itertools.count():
        total_seconds, output = time_process("-m", f"benchmarks.peers.{name}", *arguments, seed)
        yield {"seconds": total_seconds} | json.loads(output.splitlines()[-1])


def build_cifar_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    run_training = partial(time_training, data / "cifar10-jpeg")
    contenders = {
        "cifar10-fast": partial(run_training, temp_directory / "fast", "--recipe", "cifar10-fast"),
        "cifar10-fast on ResNet-20": partial(
            run_training,
            temp_directory / "20",
            "--recipe=cifar10-fast",
            "--model=resnet20",
            "--epochs=5",
            "--batch_size=128",
        ),
        "PyTorch, tuned ResNet-20, 10 epochs": partial(
            time_peer_script, "torch_cifar", data / "cifar10-jpeg"
        ),
    }
    yield Case(
        "CIFAR-10 training", contenders, is_end_to_end=True, max_rounds=dict.fromkeys(list(contenders)[1:], 1)
    )


def time_train_command(data: Path, runs: Path, *flags: object) -> Iterator[dict[str, float]]:
    """Yields the wall time of a `train` process with an empty cache."""
    for seed in itertools.count():
        os.environ["KERAS_RESNET_CACHE"] = str(runs / f"cache{seed}")
        arguments = ("--data", data, "--run_dir", runs / str(seed), "--seed", seed, "--json", *flags)
        seconds, output = time_process("-m", "keras_resnet", "train", *arguments)
        scores = json.loads(output)
        yield {"seconds": seconds, **{name: scores[name] for name in ("top1", "miou") if name in scores}}


def build_finetune_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for directory in sorted((data / "finetune").iterdir()):
        contenders = {
            "keras_resnet": partial(
                time_train_command, directory, temp_directory / directory.name, "--model", "resnet18"
            ),
            "PyTorch": partial(time_peer_script, "torch_finetune", directory),
        }
        yield Case(
            f"Fine-tuning ResNet-18 on {directory.name}, whole process", contenders, is_end_to_end=True
        )


def build_segmentation_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for directory in sorted((data / "segmentation").iterdir()):
        contenders = {
            "keras_resnet": partial(time_train_command, directory, temp_directory / directory.name),
            "segmentation_models_pytorch": partial(time_peer_script, "torch_segment", directory),
        }
        yield Case(f"U-Net on ResNet-18, {directory.name}, whole process", contenders, is_end_to_end=True)


def time_command(*arguments: object) -> Iterator[dict[str, float]]:
    while True:
        yield {"seconds": time_process(*arguments)[0]}


def build_predict_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for copy in range(4):
        shutil.copytree(data / "imagenet-sample", temp_directory / str(copy))
    run_keras_resnet = partial(time_command, "-m", "keras_resnet", "predict", "resnet50", temp_directory)
    contenders = {
        "keras_resnet, bfloat16": partial(run_keras_resnet, "--precision", "bfloat16"),
        "keras_resnet": run_keras_resnet,
        "keras.applications": partial(time_command, "-m", "benchmarks.peers.keras_predict", temp_directory),
        "timm": partial(time_command, "-m", "benchmarks.peers.timm_predict", temp_directory),
    }
    yield Case("predict, 1,000 photos, whole process", contenders, is_end_to_end=True)


def build_detection_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for directory in sorted((data / "detection").iterdir()):
        contenders = {
            "keras_resnet": partial(time_training, directory, temp_directory / directory.name),
            "torchvision, bfloat16": partial(time_peer_script, "torch_detect", directory, "bfloat16"),
        }
        yield Case(f"Faster R-CNN on {directory.name}, training", contenders, is_end_to_end=True)


def time_evaluation(*arguments: object) -> Iterator[dict[str, float]]:
    while True:
        seconds, output = time_process("-m", "keras_resnet", "evaluate", *arguments, "--json")
        yield {"seconds": seconds, **{name: json.loads(output)[name] for name in ("ap50", "ap")}}


def build_detr_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    run_keras_resnet = partial(time_evaluation, "detr-resnet50", "--data", data / "coco-yolo")
    contenders = {
        "keras_resnet, bfloat16": partial(run_keras_resnet, "--precision", "bfloat16"),
        "keras_resnet, float32": run_keras_resnet,
        "transformers, float32": partial(time_peer_script, "transformers_detr", data / "coco-yolo"),
    }
    yield Case("DETR on 128 photos, whole process", contenders, is_end_to_end=True)
