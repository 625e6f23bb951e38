"""The base class of the tasks whose models output one vector per image."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_resnet.config import recipe_files
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.band_counts import resolve_channel_count
from keras_resnet.data.image_dataset import FileSplit, Split
from keras_resnet.data.manifest import Manifest
from keras_resnet.exporting.loading import load_export, parse_export_preprocessing
from keras_resnet.exporting.target import ExportTarget
from keras_resnet.graph.executor import FrozenExecutor
from keras_resnet.graph.outputs import infer_output_kind
from keras_resnet.models.initialization import ModelInit
from keras_resnet.tasks.base import DENSE_ONLY_KEYS, AutoConfig, PredictionRow, Task
from keras_resnet.tasks.image_level.auto_config import IMAGE_LEVEL_AUTO_KEYS, AutoResolver, ProbeEvaluator
from keras_resnet.tasks.image_level.evaluation import ScoredBatch, TTAIterator, average_ensemble_scores
from keras_resnet.tasks.image_level.export import ImageLevelExporter
from keras_resnet.tasks.image_level.runner import ImageRunner, ScoreActivation, build_image_runner
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

# For `Task.get_unused_keys`. The warm-ups end at a training error rate, which only a classifier has.
NON_CLASSIFIER_UNUSED_KEYS = DENSE_ONLY_KEYS | dict.fromkeys(
    ("schedule.warmup_until_error", "schedule.deep_warmup_until_error", "balance", "calibrate"),
    "one class an image",
)


class ImageLevelTask(Task[Split, ImageRunner]):
    """A task whose model outputs one vector per image. A subclass defines what the vector means."""

    default_recipe_name = "finetune"
    unused_keys = DENSE_ONLY_KEYS
    exporter_class: type[ImageLevelExporter]
    score_activation: ScoreActivation
    compute_metrics: Callable[[Iterable[ScoredBatch], TTAIterator], EvaluationResult]
    auto_keys: tuple[str, ...] = IMAGE_LEVEL_AUTO_KEYS
    probe_evaluator_class: type[ProbeEvaluator] = ProbeEvaluator

    def build_split(self, manifest: Manifest) -> FileSplit:
        return FileSplit(
            class_names=manifest.class_names,
            paths=manifest.paths,
            labels=np.asarray(manifest.labels),
            digests=manifest.digests,
            left_out=manifest.left_out,
            band_count=resolve_channel_count([manifest]),
        )

    def get_from_scratch_recipe(self, model_init: ModelInit) -> Recipe:
        return recipe_files.load_recipe("own-model")

    def supports_recipe(self, recipe: Recipe) -> bool:
        return not (recipe.detector or recipe.segmenter)

    def resolve_auto_values(
        self,
        recipe: Recipe,
        model_init: ModelInit,
        train_split: Split,
        eval_split: Split,
        cluster: Cluster,
        precision: str,
    ) -> AutoConfig:
        resolver = AutoResolver(recipe, train_split, cluster, precision, self.probe_evaluator_class)
        return resolver.resolve_values(model_init, eval_split)

    def get_embedding_model(self, model: keras.Model) -> tuple[keras.Model, bool]:
        return model, False

    def build_runner(self, model: keras.Model, precision: str) -> ImageRunner:
        kind, activation = infer_output_kind(model), self.score_activation
        return build_image_runner(
            model, model.class_names, lambda output: activation(output, kind), precision, FrozenExecutor
        )

    def load_export_runner(self, version_directory: Path) -> ImageRunner:
        export, metadata = load_export(version_directory, preprocessing=dict, classes=list)
        preprocessing = parse_export_preprocessing(version_directory, metadata)

        def score_crops(images: Tensor) -> Tensor:
            return export.signatures["pixels"](images)[self.exporter_class.output_name]

        return ImageRunner(preprocessing, metadata["classes"], score_crops)

    def evaluate(self, runners: Sequence[ImageRunner], split: Split, **options: Any) -> EvaluationResult:
        batch_size = options.get("batch_size") or min(runner.batch_size for runner in runners)
        tta_mode = options.get("views", "center")
        iterators = [TTAIterator(runner, split, tta_mode, batch_size) for runner in runners]
        return self.compute_metrics(average_ensemble_scores(iterators), iterators[0])

    def export(self, model: keras.Model, target: ExportTarget, split: Split | None, **options: Any) -> Path:
        output_kind = infer_output_kind(model)
        exporter = self.exporter_class(model.class_names, output_kind, target, options.get("max_drop"))
        return exporter.publish_model(model, split, self.model_kind, self.score_activation)


def check_top_k(top: int) -> None:
    """Raises `InputError` unless `top` is positive."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")


def build_top_k_row(scores: np.ndarray, class_names: Sequence[str], top_k: int) -> PredictionRow:
    """Returns the prediction for the `top_k` highest of one image's `scores`. Ties go to the lower index."""
    indices = np.argsort(-scores, kind="stable")[:top_k].tolist()
    names = [class_names[index] for index in indices]
    return {"classes": names, "indices": indices, "scores": scores[indices].tolist()}
