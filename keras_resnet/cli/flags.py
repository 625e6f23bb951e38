"""The definitions and the parsing of all command-line flags. Each command selects the flags that it accepts."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from absl import flags

from keras_resnet.utils.errors import InputError, make_unknown_name_error

DATA_OPTION_FLAGS = "data_dir task labels image_column label_column image_pattern label_pattern mask_values"

# The key "COMMAND:NAME" defines a flag whose name has another meaning in other commands.
_FLAG_HELP = {
    "data": "The dataset: a directory of labeled images, a table of them, or tfds:NAME.",
    "data_dir": "The TensorFlow Datasets directory. Default: ~/tensorflow_datasets.",
    "task": "classification, multi_label, regression, detection or segmentation, if the data supports several.",
    "labels": "The annotation format, file or directory to read, if the data has several.",
    "image_column": "The table column of image paths, if it is ambiguous.",
    "label_column": "The table column of labels, if it is ambiguous.",
    "image_pattern": "The images under --data, with * and the fields {id}, {class}, {split} and {group}.",
    "label_pattern": "The masks or annotation files under --data. They pair with images whose fields agree.",
    "mask_values": "The class of each mask value or #rrggbb color, as in 0=background,255=wound,32=ignore.",
    "run_dir": "The output directory. Repeating the command resumes from its checkpoint.",
    "recipe": "A name from `keras-resnet recipes`, or a .py file. Default: selected from the data.",
    "model": "A name from `keras-resnet models`, a run to warm-start from, a .keras file or a backbone SavedModel.",
    "backbone": "A detector's backbone; the same as --model.",
    "neck": "A detector's neck: a single feature map (c4) or a feature pyramid network (fpn).",
    "weights": "Pretrained weights for transfer learning: imagenet, none, a timm name, a file or a run's backbone.",
    "epochs": "The number of training epochs. The learning rate schedule is scaled to it.",
    "batch_size": "The global batch size, over all replicas. In training, the learning rate is scaled with it.",
    "image_size": "The input resolution in pixels: the crop size, or a detector's shorter image side.",
    "seed": "The random seed for weight initialization, shuffling and data augmentation.",
    "set": "A hyperparameter as NAME=VALUE, such as optimizer.rate=0.05. `keras-resnet recipes NAME` lists them.",
    "strategy": "Distributed training: one device, all local GPUs (multi-GPU), or the workers in TF_CONFIG.",
    "cpu_replicas": "The number of logical CPU devices to mirror over.",
    "sync_bn": "Use synchronized batch normalization across replicas.",
    "accumulate": "Gradient accumulation steps per update. Default: as many as the available memory requires.",
    "precision": "Mixed precision, or int8 quantization for export. Default: auto for training, otherwise float32.",
    "views": "Test-time augmentation (TTA). Default: center, which is a single crop.",
    "split": "The split to evaluate on. Default: the validation split, or else the test split.",
    "per_class": "Also print per-class metrics.",
    "coco_results": "An output JSON file for a detector's boxes, in the COCO results format.",
    "preview": "An output HTML file that shows sample images with their labels, boxes or masks.",
    "json": "Print JSON.",
    "csv": "Print CSV.",
    "host": "The address to listen on. 0.0.0.0 accepts remote clients, without authentication.",
    "port": "The port to listen on, or 0 for any free port. Default: 8501.",
    "max_body_mb": "The maximum request size, in megabytes. Default: 64.",
    "top": "The number of top-k classes per image. Default: 5.",
    "min_score": "Score threshold for boxes or labels. Default: the model's, or else 0.5 (lower with --json).",
    "explain": "An output directory for a classifier's Grad-CAM heat maps.",
    "draw": "An output directory for the images with their boxes or masks drawn on them.",
    "masks": "An output directory for segmentation masks, as PNG files of class indices.",
    "coco": "A new JSON file for a detector's boxes, as COCO annotations (pre-labels) to correct and train on.",
    "to": "The output path.",
    "format": "The export format. Default: from the extension of --to (.onnx, .tflite, .xml), or else a SavedModel.",
    "export:backbone": "Export only the backbone's feature pyramid. In float32 it can be fine-tuned.",
    "outputs": "What a custom model returns, if its last layer does not show it. Logits get a softmax.",
    "max_drop": "The largest accepted drop in the task's metric. Default: 0.01, or 0.02 for int8 quantization.",
    "depths": "The network depths to compare, from 20, 32, 44, 56 and 110.",
}
_ENUM_CHOICES = {
    "neck": ["c4", "fpn"],
    "strategy": ["default", "mirrored", "multi_worker"],
    "precision": ["auto", "float32", "bfloat16", "float16", "int8"],
    "views": ["center", "ten_crop", "multi_scale"],
    "format": ["savedmodel", "onnx", "litert", "openvino"],
    "outputs": ["probabilities", "logits", "values"],
}
_BOOL_FLAGS = ("sync_bn", "per_class", "json", "csv", "export:backbone")
_COUNT_FLAGS = ("epochs", "batch_size", "image_size", "cpu_replicas", "accumulate", "max_body_mb", "top")
# The absl function that defines each flag. All other flags are strings.
_DEFINERS: dict[str, Any] = {
    **{key: partial(flags.DEFINE_enum, enum_values=choices) for key, choices in _ENUM_CHOICES.items()},
    **dict.fromkeys(_BOOL_FLAGS, flags.DEFINE_bool),
    **dict.fromkeys(_COUNT_FLAGS, partial(flags.DEFINE_integer, lower_bound=1)),
    **dict.fromkeys(("seed", "port"), flags.DEFINE_integer),
    **dict.fromkeys(("min_score", "max_drop"), flags.DEFINE_float),
    "set": flags.DEFINE_multi_string,
    "depths": flags.DEFINE_list,
}
# All other flags default to None.
_DEFAULTS = {
    **dict.fromkeys(_BOOL_FLAGS, False),
    "set": [],
    "strategy": "default",
    "views": "center",
    "host": "127.0.0.1",
    "port": 8501,
    "max_body_mb": 64,
}
_JSON_LITERALS = {"None": "null", "none": "null", "True": "true", "False": "false"}


def define_flags(keys: Sequence[str]) -> flags.FlagValues:
    """Returns a new `FlagValues` with the flags of `keys` at their defaults."""
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt(True)
    for key in keys:
        define = _DEFINERS.get(key, flags.DEFINE_string)
        define(key.rpartition(":")[2], _DEFAULTS.get(key), help=_FLAG_HELP[key], flag_values=flag_values)
    return flag_values


def get_flag_help(flag: flags.Flag) -> str:
    """Returns the help text of `flag`, without the line that absl appends for a repeatable flag."""
    return str(flag.help.splitlines()[0].rstrip(";"))


def _normalize_argument(argument: str) -> str:
    """Returns `argument` with the hyphens in its flag name replaced, so that --run-dir means --run_dir."""
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}" if argument.startswith("--") else argument


def parse_flags(flag_values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Parses `arguments` into `flag_values`, and returns the positional arguments."""
    try:
        return list(flag_values(["keras-resnet", *map(_normalize_argument, arguments)])[1:])
    except flags.UnrecognizedFlagError as error:
        valid_flags = [f"--{name}" for name in flag_values]
        raise make_unknown_name_error("flag", f"--{error.flagname}", valid_flags) from None
    except flags.Error as error:
        raise InputError(str(error)) from None


def require_flags(flag_values: flags.FlagValues, *names: str) -> None:
    """Raises `InputError` if one of the flags `names` is not set."""
    for name in names:
        if not flag_values[name].value:
            raise InputError(f"--{name} is missing. {flag_values[name].help}")


def parse_recipe_overrides(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the recipe values that the flags set, by key. A --set value is JSON, or else a string."""
    recipe_keys = {"backbone": "model", "neck": "detector.neck"}
    recipe_keys |= {name: name for name in ("model", "weights", "epochs", "batch_size", "image_size", "seed")}
    values = flag_values.flag_values_dict()
    overrides = {key: values[flag] for flag, key in recipe_keys.items() if values.get(flag) is not None}
    if overrides.get("weights", "").lower() == "none":
        overrides["weights"] = None
    if flag_values.sync_bn:
        overrides["model_options.norm"] = "sync"
    for assignment in flag_values.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}.")
        try:
            overrides[key] = json.loads(_JSON_LITERALS.get(text, text))
        except ValueError:
            overrides[key] = text
    return overrides
