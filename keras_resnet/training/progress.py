"""Training progress: a progress bar, a log line per epoch, and TensorBoard scalars."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training.schedule import LRSchedule, TrainState
from keras_resnet.utils import console


def format_metrics(logs: dict[str, Any], names: Sequence[str]) -> str:
    """Returns text such as "loss 0.3120  val_top1 0.9133" for those of `names` that are in `logs`."""
    return "  ".join(f"{name} {logs[name]:.4f}" for name in names if name in logs)


class ProgressLogger:
    """Reports the progress in `state`. Use `bar` as a context manager around the epochs."""

    def __init__(self, schedule: LRSchedule, state: TrainState, run: RunDir, metrics: Sequence[str]) -> None:
        self.schedule, self.state, self.run = schedule, state, run
        self.display_metrics = ("loss", *metrics)
        initial = round(schedule.count_completed_steps(state) * schedule.batch_size)
        total = schedule.total_steps * schedule.batch_size
        self.bar = console.create_progress_bar("Training", total, initial=initial, unit_scale=True)

    def log_steps(self, step_count: int) -> None:
        """Advances the bar by `step_count` batches, and shows the epoch's mean loss."""
        sums = self.state.sums
        if "loss" in sums:
            epoch = f"{len(self.state.history) + 1}/{self.schedule.total_epochs}"
            self.bar.set_postfix(epoch=epoch, loss=f"{sums['loss'] / sums['steps']:.3f}", refresh=False)
        self.bar.update(step_count * self.schedule.batch_size)

    def log_epoch(self, row: dict[str, Any]) -> None:
        """Writes a row of the history to the console and to TensorBoard."""
        schedule, throughput = self.schedule, row["images_per_second"]
        remaining_steps = max(0, schedule.total_steps - schedule.count_completed_steps(self.state))
        remaining_time = self.bar.format_interval(remaining_steps * schedule.batch_size / throughput)
        console.log_info(
            f"Epoch {row['epoch']}/{schedule.total_epochs}  {format_metrics(row, self.display_metrics)}  "
            f"{throughput:,.1f} img/s  {remaining_time} left"
        )
        log_directory = str(self.run.tensorboard_dir)
        with tf.summary.create_file_writer(log_directory, filename_suffix=f".{row['epoch']}").as_default():
            for name in row.keys() - {"epoch", "step"}:
                if not isinstance(row[name], list):  # a list is a compiled metric with one value per class
                    tf.summary.scalar(name, row[name], row["step"])
