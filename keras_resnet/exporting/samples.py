"""Selects the images on which an export is calibrated, verified and warmed up."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.config.preprocessing import InputRange, Preprocessing, is_per_band
from keras_resnet.data import pipeline
from keras_resnet.data.image_dataset import Split
from keras_resnet.data.tf_options import PARALLEL_CALLS, disable_autograph, with_pipeline_options
from keras_resnet.exporting.publishing import SignatureRunner
from keras_resnet.exporting.signatures import make_image_request
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.image.decode import EncodedImage, convert_channels, decode_center_crop, wrap_image_tensor
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_BATCH_SIZE = 16
_CALIBRATION_COUNT = 48
# For detection and segmentation, whose images are larger.
_DENSE_CALIBRATION_COUNT, _DENSE_CHECK_COUNT = 16, 128
_TILE_MULTIPLE, _MAX_TILE_SIZE = 32, 640
# Multi-band samples are held as pixels. Beyond the minimum count, none is added once they take this much memory.
_MAX_PIXEL_BYTES, _MIN_SAMPLE_COUNT = 2**30, 16
_SYNTHETIC_IMAGES = (((320, 240), "JPEG"), ((96, 128), "PNG"), ((256, 256), "JPEG"), ((200, 360), "JPEG"))


@dataclass(frozen=True)
class ExportSamples:
    """Images with their names and labels. Synthetic images have no labels.

    The `images` are encoded or, if the model's `value_range` is per band, uint8 `[height, width, bands]`.
    """

    images: list[Any]
    names: np.ndarray
    value_range: InputRange
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "ExportSamples":
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, images=self.images[rows], names=self.names[rows], labels=labels)

    def make_requests(self, signature_name: str) -> list[SignatureRequest]:
        """Returns one request with all encoded images, or one for each array, since their sizes may differ."""
        if is_per_band(self.value_range):
            return [make_image_request(signature_name, image, self.value_range) for image in self.images]
        return [SignatureRequest(signature_name, "image_bytes", np.array(self.images, object))]

    def compute_outputs(self, run_signature: SignatureRunner, signature_name: str) -> dict[str, np.ndarray]:
        """Returns the outputs of a signature that takes images of any size, with a row for each image."""
        responses = [run_signature(request) for request in self.make_requests(signature_name)]
        return {name: np.concatenate([response[name] for response in responses]) for name in responses[0]}

    def make_crop_batches(self, preprocessing: Preprocessing) -> list[np.ndarray]:
        """Returns the center crops as uint8 batches of shape `[batch, crop, crop, channels]`."""
        if not len(self):
            return []
        decode = disable_autograph(lambda image: decode_center_crop(image, preprocessing))
        if is_per_band(self.value_range):
            crops = tf.data.Dataset.from_tensor_slices([decode(tf.constant(image)) for image in self.images])
        else:
            crops = tf.data.Dataset.from_tensor_slices(self.images).map(decode, PARALLEL_CALLS)
        batches = with_pipeline_options(crops.batch(_BATCH_SIZE))
        return [convert_channels(batch, len(preprocessing.mean)).numpy() for batch in batches]

    def make_center_tiles(self, resize: Callable[[EncodedImage], Tensor]) -> list[np.ndarray]:
        """Returns the center of each resized image as a batch of one. All share a size that every stride divides."""
        images = [resize(wrap_image_tensor(tf.constant(image))) for image in self.images]
        if not images:
            return []
        size = np.median([image.shape[:2] for image in images], 0) // _TILE_MULTIPLE * _TILE_MULTIPLE
        height, width = np.clip(size, _TILE_MULTIPLE, _MAX_TILE_SIZE).astype(int).tolist()
        return [tf.image.resize_with_crop_or_pad(image, height, width).numpy()[None] for image in images]


def make_synthetic_images(value_range: InputRange) -> ExportSamples:
    """Returns smooth noise in two formats and several sizes, so that no user image is stored in an export."""
    rng = np.random.default_rng(0)
    images: list[Any] = []
    for (width, height), image_format in _SYNTHETIC_IMAGES:
        if is_per_band(value_range):  # smaller, since the warm-up file stores float32 values
            planes = map(Image.fromarray, rng.integers(0, 256, (len(value_range), 6, 8), np.uint8))
            images.append(
                np.dstack([np.asarray(plane.resize((width // 4, height // 4))) for plane in planes])
            )
        else:
            buffer = io.BytesIO()
            noise = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
            noise.resize((width, height)).save(buffer, image_format)
            images.append(buffer.getvalue())
    return ExportSamples(images, np.array(["synthetic"] * len(images)), value_range)


def _sample_images(split: Split, max_count: int, value_range: InputRange) -> ExportSamples:
    """Returns up to `max_count` decodable images of `split`, drawn without replacement."""

    def load_example(content: Tensor, label: Tensor, seed: Tensor) -> pipeline.Batch:
        image = split.read_encoded(content, value_range)
        # Decoding a thumbnail makes the pipeline skip a corrupt image.
        return {
            "image": image,
            "label": label,
            "thumbnail": wrap_image_tensor(image).resize(tf.constant([8, 8])),
        }

    examples, pixel_bytes = [], 0
    for example in pipeline.sample_examples(split, load_example, max_count):
        examples.append(example)
        pixel_bytes += example["image"].nbytes if is_per_band(value_range) else 0
        if pixel_bytes > _MAX_PIXEL_BYTES and len(examples) >= _MIN_SAMPLE_COUNT:
            break
    return ExportSamples(
        [example["image"] for example in examples],
        np.array([os.fsdecode(example["name"]) for example in examples]),
        value_range,
        np.array([example["label"] for example in examples]),
    )


def _compute_calibration_count(image_count: int, max_count: int) -> int:
    if image_count < 4:
        raise InputError(
            "int8 quantization is calibrated and checked on four or more labeled images that the model was not "
            f"trained on. --data has {image_count}."
        )
    return min(max_count, image_count // 2)


def select_export_samples(
    split: Split | None, is_int8: bool, check_count: int, value_range: InputRange
) -> tuple[ExportSamples, ExportSamples]:
    """Returns the calibration images, which are empty unless `is_int8`, and up to `check_count` other images.

    Without a `split`, the images are synthetic.
    """
    total_count = _CALIBRATION_COUNT + check_count if is_int8 else check_count
    images = _sample_images(split, total_count, value_range) if split else make_synthetic_images(value_range)
    calibration_count = _compute_calibration_count(len(images), _CALIBRATION_COUNT) if is_int8 else 0
    return images[:calibration_count], images[calibration_count : calibration_count + check_count]


def select_dense_export_samples(
    dataset: Any, is_int8: bool, value_range: InputRange
) -> tuple[ExportSamples, Any]:
    """Returns the calibration images of a detection or segmentation `dataset`, and a disjoint subset to score.

    The calibration images are empty unless `is_int8`. The subset is None if `dataset` is.
    """
    calibration = ExportSamples([], np.zeros(0, str), value_range)
    if dataset is None:
        return calibration, None
    ranks = np.random.default_rng(0).permutation(len(dataset))
    count = 0
    if is_int8:
        count = _compute_calibration_count(len(dataset), _DENSE_CALIBRATION_COUNT)
        calibration = _sample_images(dataset.select_subset(ranks < count).images, count, value_range)
    return calibration, dataset.select_subset((ranks >= count) & (ranks < count + _DENSE_CHECK_COUNT))
