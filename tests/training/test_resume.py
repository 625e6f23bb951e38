"""Tests of resuming a run after SIGINT, SIGTERM or SIGKILL."""

import io
import itertools
import random
import signal

import pytest
import tensorflow as tf
from helpers import (
    REPOSITORY_ROOT,
    SMALL_MODEL_OPTIONS,
    TINY_RECIPE,
    compute_max_weight_difference,
    encode_image,
    interrupt_after_steps,
    kill_after_checkpoint,
    make_image,
    read_run_history,
    start_python,
    wait_for_process,
    write_tfds_dataset,
)

import keras_resnet as kr
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.tasks.image_level.classification.learner import ClassificationLearner
from keras_resnet.training.trainer import Trainer

pytestmark = pytest.mark.slow

# Each of these adds state that the checkpoint must restore.
STATEFUL_OVERRIDES = {
    "optimizer.ema": 0.9,
    "schedule.kind": "plateau",
    "schedule.patience": 1,
    "model_options.stochastic_depth": 0.2,
}


@pytest.mark.parametrize(("cpu_replicas", "crop", "tolerance"), [(None, "area", 1e-7), (2, "centre", 1e-5)])
def test_resumed_run_matches_an_uninterrupted_run(
    cpu_replicas, crop, tolerance, image_directory, tmp_path, monkeypatch
):
    def train(run_directory):
        overrides = {"epochs": 4, "augment.crop": crop, **STATEFUL_OVERRIDES}
        options = {"cpu_replicas": cpu_replicas, "precision": "float32"}
        kr.train(image_directory, run_directory, TINY_RECIPE, **options, **overrides)

    expected_run, resumed_run = tmp_path / "uninterrupted", tmp_path / "resumed"
    train(expected_run)
    # Step 6 ends the first epoch, and step 15 is in the middle of the third.
    interrupt_after_steps(monkeypatch, {6: signal.SIGTERM, 15: signal.SIGINT})
    for exception_type, expected_step in ((SystemExit, 6), (KeyboardInterrupt, 15)):
        with pytest.raises(exception_type):
            train(resumed_run)
        _, state = RunDir(resumed_run).load_checkpoint()
        assert state["step"] == expected_step
    train(resumed_run)

    assert compute_max_weight_difference(resumed_run, expected_run) < tolerance
    for row, expected_row in zip(read_run_history(resumed_run), read_run_history(expected_run), strict=True):
        for key in ("step", "rate", "loss"):
            assert row[key] == pytest.approx(expected_row[key]), key


def write_one_image_per_class(directory, class_count):
    """Writes a dataset in which a training label identifies its image. It has one validation image."""
    for index in range(class_count + 1):
        split = "train" if index < class_count else "val"
        path = directory / split / str(index % class_count) / "0.png"
        path.parent.mkdir(parents=True)
        make_image((16, 16), index).save(path)
    return directory


def record_train_steps(monkeypatch, interrupt_step):
    """Returns a list that collects each step's (lr_factor, labels). Raises SIGTERM at `interrupt_step`."""
    steps, step_labels = [], []
    original_build_objective, original_take_step = ClassificationLearner.build_objective, Trainer.take_step

    def build_objective(learner, precision):
        def compute_objective(batch):
            tf.numpy_function(lambda labels: step_labels.extend(labels.tolist()), [batch["label"]], [])
            return original_build_objective(learner, precision)(batch)

        return compute_objective

    def take_step(trainer, iterator, lr_factor):
        results = original_take_step(trainer, iterator, lr_factor)
        steps.append((lr_factor, step_labels.copy()))
        step_labels.clear()
        if len(steps) == interrupt_step:
            signal.raise_signal(signal.SIGTERM)
        return results

    monkeypatch.setattr(ClassificationLearner, "build_objective", build_objective)
    monkeypatch.setattr(Trainer, "take_step", take_step)
    return steps


