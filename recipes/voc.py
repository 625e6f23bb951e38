"""Faster R-CNN with ResNet-50 C4 on Pascal VOC 2007 and 2012, on Detectron2's schedule.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Detector, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    data="tfds:voc/2007+voc/2012",
    model="resnet50",
    model_options={"frozen_stages": 1},  # as in Detectron2
    weights="resnet50.tv_in1k",
    image_size=600,  # the shorter side, as in the paper's appendix
    iterations=18_000,  # Detectron2's, as are the batch size, the optimizer and the schedule
    reference_batch=16,
    optimizer=Optimizer(rate=0.02, momentum=0.9, weight_decay=1e-4),
    schedule=Schedule("steps", drops=(12 / 18, 16 / 18), warmup=100 / 18_000),
    frozen_norm=True,  # the paper freezes batch norm during detection training
    detector=Detector("c4", longest_side=1000, width=1024, pool_size=14),
)

if __name__ == "__main__":
    run_recipe(__file__)
