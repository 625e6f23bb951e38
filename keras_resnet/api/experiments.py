"""The ResNet paper's ablations and a comparison of families, each as a set of runs with one report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_resnet.analysis.activations import layer_responses
from keras_resnet.api.datasets import DataInput, open_data
from keras_resnet.api.report import summarize_run, write_report
from keras_resnet.api.train import train
from keras_resnet.data.center_crops import CenterCropLoader
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER
from keras_resnet.data.loading import DataOptions
from keras_resnet.graph.introspection import preprocessing_of
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.models import loading
from keras_resnet.runs import leakage
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import console, files, overwrite_guard
from keras_resnet.utils.errors import InputError, check_choice, make_unknown_name_error

type Variants = dict[str, tuple[str, dict[str, Any]]]  # (model name, model options) by run name

EXPERIMENT_TITLES = {
    "degradation": "Degradation with depth: plain and residual networks",
    "shortcuts": "Shortcut types",
    "responses": "Layer responses",
    "family": "Model families at similar cost",
}
_CIFAR_MODEL_OPTIONS = {"stem": "cifar", "stem_width": 16, "widths": (16, 32, 64), "depths": (3, 3, 3)}
# Each is within 15% of ResNet-20's multiply-accumulates.
FAMILY_VARIANTS: Variants = {
    "resnet20": ("resnet20", {}),
    "preact": ("preactresnet110", {"depths": (3, 3, 3)}),
    "resnext": ("resnext29", {**_CIFAR_MODEL_OPTIONS, "cardinality": 2, "base_width": 32}),
    "densenet": ("densenetbc100", {"depths": (4, 4, 4), "growth": 11}),
    "res2net": ("res2net50", {**_CIFAR_MODEL_OPTIONS, "base_width": 20}),
    "iresnet": ("iresnet18", _CIFAR_MODEL_OPTIONS),
}


def _build_variants(name: str, depths: Sequence[str] | None) -> Variants:
    """Returns the experiment's variants. Experiments in one directory share the runs of the same name."""
    for depth in depths or ():
        check_choice("--depths", str(depth), ("20", "32", "44", "56", "110"))
    if name == "family":
        if depths:
            raise InputError("--depths does not apply to the family experiment.")
        return FAMILY_VARIANTS
    default_depths = ["20"] if name == "shortcuts" else ["20", "56"]
    shortcuts = ["B", "C", "highway"] if name == "shortcuts" else []
    variants: Variants = {}
    for depth in depths or default_depths:
        variants |= {model: (model, {}) for model in (f"plain{depth}", f"resnet{depth}")}
        variants |= {f"resnet{depth}-{kind}": (f"resnet{depth}", {"shortcut": kind}) for kind in shortcuts}
    return variants


def _compute_responses(runs: Sequence[RunDir], data: DataInput, options: dict) -> dict[str, list[float]]:
    """Returns the standard deviation of each layer's responses on the evaluation split, by run name."""
    models = [loading.load(run.path) for run in runs]
    dataset = open_data(data, DataOptions(**{key: options.get(key) for key in vars(DataOptions())}))
    split = leakage.select_evaluation_split(dataset, get_training_hashes(models[0]))
    responses = {}
    for run, model in zip(runs, models, strict=True):
        batches = CenterCropLoader(split, preprocessing_of(model)).build_batches(SEQUENTIAL_ORDER, 64)
        images = (batch["image"] for batch in batches)
        responses[run.path.name] = list(layer_responses(model, images).values())
    return responses


def run_experiment(
    name: str,
    data: str | os.PathLike[str],
    directory: Path,
    depths: Sequence[str] | None = None,
    *,
    strategy: str = "default",
    cpu_replicas: int | None = None,
    **options: Any,
) -> tuple[Path, list[dict[str, Any]]] | None:
    """Trains each variant of the experiment `name` with the `cifar10` recipe, in a subdirectory of `directory`.

    `depths` are the network depths to compare. `data` and the keyword arguments are those of `train`.

    Returns:
        The path of the report and a summary row per run. Workers other than the chief return None.
    """
    if name not in EXPERIMENT_TITLES:
        raise make_unknown_name_error("experiment", name, EXPERIMENT_TITLES)
    directory = files.to_local_path(directory, "--run_dir")
    report_path = directory / f"{name}.html"
    overwrite_guard.check_report_overwrite(report_path, "--run_dir")
    variants = _build_variants(name, depths)
    cluster = Cluster(strategy, cpu_replicas)
    for number, (run_name, (model, model_options)) in enumerate(variants.items(), 1):
        console.log_info(f"Run {number} of {len(variants)}: {run_name}")
        changes = {f"model_options.{key}": value for key, value in model_options.items()}
        if conflicts := options.keys() & {"model", *changes}:
            raise InputError(f"The experiment sets {', '.join(conflicts)} itself. Remove the override.")
        train(data, directory / run_name, "cifar10", strategy=cluster, model=model, **changes, **options)
    if not cluster.is_chief:
        return None
    runs = [RunDir(directory / run_name) for run_name in variants]
    responses = _compute_responses(runs, data, options) if name == "responses" else {}
    write_report(runs, report_path, EXPERIMENT_TITLES[name], responses)
    rows = [summarize_run(run) for run in runs]
    for row, values in zip(rows, responses.values(), strict=False):
        row["mean_response"] = sum(values) / len(values)
    return report_path, rows