@pytest.mark.parametrize("seed", [0, 2, 3, 5])
def test_resuming_on_other_devices_preserves_the_schedule_and_sampling(seed, tmp_path, monkeypatch):
    image_count, epoch_count, total_examples = 14, 3, 30
    batch_size = [1, 1, 3][seed % 3]  # on two replicas, a batch size of 1 is raised to 2
    length = {"epochs": epoch_count} if seed % 2 else {"iterations": total_examples // batch_size}
    overrides = {
        "reference_batch": batch_size,
        "schedule.kind": "linear",
        "model_options": SMALL_MODEL_OPTIONS,
    }
    recipe = TINY_RECIPE.changed(overrides | length)
    data, run_directory = write_one_image_per_class(tmp_path / "data", image_count), tmp_path / "run"
    rng = random.Random(seed)
    device_options = [{"accumulate": rng.randint(1, batch_size)}, {"cpu_replicas": 2}]
    initial_options, resume_options = device_options if seed < 3 else reversed(device_options)
    steps = record_train_steps(monkeypatch, interrupt_step=rng.randint(1, 8))

    with pytest.raises(SystemExit):
        kr.train(data, run_directory, recipe, precision="float32", labels="folders", **initial_options)
    kr.train(data, run_directory, recipe, precision="float32", labels="folders", **resume_options)

    epoch_end_steps = [row["step"] for row in read_run_history(run_directory)]
    example_count = 0
    for epoch, (start_step, end_step) in enumerate(itertools.pairwise([0, *epoch_end_steps])):
        epoch_labels = []
        for lr_factor, labels in steps[start_step:end_step]:
            if recipe.epochs:
                epoch_size = image_count - image_count % len(labels)
                progress = (epoch + len(epoch_labels) / epoch_size) / epoch_count
            else:
                progress = example_count / total_examples
            assert lr_factor == pytest.approx((1 - progress) * len(labels) / batch_size)
            assert lr_factor > 0
            epoch_labels += labels
            example_count += len(labels)
        assert len(set(epoch_labels)) == len(epoch_labels)
        # An epoch omits less than one batch, unless `iterations` truncates it.
        if recipe.epochs or end_step != epoch_end_steps[-1]:
            assert image_count - len(epoch_labels) < len(labels)
    if recipe.epochs:
        assert len(epoch_end_steps) == epoch_count
    else:
        assert example_count in (total_examples, total_examples + 1)


def test_run_finishes_after_ten_kills_at_random_times(image_directory, tmp_path):
    epoch_count = 100  # enough that a fast CPU does not finish before the last kill
    command = ["-m", "keras_resnet", "train", "--data", image_directory, "--run_dir", tmp_path]
    command += ["--recipe", "cifar10", "--model", "resnet8", "--image_size", 16]
    command += ["--batch_size", 8, "--epochs", epoch_count]
    rng = random.Random(0)
    for _ in range(10):
        kill_after_checkpoint(start_python(*command), RunDir(tmp_path), rng.uniform(0, 0.3))
    wait_for_process(start_python(*command))

    history = read_run_history(tmp_path)
    expected_steps = [(epoch, 6 * epoch) for epoch in range(1, epoch_count + 1)]
    assert history[-1]["val_top1"] == 1
    assert [(row["epoch"], row["step"]) for row in history] == expected_steps
    assert not list(tmp_path.glob(".partial*"))


def test_mirrored_imagenet_script_resumes_after_a_kill(tmp_path):
    examples = [
        {
            "file_name": f"{index}.JPEG",
            "image": io.BytesIO(encode_image(make_image(seed=index))),
            "label": index,
        }
        for index in range(21)
    ]
    write_tfds_dataset("imagenet2012", tmp_path, {"train": examples[:16], "validation": examples[16:]})
    run_directory = tmp_path / "run"
    command = [REPOSITORY_ROOT / "recipes" / "imagenet.py", "--strategy", "mirrored", "--cpu_replicas", 2]
    command += ["--data_dir", tmp_path, "--run_dir", run_directory, "--json"]
    command += ["--epochs", 3, "--image_size", 32]

    kill_after_checkpoint(start_python(*command), RunDir(run_directory), delay_seconds=0)
    stdout, stderr = wait_for_process(start_python(*command))

    assert f"Resuming {run_directory}" in stderr
    assert "replicas: 2" in stderr
    assert "tensorflow" not in stderr.lower()
    assert '"examples": 5' in stdout
    assert len(read_run_history(run_directory)) == 3
