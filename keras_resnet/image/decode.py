"""Image decoding and resizing in TensorFlow, shared by training, `evaluate`, `predict` and exports."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange, Preprocessing, ValueRange, is_per_band
from keras_resnet.image import bands, header, pillow_io, tiff
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

_ENCODED_IMAGE_SPEC = tf.TensorSpec([], tf.string)
_RESIZE_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
_JPEG_RATIOS = (1, 2, 4, 8)  # the downscaling factors at which libjpeg can decode
_LUMA_WEIGHTS = [0.299, 0.587, 0.114]
_UNCOMPRESSED_PATH_PATTERN = r"(?i)\C*\.(tiff?|bmp|p[bgnp]m)"


@functools.lru_cache(64)
def _get_traced_function(function: Callable[..., Any], *constants: Any) -> Any:
    return tf.function(lambda data: function(data, *constants), [_ENCODED_IMAGE_SPEC], autograph=False)


def trace_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `function(data, *constants)` so that it is traced once per process and set of constants.

    `data` is a scalar string tensor. A decoding graph has hundreds of ops, and a run uses it in many pipelines.
    """

    @functools.wraps(function)
    def call_traced(data: Tensor, *constants: Any) -> Any:
        # Values that were loaded from JSON have lists, which are not hashable.
        hashable = [tuple(value) if isinstance(value, list) else value for value in constants]
        outputs = _get_traced_function(function, *hashable)(data)
        if tf.executing_eagerly():
            return outputs
        # If a function call feeds `tf.switch_case` directly, a cluster assigns that op to its first worker.
        return tf.nest.map_structure(tf.identity, outputs)

    return call_traced


def _run_pillow(transcode: Callable[..., bytes], source: Tensor, value_range: ValueRange | None) -> Tensor:
    def call_transcode(value: bytes | np.ndarray) -> bytes:  # eager mode passes an array
        return transcode(value if isinstance(value, bytes) else value.item(), value_range)

    return tf.reshape(tf.numpy_function(call_transcode, [source], tf.string, stateful=False), [])


@trace_once
def ensure_decodable(data: Tensor, value_range: ValueRange | None) -> Tensor:
    """Returns `data`, transcoded by Pillow if TensorFlow cannot decode it correctly or in bounded memory.

    This calls Python, so an export uses `graph_decode.transcode_in_graph` instead.

    Args:
        data: An encoded image, as a scalar string tensor.
        value_range: The range that maps a high-bit-depth image to 0-255. None uses each image's own range.
    """
    image_format = header.detect_image_format(data)

    def convert_non_jpeg() -> Tensor:
        pixel_count = tf.reduce_prod(tf.cast(header.parse_stored_size(data, image_format), tf.float64))
        needs_pillow = (image_format == header.FORMAT_OTHER) | (image_format == header.FORMAT_GIF)
        needs_pillow |= header.is_16_bit_png(data, image_format) | header.is_animated_webp(data, image_format)
        needs_pillow |= pixel_count > pillow_io.HUGE_IMAGE_PIXELS
        return tf.cond(
            needs_pillow, lambda: _run_pillow(pillow_io.transcode_bytes, data, value_range), lambda: data
        )

    return tf.cond(image_format == header.FORMAT_JPEG, lambda: data, convert_non_jpeg)


@trace_once
def read_decodable(path: Tensor, value_range: ValueRange | None) -> Tensor:
    """Returns `ensure_decodable` of the file at `path`. Pillow reads uncompressed formats itself, to save memory."""
    return tf.cond(
        tf.strings.regex_full_match(path, _UNCOMPRESSED_PATH_PATTERN),
        lambda: _run_pillow(pillow_io.transcode_file, path, value_range),
        lambda: ensure_decodable(tf.io.read_file(path), value_range),
    )


def run_band_decoder(
    decode: Callable[[Any], np.ndarray], source: Tensor, band_count: int, dtype: Any = tf.uint8
) -> Tensor:
    """Returns `decode(source)`, `[height, width, band_count]`. Any failure is a `tf.errors.InvalidArgumentError`."""

    def call_decode(value: bytes | np.ndarray) -> np.ndarray:
        if isinstance(value, np.ndarray) and not value.ndim:  # eager mode passes a scalar as an array
            value = value.item()
        try:
            return decode(value)
        except (OSError, ValueError):  # TensorFlow would log a traceback; the shape check fails instead
            return np.zeros(0, dtype.as_numpy_dtype)

    return tf.ensure_shape(
        tf.numpy_function(call_decode, [source], dtype, stateful=False), [None, None, band_count]
    )


