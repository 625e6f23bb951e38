"""`evaluate`: computes the metrics of a model or an ensemble on labeled images."""

import os
from collections.abc import Sequence
from typing import Any

from keras_resnet.api.datasets import DataInput, find_model_run, open_evaluation_split
from keras_resnet.api.model_loading import ModelLike, open_model
from keras_resnet.data.loading import DataOptions
from keras_resnet.utils import console, files, overwrite_guard
from keras_resnet.utils.errors import InputError


def evaluate(
    models: ModelLike | Sequence[ModelLike],
    data: DataInput,
    views: str = "center",
    *,
    split: str | None = None,
    precision: str = "float32",
    batch_size: int | None = None,
    per_class: bool = False,
    coco_results: str | os.PathLike[str] | None = None,
    **data_options: str | None,
) -> dict[str, Any]:
    """Evaluates a model or an ensemble on labeled images.

    Args:
        models: A Keras model, a model name, a run directory, a model file or a SavedModel. A list of them is
            evaluated as an ensemble.
        data: The labeled images, in any form that `train` accepts.
        views: A classifier's test-time augmentation: `"center"` (none), `"ten_crop"` or `"multi_scale"`.
        split: The split to evaluate on. Defaults to the validation split, or else the test split, or else all
            images, in each case without those that the models were trained on.
        precision: The compute precision: `"float32"`, `"bfloat16"`, `"float16"` or `"auto"`.
        batch_size: The number of images per batch, for a classifier or a regressor.
        per_class: Whether to add `"per_class"`, a list with the metrics of each class.
        coco_results: An output file for a detector's boxes, in the COCO results format. An existing file is
            overwritten only if it holds the results of an earlier call.
        **data_options: `data_dir`, `task`, `labels`, `image_column`, `label_column`, `image_pattern`,
            `label_pattern` and `mask_values`, as in `train`. They default to those of a run, if they fit `data`.

    Returns:
        The metrics by name, and the number of evaluated images in `"examples"`. They include `"top1"` and
        `"top5"` for classification, `"map"` and `"f1"` for multi-label classification, `"mae"` and `"r2"` for
        regression, `"ap50"` and `"ap"` for detection, and `"miou"` and `"dice"` for segmentation. All but
        `"mae"` and `"r2"` are fractions in [0, 1].

    Raises:
        InputError: If the data or an option does not match the task of the models.

    Example:
        ```python
        keras_resnet.train("photos", "runs/photos", model="resnet18", image_size=32, epochs=1)
        metrics = keras_resnet.evaluate("runs/photos", "photos", per_class=True)
        print(metrics["top1"], metrics["per_class"])
        ```
    """
    results_file = files.to_local_path(coco_results, "--coco_results") if coco_results else None
    if results_file:
        overwrite_guard.check_coco_results_overwrite(results_file)
    model_list = list(models) if isinstance(models, list | tuple) else [models]
    handles = list(map(open_model, model_list))
    task = handles[0].task
    if any(handle.task is not task for handle in handles):
        kinds = ", ".join(handle.task.model_kind for handle in handles)
        raise InputError(f"The models of an ensemble must be of one kind, not: {kinds}.")
    tta_views = None if views == "center" else views
    options = task.validate_options(views=tta_views, batch_size=batch_size, coco_results=results_file)
    runners = [handle.build_runner(precision) for handle in handles]
    class_names = runners[0].class_names
    run = find_model_run(model_list[0])
    eval_split = open_evaluation_split(handles, data, DataOptions(**data_options), class_names, split, run)
    result = task.evaluate(runners, eval_split.remap_labels(class_names), **options)
    console.log_skipped(result.skipped)
    return result.metrics | ({"per_class": result.details["per_class"]} if per_class else {})
