"""A pooled ResNet on CIFAR-10, which reaches the paper's best error in 18 epochs.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:cifar10",
    model="pooledresnet11",
    image_size=32,
    epochs=18,
    reference_batch=256,
    optimizer=Optimizer(
        "muon",
        rate=0.05,
        muon_rate=0.038,
        offset_rate=100,  # from Jordan's airbench, arXiv:2404.00498, as are the alternate flips
        momentum=0.85,
        nesterov=True,
        weight_decay=0,
    ),
    schedule=Schedule("linear"),
    augment=Augment(
        "centre",
        pad=2,
        alternate_flips=True,
        erase=0.25,
        small_until=0.6,  # progressive resizing: the first epochs run at 24 pixels
    ),
    label_smoothing=0.2,
)

if __name__ == "__main__":
    run_recipe(__file__)