def load_image_bytes(data: Tensor, value_range: InputRange) -> Tensor:
    """Returns the input of `wrap_image_tensor` for the image file `data`: pixels if `value_range` is per band."""
    if not is_per_band(value_range):
        return ensure_decodable(data, value_range)
    return run_band_decoder(lambda value: bands.decode_bands(value, value_range), data, len(value_range))


def load_image_file(path: Tensor, value_range: InputRange) -> Tensor:
    """Returns `load_image_bytes` of the file at `path`."""
    if is_per_band(value_range):
        return load_image_bytes(tf.io.read_file(path), value_range)
    return read_decodable(path, value_range)


def round_to_uint8(pixels: Tensor) -> Tensor:
    """Returns float `pixels` rounded, clipped to 0-255 and cast to uint8."""
    return tf.cast(tf.clip_by_value(pixels + 0.5, 0, 255), tf.uint8)


def convert_channels(images: Tensor, channels: int) -> Tensor:
    """Returns uint8 RGB `images` as grayscale `[..., 1]` if `channels` is 1, and otherwise `images` unchanged."""
    if channels not in (1, 3) and images.shape[-1] == 3:
        raise InputError(f"The images have 1 or 3 channels, and this model takes {channels}.")
    if channels != 1:
        return images
    return round_to_uint8(tf.reduce_sum(tf.cast(images, tf.float32) * _LUMA_WEIGHTS, -1, keepdims=True))


def convert_to_rgb(images: Tensor) -> Tensor:
    """Returns uint8 RGB `images` unchanged, and multi-band ones as `bands.render_bands_as_rgb` draws them."""
    if images.shape[-1] == 3:
        return images
    projection = bands.build_rgb_projection(images.shape[-1])
    return round_to_uint8(tf.einsum("...c,cd->...d", tf.cast(images, tf.float32), projection))


def _blend_with_background(image: Tensor) -> Tensor:
    colors, alpha = tf.split(tf.cast(image, tf.float32), [3, 1], 2)
    return round_to_uint8((colors - pillow_io.BACKGROUND_GRAY) * (alpha / 255) + pillow_io.BACKGROUND_GRAY)


def _get_flipped_axes(orientation: Tensor) -> Tensor:
    """Returns whether `orientation` reverses the rows and the columns, after any transposition."""
    return tf.gather([[False, False], [False, True], [True, True], [True, False]], (orientation - 1) % 4)


