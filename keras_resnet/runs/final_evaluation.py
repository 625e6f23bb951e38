"""Evaluation of the trained model on the validation split and on a held-out test split."""

from typing import Any, NamedTuple

from keras_resnet.data.pipeline import DECODE_FAILURE_MESSAGE
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.graph.network import get_training_hashes
from keras_resnet.runs import leakage
from keras_resnet.training.learner import EvaluationResult
from keras_resnet.training.loop import TrainingLoop
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError


class FinalResults(NamedTuple):
    """The evaluation of a finished run."""

    metrics: dict[str, Any]  # as `evaluate` would return them
    details: dict[str, Any]  # for the report


def _evaluate_test_split(loop: TrainingLoop, dataset: DatasetSplits[Any]) -> EvaluationResult | None:
    """Evaluates on the held-out test split, if there is one, which replaces the learner's validation split."""
    learner = loop.learner
    if not (test_split := dataset.get_test_split()):
        return None
    try:
        learner.set_validation_split(test_split.remap_labels(learner.train_split.class_names))
        leakage.exclude_leaked_images(learner, get_training_hashes(learner.model).image_hashes, "test")
        result = learner.evaluate("float32", loop.cluster.devices, is_final=True)
    except InputError as error:  # the trained model must still be saved
        console.log_info(f"The test split is not evaluated. {error}")
        return None
    console.log_skipped(result.skipped)
    return result


def compute_final_results(
    loop: TrainingLoop,
    dataset: DatasetSplits[Any],
    validation_result: EvaluationResult | None,
    validation_size: int,
) -> FinalResults:
    """Evaluates the trained model. The details describe the test split if it is evaluated.

    Args:
        loop: The finished training loop.
        dataset: The run's data.
        validation_result: The final model's evaluation on the validation split, or None to compute it.
        validation_size: The size of the validation split before leaked images were excluded.
    """
    learner, validation_split = loop.learner, loop.learner.validation_split
    test_result = _evaluate_test_split(loop, dataset)
    if test_result and dataset.has_holdout_with_test():
        result, metrics = test_result, test_result.metrics
    else:
        learner.set_validation_split(validation_split)
        if validation_result is None:
            validation_result = learner.evaluate("float32", loop.cluster.devices, is_final=True)
        result = test_result or validation_result
        test_metrics = test_result.metrics if test_result else {}
        metrics = validation_result.metrics | {f"test_{name}": value for name, value in test_metrics.items()}

    split_name = "test" if test_result else dataset.resolve_validation_name()
    split_size = len(dataset.get_split("test")) if test_result else validation_size
    failure_count = list(result.skipped.values()).count(DECODE_FAILURE_MESSAGE)
    leaked_count = split_size - result.metrics["examples"] - failure_count
    scoring = {
        "split": split_name,
        "copies": dataset.duplicate_counts.get(split_name, 0) + leaked_count,
        "validated_on": dataset.resolve_validation_name(),
        "kept_epoch": loop.best_weights and loop.best_weights.epoch,
        "calibrated": loop.is_calibrated,
        "head_alone": loop.state.head_alone,
        "warm_start": learner.warm_start is not None,
    }
    return FinalResults(metrics, {"metrics": result.metrics, **result.details, "scoring": scoring})
