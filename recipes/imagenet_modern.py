"""ResNet-50 on ImageNet by torchvision's second recipe, without its repeated augmentation.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:imagenet2012",
    model="resnet50",
    epochs=600,
    reference_batch=1024,  # torchvision's 128 on each of 8 GPUs
    optimizer=Optimizer(rate=0.5, momentum=0.9, weight_decay=2e-5, ema=0.99997),
    schedule=Schedule("cosine", warmup=5 / 600),  # five epochs of warm-up
    augment=Augment(
        "area",
        trivial=True,
        erase=0.1,
        mixup=0.2,
        cutmix=1.0,
        small_until=1.0,  # it trains at 176 pixels throughout, and is tested at 224
        small_scale=176 / 224,
    ),
    label_smoothing=0.1,
)

if __name__ == "__main__":
    run_recipe(__file__)
