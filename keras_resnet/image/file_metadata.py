"""The orientation and bit depth of an image that Pillow has opened.

Only the EXIF orientation is applied. Pillow would also apply XMP's, which browsers and `header.py` ignore.
"""

import os
from typing import IO, Any

from PIL import Image, TiffImagePlugin

from keras_resnet.image import tiff

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
_COLOR_NAMES_BY_MODE = {"1": "black and white", "L": "grey", "LA": "grey with alpha", "P": "palette"}


class InvalidImageError(ValueError):
    """An image file that cannot be used. The message is the reason that is reported for the file."""


def read_orientation(image: Any, file: IO[bytes]) -> int:
    """Returns the EXIF orientation (1 to 8) of a PIL `image` opened from `file`, without decoding it."""
    if image.format == "TIFF":
        return tiff.sanitize_orientation(image.tag_v2.get(tiff.TAG_ORIENTATION))
    exif = image.info.get("exif") or b""
    if not exif and image.format == "PNG":
        # The eXIf chunk may follow the pixel data, where Pillow finds it only by decoding the image.
        file.seek(max(0, file.seek(0, os.SEEK_END) - tiff.MAX_EXIF_BYTES))
        exif = file.read().partition(b"eXIf")[2]
    return tiff.parse_exif_orientation(exif)


def apply_pil_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns `image` rotated and flipped for display, given its EXIF `orientation`."""
    return image if orientation == 1 else image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])


def load_oriented_image(image: Image.Image) -> Image.Image:
    """Decodes `image` and applies its EXIF orientation. An upright image is not copied."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and tiff.TAG_ORIENTATION not in image.tag_v2:
        # Pillow orients a TIFF while decoding it, by the XMP if the tag is missing. That must be undone.
        xmp_orientation = tiff.sanitize_orientation(image.getexif().get(tiff.TAG_ORIENTATION))
        image.load()
        return apply_pil_orientation(image, _INVERSE_ORIENTATIONS.get(xmp_orientation, xmp_orientation))
    image.load()
    return apply_pil_orientation(image, tiff.parse_exif_orientation(image.info.get("exif") or b""))


def describe_bit_depth(image: Image.Image) -> str:
    """Returns a description such as "8-bit RGB". A HEIC file may have 10 bits, of which 8 are decoded."""
    bit_count = 1 if image.mode == "1" else image.info.get("bit_depth", 8)
    return f"{bit_count}-bit {_COLOR_NAMES_BY_MODE.get(image.mode, image.mode)}"
