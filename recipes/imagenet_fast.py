"""ResNet-50 on ImageNet in 30 epochs, by the methods of cifar10_fast.py. Not tuned on ImageNet.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:imagenet2012",
    model="resnet50",
    epochs=30,
    reference_batch=512,
    optimizer=Optimizer("muon", rate=0.2, muon_rate=0.03, momentum=0.85, nesterov=True, weight_decay=0),
    schedule=Schedule("linear", warmup=0.02),
    augment=Augment(
        "area",
        least_area=0.25,  # a short run needs milder crops
        small_until=0.7,  # progressive resizing: the first epochs run at 160 pixels
        small_scale=160 / 224,
    ),
    label_smoothing=0.1,
)

if __name__ == "__main__":
    run_recipe(__file__)
