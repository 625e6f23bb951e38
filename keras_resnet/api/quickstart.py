"""An offline example of training, export and inference, on scikit-learn's 1,797 handwritten digits."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.api.export import export
from keras_resnet.api.train import train
from keras_resnet.config import recipe_files
from keras_resnet.layers.tf_kernels import is_cpu_only
from keras_resnet.storage import export_directory
from keras_resnet.utils import files

QUICKSTART_RECIPE = recipe_files.load_recipe("cifar10-fast").changed(
    {"name": "quickstart", "image_size": 16, "epochs": 10, "batch_size": 64}
    | {"augment.flip": False, "augment.pad": 1, "augment.small_until": 0.0}
)


def write_digits_dataset(directory: Path) -> None:
    """Writes the digits as class directories of PNG files, every fifth for validation. Keeps existing files."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = directory / ("train" if index % 5 else "val") / str(label) / f"{index:04}.png"
        if not path.exists():
            with files.write_atomically(path) as temp_path:
                Image.fromarray(np.uint8(image * 255 / 16)).save(temp_path)


def run_quickstart(run_dir: Path) -> Iterator[str]:
    """Trains, exports and queries a digit classifier in `run_dir`, and yields a line of text per result."""
    data, export_root = run_dir / "digits", run_dir / "savedmodel"
    write_digits_dataset(data)
    cpu_replicas = 2 if is_cpu_only() else None
    metrics = train(data, run_dir, QUICKSTART_RECIPE, strategy="mirrored", cpu_replicas=cpu_replicas) or {}
    yield f"Accuracy on {metrics['examples']} held-out digits: {metrics['top1']:.1%}"

    version = export_directory.find_latest_version(export_root) or export(run_dir, export_root, data=data)
    yield f"Exported {version}"

    paths = sorted(data.glob("val/*/*.png"))
    saved_model = tf.saved_model.load(str(version))
    outputs = saved_model.signatures["serving_default"](tf.constant([path.read_bytes() for path in paths]))
    correct_count = np.sum(outputs["classes"][:, 0].numpy() == [path.parent.name.encode() for path in paths])
    yield f"Through the export's serving_default signature: {correct_count} of {len(paths)} correct"
    yield f"Report: {run_dir / 'report.html'}"
