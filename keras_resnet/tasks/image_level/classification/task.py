"""The classification task: prediction, export, and the default recipe for training from scratch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.special import softmax

from keras_resnet.analysis.visualization import ImageWriter
from keras_resnet.config.recipe import Recipe
from keras_resnet.config.recipe_files import load_recipe
from keras_resnet.data.class_matching import infer_label_offset
from keras_resnet.data.image_dataset import FileSplit, Split
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.prediction_inputs import InputImageGroup
from keras_resnet.exporting.saved_model import export_raw_outputs
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.introspection import get_display_names, get_model_class_names
from keras_resnet.graph.network import Network
from keras_resnet.graph.outputs import infer_output_kind
from keras_resnet.models.initialization import ModelInit
from keras_resnet.tasks.base import AutoConfig, Predictions
from keras_resnet.tasks.image_level.classification import evaluation, leave_one_out
from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner
from keras_resnet.tasks.image_level.export import ProbabilityExporter, check_probabilities
from keras_resnet.tasks.image_level.runner import (
    ImageRunner,
    build_classification_runner,
    to_class_probabilities,
)
from keras_resnet.tasks.image_level.task import ImageLevelTask, build_top_k_row, check_top_k
from keras_resnet.utils import console, files
from keras_resnet.utils.errors import InputError

_MUON_LR_KEY = "optimizer.muon_rate"
_MUON_LR_AT_MILLION_IMAGES, _MAX_MUON_LR = 0.037, 0.1


class ClassificationExporter(ProbabilityExporter):
    """Exports a classifier, and verifies its top-1 accuracy."""

    metric_name, metric_title, max_served_classes = "top1", "top-1", 5

    def compute_expected_scores(self, outputs: np.ndarray) -> np.ndarray:
        is_binary = outputs.shape[1] == 1
        if self.output_kind == "logits":
            return softmax(np.hstack([np.zeros_like(outputs), outputs]) if is_binary else outputs, axis=1)
        check_probabilities(outputs, "Use --outputs logits, or --outputs values")
        return np.hstack([1 - outputs, outputs]) if is_binary else outputs

    def compute_metric(self, scores: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(scores.argmax(1) == labels))

    def verify_agreement(
        self, expected: np.ndarray, actual: np.ndarray, labels: np.ndarray | None
    ) -> dict[str, Any]:
        results = super().verify_agreement(expected, actual, labels)
        return results | {"same_top1": self.compute_metric(actual, expected.argmax(1))}


class ClassificationTask(ImageLevelTask):
    """Assigns one class to each image."""

    name, model_kind, label_description = "classification", "classifier", "one class an image"
    option_names = ("views", "batch_size", "top", "explain", "class_names", "outputs", "max_drop")
    learner_class, exporter_class = ClassificationLearner, ClassificationExporter
    auto_keys = (*ImageLevelTask.auto_keys, _MUON_LR_KEY)
    supports_class_weight = True
    probe_evaluator_class = leave_one_out.LeaveOneOutEvaluator
    score_activation = staticmethod(to_class_probabilities)
    compute_metrics = staticmethod(evaluation.compute_classification_metrics)

    def build_runner(self, model: keras.Model, precision: str) -> ImageRunner:
        return build_classification_runner(model, precision, FrozenExecutor)

    def predict(self, runner: ImageRunner, images: InputImageGroup, **options: Any) -> Predictions:
        """Yields each image's `top` "classes", "indices" and "scores", and with `explain` a Grad-CAM "picture"."""
        top_k, explain_directory = options.get("top", 5), options.get("explain")
        check_top_k(top_k)
        if explain_directory:
            render_grad_cam = runner.gradcam_fn
            writer = ImageWriter(files.to_local_path(explain_directory, "--explain"))
        class_names = self.get_display_names(runner)
        for image, scores in runner.score_images(images):
            row = build_top_k_row(scores, class_names, top_k)
            if explain_directory:
                crop = runner.crop_fn(image.load_tensor(runner.value_range))
                row["picture"] = str(writer.write_image(image.file, render_grad_cam(crop, row["indices"][0])))
            yield image, row

    def get_display_names(self, runner: ImageRunner) -> list[str]:
        return get_display_names(runner.class_names)

    def supports_model(self, model: keras.Model) -> bool:
        return True  # a model without classes is later rejected with the reason, or exported as raw values

    def get_embedding_model(self, model: keras.Model) -> tuple[keras.Model, bool]:
        shapes = [output.shape for output in model.outputs]
        is_vector = len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] > 1
        return model, is_vector and infer_output_kind(model) == "values"

    def build_split(self, manifest: Manifest) -> FileSplit:
        return replace(super().build_split(manifest), label_offset=infer_label_offset(manifest.class_names))

    def get_from_scratch_recipe(self, model_init: ModelInit) -> Recipe:
        if not model_init.architecture:
            return super().get_from_scratch_recipe(model_init)
        if model_init.architecture.stem == "cifar":
            recipe, longer = load_recipe("cifar10-fast"), load_recipe("cifar10-94")
            recipe = replace(recipe, optimizer=longer.optimizer, label_smoothing=longer.label_smoothing)
            recipe = replace(recipe.changed({"augment.pad": 3, _MUON_LR_KEY: 0.0}), auto=(_MUON_LR_KEY,))
        else:
            recipe = load_recipe("imagenet-fast")
        auto_keys = (*recipe.auto, "augment.flip")
        return replace(recipe, epochs=30, batch_size=64, model_options={}, auto=auto_keys)

    def resolve_auto_values(self, recipe: Recipe, init: ModelInit, split: Split, *args: Any) -> AutoConfig:
        config = AutoConfig({}, [])
        if set(recipe.auto) - {_MUON_LR_KEY}:  # Muon's learning rate alone needs no pass over the images
            config = super().resolve_auto_values(recipe, init, split, *args)
        if _MUON_LR_KEY in recipe.auto and recipe.optimizer.kind == "muon":
            config = _add_muon_lr(config, recipe, len(split))
        return config

    def export(self, model: keras.Model, target: ExportTarget, split: Split | None, **options: Any) -> Path:
        class_names, max_drop = options.get("class_names"), options.get("max_drop")
        output_kind = infer_output_kind(model, options.get("outputs"), class_names)
        if output_kind != "values":
            class_names = get_model_class_names(model, class_names)
            exporter = ClassificationExporter(class_names, output_kind, target, max_drop)
            return exporter.publish_model(model, split, self.model_kind, self.score_activation)
        if max_drop is not None:
            raise InputError(f"{model.name} returns raw values, which have no top-1. Omit --max_drop.")
        if not options.get("outputs"):  # the user may not have intended raw values
            if isinstance(model, Network) and len(model.outputs[0].shape) == 4:
                raise InputError(f"{model.name} is not a classifier. To export a backbone, pass --backbone.")
            console.log_info(
                f"{model.name} does not end in a row of probabilities, so its output is served as it is, as `values`. "
                'If it returns logits, export it with --outputs logits (outputs="logits").'
            )
        return export_raw_outputs(model, target, split)


def _add_muon_lr(config: AutoConfig, recipe: Recipe, image_count: int) -> AutoConfig:
    """Returns `config` with Muon's learning rate. Its update norm is fixed, so a shorter run needs a higher rate."""
    epochs = config.values.get("epochs", recipe.epochs)
    total_images = epochs * image_count if epochs else (recipe.iterations or 0) * recipe.reference_batch
    learning_rate = round(min(_MAX_MUON_LR, _MUON_LR_AT_MILLION_IMAGES * (1e6 / total_images) ** 0.25), 3)
    reason = f"The run processes {total_images:,} images in all, so Muon's learning rate is {learning_rate}."
    values = config.values | {_MUON_LR_KEY: learning_rate}
    return replace(config, values=values, reasons=[*config.reasons, reason])


TASK = ClassificationTask()
