"""Fine-tunes a model on numeric targets. The default for regression with pretrained weights.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    model="resnet50",
    weights="auto",
    reference_batch=32,
    # The head outputs the targets directly, so the learning rate is lower than a classifier's.
    optimizer=Optimizer("adamw", rate=7e-4, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.15),
    # A random crop may change a count or a size, and a horizontal flip may change an angle.
    augment=Augment("centre", flip=False),
    whole_image=True,
    probe=True,
    keep_best=True,
    # These values are chosen from the data. To set one, remove it from this list and give it a value.
    auto=(
        "weights",
        "image_size",
        "epochs",
        "batch_size",
        "optimizer.backbone_rate",
        "model_options.frozen_stages",
        "frozen_norm",
    ),
)

if __name__ == "__main__":
    run_recipe(__file__)
