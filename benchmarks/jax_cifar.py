"""Trains our CIFAR nets on Keras's JAX backend, for a GPU without TensorFlow.

    KERAS_BACKEND=jax python -m benchmarks.jax_cifar DATA/cifar10-jpeg runs/full resnet20 resnet20-B plain56

The model, the `cifar10` recipe's values and its schedule are the package's. The images stay on the device, so
the augmentation and the update are restated here. `keras-resnet report`, `evaluate` and `export` open the runs.
"""

import argparse
import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from PIL import Image

import keras_resnet
from keras_resnet.config.preprocessing import CIFAR_PREPROCESSING
from keras_resnet.config.recipe import Recipe
from keras_resnet.models.zoo import get_architecture
from keras_resnet.storage.run_directory import RunDir
from keras_resnet.training.schedule import LRSchedule, TrainState
from keras_resnet.utils import files

Examples = tuple[jax.Array, jax.Array]


def read_split(directory: Path, class_names: list[str]) -> Examples:
    paths = sorted(directory.glob("*/*.*"))
    images = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    return jnp.asarray(images), jnp.asarray([class_names.index(path.parent.name) for path in paths])


def shift_and_flip(images: jax.Array, pad: int, key: jax.Array) -> jax.Array:
    count, image_size = images.shape[:2]
    color = np.uint8(np.round(CIFAR_PREPROCESSING.mean))
    padded = jnp.pad(images - color, [(0, 0), (pad, pad), (pad, pad), (0, 0)]) + color
    draws = jax.random.uniform(key, (3, count, 1))
    rows, columns = (draws[:2] * (2 * pad + 1)).astype(int) + jnp.arange(image_size)
    columns = jnp.where(draws[2] < 0.5, columns[:, ::-1], columns)
    return padded[jnp.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def build_loss_fn(model: Any, training: bool) -> Callable[..., Any]:
    def compute_loss(weights: list, statistics: list, images: jax.Array, labels: jax.Array) -> Any:
        logits, statistics = model.stateless_call(weights, statistics, images, training=training)
        loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True).mean()
        return loss, (statistics, {"loss": loss, "error": (logits.argmax(1) != labels).mean()})

    return compute_loss


def build_train_fn(model: Any, recipe: Recipe) -> Callable[..., Any]:
    """Returns a function that runs one step per row of `step_inputs`: indices, PRNG key and learning rate."""
    spec, gradient_fn = recipe.optimizer, jax.grad(build_loss_fn(model, training=True), has_aux=True)

    def step(examples: Examples, variables: Any, step_input: Any) -> Any:
        (weights, statistics, velocities), (indices, key, learning_rate) = variables, step_input
        images = shift_and_flip(examples[0][indices], recipe.augment.pad, key)
        gradients, (statistics, means) = gradient_fn(weights, statistics, images, examples[1][indices])
        velocities = [
            spec.momentum * velocity
            - learning_rate * (gradient + spec.weight_decay * (weight.ndim > 1) * weight)
            for weight, gradient, velocity in zip(weights, gradients, velocities, strict=True)
        ]
        return (list(map(jnp.add, weights, velocities)), statistics, velocities), {
            **means,
            "rate": learning_rate,
        }

    return jax.jit(
        lambda examples, variables, step_inputs: jax.lax.scan(
            partial(step, examples), variables, step_inputs
        ),
        donate_argnums=1,
    )