def apply_orientation(image: Tensor, orientation: Tensor) -> Tensor:
    """Returns `image`, `[height, width, channels]`, transposed and flipped as its EXIF `orientation` specifies."""

    def transpose_and_flip() -> Tensor:
        is_transposed = orientation >= tiff.MIN_TRANSPOSED_ORIENTATION
        transposed = tf.cond(is_transposed, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
        return tf.reverse(transposed, tf.where(_get_flipped_axes(orientation))[:, 0])

    return tf.cond(orientation == 1, lambda: image, transpose_and_flip)


@trace_once
def _parse_and_check_header(data: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `data`, made to depend on an assertion of the pixel limit, and its format, size and orientation."""
    image_format = header.detect_image_format(data)
    size = header.parse_stored_size(data, image_format)
    with tf.control_dependencies([tf.Assert(header.is_within_pixel_limit(size), ["Image size:", size])]):
        checked_data = tf.identity(data)
    return checked_data, image_format, size, header.parse_orientation(data, image_format)


class EncodedImage:
    """An image from `ensure_decodable`, which is decoded only at the scale and in the region that are needed.

    Sizes are `(height, width)` and offsets are `(y, x)`, in pixels, after the EXIF orientation is applied.
    """

    band_count = 3

    def __init__(self, data: Tensor) -> None:
        self.data, self.image_format, stored_size, self.orientation = _parse_and_check_header(data)
        self._is_transposed = self.orientation >= tiff.MIN_TRANSPOSED_ORIENTATION
        self.size = self._swap_if_transposed(tf.cast(stored_size, tf.int32))

    def _swap_if_transposed(self, pair: Tensor) -> Tensor:
        return tf.where(self._is_transposed, tf.reverse(pair, [0]), pair)

    def _select_decoder(self, max_ratio: Tensor) -> Tensor:
        """Returns the index of the largest of `_JPEG_RATIOS` up to `max_ratio`, or their count for other formats."""
        ratio_index = tf.reduce_sum(tf.cast(max_ratio >= [2.0, 4.0, 8.0], tf.int32))
        return tf.where(self.image_format == header.FORMAT_JPEG, ratio_index, len(_JPEG_RATIOS))

    def _decode_pixels(self, max_ratio: Tensor, decode_jpeg: Callable, decode_other: Callable) -> Tensor:
        """Returns the oriented `decode_jpeg(ratio)` or `decode_other()`. A downscaled JPEG decodes much faster."""
        branches = [*(functools.partial(decode_jpeg, ratio) for ratio in _JPEG_RATIOS), decode_other]
        image = tf.switch_case(self._select_decoder(max_ratio), branches)
        return tf.ensure_shape(apply_orientation(image, self.orientation), [None, None, 3])

    def _decode_jpeg(self, ratio: int) -> Tensor:
        return tf.io.decode_jpeg(self.data, 3, ratio, dct_method="INTEGER_ACCURATE")

    def _decode_non_jpeg(self) -> Tensor:
        def decode(channel_count: int) -> Tensor:
            return tf.io.decode_image(self.data, channel_count, expand_animations=False)

        def decode_png() -> Tensor:
            return tf.cond(header.has_png_transparency(self.data), lambda: decode(4), lambda: decode(3))

        # A WebP with alpha decodes only with its own channel count.
        image = tf.cond(self.image_format == header.FORMAT_PNG, decode_png, lambda: decode(0))
        return tf.cond(tf.shape(image)[2] == 4, lambda: _blend_with_background(image), lambda: image)

    def compute_scaled_size(self, shorter_side: Tensor) -> Tensor:
        """Returns the int32 size that has this aspect ratio and a shorter side of `shorter_side` pixels."""
        size = tf.cast(self.size, tf.int64)
        return tf.cast(size * tf.cast(shorter_side, tf.int64) // tf.reduce_min(size), tf.int32)

    def resize(
        self,
        size: Tensor,
        interpolation: str = "bilinear",
        crop_size: Tensor | None = None,
        crop_offset: Tensor | None = None,
    ) -> Tensor:
        """Returns the image resized with Pillow's antialiasing, as uint8 `[height, width, band_count]`.

        Args:
            size: The int32 size to resize to.
            interpolation: "bilinear" or "bicubic".
            crop_size: The size of the region of the resized image to return. The default is all of it.
            crop_offset: The top-left corner of that region. By default the region is centered.
        """
        scale = tf.cast(size, tf.float32) / tf.cast(self.size, tf.float32)
        # Leaving a factor of 2 to the resize filter keeps the result close to that of a full-size decode.
        max_ratio = 0.5 / tf.reduce_max(scale)
        image = self._decode_pixels(max_ratio, self._decode_jpeg, self._decode_non_jpeg)
        scale *= tf.gather([*map(float, _JPEG_RATIOS), 1.0], self._select_decoder(max_ratio))
        crop_size = size if crop_size is None else tf.convert_to_tensor(crop_size)
        if crop_offset is None:
            crop_offset = tf.round(tf.cast(size - crop_size, tf.float32) / 2)

        def resample() -> Tensor:
            translation = -tf.cast(crop_offset, tf.float32)
            kernel = _RESIZE_KERNELS[interpolation]
            images = tf.raw_ops.ScaleAndTranslate(
                images=image[None], size=crop_size, scale=scale, translation=translation, kernel_type=kernel
            )
            return round_to_uint8(images[0])

        resized = tf.cond(tf.reduce_all((self.size == size) & (size == crop_size)), lambda: image, resample)
        resized.set_shape([None, None, self.band_count])
        return resized

    def crop_center(self, preprocessing: Preprocessing) -> Tensor:
        """Returns the center crop or stretch that `preprocessing` specifies, as uint8 `[crop, crop, band_count]`."""
        crop_size = [preprocessing.crop] * 2
        size = tf.constant(crop_size)
        if not preprocessing.stretch:
            size = self.compute_scaled_size(preprocessing.resize)
        return tf.ensure_shape(
            self.resize(size, preprocessing.interpolation, crop_size), [*crop_size, self.band_count]
        )

    def crop_and_resize(self, crop_offset: Tensor, crop_size: Tensor, image_size: int) -> Tensor:
        """Returns a region resized to uint8 `[image_size, image_size, band_count]`, for training."""
        image = self._decode_region(crop_offset, crop_size, image_size)
        pixels = tf.cond(
            tf.reduce_min(tf.shape(image)[:2]) < 2 * image_size,
            lambda: tf.image.resize(image, [image_size, image_size]),
            lambda: tf.image.resize(image, [image_size, image_size], antialias=True),
        )
        return tf.cast(pixels + 0.5, tf.uint8)

    def _decode_region(self, crop_offset: Tensor, crop_size: Tensor, image_size: int) -> Tensor:
        """Returns a region. Of a JPEG, only that is decoded, at the smallest scale that suffices for `image_size`."""
        flipped_offset = self.size - crop_offset - crop_size
        offset = tf.where(_get_flipped_axes(self.orientation), flipped_offset, crop_offset)
        stored_offset, stored_size = self._swap_if_transposed(offset), self._swap_if_transposed(crop_size)

        def decode_jpeg(ratio: int) -> Tensor:
            window = tf.concat([stored_offset // ratio, stored_size // ratio], 0)
            return tf.io.decode_and_crop_jpeg(self.data, window, 3, ratio, dct_method="INTEGER_ACCURATE")

        def decode_other() -> Tensor:
            shape = [stored_size[0], stored_size[1], 3]
            return tf.slice(self._decode_non_jpeg(), tf.pad(stored_offset, [[0, 1]]), shape)

        max_ratio = tf.cast(tf.reduce_min(stored_size), tf.float32) / image_size
        return self._decode_pixels(max_ratio, decode_jpeg, decode_other)


class DecodedImage(EncodedImage):
    """Oriented uint8 `[height, width, band_count]` pixels, which are resized exactly as a PNG of them would be."""

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self.size = tf.shape(pixels)[:2]
        self.band_count = pixels.shape[-1] or 3

    def _select_decoder(self, max_ratio: Tensor) -> Tensor:
        return len(_JPEG_RATIOS)

    def _decode_pixels(self, max_ratio: Tensor, decode_jpeg: Callable, decode_other: Callable) -> Tensor:
        return self.pixels

    def _decode_region(self, crop_offset: Tensor, crop_size: Tensor, image_size: int) -> Tensor:
        return tf.slice(
            self.pixels, tf.pad(crop_offset, [[0, 1]]), [crop_size[0], crop_size[1], self.band_count]
        )


@trace_once
def _crop_encoded_image(data: Tensor, preprocessing: Preprocessing) -> Tensor:
    return EncodedImage(data).crop_center(preprocessing)


def decode_center_crop(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Returns `wrap_image_tensor(image).crop_center(preprocessing)`, from a cached trace if `image` is encoded."""
    if tf.is_tensor(image) and image.dtype == tf.uint8:
        return DecodedImage(image).crop_center(preprocessing)
    return _crop_encoded_image(image, preprocessing)


def wrap_image_tensor(image: Tensor) -> EncodedImage:
    """Returns an `EncodedImage` for a string from `ensure_decodable`, or a `DecodedImage` for uint8 pixels."""
    return EncodedImage(image) if image.dtype == tf.string else DecodedImage(image)


def ensure_encoded(image: Tensor) -> Tensor:
    """Returns an encoded `image` unchanged, and uint8 pixels as an uncompressed PNG, which an export accepts."""
    return image if image.dtype == tf.string else tf.io.encode_png(image, compression=0)


class ImageFunction:
    """Calls a function of an `EncodedImage` on a string or on uint8 pixels, with one trace for each dtype.

    `band_count` is the model's channel count. Pixels have that many bands, or are RGB if it is 1.
    """

    def __init__(self, function: Callable[[EncodedImage], Any], band_count: int = 3) -> None:
        def call_wrapped(image: Tensor) -> Any:
            return function(wrap_image_tensor(image))

        self.encoded_fn = tf.function(call_wrapped, [_ENCODED_IMAGE_SPEC], autograph=False)
        pixels_spec = tf.TensorSpec([None, None, 3 if band_count == 1 else band_count], tf.uint8)
        self.decoded_fn = tf.function(call_wrapped, [pixels_spec], autograph=False)

    def __call__(self, image: Tensor) -> Any:
        is_decoded = tf.is_tensor(image) and image.dtype == tf.uint8
        return self.decoded_fn(image) if is_decoded else self.encoded_fn(image)
