"""The subcommands. Each takes its parsed flags and its positional arguments, and may return an exit status.

A command imports its implementation after `load_tensorflow`, so that help and usage errors are immediate.
"""

import json
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from absl.flags import FlagValues

import keras_resnet
from keras_resnet.cli import output
from keras_resnet.cli.flags import DATA_OPTION_FLAGS, parse_recipe_overrides, require_flags
from keras_resnet.cli.startup import load_tensorflow
from keras_resnet.config import pretrained_weights, recipe_files
from keras_resnet.data.split_names import TFDS_PREFIX
from keras_resnet.storage import export_directory
from keras_resnet.utils import console, files
from keras_resnet.utils.errors import InputError, escape_unprintable

type CommandFn = Callable[..., int | None]

_DEVICE_FLAGS = "strategy cpu_replicas sync_bn accumulate precision"
_TRAINING_FLAGS = f"data run_dir epochs batch_size image_size seed set {_DEVICE_FLAGS} {DATA_OPTION_FLAGS}"
_EVALUATION_FLAGS = "views split per_class coco_results batch_size"
_EXPORT_FLAGS = "to format precision data outputs export:backbone max_drop"
_PREDICTION_PATH_FLAGS = "explain draw masks coco"


class Command(NamedTuple):
    """A subcommand and its help."""

    run: CommandFn
    arguments: str  # as in a usage line: "[NAME]" is optional, and "PATH..." is repeatable
    summary: str
    flags: str  # the keys for `define_flags`, separated by spaces


COMMANDS: dict[str, Command] = {}


def _register_command(usage: str, flag_keys: str = "") -> Callable[[CommandFn], CommandFn]:
    """Returns a decorator that adds a function to `COMMANDS`, with its docstring as the help summary."""
    name, _, arguments = usage.partition(" ")

    def register(function: CommandFn) -> CommandFn:
        COMMANDS[name] = Command(function, arguments, function.__doc__ or "", flag_keys)
        return function

    return register


def _get_flag_values(flags: FlagValues, names: str) -> dict[str, Any]:
    return {name: flags[name].value for name in names.split()}


def _get_training_options(flags: FlagValues) -> dict[str, Any]:
    """Returns the keyword arguments for `train`, including the recipe overrides."""
    options = _get_flag_values(flags, f"strategy cpu_replicas accumulate {DATA_OPTION_FLAGS}")
    options["precision"] = flags.precision or "auto"
    overrides = parse_recipe_overrides(flags)
    if conflicts := overrides.keys() & {*options, "data", "run_dir", "recipe"}:
        raise InputError(f"--set cannot set {min(conflicts)}. Use --{min(conflicts)}.")
    return options | overrides


@_register_command("quickstart", "run_dir")
def run_quickstart(flags: FlagValues) -> None:
    """Train, evaluate, export and predict on built-in digits, offline."""
    run_dir = files.to_local_path(flags.run_dir or "runs/quickstart", "--run_dir")
    load_tensorflow()
    from keras_resnet.api import quickstart

    for line in quickstart.run_quickstart(run_dir):
        print(escape_unprintable(line), flush=True)


@_register_command("inspect", f"data {DATA_OPTION_FLAGS} preview json")
def run_inspect(flags: FlagValues) -> None:
    """Validate a dataset, and show its format, splits, classes and problems."""
    require_flags(flags, "data")
    from keras_resnet.api.inspect import inspect_dataset

    if flags.data.startswith(TFDS_PREFIX) and flags.preview is None:
        load_tensorflow()
    summary = inspect_dataset(flags.data, **_get_flag_values(flags, f"preview {DATA_OPTION_FLAGS}"))
    print(json.dumps(summary) if flags.json else output.format_inspection(summary))
    if flags.preview:
        console.log_info(f"The preview is {flags.preview}.")


@_register_command("train", f"{_TRAINING_FLAGS} recipe model weights backbone neck json")
def run_train(flags: FlagValues) -> None:
    """Train or fine-tune a model for the data's task, or resume from a checkpoint."""
    if not flags.recipe:
        require_flags(flags, "data", "run_dir")
    options = _get_training_options(flags)
    load_tensorflow()
    from keras_resnet.storage.run_directory import RunDir

    run_dir = flags.run_dir or f"runs/{Path(flags.recipe).stem}"
    if metrics := keras_resnet.train(flags.data, run_dir, flags.recipe, **options):
        run = RunDir(run_dir)
        console.log_info(f"The model is {run.model_file}, and its report {run.report_file}.")
        print(output.format_json(metrics) if flags.json else output.format_metrics_table(metrics))


@_register_command("evaluate MODEL...", f"data {_EVALUATION_FLAGS} precision {DATA_OPTION_FLAGS} json")
def run_evaluate(flags: FlagValues, *models: str) -> None:
    """Compute the metrics of a model, or of several as an ensemble."""
    require_flags(flags, "data")
    load_tensorflow()
    options = _get_flag_values(flags, f"{_EVALUATION_FLAGS} {DATA_OPTION_FLAGS}")
    metrics = keras_resnet.evaluate(models, flags.data, precision=flags.precision or "float32", **options)
    print(output.format_json(metrics) if flags.json else output.format_metrics_table(metrics))


