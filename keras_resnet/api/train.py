"""`train`: resolves the configuration, runs the training loop and writes the run directory."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_resnet.api.datasets import DataInput, is_data_path, open_data
from keras_resnet.api.report import write_report
from keras_resnet.config import recipe_files
from keras_resnet.config.recipe import Recipe
from keras_resnet.data.loading import DataOptions, resolve_data_path
from keras_resnet.graph.network import Network
from keras_resnet.models.initialization import check_model_serializable
from keras_resnet.runs import leakage
from keras_resnet.runs.final_evaluation import FinalResults, compute_final_results
from keras_resnet.runs.run_config import RunConfig
from keras_resnet.runs.run_metadata import build_run_metadata, check_same_run, upgrade_fingerprints
from keras_resnet.runs.warm_start import log_warm_start
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training.learner import Learner
from keras_resnet.training.loop import TrainingLoop
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import console, files
from keras_resnet.utils.errors import InputError


def train(
    data: DataInput | None,
    run_dir: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | Recipe | None = None,
    *,
    model: keras.Model | str | os.PathLike[str] | None = None,
    loss: Any = None,
    class_weight: Mapping[int | str, float] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_data: DataInput | None = None,
    class_names: Sequence[str] | None = None,
    strategy: str | Cluster = "default",
    cpu_replicas: int | None = None,
    precision: str = "auto",
    accumulate: int | None = None,
    data_dir: str | None = None,
    task: str | None = None,
    labels: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    image_pattern: str | None = None,
    label_pattern: str | None = None,
    mask_values: str | None = None,
    **changes: Any,
) -> dict[str, Any] | None:
    """Trains a model for the task of `data`, or resumes the run in `run_dir` from its checkpoint.

    Args:
        data: A directory or a table of labeled images, `"tfds:NAME"`, a tuple of `(images, labels)` arrays
            with gray or RGB pixels in [0, 255], or a `tf.data.Dataset` of such pairs. The labels of arrays may be
            masks or boxes. None uses the recipe's `data`.
        run_dir: The output directory for the checkpoint, `model.keras`, the metrics and `report.html`.
        recipe: A recipe name, a .py file or a `Recipe`. By default it is selected from the data and the model.
        model: A model name, a run directory, a model file, or any Keras model, which is trained in place.
            A model that is already trained on some of the data's classes gets a warm start, which keeps its
            head and its preprocessing.
        loss: A Keras loss, its name or a function. Defaults to the loss that `model` is compiled with, or
            else to the task's loss.
        class_weight: A classifier's training loss weight for each class name or index, as in `Model.fit`.
        callbacks: Keras callbacks, as in `Model.fit`.
        validation_data: The validation arrays or dataset, if `data` is in memory. By default a validation
            split is held out of `data`.
        class_names: The class names in label order, if `data` is in memory.
        strategy: The distribution strategy: `"default"` (one device), `"mirrored"` (all local GPUs) or
            `"multi_worker"` (the workers in `TF_CONFIG`).
        cpu_replicas: The number of logical CPU devices to mirror over.
        precision: `"float32"`, `"bfloat16"` or `"float16"` for mixed precision, or `"auto"` to select one
            for the hardware.
        accumulate: The number of gradient accumulation steps per update. Defaults to as many as the
            available memory requires.
        data_dir: The TensorFlow Datasets directory, for `"tfds:NAME"`.
        task: `"classification"`, `"multi_label"`, `"regression"`, `"detection"` or `"segmentation"`, if the
            data supports several tasks.
        labels: The annotation format, file or directory to read, if the data has several.
        image_column: The table column of image paths, if it is ambiguous.
        label_column: The table column of labels, if it is ambiguous.
        image_pattern: The images under `data`, as a path with `*` and the fields `{id}`, `{class}`, `{split}`
            and `{group}`, such as `"pets/{class}.*.jpg"`.
        label_pattern: The masks or annotation files under `data`, which pair with images whose fields agree.
        mask_values: The class of each mask value or `#rrggbb` color, as in `"0=background,255=wound,32=ignore"`.
        **changes: Recipe overrides, such as `epochs=10` or `**{"optimizer.rate": 0.05}`.

    Returns:
        The final metrics by name, as `evaluate` returns them. Workers other than the chief return None.

    Raises:
        InputError: If the data or an argument is invalid, or if `run_dir` holds a run with other settings.

    Example:
        ```python
        metrics = keras_resnet.train("photos", "runs/photos", model="resnet18", image_size=32, epochs=1)
        print(metrics["top1"])
        ```
    """
    user_recipe = None if recipe is None else recipe_files.load_recipe(recipe)
    if data is None and user_recipe:
        data = user_recipe.data
    if data is None:
        raise InputError("No training data. Give --data: a directory, a table or tfds:NAME.")
    run = RunDir(os.fspath(run_dir))
    cluster = strategy if isinstance(strategy, Cluster) else Cluster(strategy, cpu_replicas)
    data_options = DataOptions(
        data_dir, task, image_column, label_column, labels, image_pattern, label_pattern, mask_values
    )
    dataset = open_data(data, data_options, validation_data, class_names)
    changes["data"] = resolve_data_path(data) if is_data_path(data) else "the data in memory"
    if model is not None:
        changes["model"] = model
    callbacks = keras.tree.flatten(callbacks or [])

    with run.acquire_lock() if cluster.is_chief else contextlib.nullcontext():
        run.check_overwrite()
        config = RunConfig(dataset, user_recipe, changes, run.read_metadata_if_started())
        config.apply_user_loss(loss)
        config.apply_class_weight(class_weight)
        config.load_splits()
        config.resolve_auto_values(cluster, precision)
        config.shorten_warm_start()

        learner = config.build_learner()
        metadata = build_run_metadata(config, learner)
        if config.saved_metadata:
            saved_metadata = upgrade_fingerprints(config.saved_metadata, metadata, config, learner)
            check_same_run(run, config, saved_metadata, metadata, _format_data_arguments(data, data_options))
        if run.is_finished():
            _restore_finished_run(run, config, learner)
            return run.read_metrics() if cluster.is_chief else None

        with _prepare_model(config, learner, cluster):
            tolerance = config.compute_validation_tolerance()
            loop = TrainingLoop(learner, run, cluster, precision, accumulate, callbacks, tolerance)
            metadata |= {"setting": loop.get_runtime_settings(), "macs": learner.macs}
            _start_run(run, config, loop, metadata)
            results = _fit_and_evaluate(config, loop)
        if results is None:
            return None
        _sync_model_metadata(learner, config.task.name)
        _finish_run(run, learner.model, metadata, results)
        return results.metrics


def _format_data_arguments(data: DataInput, options: DataOptions) -> list[str]:
    """Returns the command-line arguments that open `data`, or an empty list for in-memory data."""
    if not is_data_path(data):
        return []
    flags = [f"--{name}={value}" for name, value in vars(options).items() if value is not None]
    return ["--data", os.fspath(data), *flags]


def _restore_finished_run(run: RunDir, config: RunConfig, learner: Learner) -> None:
    """Loads the final weights into the user's model, if it would have been trained in place."""
    console.log_info(f"{run.path} is already finished.")
    if config.is_in_place:
        learner.build()
        learner.model.load_weights(run.model_file)
        _sync_model_metadata(learner, config.task.name)


