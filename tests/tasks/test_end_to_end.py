"""One tiny train-predict-export round trip for each task."""

import numpy as np
import pytest
from helpers import (
    SMALL_DETECTOR_OVERRIDES,
    SMALL_SEGMENTER_RECIPE,
    TINY_RECIPE,
    make_image,
    write_classification_dataset,
    write_detection_dataset,
    write_segmentation_dataset,
)

import keras_resnet


def write_color_table(root, to_labels):
    """Writes plain-colored images, and a table whose three labels are `to_labels(rgb)`."""
    root.mkdir()
    lines = ["file,red,green,blue"]
    for index, color in enumerate(np.random.default_rng(0).uniform(50, 200, (40, 3))):
        make_image((24, 24), index, tuple(color), noise=20).save(root / f"{index}.png")
        lines.append(",".join([f"{index}.png", *map(str, to_labels(color))]))
    (root / "labels.csv").write_text("\n".join(lines))


def write_multi_label_dataset(root):
    write_color_table(root, lambda color: (color > 125).astype(int))


def write_regression_dataset(root):
    write_color_table(root, lambda color: color.round(2))


# For each task: its data set's writer, the options of `train`, its main metric, and the numbers in a prediction row.
TASKS = {
    "classification": (write_classification_dataset, {"recipe": TINY_RECIPE}, "top1", "scores"),
    "multi_label": (write_multi_label_dataset, {"recipe": TINY_RECIPE}, "map", "scores"),
    "regression": (write_regression_dataset, {"recipe": TINY_RECIPE}, "mae", "values"),
    "detection": (
        lambda root: write_detection_dataset(root, image_count=10),
        {**SMALL_DETECTOR_OVERRIDES, "epochs": 2},
        "ap50",
        "boxes",
    ),
    "segmentation": (
        write_segmentation_dataset,
        {"recipe": SMALL_SEGMENTER_RECIPE, "epochs": 1},
        "miou",
        "shares",
    ),
}


@pytest.mark.parametrize("task_name", TASKS)
def test_export_predicts_like_the_trained_run(task_name, tmp_path):
    write_dataset, train_options, metric_name, output_name = TASKS[task_name]
    data_directory, run_directory = tmp_path / "data", tmp_path / "run"
    write_dataset(data_directory)
    image_path = min(path for path in data_directory.rglob("*") if path.suffix in (".jpg", ".png"))
    predict_options = {"min_score": 0.01} if task_name in ("detection", "multi_label") else {}

    metrics = keras_resnet.train(data_directory, run_directory, precision="float32", **train_options)
    (expected,) = keras_resnet.predict(run_directory, image_path, **predict_options)
    export_directory = keras_resnet.export(run_directory, tmp_path / "export")
    (actual,) = keras_resnet.predict(export_directory, image_path, **predict_options)

    assert np.isfinite(metrics[metric_name]) and len(expected[output_name]) > 0
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(actual[output_name], expected[output_name], rtol=1e-3, atol=1e-3)
