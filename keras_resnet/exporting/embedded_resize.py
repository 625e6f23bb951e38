"""The resizing that an ONNX, LiteRT or OpenVINO file embeds around its network, and its check against `predict`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.exporting.publishing import check_outputs_close, make_export_check_error
from keras_resnet.exporting.runtimes.base import InferenceFn
from keras_resnet.exporting.runtimes.resampling import ResampleFn
from keras_resnet.image.decode import DecodedImage, EncodedImage
from keras_resnet.utils.types import Tensor

DEFAULT_INPUT_SIZE = 75  # the height and width to use for a network that accepts any size
# Relative to the network's input size: a small portrait, a large landscape, and that size itself.
_CHECK_SCALES = ((0.9, 0.6), (2.3, 3.1), (1, 1))
# A float32 pixel differs by rounding only. In bfloat16 the weights and both passes are rounded too.
_MAX_PIXEL_ERROR = {"float32": 1, "int8": 4, "bfloat16": 4}
# Relative to the L2 norm, since a low precision changes individual pixels' probabilities by a large amount.
_MAX_OUTPUT_ERROR = {"float32": 1e-3, "int8": 0.1, "bfloat16": 0.1}


@dataclass(frozen=True)
class ResizeSpec:
    """How decoded pixels become a network's input.

    Attributes:
        resize_images: Resizes a batch of uint8 images, with the runtime's `resample` function.
        resize_reference: Resizes one image as `predict` does. It is the reference for `resize_images`.
        has_pixel_logits: Whether the network returns logits for each pixel, which the file resizes to the
            size of its input and converts to probabilities.
    """

    resize_images: Callable[[Tensor, ResampleFn], Tensor]
    resize_reference: Callable[[EncodedImage], Tensor]
    has_pixel_logits: bool = False


def build_crop_resize_spec(preprocessing: Preprocessing) -> ResizeSpec:
    """Returns the stretch or center crop of `preprocessing`, which leaves images of the crop's size unchanged."""
    crop_size = [preprocessing.crop] * 2

    def resize_images(images: Tensor, resample: ResampleFn) -> Tensor:
        size = tf.shape(images)[1:3]
        scaled_size = crop_size
        if not preprocessing.stretch:
            scaled_size = size * preprocessing.resize // tf.minimum(size[0], size[1])
        crops = resample(images, scaled_size, crop_size, preprocessing.interpolation)
        # With a static height and width, a runtime optimizes the network as it would without the resizing.
        return tf.reshape(crops, [tf.shape(images)[0], *crop_size, images.shape[-1]])

    return ResizeSpec(resize_images, lambda image: image.crop_center(preprocessing))


def _compute_reference_resize(resizing: ResizeSpec, image: np.ndarray) -> np.ndarray:
    return resizing.resize_reference(DecodedImage(tf.constant(image))).numpy()


def check_resizing(
    resizing: ResizeSpec,
    run_resizer: InferenceFn,
    run_network: InferenceFn,
    run_file: InferenceFn,
    input_shape: tuple[int | None, ...],
    precision: str,
) -> int:
    """Returns the largest difference between the pixels of `run_resizer` and of `predict`, from 0 to 255.

    Raises an InputError if it is too large, or if `run_file` differs from `run_network` on those pixels.
    The images are noise, which is the most sensitive to a wrong kernel or offset.
    """
    rng = np.random.default_rng(0)
    max_error = 0
    for scales in _CHECK_SCALES:
        size = [max(1, int(scale * (input_shape[0] or DEFAULT_INPUT_SIZE))) for scale in scales]
        images = rng.integers(0, 256, (1, *size, input_shape[-1] or 3), np.uint8)
        is_cropped = images.shape[1:] == input_shape
        expected_pixels = images if is_cropped else _compute_reference_resize(resizing, images[0])[None]
        pixels = run_resizer(images)
        if pixels.shape != expected_pixels.shape:
            raise make_export_check_error(f"its resizing returns {pixels.shape}, not {expected_pixels.shape}")
        max_error = max(max_error, int(np.abs(pixels.astype(int) - expected_pixels).max()))
        if max_error > _MAX_PIXEL_ERROR[precision]:
            raise make_export_check_error(f"its resizing differs from predict's by {max_error} of 255 levels")
        expected = run_network(pixels)
        if resizing.has_pixel_logits:
            expected = tf.nn.softmax(tf.image.resize(expected, size, antialias=True)).numpy()
        pairs = [(expected, run_file(images))]
        check_outputs_close("outputs for resized images", pairs, _MAX_OUTPUT_ERROR[precision], np.linalg.norm)
    return max_error
