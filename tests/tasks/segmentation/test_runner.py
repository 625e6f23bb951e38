"""Tiled inference for large images."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import encode_image, make_image

import keras_resnet as kr
from keras_resnet.image.decode import EncodedImage
from keras_resnet.tasks.segmentation import runner


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.0, 0.45, 1.5])
def test_tiled_mask_matches_the_untiled_mask(segmenter_run, scale, monkeypatch):
    monkeypatch.setattr(runner, "TILE_MARGIN", 32)
    logits_fn = runner.build_pixel_logits_fn(kr.load(segmenter_run), "float32")
    logits_fn = tf.function(logits_fn, autograph=False, reduce_retracing=True)
    encoded = encode_image(make_image((431, 397), 3, (90, 130, 130), 120), "PNG")

    def predict_mask(tile_size):
        resize_config = runner.ResizeConfig(scale)
        return runner.predict_tiled_mask(EncodedImage(encoded), logits_fn, resize_config, tile_size).numpy()

    untiled_mask, tiled_mask = predict_mask(2048), predict_mask(96)

    assert untiled_mask.shape == (397, 431)
    assert len(np.unique(untiled_mask)) > 1
    assert np.mean(tiled_mask == untiled_mask) > 0.9995
