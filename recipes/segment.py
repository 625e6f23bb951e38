"""A lightweight U-Net on a custom dataset. The default for semantic segmentation.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, Segmenter, run_recipe

RECIPE = Recipe(
    model="resnet18",
    weights="auto",
    reference_batch=4,  # a small batch gives more steps on a small dataset
    optimizer=Optimizer("adamw", rate=3e-3, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.1),
    augment=Augment(zoom=0.3, lighting=0.2),
    balance=0.5,  # with weaker class weights, a short run never predicts the rarest classes
    keep_best=True,
    calibrate=True,
    segmenter=Segmenter("unet"),
    # These values are chosen from the data. To set one, remove it from this list and give it a value.
    auto=(
        "weights",
        "image_size",
        "epochs",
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
