"""ResNet-20 on CIFAR-10, as in section 4.2 of He et al., arXiv:1512.03385.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:cifar10",
    model="resnet20",  # with the paper's shortcut A; its other depths are 32, 44, 56, 110 and 1202
    image_size=32,
    iterations=64_000,  # the paper's, as are the batch size and the optimizer
    reference_batch=128,
    optimizer=Optimizer(rate=0.1, momentum=0.9, weight_decay=1e-4),
    schedule=Schedule(
        "steps",
        drops=(0.5, 0.75),  # at 32,000 and 48,000 iterations
        deep_warmup_until_error=0.8,  # the paper's warm-up for ResNet-110
    ),
    augment=Augment("centre", pad=4, flip=True),  # a random crop with 4 pixels of padding, and a flip
    mean_image=True,  # the paper subtracts the per-pixel mean
)

if __name__ == "__main__":
    run_recipe(__file__)
