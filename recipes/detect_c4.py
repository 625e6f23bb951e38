"""The paper's C4 Faster R-CNN on a custom dataset. The default with --neck c4.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Detector, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    model="resnet18",
    model_options={"frozen_stages": 1},
    weights="auto",
    image_size=480,  # small objects are lost at stride 16
    epochs=4,
    reference_batch=2,  # a small batch gives more steps on a small dataset
    optimizer=Optimizer("adamw", rate=6e-4, backbone_rate=0.5, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.08),
    frozen_norm=True,  # two images are too few for batch statistics
    calibrate=True,
    auto=("augment.flip",),  # disabled if a horizontal flip would swap classes
    detector=Detector(
        "c4",
        longest_side=800,
        anchor_sizes=(16, 32, 64, 128, 256),
        regions=64,  # few, because each RoI runs through the backbone's last stage
        proposals=150,
        width=256,
    ),
)

if __name__ == "__main__":
    run_recipe(__file__)
