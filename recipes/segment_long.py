"""A ResNet-34 U-Net on a custom dataset, which trains about six times as long as the default.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, Segmenter, run_recipe

RECIPE = Recipe(
    model="resnet34",
    weights="auto",
    image_size=256,  # the crop size; a deeper model can use more context
    epochs=16,
    reference_batch=4,
    optimizer=Optimizer("adamw", rate=3e-3, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.05),
    augment=Augment(zoom=0.5, lighting=0.3),  # a longer run needs stronger augmentation
    balance=0.4,
    keep_best=True,
    calibrate=True,
    segmenter=Segmenter("unet"),
    # These values are chosen from the data. To set one, remove it from this list and give it a value.
    auto=(
        "weights",
        "optimizer.backbone_rate",
        "augment.flip",
        "segmenter.scale",
        "segmenter.shorter_side",
        "segmenter.crops",
        "model_options.frozen_stages",
    ),
)

if __name__ == "__main__":
    run_recipe(__file__)
