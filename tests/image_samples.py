"""Encoded sample images in many formats, and the decoders that the image tests compare."""

import io
from typing import NamedTuple

import imagecodecs
import numpy as np
import tensorflow as tf
import tifffile
from helpers import (
    REPOSITORY_ROOT,
    encode_image,
    encode_with_orientation,
    make_image,
    make_png_with_declared_size,
)
from PIL import Image

from keras_resnet.image import graph_decode, pillow_io
from keras_resnet.image.decode import EncodedImage, ensure_decodable

# The HEIC files are `make_image()`, encoded by pillow-heif.
ASSET_DIRECTORY = REPOSITORY_ROOT / "tests" / "image" / "assets"
ENCODED_IMAGE_SPEC = tf.TensorSpec([], tf.string)


def build_decoder(transcode, value_range=None):
    """Returns a `tf.function` that applies `transcode` to an encoded image and decodes it at full size."""

    def decode(data):
        image = EncodedImage(transcode(data, value_range))
        return image.resize(image.size)

    return tf.function(decode, input_signature=[ENCODED_IMAGE_SPEC], autograph=False)


decode_for_training = build_decoder(ensure_decodable)
decode_for_export = build_decoder(graph_decode.transcode_in_graph)


def encode_tiff(values, **options):
    file = io.BytesIO()
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def encode_png(values):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


def encode_pnm(values, max_value):
    signature = b"P6" if values.ndim == 3 else b"P5"
    height, width = values.shape[:2]
    return b"%b %d %d %d\n" % (signature, width, height, max_value) + values.astype(">u2").tobytes()


def compute_max_error(pixels, expected):
    """Returns the maximum absolute difference. A grayscale `expected` is compared with every channel."""
    return np.abs(np.float32(pixels) - np.atleast_3d(expected)).max()


def compute_mean_error(pixels, expected):
    return np.abs(np.float32(pixels) - np.float32(expected)).mean()


def inspect_as_file(data, path, **options):
    """Writes `data` to `path`, and returns its `ImageInfo`."""
    path.write_bytes(data)
    return pillow_io.inspect_image_file(str(path), **options)


RGB_IMAGE = make_image((192, 128))
_GRAY_IMAGE = RGB_IMAGE.convert("L")
_PALETTE_IMAGE = RGB_IMAGE.quantize()
_UINT16_IMAGE = Image.fromarray(np.uint16(_GRAY_IMAGE) * 257)
_TRANSLUCENT_IMAGE = Image.merge("RGBA", [*RGB_IMAGE.split(), Image.new("L", RGB_IMAGE.size, 200)])
_FORMAT_ERROR = "refused: not a JPEG, PNG, GIF, WebP or TIFF image"


class FormatSample(NamedTuple):
    """An encoded 192x128 image, the image that it must decode to, and the result of `get_header_error`."""

    data: bytes
    expected: Image.Image
    header_error: str = ""


