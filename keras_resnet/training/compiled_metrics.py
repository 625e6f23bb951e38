"""The metrics that the user's model was compiled with, computed on the host from each batch's outputs."""

from typing import Any

import keras
import numpy as np

from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

# The entries of an objective's result that hold one row per example instead of a batch mean.
METRIC_INPUT_KEYS = ("y_true", "y_pred", "sample_weight")


def has_compiled_metrics(model: keras.Model | None) -> bool:
    """Returns whether `model` was compiled with `metrics` or `weighted_metrics`."""
    return model is not None and any(metric.name == "compile_metrics" for metric in model.metrics)


class CompiledMetrics:
    """Accumulates a model's compiled metrics over the batches since the last `reset`, as `Model.fit` does."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.reset()

    def reset(self) -> None:
        """Clears the accumulated state."""
        self._model.reset_metrics()
        self._results: dict[str, Tensor] = {}

    def update(self, batch: dict[str, Tensor]) -> None:
        """Adds a batch with the `METRIC_INPUT_KEYS`, of which "sample_weight" is optional."""
        y_true, y_pred, sample_weight = batch["y_true"], batch["y_pred"], batch.get("sample_weight")
        if not len(y_true):
            return
        try:
            self._results = self._model.compute_metrics(None, y_true, y_pred, sample_weight)
        except ValueError as error:
            raise InputError(
                f"The metrics of {self._model.name} do not accept labels of shape {y_true.shape}, as its loss "
                f"does, with outputs of shape {y_pred.shape}: {error}"
            ) from error

    def get_results(self) -> dict[str, Any]:
        """Returns each metric as a float, or as a list if it has one value per class."""
        results = {name: value for name, value in self._results.items() if name != "loss"}
        return {name: np.asarray(value, float).tolist() for name, value in results.items()}
