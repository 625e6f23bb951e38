"""Runs the user's Keras callbacks with the hooks, logs and optimizer that `keras.Model.fit` gives them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_resnet.graph.network import find_networks
from keras_resnet.models.weights import embedded_metadata
from keras_resnet.storage.run_directory import NamedArrays
from keras_resnet.training.optimizer import RecipeOptimizer
from keras_resnet.training.schedule import LRSchedule
from keras_resnet.utils.errors import InputError

_LR_CALLBACK_TYPES = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
# The attributes in which EarlyStopping, ModelCheckpoint and ReduceLROnPlateau keep their state.
_CALLBACK_STATE_ATTRIBUTES = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")


def _is_builtin_callback(callback: Any) -> bool:
    """Returns whether the callback runs only Keras's own code."""
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda


def to_callback_logs(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a history row without "epoch" and "step". Callbacks receive a zero-based epoch separately."""
    return {name: value for name, value in row.items() if name not in ("epoch", "step")}


class TrainingCallbacks(keras.callbacks.CallbackList):
    """A callback list whose state is saved in checkpoints, and whose callbacks may override the learning rate."""

    def __init__(
        self, callbacks: Sequence[Any], model: keras.Model, optimizer: RecipeOptimizer, schedule: LRSchedule
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise InputError(f"callbacks must be keras.callbacks.Callback objects, not {callback!r}.")
        epochs, steps = schedule.total_epochs, schedule.steps_per_epoch
        super().__init__(list(callbacks), model=model, verbose=0, epochs=epochs, steps=steps)
        self.optimizer = optimizer
        self._scheduled_lr = np.float32(optimizer.spec.rate)
        self._has_lr_callback = any(isinstance(callback, _LR_CALLBACK_TYPES) for callback in callbacks)

    @contextlib.contextmanager
    def attach_to_model(self, run_model: keras.Model) -> Iterator[None]:
        """Sets the run's optimizer as `model.optimizer`, where callbacks read the learning rate.

        The model is saved with its original optimizer, and with the class names and preprocessing of `run_model`.
        """
        model, user_optimizer = self.model, getattr(self.model, "optimizer", None)

        def save(filepath: Any, *args: Any, **kwargs: Any) -> None:
            with self._use_optimizer(user_optimizer):
                type(model).save(model, filepath, *args, **kwargs)
            if networks := find_networks(run_model):
                embedded_metadata.write_embedded_metadata(filepath, networks[0])

        def save_weights(*args: Any, **kwargs: Any) -> None:
            with self._use_optimizer(user_optimizer):
                type(model).save_weights(model, *args, **kwargs)

        model.stop_training = False
        model.save, model.save_weights = save, save_weights
        try:
            with self._use_optimizer(self.optimizer):
                yield
        finally:
            del model.save, model.save_weights

    @contextlib.contextmanager
    def _use_optimizer(self, optimizer: Any) -> Iterator[None]:
        previous_optimizer = getattr(self.model, "optimizer", None)
        self._set_optimizer(optimizer)
        try:
            yield
        finally:
            self._set_optimizer(previous_optimizer)

    def _set_optimizer(self, optimizer: Any) -> None:
        self.model.optimizer = optimizer
        if optimizer is None:  # Keras cannot write an .h5 file if the attribute exists and is None
            del self.model.optimizer

    def set_learning_rate(self, learning_rate: float, step: int) -> None:
        """Sets the `learning_rate` and `iterations` that callbacks read from the optimizer."""
        self._scheduled_lr = np.float32(learning_rate)
        self.optimizer.learning_rate.assign(self._scheduled_lr)
        self.optimizer.iterations.assign(step)

    def get_lr_override(self) -> float | None:
        """Returns the learning rate that the callbacks have set, or None while the recipe's schedule applies.

        A scheduler callback overrides the schedule even when it leaves the value unchanged.
        """
        learning_rate = self.optimizer.learning_rate.numpy()
        return float(learning_rate) if self._has_lr_callback or learning_rate != self._scheduled_lr else None

    def end_epoch(self, row: dict[str, Any], metrics: Iterable[str], lower_is_better: Sequence[str]) -> None:
        """Calls `on_epoch_end`, after checking and configuring the callbacks that monitor a metric.

        Args:
            row: The epoch's row of the history.
            metrics: The names of the task's validation metrics, without the "val_" prefix.
            lower_is_better: The keys of `row` to minimize. The task's other metrics are maximized.
        """
        logs = to_callback_logs(row)
        self._check_monitors(logs)
        modes = {f"val_{name}": "max" for name in metrics} | dict.fromkeys(lower_is_better, "min")
        for callback in self.callbacks:
            # Keras resolves mode="auto" from the compiled metrics, which do not include the task's.
            if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
                callback.mode = modes.get(callback.monitor, "auto")
        self.on_epoch_end(row["epoch"] - 1, logs)

    def _check_monitors(self, logs: dict[str, Any]) -> None:
        """Raises InputError if a monitored key can never be in `logs`. Keras only warns, and never stops or saves."""
        for callback in self.callbacks:
            if not _is_builtin_callback(callback):
                return  # it may add keys to the logs of the callbacks after it
            monitor = getattr(callback, "monitor", None)
            if monitor and monitor not in (*logs, "learning_rate"):
                raise InputError(
                    f"{type(callback).__name__} monitors {monitor!r}, but the logs have {', '.join(logs)}."
                )

    def _iter_monitoring_callbacks(self) -> Iterator[tuple[str, Any]]:
        """Yields each callback that monitors a key, with a name that does not depend on the other callbacks."""
        names: list[str] = []
        for callback in self.callbacks:
            if hasattr(callback, "monitor"):
                names.append(f"callback/{type(callback).__name__}/{callback.monitor}")
                yield f"{names[-1]}/{names.count(names[-1])}", callback

    def get_state(self) -> NamedArrays:
        """Returns the callbacks' counters and best weights, as arrays for the checkpoint."""
        arrays = {}
        for name, callback in self._iter_monitoring_callbacks():
            for attribute in _CALLBACK_STATE_ATTRIBUTES:
                if isinstance(value := getattr(callback, attribute, None), int | float | np.number):
                    arrays[f"{name}/{attribute}"] = np.array([value])
            for index, weight in enumerate(getattr(callback, "best_weights", None) or ()):
                arrays[f"{name}/best_weights/{index}"] = weight
        return arrays

    def begin_training(self, arrays: NamedArrays, is_resumed: bool) -> None:
        """Calls `on_train_begin`, which resets the callbacks, then restores their state from checkpoint `arrays`."""
        for callback in self.callbacks:
            if is_resumed and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        self.on_train_begin()
        for name, callback in self._iter_monitoring_callbacks():
            for attribute in _CALLBACK_STATE_ATTRIBUTES:
                if f"{name}/{attribute}" in arrays:
                    setattr(callback, attribute, arrays[f"{name}/{attribute}"].item())
            if f"{name}/best_weights/0" in arrays:
                indices = range(len(self.model.weights))
                callback.best_weights = [arrays[f"{name}/best_weights/{index}"] for index in indices]
