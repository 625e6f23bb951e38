"""The training loop, which fits a learner epoch by epoch and resumes from the run's checkpoint."""

import math
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_resnet.data.file_index import check_failure_rate
from keras_resnet.data.image_dataset import SamplerConfig
from keras_resnet.graph.precision import resolve_precision
from keras_resnet.layers.tf_kernels import is_cpu_only
from keras_resnet.storage.run_directory import NamedArrays, RunDir
from keras_resnet.training import interrupts, validation
from keras_resnet.training.callbacks import TrainingCallbacks, to_callback_logs
from keras_resnet.training.checkpoint import BestWeights, CheckpointManager, make_divergence_error
from keras_resnet.training.compiled_metrics import CompiledMetrics
from keras_resnet.training.gradient_accumulation import (
    OutOfMemoryError,
    is_out_of_memory,
    split_into_micro_batches,
)
from keras_resnet.training.learner import EvaluationResult, Learner
from keras_resnet.training.optimizer import RecipeOptimizer
from keras_resnet.training.progress import ProgressLogger, format_metrics
from keras_resnet.training.schedule import LRSchedule, TrainState
from keras_resnet.training.strategy import Cluster
from keras_resnet.training.trainer import build_trainer
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_count
from keras_resnet.utils.types import Dataset

# Reading a step's results blocks the host until the GPU is done, so several steps are read together.
_GPU_SYNC_INTERVAL_STEPS = 16


