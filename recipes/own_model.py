"""The default for a custom Keras model without pretrained weights. Its hyperparameters are not tuned.

Run this file with the flags of `keras-resnet train`, or copy it and edit the values.
"""

from keras_resnet import Augment, Optimizer, Recipe, Schedule, run_recipe

RECIPE = Recipe(
    epochs=30,
    reference_batch=32,  # Keras's default batch size
    optimizer=Optimizer("adamw", rate=1e-3, weight_decay=0.004),  # Keras's defaults, which suit most layers
    schedule=Schedule("cosine", warmup=0.05),
    augment=Augment("centre", flip=False),  # none: the model may have augmentation layers
    whole_image=True,
)

if __name__ == "__main__":
    run_recipe(__file__)