def fit(model: Any, recipe: Recipe, train_split: Examples, test: Examples) -> TrainState:
    """Trains `model`. A deep model's warm-up ends with the epoch in which its error reaches the threshold."""
    schedule, state, rng = (
        LRSchedule(recipe, len(train_split[0]), 1),
        TrainState(),
        np.random.default_rng(recipe.seed),
    )
    train_fn, eval_fn = build_train_fn(model, recipe), jax.jit(build_loss_fn(model, training=False))
    groups = (model.trainable_variables, model.non_trainable_variables)
    weights, statistics = ([variable.value for variable in group] for group in groups)
    variables = (weights, statistics, list(map(jnp.zeros_like, weights)))
    chunk = math.gcd(schedule.steps_per_epoch, schedule.total_steps)  # one length of scan, so one compilation
    while not schedule.is_finished(state):
        start, count = time.monotonic(), schedule.count_remaining_epoch_steps(state)
        factors = [
            schedule.compute_lr_factor(
                dataclasses.replace(
                    state, examples=state.examples + example_count, epoch_examples=example_count
                )
            )
            for example_count in range(0, count * schedule.batch_size, schedule.batch_size)
        ]
        step_inputs = (
            rng.permutation(len(train_split[0]))[: count * schedule.batch_size].reshape(count, -1),
            rng.integers(2**32, size=(count, 2), dtype=np.uint32),
            np.float32(factors) * recipe.optimizer.rate,
        )
        results = []
        for index in range(0, count, chunk):
            variables, means = train_fn(
                train_split, variables, [part[index : index + chunk] for part in step_inputs]
            )
            results.append(means)
        for means in jax.device_get(results):
            for index in range(chunk):
                schedule.record_step(state, {name: float(values[index]) for name, values in means.items()})
        state.step, seconds = state.step + count, time.monotonic() - start
        state.examples += count * schedule.batch_size
        _, (_, scores) = eval_fn(*variables[:2], *test)
        state.history.append(
            {name: total / count for name, total in state.sums.items() if name != "steps"}
            | {"epoch": len(state.history) + 1, "step": state.step, "seconds": seconds}
            | {"images_per_second": count * schedule.batch_size / seconds}
            | {"val_top1": 1 - float(scores["error"]), "val_loss": float(scores["loss"])}
        )
        state.sums = {}
        print(model.name, state.history[-1], flush=True)
    for variable, value in zip(groups[0] + groups[1], variables[0] + variables[1], strict=True):
        variable.assign(value)
    return state


def train(
    run: RunDir, overrides: dict[str, Any], class_names: list[str], train_split: Examples, test: Examples
) -> None:
    recipe = keras_resnet.RECIPES["cifar10"].changed(overrides)
    architecture = get_architecture(recipe.model).with_options(**recipe.model_options)
    recipe = recipe.with_depth_warmup(sum(architecture.depths))
    keras.utils.set_random_seed(recipe.seed)
    keras.config.set_dtype_policy("mixed_bfloat16")
    build = partial(
        architecture,
        weights=None,
        class_names=class_names,
        preprocessing=dataclasses.replace(CIFAR_PREPROCESSING, mean_image=True, std=(64,) * 3),
    )
    model = build(classifier_activation=None)
    model.get_layer("normalize").offset.assign(train_split[0].mean(0) - np.float32(CIFAR_PREPROCESSING.mean))
    state = fit(model, recipe, train_split, test)
    keras.config.set_dtype_policy("float32")
    float32_model = build()
    float32_model.set_weights(model.get_weights())
    with run.acquire_lock():
        run.save_metadata(
            {
                "recipe": recipe.to_flat_dict(),
                "data": f"{len(train_split[0])} + {len(test[0])} images in {len(class_names)} classes",
                "setting": {"precision": "bfloat16", "device": jax.devices()[0].device_kind},
                "versions": {"keras": keras.__version__, "jax": jax.__version__},
                "macs": keras_resnet.count_macs(float32_model),
            }
        )
        run.save_logs(dataclasses.asdict(state))
        float32_model.save(run.model_file)
        files.write_json(run.metrics_file, {"top1": state.history[-1]["val_top1"], "examples": len(test[0])})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", type=Path, help="holds train/ and test/, with class directories of 32-pixel images"
    )
    parser.add_argument("runs", type=Path, help="gets one run a net; finished ones are kept")
    parser.add_argument("nets", nargs="+", help="MODEL or MODEL-SHORTCUT")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    class_names = sorted(path.name for path in (options.data / "train").iterdir())
    train_split, test = (read_split(options.data / split, class_names) for split in ("train", "test"))
    for name in options.nets:
        model, _, shortcut = name.partition("-")
        overrides = {"model": model, "epochs": options.epochs, "seed": options.seed}
        if not (run := RunDir(options.runs / name)).is_finished():
            train(
                run,
                overrides | ({"model_options.shortcut": shortcut} if shortcut else {}),
                class_names,
                train_split,
                test,
            )