@contextlib.contextmanager
def _prepare_model(config: RunConfig, learner: Learner, cluster: Cluster) -> Iterator[None]:
    """Applies the training-only changes to the user's model, and reverts them on exit."""
    with contextlib.ExitStack() as stack:
        if config.model_init.user_model:
            stack.enter_context(cluster.mirror_variables(config.model_init.user_model))
        if config.recipe.frozen_norm:
            stack.enter_context(config.model_init.freeze_batch_norms())
        stack.callback(learner.restore_model)
        yield


def _start_run(run: RunDir, config: RunConfig, loop: TrainingLoop, metadata: dict[str, Any]) -> None:
    """Checks that the built model can be saved, and writes the metadata of a new run."""
    check_model_serializable(loop.learner.model)
    if config.model_init.warm_start:
        log_warm_start(config.model_init.warm_start, loop.learner)
    # A resumed run keeps the metadata that describes its checkpoint until it finishes.
    if loop.cluster.is_chief and not config.saved_metadata:
        run.save_metadata(metadata)
        run.save_dataset_probe(config.dataset_probe)


def _fit_and_evaluate(config: RunConfig, loop: TrainingLoop) -> FinalResults | None:
    """Runs the training loop. Returns the final evaluation on the chief, and None on other workers."""
    with leakage.track_training_hashes(loop.learner, loop.cluster.is_chief) as exclude_remaining_leaks:
        _sync_model_metadata(loop.learner, config.task.name)  # for the models that callbacks save
        validation_result = loop.fit()
        if not loop.cluster.is_chief:
            return None
        if exclude_remaining_leaks():
            validation_result = None
        return compute_final_results(loop, config.dataset, validation_result, len(config.validation_split))


def _sync_model_metadata(learner: Learner, task_name: str) -> None:
    """Stores the task in the model, and copies the metadata that `export` needs to the user's model object."""
    model, user_model = learner.model, learner.user_model
    if not isinstance(model, Network):
        return
    model.resnet_metadata = replace(model.resnet_metadata, task=task_name)
    if user_model is not None:
        user_model.resnet_metadata = model.resnet_metadata
        user_model.train_image_hashes = model.train_image_hashes
        if not isinstance(user_model, Network):
            user_model.class_names = model.class_names


def _finish_run(run: RunDir, model: keras.Model, metadata: dict[str, Any], results: FinalResults) -> None:
    """Writes the final metadata, the model, the evaluation and the report."""
    run.save_metadata(metadata)
    with files.write_atomically(run.model_file) as temp_path:
        model.save(temp_path)
    run.save_evaluation_details(results.details)
    write_report([run], run.report_file)
    run.save_metrics(results.metrics)  # marks the run as finished, so it follows the other outputs
    run.best_weights_file.unlink(missing_ok=True)