FORMAT_SAMPLES = {
    "progressive_jpeg": FormatSample(encode_image(RGB_IMAGE, progressive=True, quality=95), RGB_IMAGE),
    "cmyk_jpeg": FormatSample(encode_image(RGB_IMAGE.convert("CMYK"), quality=95), RGB_IMAGE),
    "gray_jpeg": FormatSample(encode_image(_GRAY_IMAGE, quality=95), _GRAY_IMAGE),
    "jpeg_with_trailer": FormatSample(encode_image(RGB_IMAGE, quality=95) + b"motion photo", RGB_IMAGE),
    "palette_png": FormatSample(encode_image(_PALETTE_IMAGE, "PNG"), _PALETTE_IMAGE),
    "rgba_png": FormatSample(encode_image(RGB_IMAGE.convert("RGBA"), "PNG"), RGB_IMAGE),
    "gray_alpha_png": FormatSample(encode_image(_GRAY_IMAGE.convert("LA"), "PNG"), _GRAY_IMAGE),
    "uint16_png": FormatSample(encode_image(_UINT16_IMAGE, "PNG"), _GRAY_IMAGE),
    "uint16_tiff": FormatSample(encode_image(_UINT16_IMAGE, "TIFF"), _GRAY_IMAGE, _FORMAT_ERROR),
    "lossy_webp": FormatSample(encode_image(RGB_IMAGE, "WEBP", quality=98), RGB_IMAGE),
    "lossless_webp": FormatSample(encode_image(RGB_IMAGE, "WEBP", lossless=True), RGB_IMAGE),
    "rgba_webp": FormatSample(
        encode_image(_TRANSLUCENT_IMAGE, "WEBP", quality=98),
        Image.blend(Image.new("RGB", RGB_IMAGE.size, "gray"), RGB_IMAGE, 200 / 255),
    ),
    "animated_webp": FormatSample(
        encode_image(RGB_IMAGE, "WEBP", lossless=True, save_all=True, append_images=[_GRAY_IMAGE]),
        RGB_IMAGE,
        "refused: an animated WebP",
    ),
    "animated_gif": FormatSample(
        encode_image(_PALETTE_IMAGE, "GIF", save_all=True, append_images=[_GRAY_IMAGE]), _PALETTE_IMAGE
    ),
    "bmp": FormatSample(encode_image(RGB_IMAGE, "BMP"), RGB_IMAGE, _FORMAT_ERROR),
    "palette_bmp": FormatSample(encode_image(_PALETTE_IMAGE, "BMP"), _PALETTE_IMAGE, _FORMAT_ERROR),
    "lzw_tiff": FormatSample(
        encode_image(RGB_IMAGE, "TIFF", compression="tiff_lzw"), RGB_IMAGE, _FORMAT_ERROR
    ),
} | {
    f"{image_format.lower()}_orientation_{orientation}": FormatSample(
        encode_with_orientation(RGB_IMAGE, orientation, image_format, **options), RGB_IMAGE, header_error
    )
    for image_format, options, header_error in (
        ("JPEG", {"quality": 95}, ""),
        ("PNG", {}, ""),
        ("WEBP", {"lossless": True}, ""),
        ("TIFF", {}, _FORMAT_ERROR),  # an export passes a TIFF to `graph_tiff` instead
    )
    for orientation in range(1, 9)
}


class InvalidSample(NamedTuple):
    """An unusable file, and substrings of its `ImageInfo.problem` and of its `get_header_error`."""

    data: bytes
    problem: str
    header_error: str


INVALID_SAMPLES = {
    "empty": InvalidSample(b"", "empty", "not a JPEG"),
    "html": InvalidSample(b"<html>404</html>", "damaged", "not a JPEG"),
    "corrupt_heic": InvalidSample(b"\0\0\0\x18ftypheic" + bytes(40), "damaged", "not a JPEG"),
    "truncated_jpeg": InvalidSample(encode_image(RGB_IMAGE)[:-900], "truncated", "truncated"),
    "truncated_png": InvalidSample(encode_image(RGB_IMAGE, "PNG")[:-900], "truncated", "truncated"),
    "truncated_webp": InvalidSample(encode_image(RGB_IMAGE, "WEBP")[:-200], "unreadable", "truncated"),
    "oversized_png": InvalidSample(
        make_png_with_declared_size(16_000, 16_000), "over the limit", "over the limit"
    ),
    "max_size_png": InvalidSample(
        make_png_with_declared_size(2**31 - 1, 2**31 - 1), "over the limit", "over the limit"
    ),
}

# These span 0 to 255, so min-max rescaling recovers them from any linear transform.
RGB_PIXELS = np.array(make_image((48, 32)))
RGB_PIXELS[0, 0], RGB_PIXELS[0, 1] = 0, 255
GRAY_PIXELS = RGB_PIXELS[..., 0]
_RGB_UINT16, _GRAY_UINT16 = np.uint16(RGB_PIXELS), np.uint16(GRAY_PIXELS)


class BitDepthSample(NamedTuple):
    """An encoded 48x32 image, its uint8 pixels, its `ImageInfo.depth`, and whether an export can decode it."""

    data: bytes
    expected: np.ndarray
    depth: str
    is_graph_decodable: bool = True