class TrainingLoop:
    """Builds the model of a learner and trains it.

    Args:
        learner: The model with its data and loss.
        run: The directory for checkpoints and logs.
        cluster: The devices and workers to train on.
        precision: "auto", "float32", "bfloat16" or "float16".
        accumulate: The gradient accumulation steps, or None for the fewest that fit in memory. With None, the
            count doubles whenever a step runs out of memory.
        callbacks: Keras callbacks. Only the chief calls them.
        tolerance: The score tolerance of `BestWeights`.
    """

    def __init__(
        self,
        learner: Learner,
        run: RunDir,
        cluster: Cluster,
        precision: str,
        accumulate: int | None,
        callbacks: Sequence[Any] = (),
        tolerance: float = 0.0,
    ) -> None:
        self.learner, self.run, self.cluster = learner, run, cluster
        self.precision = resolve_precision(precision)
        recipe = learner.recipe
        self.schedule = LRSchedule(recipe, learner.epoch_size, cluster.replica_count, cluster.worker_count)
        self.state = TrainState()
        self.optimizer = RecipeOptimizer(recipe.optimizer, self.precision)
        keras.utils.set_random_seed(recipe.seed)
        self.trainer = build_trainer(learner, self.optimizer, cluster, self.schedule.batch_size, accumulate)
        self.trainer.train_function = self._run_train_step
        self._is_accumulation_automatic = accumulate is None
        self._has_callbacks = bool(callbacks)  # equal on all workers
        callback_model = learner.user_model or learner.model
        self.callbacks = TrainingCallbacks(
            callbacks if cluster.is_chief else (), callback_model, self.optimizer, self.schedule
        )
        has_metrics = learner.compiled_model is not None and cluster.is_chief
        self._compiled_metrics = CompiledMetrics(learner.compiled_model) if has_metrics else None
        self._checkpoints = CheckpointManager(run, learner.model, self.optimizer, cluster)
        self.best_weights: BestWeights | None = None  # on the chief, if the recipe has `keep_best`
        self._best_score_tolerance = tolerance
        self.is_calibrated = False
        self._pending_results: list[dict[str, Any]] = []
        self._pending_metric_inputs: list[dict[str, Any]] = []
        self._caught_signals: list[int] = []
        self._is_interrupted = False

    def get_runtime_settings(self) -> dict[str, Any]:
        """Returns the settings that may change when the run is resumed."""
        return {
            "precision": self.precision,
            "devices": self.cluster.describe_devices(),
            "replicas": self.cluster.replica_count,
            "batch_size": self.schedule.batch_size,
        }

    def fit(self) -> EvaluationResult | None:
        """Trains to the end of the schedule, and leaves the chief's model with its final weights.

        Returns:
            The last epoch's validation result if it is that of the final weights, or else None.
        """
        learner = self.learner
        checkpoint_arrays = self._restore_or_initialize()
        self._log_settings()
        with self.callbacks.attach_to_model(learner.model):
            self._set_scheduled_lr(warmup=False)
            self.callbacks.begin_training(checkpoint_arrays, is_resumed=bool(self.state.history))
            del checkpoint_arrays
            self._sync_callback_requests()
            final_result = self._train_epochs()
            if not self.cluster.is_chief:
                return None
            self.optimizer.assign_ema_weights()
            self._restore_best_weights()
            self.callbacks.on_train_end(to_callback_logs(self.state.history[-1]))
        if learner.recipe.calibrate:
            self.is_calibrated = learner.calibrate(self.precision, self.cluster.devices)
        return final_result

    def _restore_or_initialize(self) -> NamedArrays:
        """Restores the checkpoint and returns its arrays. In a new run, initializes the weights instead."""
        learner, cluster = self.learner, self.cluster
        self.state, arrays = self._checkpoints.restore()
        is_resumed = bool(arrays)
        fingerprint = int(learner.train_split.compute_fingerprint()[:8], 16)
        if not cluster.is_equal_across_workers(self.state.step, fingerprint):
            raise InputError(
                "The workers differ in their data or checkpoint. Give all the same --data and a shared --run_dir."
            )
        self._record_skipped(learner.train_split.left_out | learner.validation_split.left_out)
        if learner.recipe.keep_best and cluster.is_chief:
            self.best_weights = BestWeights(learner.model, self.run, is_resumed, self._best_score_tolerance)
        if not is_resumed:
            self._initialize_weights()
        self._checkpoints.save_logs(self.state)
        return arrays

    def _initialize_weights(self) -> None:
        learner, cluster = self.learner, self.cluster
        if learner.warm_start:
            learner.apply_warm_start(self.precision)
            result = learner.evaluate(self.precision, cluster.devices, is_final=False)
            logs = {f"val_{name}": value for name, value in result.metrics.items()}
            console.log_info(f"Before the update  {format_metrics(logs, learner.display_metrics)}")
            self._record_initial_evaluation(result)
        else:
            learner.initialize_from_data(self.precision, cluster.devices, self._record_initial_evaluation)
        if cluster.worker_count > 1:
            weights = learner.model.weights
            cluster.average_variables([w.value for w in weights if keras.backend.is_float_dtype(w.dtype)])

    def _record_initial_evaluation(self, result: EvaluationResult) -> None:
        self.state.head_alone = result.metrics
        if self.best_weights:
            self.best_weights.update_best(0, result.score)

    def _log_settings(self) -> None:
        batch = f"batch {self.schedule.batch_size}"
        if self.trainer.accumulation_steps > 1:
            batch += f" in {self.trainer.accumulation_steps} gradient accumulation steps"
        console.log_info(
            f"Training {self.learner.model.name} on {len(self.learner.train_split):,} images: "
            f"{format_count(self.schedule.total_epochs, 'epoch')}, {batch}, {self.precision}, "
            f"on {self.cluster.describe_devices()}."
        )

    def _train_epochs(self) -> EvaluationResult | None:
        schedule, state = self.schedule, self.state
        final_result = None
        self._progress = ProgressLogger(schedule, state, self.run, self.learner.display_metrics)
        with interrupts.capture_stop_signals() as self._caught_signals, self._progress.bar:
            while not (schedule.is_finished(state) or state.is_stopped_early):
                if self._is_interrupted:
                    interrupts.raise_interrupt(self._caught_signals)
                self._begin_epoch()
                self._train_epoch()
                is_epoch_end = state.is_stopped_early or not schedule.count_remaining_epoch_steps(state)
                if is_epoch_end:
                    final_result = self._end_epoch()
                is_stopping = schedule.is_finished(state) or self._is_interrupted or state.is_stopped_early
                # With callbacks every epoch is saved, because repeating one would duplicate their output.
                if is_stopping or self._has_callbacks or self._checkpoints.is_due_after_epoch():
                    self._save_checkpoint()
                else:
                    self._record_failed_images()
                    self._checkpoints.save_logs(state)
                if is_epoch_end and self.cluster.is_chief:
                    self._progress.log_epoch(state.history[-1])
        return final_result

    def _begin_epoch(self) -> None:
        self._set_scheduled_lr(warmup=False)
        if self._compiled_metrics:
            self._compiled_metrics.reset()
        self.callbacks.on_epoch_begin(len(self.state.history))
        if self.state.epoch_examples and self.state.callback_rate is not None:
            self._set_scheduled_lr()  # a callback has already scheduled this resumed epoch once
        self._sync_callback_requests()
        self._set_scheduled_lr()

    def _train_epoch(self) -> None:
        schedule, cluster, state = self.schedule, self.cluster, self.state
        epoch = len(state.history)
        progress = epoch / schedule.total_epochs
        seed = int(np.random.SeedSequence([self.learner.recipe.seed, epoch]).generate_state(1)[0]) >> 1

        def build_dataset(worker_index: int) -> Dataset:
            sampler = SamplerConfig(seed, state.epoch_examples, worker_index, cluster.worker_count)
            return split_into_micro_batches(
                lambda batch_size: self.learner.build_train_dataset(sampler, batch_size, epoch, progress),
                schedule.batch_size // cluster.worker_count,
                cluster.replica_count // cluster.worker_count * self.trainer.accumulation_steps,
            )

        self._last_flush_time = time.monotonic()
        # Each epoch is a separate `fit`, because epochs may differ in length and image size.
        while step_count := schedule.count_remaining_epoch_steps(state):
            dataset = cluster.distribute_dataset(lambda context: build_dataset(context.input_pipeline_id))
            try:
                self.trainer.fit(dataset, steps_per_epoch=step_count, shuffle=False, verbose=0)
                return
            except OutOfMemoryError:
                self._update_accumulation_steps()

    def _update_accumulation_steps(self) -> None:
        """Halves the micro-batch size after an `OutOfMemoryError`, or raises InputError if the user must."""
        current_steps = self.trainer.accumulation_steps
        max_steps = self.schedule.batch_size // self.cluster.replica_count
        if current_steps == max_steps:
            raise InputError(
                "Out of memory with one image per micro-batch. Free the device's memory, or start a new run "
                "with a lower --image_size or a smaller --model."
            ) from None
        # The other workers are blocked in the failed step's all-reduce, so they cannot repeat it.
        if not self._is_accumulation_automatic or self.cluster.worker_count > 1:
            raise InputError(
                f"Out of memory. Use gradient accumulation: set --accumulate above {current_steps}."
            ) from None
        new_steps = min(2 * current_steps, max_steps)
        console.log_info(f"Out of memory. Continuing with {new_steps} gradient accumulation steps.")
        self.trainer.set_accumulation_steps(new_steps)

    def _run_train_step(self, iterator: Any) -> dict[str, float]:
        """Runs one step with its callbacks, signal checks and checkpoint, as the trainer's `train_function`."""
        state = self.state
        batch_index = state.epoch_examples // self.schedule.batch_size
        self.callbacks.on_train_batch_begin(batch_index)
        self._sync_callback_requests()
        self._take_optimizer_step(iterator)
        is_epoch_end = not self.schedule.count_remaining_epoch_steps(state)
        if is_cpu_only() or self._has_callbacks or is_epoch_end or state.step % _GPU_SYNC_INTERVAL_STEPS == 0:
            self._flush_step_results()
            if self._has_callbacks:
                self._set_scheduled_lr()
                self.callbacks.on_train_batch_end(batch_index, self._compute_epoch_means())
                self._sync_callback_requests()
            is_due = self._checkpoints.is_due_within_epoch()
            signal_count, due_count = self.cluster.sum_over_workers(len(self._caught_signals), is_due)
            self._is_interrupted = bool(signal_count)
            self.trainer.stop_training = self._is_interrupted or state.is_stopped_early
            if due_count and not (self.trainer.stop_training or is_epoch_end):
                self._save_checkpoint()
        return {}  # returning logs would block the host on every step

    def _take_optimizer_step(self, iterator: Any) -> None:
        lr_factor = self.schedule.compute_lr_factor(self.state)
        try:
            results, metric_inputs = self.trainer.take_step(iterator, lr_factor)
        except (StopIteration, tf.errors.OutOfRangeError):
            raise InputError(
                f"Most of the images in {self.learner.recipe.data} can no longer be read. "
                "Restore them, then run the same command to resume from the last checkpoint."
            ) from None
        except tf.errors.OpError as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError from error
            raise
        self._pending_results.append({**results, "rate": lr_factor * self.optimizer.spec.rate})
        if self._compiled_metrics:
            self._pending_metric_inputs += metric_inputs
        self.state.step += 1
        self.state.examples += self.schedule.batch_size
        self.state.epoch_examples += self.schedule.batch_size

    def _flush_step_results(self) -> None:
        """Copies the results of the queued steps to the host, and adds them to the epoch's totals."""
        for results in self._pending_results:
            means = {name: float(value) for name, value in results.items()}
            # A float16 step that overflowed was skipped. It counts as divergence only once the loss scale is below 1.
            if not means.pop("taken") and float(self.optimizer.loss_scale.numpy()) >= 1:
                continue
            if not math.isfinite(means["loss"]):
                raise make_divergence_error("loss", self.state.step)
            self.schedule.record_step(self.state, means)
        while self._compiled_metrics and self._pending_metric_inputs:
            self._compiled_metrics.update(self._pending_metric_inputs.pop(0))
        self._progress.log_steps(len(self._pending_results))
        self._pending_results = []
        now = time.monotonic()
        self.state.sums["seconds"] = self.state.sums.get("seconds", 0.0) + now - self._last_flush_time
        self._last_flush_time = now

    def _compute_epoch_means(self) -> dict[str, float]:
        """Returns the mean loss and metrics over the steps of the current epoch."""
        sums = self.state.sums
        means = {name: sums[name] / sums["steps"] for name in sums if name not in ("seconds", "steps")}
        return means | (self._compiled_metrics.get_results() if self._compiled_metrics else {})

    def _set_scheduled_lr(self, warmup: bool = True) -> None:
        """Sets the learning rate that callbacks see to that of the next step.

        A scheduler callback may scale the value that it reads, so it is given one with `warmup=False`.
        """
        lr_factor = self.schedule.compute_lr_factor(self.state, warmup)
        self.callbacks.set_learning_rate(lr_factor * self.optimizer.spec.rate, self.state.step)

    def _sync_callback_requests(self) -> None:
        """Applies on every worker an early stop or a learning rate that the chief's callbacks have set."""
        if not self._has_callbacks:
            return
        lr_override = self.callbacks.get_lr_override()
        should_stop, has_override, learning_rate = self.cluster.sum_over_workers(
            self.callbacks.model.stop_training, lr_override is not None, lr_override or 0.0
        )
        self.state.is_stopped_early = bool(should_stop)
        if has_override:
            if self.state.callback_rate is None:
                console.log_info(
                    f"A callback has set the learning rate to {learning_rate:.3g}, overriding the recipe's schedule."
                )
            self.state.callback_rate = learning_rate
            self._set_scheduled_lr()

    def _end_epoch(self) -> EvaluationResult | None:
        """Validates and records the epoch. Returns the result if it is that of the final weights."""
        state, recipe = self.state, self.learner.recipe
        epoch = len(state.history) + 1
        has_batch_hooks = self._has_callbacks or self._compiled_metrics is not None
        may_change_weights = has_batch_hooks or recipe.keep_best or recipe.calibrate
        is_final = self.schedule.has_reached_limit(state, epoch) and not may_change_weights
        row = {
            "epoch": epoch,
            "step": state.step,
            "seconds": state.sums["seconds"],
            "images_per_second": state.epoch_examples / state.sums["seconds"],
            **self._compute_epoch_means(),
        }
        self._sync_batch_norm_statistics()
        result = None
        if self.cluster.is_chief:
            with self.optimizer.use_ema_weights():
                result, logs = self._validate_model(has_batch_hooks, is_final)
                if self.best_weights:
                    self.best_weights.update_best(epoch, result.score)
                row |= {f"val_{name}": value for name, value in logs.items()}
                self.callbacks.end_epoch(row, result.metrics, self.learner.lower_is_better)
            self._record_skipped(result.skipped)
        self._sync_callback_requests()
        self.schedule.record_score(state, self.cluster.broadcast_from_chief(result.score if result else 0.0))
        state.history.append(row)
        state.sums, state.epoch_examples = {}, 0
        self._set_scheduled_lr()
        return result if is_final else None

    def _validate_model(self, has_batch_hooks: bool, is_final: bool) -> validation.ResultAndLogs:
        learner, devices = self.learner, self.cluster.devices
        if has_batch_hooks:
            metrics = self._compiled_metrics
            return validation.run_with_hooks(learner, self.precision, devices, self.callbacks, metrics)
        result = learner.evaluate("float32" if is_final else self.precision, devices, is_final)
        return result, validation.get_logs(learner, result)

    def _sync_batch_norm_statistics(self) -> None:
        """Averages the moving statistics, and their EMA copies, over the replicas."""
        statistics = [weight for weight in self.learner.model.weights if weight.name.startswith("moving_")]
        variables = [weight.value for weight in statistics]
        if self.optimizer.ema_tracked_weights:
            variables += [self.optimizer.get_slot("average", weight) for weight in statistics]
        self.cluster.average_variables(variables)

    def _record_skipped(self, errors: dict[str, str]) -> None:
        console.log_skipped({name: errors[name] for name in errors if name not in self.state.left_out})
        self.state.left_out |= errors

    def _record_failed_images(self) -> None:
        errors = self.learner.get_failed_images()
        self._record_skipped(errors)
        check_failure_rate(errors, len(self.learner.train_split) - len(errors))

    def _save_checkpoint(self) -> None:
        self._sync_batch_norm_statistics()
        self._record_failed_images()
        self._checkpoints.save(self.state, self.callbacks.get_state(), self.best_weights)

    def _restore_best_weights(self) -> None:
        if not self.best_weights:
            return
        self.best_weights.restore()
        epoch = self.best_weights.epoch
        if epoch not in (None, len(self.state.history)):
            initial_model = "the model before the update" if self.learner.warm_start else "the linear probe"
            source = f"epoch {epoch}" if epoch else initial_model
            console.log_info(f"Saving the weights of {source}, which had the best validation score.")
