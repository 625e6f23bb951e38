"""U-Net and DeepLabV3+ as plain Keras models."""

import keras
import numpy as np
import pytest
from helpers import MODEL_FAMILIES, build_small_model, make_image, make_random_pixels
from task_helpers import read_pixels

import keras_resnet as kr

DECODERS = [kr.UNet, kr.DeepLabV3Plus]
FAMILIES = [pytest.param(name, marks=() if name == "resnet" else pytest.mark.slow) for name in MODEL_FAMILIES]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("decoder", DECODERS)
def test_flat_model_outputs_probabilities_at_the_input_size(family, decoder):
    model = decoder(build_small_model(family, include_top=False), 3)
    assert not any(isinstance(layer, keras.Model) for layer in model.layers)
    probabilities = np.asarray(model(make_random_pixels(2, 37, 51, 3), training=True))
    assert probabilities.shape == (2, 37, 51, 3)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("decoder", DECODERS)
def test_segmenter_shares_layers_with_its_backbone(decoder):
    backbone = build_small_model("resnet-d-se", include_top=False)
    assert backbone.layers[-1] in decoder(backbone, ["dark", "light"]).layers


@pytest.mark.slow
@pytest.mark.parametrize("decoder", DECODERS)
def test_segmenter_trained_with_keras_fit_predicts_the_same_after_reloading(decoder, tmp_path):
    model = decoder(build_small_model("resnet-d-se", include_top=False), ["dark", "light"])
    images = make_random_pixels(8, 1, 1, 3) * np.ones((1, 21, 27, 1), np.float32)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    losses = model.fit(images, np.uint8(images[..., 0] > 128), epochs=6, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]

    model_path, image_path = tmp_path / "model.keras", tmp_path / "image.png"
    model.save(model_path)
    np.testing.assert_allclose(kr.load(model_path)(images), model(images), atol=1e-5)

    make_image((45, 33)).save(image_path)
    (row,) = kr.predict(model_path, image_path, masks=tmp_path)
    expected_mask = np.argmax(model(np.float32(read_pixels(image_path)[None]))[0], -1)
    assert np.mean(read_pixels(row["mask"]) == expected_mask) > 0.999
