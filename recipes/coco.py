"""Faster R-CNN with ResNet-50 and a feature pyramid on COCO, on torchvision's schedule.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Detector, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:coco/2017",
    model="resnet50",
    model_options={"frozen_stages": 1},  # as in torchvision
    weights="resnet50.tv_in1k",
    image_size=800,  # the shorter side
    epochs=26,  # torchvision's, as are the batch size, the optimizer and the schedule
    reference_batch=16,
    optimizer=Optimizer(rate=0.02, momentum=0.9, weight_decay=1e-4),
    schedule=Schedule("steps", drops=(16 / 26, 22 / 26), warmup=0.005),
    frozen_norm=True,
    detector=Detector("fpn"),
)

if __name__ == "__main__":
    run_recipe(__file__)
