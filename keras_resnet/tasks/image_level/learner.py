"""The base learner for models that output one vector per image."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import CIFAR_PREPROCESSING, IMAGENET_PREPROCESSING, Preprocessing
from keras_resnet.config.recipe import Recipe
from keras_resnet.data import arrays
from keras_resnet.data.image_dataset import SamplerConfig, Split
from keras_resnet.data.pipeline import Batch
from keras_resnet.data.tf_options import disable_autograph
from keras_resnet.graph import introspection
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.introspection import preprocessing_of, update_preprocessing
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.graph.outputs import has_probability_output, infer_output_kind
from keras_resnet.graph.steps import GraphStep, build_graph
from keras_resnet.image.decode import convert_channels
from keras_resnet.models.architecture import Architecture
from keras_resnet.models.warm_start import find_head_step
from keras_resnet.tasks import losses
from keras_resnet.tasks.image_level import linear_probe, user_model
from keras_resnet.tasks.image_level.evaluation import ScoredBatch, TTAIterator, add_thumbnails
from keras_resnet.tasks.image_level.input_pipeline import TrainingPipeline
from keras_resnet.tasks.image_level.linear_probe import LinearWeights
from keras_resnet.tasks.image_level.runner import ImageRunner, ScoreActivation, build_image_runner
from keras_resnet.training.learner import BatchObserver, Devices, EvaluationResult, Learner, Objective
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

_MEAN_IMAGE_SAMPLE_PIXELS = 50_000 * 32 * 32  # CIFAR's whole training split
_DEFAULT_ACTIVATIONS_PER_PIXEL = 450  # about ResNet-50's; for a user's model, where they cannot be counted


class ImageLevelLearner(Learner[Split, ImageRunner]):
    """A learner whose model outputs one vector per image. A subclass defines the head, loss and metrics."""

    task_name: str
    primary_metric: str  # a key of `EvaluationResult.metrics`
    head_activation: str | None  # of a new head, unless the user's loss takes logits
    score_activation: ScoreActivation

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.class_names = self.train_split.class_names
        self._validation_iterators: dict[str, TTAIterator] = {}
        if model := self.model_init.user_model:
            self.user_preprocessing = self._resolve_user_preprocessing(model)
            # Builds the model, whose weights must exist before the distribution strategy mirrors them.
            user_model.get_input_and_output(model, self.user_preprocessing)

    def _resolve_user_preprocessing(self, model: Any) -> Preprocessing:
        preprocessing = user_model.infer_user_preprocessing(model, self.recipe.image_size, self.train_split)
        if self.recipe.image_size not in (None, preprocessing.crop):
            conflict = f"{model.name} takes {preprocessing.crop} pixels"
            if "image_size" in self.model_init.overrides:
                raise InputError(f"{conflict}. Leave image_size out.")
            console.log_info(f"{conflict}, so the recipe's image_size is ignored.")
        return preprocessing

    @abc.abstractmethod
    def infer_user_output_kind(self) -> str:
        """Returns which of `OUTPUT_KINDS` the user's model outputs."""

    @abc.abstractmethod
    def build_default_loss(self, smoothing: float) -> losses.MeanLoss:
        """Returns the task's loss with the label smoothing factor `smoothing`."""

    @abc.abstractmethod
    def fit_head(self, features: np.ndarray, labels: np.ndarray) -> LinearWeights:
        """Returns the weights of a linear probe on the frozen (images, channels) `features`."""

    @abc.abstractmethod
    def compute_metrics(self, batches: Iterable[ScoredBatch], tta: TTAIterator) -> EvaluationResult:
        """Returns the metrics of `batches`. Its details must have "mistakes", each with a "file"."""

    def supports_output_count(self, output_count: int) -> bool:
        """Returns whether a model with `output_count` outputs can keep its head."""
        return output_count == len(self.class_names)

    def build_loss(self, training: bool) -> losses.MeanLoss:
        """Returns the user's loss, or else the default. Label smoothing and class weights apply only in `training`."""
        if self.user_loss:
            return losses.wrap_vector_loss(self.user_loss, len(self.class_names))
        return self.build_default_loss(self.recipe.label_smoothing if training else 0)

    def find_probe_head(self) -> GraphStep | None:
        """Returns the step of the Dense layer that the linear probe initializes, if there is one."""
        return linear_probe.find_untrained_head(self.graph)

    def compute_training_metrics(self, labels: Tensor, output: Tensor) -> dict[str, Tensor]:
        """Returns the batch means to log besides the loss."""
        return {}

    def to_scores(self, output: Tensor) -> Tensor:
        """Converts the model's output to the scores that `predict` returns."""
        return self.score_activation(output, self.output_kind)

    def build_model(self) -> None:
        """Sets `model`, from the architecture or the user's model of `model_init`."""
        if self.model_init.architecture:
            self._build_from_architecture(self.model_init.architecture, self.model_init.weights)
        else:
            self._wrap_user_model(self.model_init.user_model)
        self.model.resnet_metadata = replace(self.model.resnet_metadata, task=self.task_name)

    def build(self) -> None:
        self.build_model()
        sample = None if self.warm_start else self.model_init.measurements
        scaling = sample.input_scaling if sample else self.resolve_input_scaling()
        update_preprocessing(self.model, **scaling, stretch=self.recipe.whole_image)
        self.graph = build_graph(self.model)
        self.output_kind = infer_output_kind(self.model)
        self.pipeline = TrainingPipeline(self.train_split, self.recipe.augment, preprocessing_of(self.model))
        if losses.get_from_logits(self.user_loss) and self.output_kind == "probabilities":
            raise InputError(
                f"{self.model.name} returns probabilities, but the loss has from_logits=True. Change one."
            )
        self._validation_loss = self.build_loss(training=False)
        self.loss = self.build_loss(training=True)

    def _get_head_activation(self) -> str | None:
        returns_logits = losses.get_from_logits(self.user_loss)
        if returns_logits is None and self.warm_start and self.warm_start.head:
            returns_logits = not has_probability_output(self.warm_start.model)
        return None if returns_logits else self.head_activation

    def _wrap_user_model(self, model: Any) -> None:
        preprocessing = self.user_preprocessing
        if self.warm_start and self.warm_start.settings:
            preprocessing = preprocessing_of(model).with_image_size(preprocessing.crop)
        elif self.recipe.augment.crop == "centre" or isinstance(self.train_split, arrays.InMemorySplit):
            preprocessing = replace(preprocessing, resize=preprocessing.crop)
        self.model, has_new_head = user_model.wrap_user_model(
            model, self.class_names, preprocessing, self.supports_output_count, self._get_head_activation()
        )
        output_kind = self.infer_user_output_kind()
        self.model.resnet_metadata = replace(self.model.resnet_metadata, outputs=output_kind)
        self.model.train_image_hashes = get_training_hashes(model).image_hashes
        self.user_model = None if has_new_head else model
        self.activation_count = _DEFAULT_ACTIVATIONS_PER_PIXEL * preprocessing.crop**2
        self.pretrained_variables = self.model_init.get_pretrained_weights()

    def _build_from_architecture(self, architecture: Architecture, weights: Any) -> None:
        image_size, band_count = self.recipe.image_size, self.model_init.band_count
        preprocessing = _get_scratch_preprocessing(self.recipe, architecture) if weights is None else None
        if band_count != 3 and not image_size:
            image_size = (preprocessing or preprocessing_of(self.model_init.build_backbone())).crop
        self.model = architecture(
            weights=weights,
            new_top=True,
            classifier_activation=self._get_head_activation(),
            class_names=self.class_names,
            input_shape=(image_size, image_size, band_count) if image_size else None,
            preprocessing=preprocessing,
        )
        self.activation_count = introspection.count_activations(self.model)
        self.macs = introspection.count_macs(self.model)
        if weights is not None:
            variables = self.model.weights
            self.pretrained_variables = [weight for weight in variables if not weight.path.startswith("fc/")]

    def initialize_from_data(
        self, precision: str, devices: Devices, on_result: Callable[[EvaluationResult], None]
    ) -> None:
        if self.recipe.mean_image:
            self._initialize_mean_image()
        if self.recipe.probe and (head := self.find_probe_head()):
            head.op.set_weights(self.fit_head(*self._get_probe_features(head, precision)))
            result = self.evaluate(precision, devices, False)
            metric = self.primary_metric
            console.log_info(f"With the new head alone  val_{metric} {result.metrics[metric]:.4f}")
            on_result(result)
            head.op.set_weights([weight * self.recipe.head_scale for weight in head.op.get_weights()])
        elif self.recipe.probe and "probe" in self.model_init.overrides:
            raise InputError(
                "probe needs a model that ends in an untrained Dense layer with a bias. Omit it."
            )

    def _initialize_mean_image(self) -> None:
        normalize = self.model.get_layer("normalize")
        max_count = max(5000, _MEAN_IMAGE_SAMPLE_PIXELS // normalize.preprocessing.crop**2)
        means = [np.mean(images, 0) for images, _ in self._sample_batches(max_count, "Mean image")]
        normalize.offset.assign(np.mean(means, 0) - normalize.preprocessing.mean)

    def _get_probe_features(self, head: GraphStep, precision: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inputs of `head` and the labels for a training sample, reusing the auto-config's if possible."""
        max_count = linear_probe.get_probe_sample_size(len(self.class_names))
        if self.model_init.architecture and (sample := self.model_init.measurements):
            count = min(len(self.train_split), max_count)
            return sample.features[:count], sample.labels[:count]
        batches = self._sample_batches(max_count, "Fitting the head")
        return linear_probe.extract_head_features(self.graph, head, batches, precision)

    def apply_warm_start(self, precision: str) -> None:
        self.warm_start.copy_head_to(self.model, self.class_names)
        is_added = np.array([index is None for index in self.warm_start.match_classes(self.class_names)])
        head = find_head_step(self.model)
        if head is None or not is_added.any():
            return
        max_count = linear_probe.get_probe_sample_size(len(self.class_names))
        batches = self._sample_batches(max_count, "Fitting the added outputs")
        features, labels = linear_probe.extract_head_features(self.graph, head, batches, precision)
        head.op.set_weights(self.fit_added_columns(head.op.get_weights(), is_added, features, labels))

    def fit_added_columns(
        self, head: LinearWeights, is_added: np.ndarray, features: np.ndarray, labels: np.ndarray
    ) -> LinearWeights:
        """Returns `head` with its `is_added` columns fitted on frozen features, and the others unchanged."""
        kernel, bias = self.fit_head(features, labels)
        return np.where(is_added, kernel, head[0]), np.where(is_added, bias, head[1])

    def count_class_examples(self) -> np.ndarray:
        labels = self.train_split.get_labels()
        return (labels if labels.dtype == bool else np.isfinite(labels)).sum(axis=0)

    def _sample_batches(self, max_count: int, description: str) -> Iterable[tuple[Tensor, Tensor]]:
        """Returns (images, labels) batches of up to `max_count` training center crops, with a progress bar."""
        count = min(len(self.train_split), max_count)
        # The largest batch size up to 32 whose dropped remainder is under 2% of the images.
        batch_size = max(size for size in range(1, min(32, count) + 1) if count % size < 0.02 * count)
        batch_count, channels = count // batch_size, len(self.pipeline.preprocessing.mean)
        batches = self.pipeline.center_crops.build_batches(SamplerConfig(self.recipe.seed), batch_size)
        batches = batches.take(batch_count).prefetch(2)
        pairs = ((convert_channels(batch["image"], channels), batch["label"]) for batch in batches)
        return console.create_progress_bar(description, batch_count, "batch", iterable=pairs)

    def build_train_dataset(
        self, sampler: SamplerConfig, batch_size: int, epoch: int, progress: float
    ) -> Dataset:
        def add_mixed_labels(batch: Batch) -> Batch:
            """Stores the label of each image's MixUp or CutMix partner, which splitting the batch would lose."""
            return {**batch, "mixed_label": tf.roll(batch["label"], 1, 0)} if "mix_weight" in batch else batch

        batches = self.pipeline.build_batches(sampler, batch_size, epoch, progress)
        return batches.map(disable_autograph(add_mixed_labels))

    def build_objective(self, precision: str) -> Objective:
        executor = GraphExecutor(self.graph, precision, training=True)

        def compute_objective(batch: Batch) -> dict[str, Tensor]:
            output, labels = tf.cast(executor(batch["image"])[0], tf.float32), batch["label"]
            loss = self.loss(labels, output)
            if "mix_weight" in batch:
                mix_weight = batch["mix_weight"][0]
                loss = mix_weight * loss + (1 - mix_weight) * self.loss(batch["mixed_label"], output)
                labels = tf.where(mix_weight >= 0.5, labels, batch["mixed_label"])
            metrics = self.compute_training_metrics(labels, output)
            metric_inputs = self.get_metric_inputs(labels, output, True) if self.compiled_model else {}
            return {"loss": loss, **metrics, **metric_inputs}

        return compute_objective

    def get_metric_inputs(self, labels: Tensor, output: Tensor, training: bool) -> dict[str, Tensor]:
        """Returns the arguments of the compiled metrics for one batch."""
        return {"y_true": tf.cast(labels, tf.float32), "y_pred": output}

    def set_validation_split(self, split: Split) -> None:
        super().set_validation_split(split)
        self._validation_iterators.clear()

    def build_runner(self, precision: str, devices: Devices) -> ImageRunner:
        """Returns a runner without the score activation, since the validation loss takes the model's output."""
        to_float32 = functools.partial(tf.cast, dtype=tf.float32)
        return build_image_runner(self.model, self.class_names, to_float32, precision, devices=devices)

    def get_validation_iterator(
        self, precision: str, devices: Devices, single_pass: bool = False
    ) -> TTAIterator:
        """Returns the iterator over the model's validation outputs. It caches the crops unless `single_pass`."""
        if precision not in self._validation_iterators:
            runner = self.get_runner(precision, devices)
            batch_size = runner.batch_size * max(1, len(devices))
            self._validation_iterators[precision] = TTAIterator(
                runner, self.validation_split, batch_size=batch_size, cache_crops=not single_pass
            )
        return self._validation_iterators[precision]

    def evaluate_batches(self, precision: str, devices: Devices, on_batch: BatchObserver) -> EvaluationResult:
        return self.evaluate(precision, devices, False, on_batch)

    def evaluate(
        self, precision: str, devices: Devices, is_final: bool, on_batch: BatchObserver | None = None
    ) -> EvaluationResult:
        iterator = self.get_validation_iterator(precision, devices, single_pass=is_final)
        loss_sums = []

        def iter_scored_batches() -> Iterator[ScoredBatch]:
            for names, labels, output in iterator:
                loss = self._validation_loss(labels, tf.constant(output))
                loss_sums.append(len(labels) * float(loss))
                if on_batch:
                    on_batch(len(labels), {"loss": loss, **self.get_metric_inputs(labels, output, False)})
                yield names, labels, self.to_scores(output).numpy()

        result = self.compute_metrics(iter_scored_batches(), iterator)
        if is_final:
            add_thumbnails(result.details["mistakes"], self.validation_split, self.pipeline.preprocessing)
        return replace(result, loss=sum(loss_sums) / result.metrics["examples"])


def _get_scratch_preprocessing(recipe: Recipe, architecture: Architecture) -> Preprocessing:
    """Returns the preprocessing of a model without pretrained weights."""
    preprocessing = CIFAR_PREPROCESSING if architecture.stem == "cifar" else IMAGENET_PREPROCESSING
    preprocessing = preprocessing.with_image_size(recipe.image_size or preprocessing.crop)
    if recipe.augment.crop == "centre":
        preprocessing = replace(preprocessing, resize=preprocessing.crop)
    if recipe.mean_image:
        # The ResNet paper does not scale its input. Batch norm cancels a divisor that all channels share.
        preprocessing = replace(preprocessing, mean_image=True, std=(64.0,) * 3)
    return preprocessing
