"""Tests that bound the memory used for huge images. The threshold is patched so that 640x480 is huge."""

import os
import time

import numpy as np
import pytest
import tensorflow as tf
from helpers import encode_image, encode_with_orientation, make_image
from PIL import Image

from keras_resnet.image import pillow_io
from keras_resnet.image.decode import EncodedImage, ensure_decodable, read_decodable

IMAGE = make_image((640, 480))


@pytest.fixture(autouse=True)
def _low_huge_image_threshold(monkeypatch, empty_trace_cache):
    monkeypatch.setattr(pillow_io, "HUGE_IMAGE_PIXELS", 100_000)


@pytest.mark.parametrize("image_format", ["TIFF", "PNG"])
def test_huge_image_is_transcoded_to_jpeg(image_format):
    data = ensure_decodable(tf.constant(encode_with_orientation(IMAGE, 6, image_format)), None)
    assert tf.io.is_jpeg(data)
    assert len(data.numpy()) < np.asarray(IMAGE).nbytes / 10
    image = EncodedImage(data)
    assert image.size.numpy().tolist() == [480, 640]
    expected = np.float32(IMAGE.resize((64, 48), Image.BILINEAR))
    assert np.abs(image.resize(tf.constant([48, 64])).numpy() - expected).mean() < 1


@pytest.mark.slow
def test_huge_images_are_decoded_serially(monkeypatch):
    active_images, concurrency_samples = [], []
    to_oriented_rgb = pillow_io.to_oriented_rgb

    def record_concurrency(image):
        active_images.append(image)
        time.sleep(0.02)
        concurrency_samples.append(len(active_images))
        active_images.pop()
        return to_oriented_rgb(image)

    monkeypatch.setattr(pillow_io, "to_oriented_rgb", record_concurrency)
    options = tf.data.Options()
    options.threading.private_threadpool_size = 8
    files = tf.data.Dataset.from_tensor_slices([encode_image(IMAGE, "TIFF"), encode_image(IMAGE, "PNG")] * 4)
    list(files.map(lambda data: ensure_decodable(data, None), num_parallel_calls=8).with_options(options))
    assert concurrency_samples == [1] * 8


@pytest.mark.parametrize("filename", [b"scan.TIF", b"caf\xe9\n.bmp"])
def test_uncompressed_file_is_read_directly_by_pillow(filename, tmp_path, monkeypatch):
    path, image = os.path.join(os.fsencode(tmp_path), filename), make_image()
    with open(path, "wb") as file:
        image.save(file, "TIFF")
    monkeypatch.setattr(tf.io, "read_file", lambda path: tf.constant(b"not read by Pillow"))
    np.testing.assert_array_equal(tf.io.decode_png(read_decodable(tf.constant(path), None)), image)
