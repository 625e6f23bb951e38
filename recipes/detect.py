"""A small Faster R-CNN with a feature pyramid on a custom dataset. The default for object detection.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Detector, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    model="resnet18",
    model_options={"frozen_stages": 1},
    weights="auto",
    reference_batch=2,  # a small batch gives more steps on a small dataset
    optimizer=Optimizer("adamw", rate=8e-4, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.08),
    augment=Augment(zoom=0.2, lighting=0.15),
    frozen_norm=True,  # two images are too few for batch statistics
    keep_best=True,
    calibrate=True,
    detector=Detector(
        "fpn",
        regions=128,
        proposals=300,
        width=64,  # a quarter of the usual width, which is enough for a few classes
        head_width=512,
        shared_offsets=True,
        box_weight=2.0,
        voting=True,
    ),
    # These values are chosen from the data. To set one, remove it from this list and give it a value.
    auto=(
        "image_size",
        "epochs",
        "optimizer.backbone_rate",
        "augment.flip",
        "augment.window",
        "detector.longest_side",
        "detector.anchor_sizes",
        "detector.anchor_ratios",
    ),
)

if __name__ == "__main__":
    run_recipe(__file__)
