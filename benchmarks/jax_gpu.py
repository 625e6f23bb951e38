"""ResNet-50 on a GPU: ours and keras.applications on Keras's JAX backend, beside torchvision.

    KERAS_BACKEND=jax python -m benchmarks.jax_gpu

All work in bfloat16 on a batch that is already on the device.
"""

import itertools
import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Case, format_table, measure_case

BATCH, STEPS, MACS = 256, 30, 4.089e9


def run_matmul() -> Iterator[float]:
    import torch

    matrix = torch.randn(8192, 8192, device="cuda").bfloat16()
    while True:
        for _ in range(20):
            matrix @ matrix
        torch.cuda.synchronize()
        yield 20 * 2 * 8192**3


def run_keras_on_jax(use_keras_resnet: bool, training: bool, **options: str) -> Iterator[int]:
    import jax
    import keras

    import keras_resnet

    keras.config.set_dtype_policy("mixed_bfloat16")
    model = (keras_resnet if use_keras_resnet else keras.applications).ResNet50(weights=None, **options)
    model.compile(keras.optimizers.SGD(0.001, 0.9), "sparse_categorical_crossentropy")
    images = np.random.default_rng(0).uniform(0, 255, (BATCH, 224, 224, 3)).astype(np.float32)
    batch = jax.device_put((images, np.arange(BATCH)))
    while True:
        batches = (item for item in itertools.repeat(batch))
        if training:
            model.fit(batches, steps_per_epoch=STEPS, shuffle=False, verbose=0)
        else:
            model.predict(batches, steps=STEPS, verbose=0)
        yield BATCH * STEPS


def run_torchvision(compiled: bool, training: bool) -> Iterator[int]:
    import torch
    import torchvision

    from benchmarks import torch_nets

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last).train(training)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True)
    model = torch.compile(model) if compiled else model
    images = torch.randn(BATCH, 3, 224, 224).to("cuda", memory_format=torch.channels_last)
    labels = torch.arange(BATCH, device="cuda")
    torch.set_grad_enabled(training)
    while True:
        for _ in range(STEPS):
            if training:
                torch_nets.train_step(model, optimizer, images, labels)
            else:
                torch_nets.forward(model, images)
        torch.cuda.synchronize()
        yield BATCH * STEPS


def build_cases() -> Iterator[Case]:
    for training in (True, False):
        contenders = {
            "keras_resnet": partial(run_keras_on_jax, True, training),
            "keras.applications": partial(run_keras_on_jax, False, training),
            "torchvision": partial(run_torchvision, False, training),
            "torchvision, torch.compile": partial(run_torchvision, True, training),
        }
        title = f"ResNet-50 {'training' if training else 'inference'}, batch {BATCH}"
        yield Case(title, contenders, flops=(6 if training else 2) * MACS)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share the GPU
    rounds, _ = measure_case(Case("limit", {"limit": run_matmul}), 3)["limit"]
    peak_flops = max(row["rate"] for row in rounds)
    print(f"The limit, an 8192-square bfloat16 matrix product: {peak_flops / 1e12:.0f} TFLOP/s\n", flush=True)
    for case in build_cases():
        print(format_table(case, measure_case(case, 3), peak_flops), end="\n\n", flush=True)
