"""Transfer learning: fine-tunes a classifier on a custom dataset. The default with pretrained weights.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    model="resnet50",
    weights="auto",
    reference_batch=32,
    optimizer=Optimizer("adamw", rate=1.4e-3, weight_decay=0),
    schedule=Schedule("cosine", warmup=0.15),
    augment=Augment("area", least_area=0.45),
    whole_image=True,  # the subject may be at the edge
    probe=True,  # a linear probe, then fine-tuning (Kumar et al., arXiv:2202.10054)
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
        "augment.flip",
        "augment.small_until",
        "augment.small_scale",
        "head_scale",
        "label_smoothing",
        "balance",
        "calibrate",
    ),
)

if __name__ == "__main__":
    run_recipe(__file__)
