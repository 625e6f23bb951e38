"""ResNet-50 on ImageNet, as in section 3.4 of He et al., arXiv:1512.03385.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:imagenet2012",
    model="resnet50",
    model_options={"stride_in": "1x1"},  # the paper's bottleneck strides in its first convolution
    iterations=600_000,  # the paper's upper limit
    reference_batch=256,  # the paper's
    optimizer=Optimizer(
        rate=0.1,  # the paper's, as are the next two
        momentum=0.9,
        weight_decay=1e-4,
    ),
    schedule=Schedule(
        "plateau",  # the paper divides the learning rate by 10 when the error plateaus
        patience=5,  # the paper does not specify this
    ),
    augment=Augment(
        "scale",  # a 224 crop, with the shorter side anywhere from 256 to 480, as in VGG
        flip=True,
        colour_noise=0.1,  # AlexNet's color augmentation, which the paper cites
    ),
    mean_image=True,  # the paper subtracts the per-pixel mean
)

if __name__ == "__main__":
    run_recipe(__file__)
