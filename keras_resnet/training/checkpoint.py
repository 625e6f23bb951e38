"""Saves and restores a run's checkpoint, and tracks the weights with the best validation score."""

import dataclasses
import math
import time
from typing import Any

import keras
import numpy as np

from keras_resnet import migrations
from keras_resnet.storage.run_directory import NamedArrays, RunDir
from keras_resnet.training.optimizer import RecipeOptimizer
from keras_resnet.training.schedule import TrainState
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError

CHECKPOINT_INTERVAL_SECONDS = 300
# The minimum time between checkpoints grows with the model, or writing would dominate a large model's short epochs.
_SMALL_MODEL_MAX_PARAMS, _CHECKPOINT_SECONDS_PER_PARAM = 10**6, 2e-6


def make_divergence_error(subject: str, step: int) -> InputError:
    """Returns the error for a run in which `subject`, such as "loss", is not finite at `step`."""
    return InputError(
        f"The {subject} became NaN or infinite at step {step}; no checkpoint holds that state. Start a new run "
        "with a lower learning rate (--set optimizer.rate=...), or resume with --precision float32."
    )


class BestWeights:
    """The weights with the best validation score so far, which are saved with each checkpoint.

    Later weights have trained longer, so they are preferred unless their score is more than `tolerance` below
    the best. `epoch` is the epoch that produced them, or 0 for the initial weights.
    """

    def __init__(self, model: keras.Model, run: RunDir, is_resumed: bool, tolerance: float) -> None:
        self.model, self.run, self.tolerance = model, run, tolerance
        saved = run.load_best_weights() if is_resumed else None
        self._arrays, state = saved or ({}, {"epoch": None, "peak": -math.inf})
        self.epoch: int | None = state["epoch"]
        self.best_score: float = state["peak"]
        self._is_saved = True

    def update_best(self, epoch: int, score: float) -> None:
        """Copies the model's current weights if `score` is within the tolerance of the best score, or above it."""
        if score >= self.best_score - self.tolerance:
            self.epoch, self.best_score = epoch, max(score, self.best_score)
            self._arrays = {str(index): weight.numpy() for index, weight in enumerate(self.model.weights)}
            self._is_saved = False

    def save(self) -> None:
        """Writes the best weights to the run directory if they have changed."""
        if not self._is_saved:
            self.run.save_best_weights(self._arrays, {"epoch": self.epoch, "peak": self.best_score})
            self._is_saved = True

    def restore(self) -> None:
        """Assigns the best weights to the model, if there are any."""
        for index, weight in enumerate(self.model.weights[: len(self._arrays)]):
            weight.assign(self._arrays[str(index)])


class CheckpointManager:
    """Reads and writes the checkpoint of `run`, and decides when one is due. Only the chief writes files."""

    def __init__(self, run: RunDir, model: keras.Model, optimizer: RecipeOptimizer, cluster: Cluster) -> None:
        self.run, self.model, self.optimizer, self.cluster = run, model, optimizer, cluster
        self._last_save_time = time.monotonic()

    def _get_variables(self, by_path: bool = False) -> dict[str, Any]:
        """Returns the model, optimizer and random seed variables by checkpoint key.

        Weights are keyed by index, because Keras numbers unnamed layers differently in each process.
        """
        model, optimizer = self.model, self.optimizer
        keys = {id(weight): weight.path if by_path else index for index, weight in enumerate(model.weights)}
        variables = {f"model/{keys[id(weight)]}": weight.value for weight in model.weights}
        for slot, weights in optimizer.weights_by_slot.items():
            for weight in weights:
                variables[f"{slot}/{keys[id(weight)]}"] = optimizer.get_slot(slot, weight)
        seeds = [variable.value for variable in model.variables if variable.name == "seed_generator_state"]
        variables |= {f"seed/{index}": seed for index, seed in enumerate(seeds)}
        return variables | {"loss_scale": optimizer.loss_scale, "updates": optimizer.update_count}

    def is_due_within_epoch(self) -> bool:
        """Returns whether the checkpoint interval has elapsed on this worker."""
        return time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS

    def is_due_after_epoch(self) -> bool:
        """Returns whether to save at the end of an epoch. The chief decides, because all workers save together."""
        param_count = self.model.count_params()
        has_waited = time.monotonic() - self._last_save_time >= param_count * _CHECKPOINT_SECONDS_PER_PARAM
        return bool(self.cluster.broadcast_from_chief(param_count <= _SMALL_MODEL_MAX_PARAMS or has_waited))

    def save(self, state: TrainState, callback_arrays: NamedArrays, best_weights: BestWeights | None) -> None:
        """Writes the checkpoint and the logs. Raises InputError instead if any variable is not finite."""
        arrays = {key: np.asarray(variable.numpy()) for key, variable in self._get_variables().items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise make_divergence_error("weights", state.step)
        if best_weights:
            best_weights.save()
        if self.cluster.is_chief:
            self.run.save_checkpoint(arrays | callback_arrays, dataclasses.asdict(state))
        self._last_save_time = time.monotonic()

    def save_logs(self, state: TrainState) -> None:
        """Writes the history and the skipped images, without a checkpoint."""
        if self.cluster.is_chief:
            self.run.save_logs(dataclasses.asdict(state))

    def restore(self) -> tuple[TrainState, NamedArrays]:
        """Restores the variables. Returns the checkpoint's state and arrays, which are empty for a new run."""
        if not (checkpoint := self.run.load_checkpoint()):
            return TrainState(), {}
        arrays, saved_state = checkpoint
        batch_size = self.run.read_metadata()["setting"]["batch_size"]
        state = TrainState(**migrations.upgrade_train_state(saved_state, batch_size))
        variables = self._get_variables(by_path=migrations.is_keyed_by_path(arrays))
        for key, variable in variables.items():
            if key not in arrays or arrays[key].shape != tuple(variable.shape):
                raise InputError(
                    f"{self.run.checkpoint_file} does not fit {self.model.name}: it has no {key} of shape "
                    f"{variable.shape}. Choose another --run_dir."
                )
        if self.optimizer.precision != "float16" or arrays["loss_scale"] <= 1:
            del variables["loss_scale"]  # the precision has changed, or the run never used loss scaling
        for key, variable in variables.items():
            variable.assign(arrays[key])
        console.log_info(f"Resuming {self.run.path} from step {state.step:,}.")
        return state, arrays
