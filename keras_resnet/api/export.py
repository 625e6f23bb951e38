"""`export`: writes a verified SavedModel, or an ONNX, LiteRT or OpenVINO file."""

import os
from collections.abc import Sequence
from pathlib import Path

from keras_resnet.api.datasets import DataInput, find_model_run, open_evaluation_split
from keras_resnet.api.model_loading import ModelLike, open_model
from keras_resnet.data.loading import DataOptions
from keras_resnet.exporting.backbone import export_backbone
from keras_resnet.exporting.publishing import use_strict_float32
from keras_resnet.exporting.target import resolve_export_target
from keras_resnet.models import loading
from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError


def export(
    model: ModelLike,
    to: str | os.PathLike[str],
    precision: str = "float32",
    data: DataInput | None = None,
    backbone: bool = False,
    *,
    format: str | None = None,
    class_names: Sequence[str] | None = None,
    outputs: str | None = None,
    max_drop: float | None = None,
    **data_options: str | None,
) -> Path:
    """Exports a model for inference, after verifying that the export's outputs match the model's.

    Args:
        model: A Keras model, a model name, a run directory or a model file.
        to: A directory, which receives the next numbered SavedModel version, or a .onnx, .tflite or .xml file.
        precision: `"float32"`, `"bfloat16"`, or `"int8"` for post-training quantization, which requires `data`.
        data: Labeled images to verify the export on, in any form that `train` accepts. int8 quantization is
            first calibrated on some of them.
        backbone: Whether to export only the backbone, as a SavedModel that returns the feature pyramid.
        format: `"savedmodel"`, `"onnx"`, `"litert"` or `"openvino"`. By default it is inferred from the
            extension of `to`.
        class_names: The class names of a custom model that stores none.
        outputs: What a custom model returns, if its last layer does not show it: `"logits"`, which are exported
            with a softmax, `"probabilities"`, or `"values"`, which are exported unchanged.
        max_drop: The largest accepted drop in the task's metric on `data`, as a fraction. Defaults to 0.01, or
            to 0.02 for int8.
        **data_options: `data_dir`, `task`, `labels`, `image_column`, `label_column`, `image_pattern`,
            `label_pattern` and `mask_values`, as in `train`. They default to those of a run, if they fit `data`.

    Returns:
        The path of the SavedModel version or of the file.

    Raises:
        InputError: If the arguments conflict, or if the export fails its verification.

    Example:
        ```python
        version_directory = keras_resnet.export("resnet18", "savedmodels/resnet18")
        print(keras_resnet.predict(version_directory, "photo.jpg"))
        ```
    """
    if data is None and precision == "int8":
        raise InputError("int8 quantization is calibrated and verified on labeled images. Give --data.")
    target = resolve_export_target(files.to_local_path(to, "--to"), format, precision)
    if backbone and (outputs or class_names or max_drop is not None):
        raise InputError("--outputs, --max_drop and class_names do not apply to a backbone.")
    if backbone and target.runtime:
        raise InputError("A backbone is exported as a SavedModel. Set --to to a directory; omit --format.")
    keras_model = loading.load_trained_model(model)
    handle = open_model(keras_model)
    options = handle.task.validate_options(class_names=class_names, outputs=outputs, max_drop=max_drop)
    split = None
    if data is not None:
        class_names = None if backbone else class_names or getattr(keras_model, "class_names", None)
        run = find_model_run(model)
        split = open_evaluation_split([handle], data, DataOptions(**data_options), class_names, run=run)
    with use_strict_float32(keras_model):
        if backbone:
            return export_backbone(keras_model, target, split.images if split else None)
        return handle.task.export(keras_model, target, split, **options)
