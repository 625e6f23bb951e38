"""Prediction with keras.applications, with random weights so that loading is not timed."""

import sys

import keras
import tensorflow as tf

files = keras.utils.image_dataset_from_directory(
    sys.argv[1], None, image_size=(224, 224), batch_size=16, shuffle=False, crop_to_aspect_ratio=True
)
options = tf.data.Options()
options.autotune.enabled = False  # or the pass ends by waiting for the autotuner
scores = keras.applications.ResNet50(weights=None).predict(
    files.map(keras.applications.resnet.preprocess_input).prefetch(2).with_options(options), verbose=0
)
print(scores.argsort(1)[:, -5:].tolist())
