"""Tests for the in-graph validation of image headers."""

import pytest
import tensorflow as tf
from image_samples import ENCODED_IMAGE_SPEC, FORMAT_SAMPLES, INVALID_SAMPLES

from keras_resnet.image import header

get_header_error = tf.function(header.get_header_error, input_signature=[ENCODED_IMAGE_SPEC], autograph=False)


@pytest.mark.parametrize("sample", FORMAT_SAMPLES.values(), ids=FORMAT_SAMPLES)
def test_only_formats_that_tensorflow_decodes_are_accepted(sample):
    assert get_header_error(sample.data).numpy().decode() == sample.header_error


@pytest.mark.parametrize("sample", INVALID_SAMPLES.values(), ids=INVALID_SAMPLES)
def test_invalid_file_is_rejected(sample):
    assert sample.header_error in get_header_error(sample.data).numpy().decode()
