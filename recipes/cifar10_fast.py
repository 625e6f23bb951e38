"""A shallow, wide ResNet on CIFAR-10 in about a minute, tuned on a held-out tenth of the training set.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:cifar10",
    model="resnet8",
    model_options={"depths": (1, 1, 2), "widths": (16, 64, 96), "shortcut": "B"},
    image_size=32,
    epochs=4,
    reference_batch=256,
    # Muon converges in fewer steps than SGD, which matters in a short run.
    optimizer=Optimizer("muon", rate=0.28, muon_rate=0.05, momentum=0.85, nesterov=True, weight_decay=0),
    schedule=Schedule("linear"),
    augment=Augment(
        "centre",
        alternate_flips=True,  # from Jordan's airbench, arXiv:2404.00498
        small_until=0.7,  # progressive resizing: the first epochs run at 24 pixels
    ),
    label_smoothing=0.1,
)

if __name__ == "__main__":
    run_recipe(__file__)
