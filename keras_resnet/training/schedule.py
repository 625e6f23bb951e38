"""The length and learning rate schedule of a run, and the training state that they depend on."""

import math
from dataclasses import dataclass, field
from typing import Any

from keras_resnet.config.recipe import Recipe
from keras_resnet.utils.errors import InputError

_PLATEAU_MIN_DELTA, _MAX_PLATEAU_DROPS = 1e-3, 3


@dataclass
class TrainState:
    """The progress of a run, apart from its variables. The field names are the keys of a checkpoint's state.

    Progress is counted in examples, because the batch size may change when the run is resumed.
    """

    step: int = 0
    examples: int = 0
    epoch_examples: int = 0  # in the current epoch
    best_score: float | None = None
    plateau_score: float | None = None  # the score at the last significant improvement
    stale_epochs: int = 0  # since that improvement or the last drop
    drops: int = 0  # learning rate drops of the plateau schedule
    recent_error: float = 1.0  # an exponential moving average of the training error
    warmed_up: bool = False  # whether `recent_error` has fallen below `warmup_until_error`
    callback_rate: float | None = None  # a callback's learning rate, which overrides the schedule
    is_stopped_early: bool = False  # by a callback
    head_alone: dict[str, Any] | None = None  # the metrics of the linear probe or warm start, before step 1
    sums: dict[str, float] = field(default_factory=dict)  # over the current epoch's steps
    history: list[dict[str, Any]] = field(default_factory=list)  # one row per completed epoch
    left_out: dict[str, str] = field(default_factory=dict)  # the error of each skipped example


class LRSchedule:
    """The batch size, step counts and learning rate of a recipe, for a given dataset size and cluster."""

    def __init__(self, recipe: Recipe, example_count: int, replica_count: int, worker_count: int = 1) -> None:
        self.recipe, self.config, self.example_count = recipe, recipe.schedule, example_count
        if example_count < replica_count:
            raise InputError(f"{example_count} training images are too few for {replica_count} replicas.")
        batch_size = min(recipe.global_batch_size, example_count) // worker_count * worker_count
        self.batch_size = max(replica_count, batch_size)
        self.steps_per_epoch = example_count // self.batch_size
        batch_ratio = self.batch_size / recipe.reference_batch
        if recipe.epochs:
            self.total_steps = recipe.epochs * self.steps_per_epoch
        else:
            self.total_steps = math.ceil((recipe.iterations or 0) / batch_ratio)
        self.total_epochs = math.ceil(self.total_steps / self.steps_per_epoch)
        # The learning rate scales linearly with the batch size for SGD (Goyal et al.), else with its square root.
        self._batch_lr_factor = batch_ratio if recipe.optimizer.kind == "sgd" else math.sqrt(batch_ratio)

    def count_completed_steps(self, state: TrainState) -> float:
        """Returns the run's progress in steps of the current batch size, which is fractional if that has changed."""
        if self.recipe.epochs:
            return len(state.history) * self.steps_per_epoch + state.epoch_examples / self.batch_size
        return state.examples / self.batch_size

    def count_remaining_epoch_steps(self, state: TrainState) -> int:
        """Returns the number of steps until the epoch or the run ends."""
        step_count = (self.example_count - state.epoch_examples) // self.batch_size
        if self.recipe.epochs:
            return step_count
        return max(0, min(step_count, self._count_remaining_steps(state)))

    def _count_remaining_steps(self, state: TrainState) -> int:
        total_examples = (self.recipe.iterations or 0) * self.recipe.reference_batch
        return math.ceil((total_examples - state.examples) / self.batch_size)

    def has_reached_limit(self, state: TrainState, completed_epochs: int) -> bool:
        """Returns whether the run has trained for the recipe's `epochs` or `iterations`."""
        if self.recipe.epochs:
            return completed_epochs >= self.recipe.epochs
        return self._count_remaining_steps(state) <= 0

    def is_finished(self, state: TrainState) -> bool:
        """Returns whether the last epoch has ended, by the recipe's length or by the last plateau."""
        if state.epoch_examples:
            return False
        return self.has_reached_limit(state, len(state.history)) or state.drops > _MAX_PLATEAU_DROPS

    def compute_lr_factor(self, state: TrainState, warmup: bool = True) -> float:
        """Returns the multiplier of the recipe's learning rates for the next step, with or without warm-up."""
        if state.callback_rate is not None:
            return state.callback_rate / self.recipe.optimizer.rate
        step = self.count_completed_steps(state)
        progress = step / self.total_steps
        warmup_fraction = self.config.warmup if warmup else 0.0
        if progress < warmup_fraction:
            return self._batch_lr_factor * min(1.0, (step + 1) / (warmup_fraction * self.total_steps))
        decay_progress = (progress - warmup_fraction) / (1 - warmup_fraction)
        factor = {
            "steps": 0.1 ** sum(progress >= milestone for milestone in self.config.drops),
            "plateau": 0.1**state.drops,
            "cosine": (1 + math.cos(math.pi * decay_progress)) / 2,
            "linear": 1 - decay_progress,
        }[self.config.kind]
        # The error-based warm-up ends after 10% of the run, even if the error never falls below the threshold.
        if warmup and self.config.warmup_until_error and not state.warmed_up and progress < 0.1:
            factor *= 0.1
        return self._batch_lr_factor * factor

    def record_step(self, state: TrainState, means: dict[str, float]) -> None:
        """Adds one step's batch means to `state`, and updates the error-based warm-up."""
        for name, value in {**means, "steps": 1}.items():
            state.sums[name] = state.sums.get(name, 0.0) + value
        state.recent_error += 0.1 * (means.get("error", 1.0) - state.recent_error)
        state.warmed_up |= state.recent_error < self.config.warmup_until_error

    def record_score(self, state: TrainState, score: float) -> None:
        """Records an epoch's validation score (higher is better), and drops the learning rate on a plateau."""
        state.best_score = score if state.best_score is None else max(score, state.best_score)
        if state.plateau_score is None or score > state.plateau_score + _PLATEAU_MIN_DELTA:
            state.plateau_score, state.stale_epochs = score, 0
        elif self.config.kind == "plateau":
            state.stale_epochs += 1
            if state.stale_epochs >= self.config.patience:
                state.drops, state.stale_epochs = state.drops + 1, 0
