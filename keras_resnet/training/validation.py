"""The validation pass at the end of an epoch, with the logs and the callback hooks of Keras's `evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_resnet.training.callbacks import TrainingCallbacks
from keras_resnet.training.compiled_metrics import CompiledMetrics
from keras_resnet.training.learner import EvaluationResult, Learner
from keras_resnet.utils.types import Tensor

ResultAndLogs = tuple[EvaluationResult, dict[str, Any]]


def _compute_weight_penalty(model: keras.Model) -> float:
    return sum(float(weight.regularizer(weight)) for weight in model.trainable_weights if weight.regularizer)


def get_logs(learner: Learner, result: EvaluationResult) -> dict[str, Any]:
    """Returns the scalar metrics of `result`, and its loss plus the weight regularization penalty if it has a loss."""
    logs = {name: value for name, value in result.metrics.items() if isinstance(value, float)}
    if result.loss is not None:
        logs["loss"] = result.loss + _compute_weight_penalty(learner.model)
    return logs


def run_with_hooks(
    learner: Learner,
    precision: str,
    devices: Sequence[str],
    callbacks: TrainingCallbacks,
    metrics: CompiledMetrics | None,
) -> ResultAndLogs:
    """Evaluates the validation split, updating `metrics` and calling the `on_test_*` hooks of `callbacks`.

    Returns:
        The task's evaluation, and the logs, whose keys have no "val_" prefix.
    """
    penalty = _compute_weight_penalty(learner.model)
    batch_count, image_count, loss_sum = 0, 0, 0.0

    def record_batch(batch_size: int, batch: dict[str, Tensor]) -> None:
        nonlocal batch_count, image_count, loss_sum
        callbacks.on_test_batch_begin(batch_count)
        image_count += batch_size
        loss_sum += batch_size * float(batch["loss"])
        logs = {"loss": loss_sum / image_count + penalty}
        if metrics:
            metrics.update(batch)
            logs |= metrics.get_results()
        callbacks.on_test_batch_end(batch_count, logs)
        batch_count += 1

    if metrics:
        metrics.reset()
    callbacks.on_test_begin()
    result = learner.evaluate_batches(precision, devices, record_batch)
    logs = get_logs(learner, replace(result, loss=loss_sum / image_count))
    if metrics:
        logs = metrics.get_results() | logs
    callbacks.on_test_end(logs)
    return result, logs