@_register_command("predict MODEL PATH...", f"top min_score {_PREDICTION_PATH_FLAGS} precision json csv")
def run_predict(flags: FlagValues, model: str, *paths: str) -> int:
    """Predict classes, values, boxes or masks for image files and directories."""
    for name in _PREDICTION_PATH_FLAGS.split():  # rejects URLs before the model is loaded
        files.to_local_path(flags[name].value or ".", f"--{name}")
    if flags.json and flags.csv:
        raise InputError("Choose one of --json and --csv.")
    load_tensorflow()
    from keras_resnet.cli.prediction_output import build_prediction_table, format_prediction_text

    options = _get_flag_values(flags, f"top min_score {_PREDICTION_PATH_FLAGS}")
    predictor = keras_resnet.Predictor(model, flags.precision or "float32", **options)
    exit_status, has_header = 0, False
    for row in predictor.rows(list(paths), for_people=not (flags.json or flags.csv)):
        if "error" in row:
            console.log_skipped({row["file"]: row["error"]})
            exit_status = 1
        elif flags.csv:
            header, records = build_prediction_table(row, predictor)
            output.write_csv_rows(records if has_header else [header, *records])
            has_header = True
        else:
            print(output.format_json(row) if flags.json else format_prediction_text(row))
    return exit_status


@_register_command("embed MODEL PATH...", "to precision")
def run_embed(flags: FlagValues, model: str, *paths: str) -> int:
    """Write image embeddings, for similarity search and clustering."""
    require_flags(flags, "to")
    load_tensorflow()
    result = keras_resnet.embed(model, list(paths), flags.to, precision=flags.precision or "float32")
    console.log_skipped(result["left_out"])
    if result["files"]:
        count, dimension = result["vectors"].shape
        print(f"Wrote {count:,} embeddings of dimension {dimension:,} to {escape_unprintable(flags.to)}")
    return 1 if result["left_out"] else 0


@_register_command("export MODEL", f"{_EXPORT_FLAGS} {DATA_OPTION_FLAGS}")
def run_export(flags: FlagValues, model: str) -> None:
    """Write the next SavedModel version, or an ONNX, LiteRT or OpenVINO file."""
    load_tensorflow()
    from keras_resnet.api.model_loading import infer_model_name
    from keras_resnet.exporting.target import RUNTIMES

    name = re.sub(r"\W", "_", infer_model_name(model)) + ("_backbone" if flags.backbone else "")
    runtime = RUNTIMES.get(flags.format)
    default_path = name + runtime.suffix if runtime else Path("savedmodels", name)
    options = _get_flag_values(flags, f"data backbone format outputs max_drop {DATA_OPTION_FLAGS}")
    path = keras_resnet.export(model, flags.to or default_path, flags.precision or "float32", **options)
    print(f"Wrote {escape_unprintable(path)}")
    if path.is_dir():
        metadata = export_directory.read_export_metadata(path)
        console.log_info(f"Checked against the model: {json.dumps(metadata['agreement'])}")
        print(output.format_serving_commands(path, metadata))


@_register_command("serve MODEL", "host port max_body_mb")
def run_serve(flags: FlagValues, model: str) -> None:
    """Serve a model over TensorFlow Serving's REST API, with a demo page."""
    load_tensorflow()
    from keras_resnet.api.serve import serve_model

    def print_urls(url: str, model_name: str) -> None:
        api_url = f"{url}/v1/models/{quote(model_name, errors='replace')}"
        print(f"The demo page is at {url}/\nThe API is at {api_url}", flush=True)
        console.log_info("Press Ctrl+C to stop.")

    serve_model(model, flags.host, flags.port, flags.max_body_mb * 2**20, print_urls)


@_register_command("report RUN...", "to")
def run_report(flags: FlagValues, *run_dirs: str) -> None:
    """Write an HTML report of one run, or a comparison of several."""
    from keras_resnet.api.report import write_report
    from keras_resnet.storage.run_directory import RunDir

    require_flags(flags, "to")
    path = files.to_local_path(flags.to, "--to")
    write_report([RunDir(run_dir) for run_dir in run_dirs], path)
    print(escape_unprintable(path))


@_register_command("experiment NAME", f"{_TRAINING_FLAGS} depths")
def run_experiment(flags: FlagValues, name: str) -> None:
    """Run an ablation study: degradation, shortcuts, responses or family."""
    require_flags(flags, "data", "run_dir")
    run_dir = files.to_local_path(flags.run_dir, "--run_dir")
    options = _get_training_options(flags)
    load_tensorflow()
    from keras_resnet.api import experiments

    if result := experiments.run_experiment(name, flags.data, run_dir, flags.depths, **options):
        report_path, rows = result
        print(f"{output.format_table(rows)}\n{escape_unprintable(report_path)}")


@_register_command("recipes [NAME]")
def list_recipes(flags: FlagValues, name: str | None = None) -> None:
    """List the training recipes, or the hyperparameters of one."""
    if name is None:
        summaries = recipe_files.get_recipe_summaries()
        rows = [{"name": key, "description": text} for key, text in summaries.items()]
    else:
        recipe = recipe_files.load_recipe(name)
        values = recipe.to_flat_dict() | {"model_options": recipe.model_options}
        rows = [
            {"key for --set": key, "value": json.dumps(values[key]), "description": text}
            for key, text in recipe.get_field_descriptions().items()
        ]
    print(output.format_table(rows))


@_register_command("models", "json")
def list_models(flags: FlagValues) -> None:
    """List the models with their size, compute cost and pretrained weights."""
    # Building every model to measure it takes minutes, so a test keeps this file up to date.
    costs = json.loads(resources.files("keras_resnet.models").joinpath("model_costs.json").read_bytes())
    rows = []
    for name, cost in costs.items():
        weights = next(iter(pretrained_weights.list_open_license_checkpoints(name)), None)
        top1 = f"{weights.top1}%" if weights and weights.top1 else None
        rows.append({"name": name, **cost, "weights": weights and weights.name, "published_top1": top1})
    print("\n".join(map(json.dumps, rows)) if flags.json else output.format_table(rows))
    console.log_info(f"{pretrained_weights.DETR_NAME} is a pretrained detector of COCO's 80 classes.")