BIT_DEPTH_SAMPLES = {
    "10_bit_png": BitDepthSample(encode_png(_GRAY_UINT16 * 4), GRAY_PIXELS, "16-bit grey"),
    "12_bit_rgb_png": BitDepthSample(encode_png(_RGB_UINT16 * 16), RGB_PIXELS, "16-bit RGB"),
    "big_endian_tiff": BitDepthSample(
        encode_tiff(_GRAY_UINT16 * 16, byteorder=">", rowsperstrip=5), GRAY_PIXELS, "16-bit grey"
    ),
    "int16_tiff": BitDepthSample(
        encode_tiff(np.int16(GRAY_PIXELS) * 8 - 1000), GRAY_PIXELS, "16-bit signed grey"
    ),
    "uint32_tiff": BitDepthSample(encode_tiff(np.uint32(GRAY_PIXELS) * 2**24), GRAY_PIXELS, "32-bit grey"),
    "float32_rgb_tiff": BitDepthSample(
        encode_tiff(np.float32(RGB_PIXELS) / 900), RGB_PIXELS, "32-bit float RGB"
    ),
    "float64_tiff": BitDepthSample(encode_tiff(280 + GRAY_PIXELS / 5), GRAY_PIXELS, "64-bit float grey"),
    "planar_tiff": BitDepthSample(
        encode_tiff(_RGB_UINT16.transpose(2, 0, 1) * 4, planarconfig="separate"), RGB_PIXELS, "16-bit RGB"
    ),
    "three_band_tiff": BitDepthSample(
        encode_tiff(_RGB_UINT16 * 4, photometric="minisblack", planarconfig="contig"),
        RGB_PIXELS,
        "16-bit RGB",
    ),
    "rotated_tiff": BitDepthSample(
        encode_tiff(np.rot90(_GRAY_UINT16), extratags=[(274, "H", 1, 6)]), GRAY_PIXELS, "16-bit grey"
    ),
    "uint8_tiff": BitDepthSample(encode_tiff(RGB_PIXELS), RGB_PIXELS, "8-bit RGB"),
    "lzw_tiff": BitDepthSample(
        encode_tiff(_RGB_UINT16 * 16, compression="lzw"), RGB_PIXELS, "16-bit RGB", False
    ),
    "tiled_tiff": BitDepthSample(
        encode_tiff(np.float32(GRAY_PIXELS), tile=(16, 16)), GRAY_PIXELS, "32-bit float grey", False
    ),
    "min_is_white_tiff": BitDepthSample(
        encode_tiff(4095 - _GRAY_UINT16, photometric="miniswhite"), GRAY_PIXELS, "16-bit grey", False
    ),
    "pgm": BitDepthSample(encode_pnm(_GRAY_UINT16 * 16, 4095), GRAY_PIXELS, "12-bit grey", False),
    "ppm": BitDepthSample(encode_pnm(_RGB_UINT16 * 4, 65535), RGB_PIXELS, "16-bit RGB", False),
    "pfm": BitDepthSample(
        encode_image(Image.fromarray(np.float32(GRAY_PIXELS) + 300), "PPM"),
        GRAY_PIXELS,
        "32-bit float grey",
        False,
    ),
}

# Every transparent sample has these palette indices: 0 is transparent, 1 is black and 2 is white.
PALETTE_INDICES = np.zeros((32, 48), np.uint8)
PALETTE_INDICES[4:12, 4:40], PALETTE_INDICES[20:28, 4:40] = 1, 2
_RGBA_PIXELS = np.uint8([(0, 0, 0, 0), (0, 0, 0, 255), (255, 255, 255, 255)])[PALETTE_INDICES]
_INDEXED_IMAGE = Image.fromarray(PALETTE_INDICES)
_INDEXED_IMAGE.putpalette([9, 0, 0, 0, 0, 0, 255, 255, 255])
TRANSPARENT_SAMPLES = {
    "rgba_png": encode_png(_RGBA_PIXELS),
    "gray_alpha_png": encode_png(_RGBA_PIXELS[..., 2:]),
    "uint16_png": encode_png(np.uint16(_RGBA_PIXELS) * 257),
    "palette_png": encode_image(_INDEXED_IMAGE, "PNG", transparency=0),
    "rgb_color_key_png": encode_image(_INDEXED_IMAGE.convert("RGB"), "PNG", transparency=(9, 0, 0)),
    "gray_color_key_png": encode_image(
        Image.fromarray(np.uint8([7, 0, 255])[PALETTE_INDICES]), "PNG", transparency=7
    ),
    "gif": encode_image(_INDEXED_IMAGE, "GIF", transparency=0),
    "local_palette_gif": encode_image(
        _INDEXED_IMAGE, "GIF", transparency=0, include_color_table=True, loop=0
    ),
    "webp": encode_image(Image.fromarray(_RGBA_PIXELS), "WEBP", lossless=True),
    "tiff": encode_image(Image.fromarray(_RGBA_PIXELS), "TIFF"),
    "uint16_tiff": encode_tiff(np.uint16(_RGBA_PIXELS) * 257, extrasamples=["unassalpha"]),
}
