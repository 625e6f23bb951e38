"""Validates image files without fully decoding them, and transcodes the formats that TensorFlow cannot decode."""

import collections
import contextlib
import functools
import hashlib
import io
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from keras_resnet.config.preprocessing import ValueRange
from keras_resnet.image import file_metadata, high_bit_depth, intensity, tiff, tiff_bands
from keras_resnet.image.file_listing import has_image_suffix
from keras_resnet.image.file_metadata import InvalidImageError
from keras_resnet.image.high_bit_depth import Raster

MAX_IMAGE_PIXELS = 250_000_000
HUGE_IMAGE_PIXELS = 25_000_000
NOT_AN_IMAGE_MESSAGE = "not an image"
TOO_LARGE_MESSAGE = f"over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"
BACKGROUND_GRAY = 128  # behind transparent pixels, so that both dark and light drawings are visible
RANGE_TEXT_KEY = "value range"  # the PNG text chunk with the range that a transcoded image was rescaled from
PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
JPEG_FORMATS = ("JPEG", "MPO")
_ANIMATED_FORMATS = ("PNG", "GIF", "WEBP", "AVIF")
_TIFF_SIGNATURES = (*tiff.BYTE_ORDER_BY_SIGNATURE, *tiff.BIGTIFF_SIGNATURES)
_JPEG_SIGNATURE = b"\xff\xd8"
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FILE_SAMPLE_BYTES = 4096
_MAX_JPEG_SIZE = 65_500
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_HEIC_ITEM_PATTERN = re.compile(rb"\0\0(..)infe(.)", re.DOTALL)  # the box's size, type and version
# A failed download or disk leaves runs of zeros in a JPEG, which decoders render as noise.
ZERO_RUN = bytes(256)
# The start of the standard luminance Huffman table, with which no valid scan has a long run of zeros.
STANDARD_HUFFMAN_TABLE = bytes([0x10, 0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 0x7D, 1, 2, 3, 0])
# Huge images are decoded one at a time. Unlike a lock, a single thread also reuses one heap for all of them.
_HUGE_IMAGE_POOL = ThreadPoolExecutor(1, "huge-images")

OpenedImage = Image.Image | Raster

# Pillow rejects images of twice this size, so its default would reject those of a 200-megapixel phone camera.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
# An invalid file is reported by `ImageInfo.problem` instead.
warnings.filterwarnings("ignore", message="(Possibly )?[Cc]orrupt EXIF", module="PIL")
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)


class ImageInfo(NamedTuple):
    """The result of inspecting an image file.

    Attributes:
        digest: A hash of the file's size and of its first and last bytes. Identical files share it.
        problem: The reason why the image cannot be used, or an empty string.
        height: The height in pixels, after the EXIF orientation is applied.
        width: The width, likewise.
        depth: A description such as "8-bit RGB" or "32-bit float grey".
        band_count: The number of bands that hold data. It is 3 for grayscale, which is decoded as RGB.
        stored_band_count: The same, including a TIFF's last band if that may be transparency or padding.
        has_alpha_tag: Whether that band is tagged as alpha, so that a model of 1 or 3 channels can composite it.
        may_be_frames: Whether the bands are pages that could be frames. Such a model then reads the first.
        frame_count: The number of a TIFF's frames, of which only the first is read. It is 1 for other formats.
    """

    digest: int
    problem: str
    height: int = 0
    width: int = 0
    depth: str = ""
    band_count: int = 3
    stored_band_count: int = 3
    has_alpha_tag: bool = False
    may_be_frames: bool = False
    frame_count: int = 1

    def get_band_error(self, channel_count: int) -> str:
        """Returns the reason why a model of `channel_count` channels cannot take this image, or an empty string."""
        is_rgb_readable = self.band_count == 3 or self.has_alpha_tag or self.may_be_frames
        is_compatible = (
            is_rgb_readable if channel_count in (1, 3) else self.stored_band_count == channel_count
        )
        if is_compatible or self.problem:
            return ""
        actual, expected = map(describe_band_count, (self.band_count, channel_count))
        return f"an image of {actual}, but the model takes {expected}"


def describe_band_count(band_count: int) -> str:
    """Returns a phrase such as "13 bands". Grayscale and RGB are interchangeable, so they share one."""
    return "1 or 3 bands" if band_count in (1, 3) else f"{band_count} bands"


def _is_heic(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS


def _open_heic(file: IO[bytes]) -> Image.Image:
    """Opens a HEIC file as an oriented 8-bit image, without registering the plugin with Pillow."""
    import pi_heif

    file.seek(0)
    data = file.read()
    # pi-heif 1.4 crashes the process on an item whose type is not UTF-8.
    for box in _HEIC_ITEM_PATTERN.finditer(data):
        type_offset = box.start() + (18 if box[2] == b"\3" else 16)
        box_size = int.from_bytes(box[1]) or len(data)
        if not data[type_offset : box.start() + box_size].isascii():
            raise Image.UnidentifiedImageError
    file.seek(0)
    try:
        return pi_heif.HeifImageFile(file)
    except SyntaxError:
        raise Image.UnidentifiedImageError from None


def _open_with_fallback_reader(file: IO[bytes]) -> OpenedImage:
    file.seek(0)
    head = file.read(12)
    if head.startswith(_TIFF_SIGNATURES):
        return high_bit_depth.open_tiff_raster(file)
    if _is_heic(head):
        return _open_heic(file)
    raise Image.UnidentifiedImageError


def _open_image(file: IO[bytes]) -> OpenedImage:
    """Parses the header of `file` with the reader for its format, and checks the image's size."""
    try:
        pil_image = Image.open(file, formats=PILLOW_FORMATS)
        image: OpenedImage = high_bit_depth.open_raster(pil_image, file) or pil_image
    except Image.DecompressionBombError:
        raise InvalidImageError(TOO_LARGE_MESSAGE) from None
    except Image.UnidentifiedImageError:
        image = _open_with_fallback_reader(file)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise InvalidImageError(TOO_LARGE_MESSAGE)
    if image.width * image.height == 0:
        raise Image.UnidentifiedImageError
    return image


def _is_huge_image(image: OpenedImage) -> bool:
    return image.width * image.height > HUGE_IMAGE_PIXELS


def _decode_and_close[T](image: OpenedImage, decode: Callable[[OpenedImage], T]) -> T:
    """Returns `decode(image)`, and frees the pixels before the next huge image is decoded."""

    def run_decode() -> T:
        with contextlib.nullcontext() if isinstance(image, Raster) else contextlib.closing(image):
            return decode(image)

    return _HUGE_IMAGE_POOL.submit(run_decode).result() if _is_huge_image(image) else run_decode()


def _verify_pixels(image: OpenedImage) -> None:
    """Decodes `image` at its smallest scale, which raises an error if it is corrupt."""
    if isinstance(image, Raster):
        image.read_pixels()
    else:
        image.draft(None, (1, 1))
        image.load()


def _get_size_and_orientation(image: Any, file: IO[bytes]) -> tuple[tuple[int, int], int]:
    height, width = image.height, image.width
    if isinstance(image, Raster):
        orientation = image.orientation
    else:
        orientation = file_metadata.read_orientation(image, file)
        if image.format == "TIFF":  # Pillow has already oriented the size, possibly by the XMP
            height, width = image.tag_v2[tiff.TAG_HEIGHT], image.tag_v2[tiff.TAG_WIDTH]
    size = (width, height) if orientation >= tiff.MIN_TRANSPOSED_ORIENTATION else (height, width)
    return size, orientation


def _is_zeroed_jpeg(file: IO[bytes], scan_offset: int, tail: bytes, thorough: bool) -> bool:
    """Returns whether zeros have overwritten part of the JPEG `file`, whose `tail` has just been read.

    The metadata before `scan_offset` is not searched, since it is often padded with zeros.
    """
    scan_length = file.tell() - scan_offset
    samples = [tail[-scan_length:]]
    if scan_length > len(tail):
        file.seek(scan_offset if thorough else scan_offset + scan_length // 2)
        samples.append(file.read(scan_length if thorough else len(ZERO_RUN)))
    if not any(ZERO_RUN in sample for sample in samples):
        return False
    # With optimized Huffman tables, a blank area is zeros too. libjpeg warns only of corruption, but
    # Pillow discards its warnings.
    import simplejpeg

    file.seek(0)
    try:
        simplejpeg.decode_jpeg(file.read(), "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return "Corrupt JPEG data" in str(error)
    return False


def _add_tiff_bands(info: ImageInfo, image: Any, file: IO[bytes]) -> ImageInfo:
    """Returns `info` with the band and frame counts of the TIFF `image`."""
    is_single_page = not isinstance(image, Raster) and not image.is_animated
    if is_single_page and image.tag_v2.get(tiff.TAG_SAMPLES_PER_PIXEL, 1) in (1, 3):
        return info
    bands = tiff_bands.open_tiff_bands(file)
    if math.prod(bands.shape) > 4 * MAX_IMAGE_PIXELS:
        raise InvalidImageError(f"over the limit of {4 * MAX_IMAGE_PIXELS:,} values in all bands")
    info = info._replace(frame_count=bands.count_frames())
    band_count = bands.shape[2]
    if band_count in (1, 3) or bands.page.photometric == tiff.CMYK:
        return info
    info = info._replace(stored_band_count=band_count, has_alpha_tag=bands.has_alpha_tag)
    if not bands.is_last_band_data():
        return info
    depth = high_bit_depth.describe_bands(bands)
    return info._replace(band_count=band_count, may_be_frames=bands.may_be_frames, depth=depth)


def _read_image_info(file: IO[bytes], head: bytes, thorough: bool) -> ImageInfo:
    image = _open_image(file)
    header_end = file.tell()
    file_size = file.seek(0, os.SEEK_END)
    file.seek(max(0, file_size - _FILE_SAMPLE_BYTES))
    tail = file.read(_FILE_SAMPLE_BYTES)
    if image.format in JPEG_FORMATS and _is_zeroed_jpeg(file, header_end, tail, thorough):
        raise InvalidImageError("damaged: part of it is overwritten with zeros")
    (height, width), _ = _get_size_and_orientation(image, file)
    bit_depth = image.bit_depth if isinstance(image, Raster) else file_metadata.describe_bit_depth(image)
    digest = hashlib.blake2b(b"%d%b%b" % (file_size, head, tail), digest_size=7).digest()
    info = ImageInfo(int.from_bytes(digest), "", height, width, bit_depth)
    if image.format == "TIFF":
        info = _add_tiff_bands(info, image, file)
    if not tail.endswith(_END_MARKERS.get(image.format or "", ())):
        _decode_and_close(image, _verify_pixels)
    return info


def _inspect_image(open_file: Callable[[], Any], thorough: bool) -> ImageInfo:
    head = b""
    try:
        with open_file() as file:
            head = file.read(_FILE_SAMPLE_BYTES)
            return _read_image_info(file, head, thorough)
    except InvalidImageError as error:
        return ImageInfo(0, str(error))
    except Image.UnidentifiedImageError:
        return ImageInfo(0, "damaged, or in an unsupported format" if head else "empty")
    except Exception as error:  # Pillow's decoders raise many exception types
        return ImageInfo(0, f"unreadable ({getattr(error, 'strerror', None) or error})")


def inspect_image_file(path: str, thorough: bool = False) -> ImageInfo:
    """Validates the image at `path` by its header and end marker. It is decoded only if it has no end marker.

    A JPEG is searched for a run of zeros at its middle and its end or, if `thorough`, throughout.
    """
    info = _inspect_image(functools.partial(open, path, "rb", _FILE_SAMPLE_BYTES), thorough)
    return ImageInfo(0, NOT_AN_IMAGE_MESSAGE) if info.problem and not has_image_suffix(path) else info


def inspect_image_bytes(data: bytes) -> ImageInfo:
    """Validates the encoded image `data`, like `inspect_image_file` with `thorough=True`."""
    return _inspect_image(lambda: io.BytesIO(data), thorough=True)


def get_size_error(height: int, width: int) -> str:
    """Returns the reason why an image of this size cannot be used, or an empty string."""
    if height * width > MAX_IMAGE_PIXELS:
        return TOO_LARGE_MESSAGE
    return "" if height * width else "empty"


def read_pixel_count(data: bytes) -> int:
    """Returns the pixel count in the header of `data`, or 0 if the image would be rejected before decoding."""
    try:
        image = _open_image(io.BytesIO(data))
    except Exception:  # Pillow's readers raise many exception types
        return 0
    return image.height * image.width


def read_size_and_orientation(path: str) -> tuple[tuple[int, int], int]:
    """Returns the oriented `(height, width)` of the image at `path`, and its EXIF orientation."""
    with open(path, "rb") as file:
        return _get_size_and_orientation(_open_image(file), file)


def count_frames(source: str | bytes) -> int:
    """Returns the frame or page count of a valid image, given its path or its bytes. No pixels are decoded."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            head = file.read(12)
            file.seek(0)
            if head.startswith(_JPEG_SIGNATURE):
                return 1  # an MPO's other images are previews, gain maps or depth maps
            if head.startswith(_TIFF_SIGNATURES):
                return _count_tiff_pages(file)
            image = _open_heic(file) if _is_heic(head) else Image.open(file, formats=_ANIMATED_FORMATS)
            return getattr(image, "n_frames", 1)
    except Exception:  # the readers raise many types for an unsupported format or a corrupt later frame
        return 1


def _count_tiff_pages(file: IO[bytes]) -> int:
    """Counts the frames as a model of 1 or 3 channels reads them."""
    bands = tiff_bands.open_tiff_bands(file)
    band_count = bands.shape[2]
    return bands.count_frames() * (band_count if bands.may_be_frames and band_count != 3 else 1)


def compute_file_digest(path: str) -> int:
    """Returns a 56-bit hash of the entire file."""
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:7])


def resolve_digest_collisions(paths: Sequence[str], digests: Sequence[int] | np.ndarray) -> np.ndarray:
    """Returns the `ImageInfo.digest` values as int64, with full-file hashes where different files share one.

    Only the files whose digests collide are read.
    """
    resolved = np.array(digests, np.int64)
    values, counts = np.unique(resolved, return_counts=True)
    indices_by_digest = collections.defaultdict(list)
    for index in np.flatnonzero(np.isin(resolved, values[counts > 1])).tolist():
        indices_by_digest[resolved[index]].append(index)
    for indices in indices_by_digest.values():
        full_digests = [compute_file_digest(paths[index]) for index in indices]
        if len(set(full_digests)) > 1:
            resolved[indices] = full_digests
    return resolved


def to_oriented_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` as opaque RGB with its EXIF orientation applied. It is copied only if it must change."""
    image = file_metadata.load_oriented_image(image)
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, (BACKGROUND_GRAY,) * 3)
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def _encode_for_tensorflow(image: OpenedImage, value_range: ValueRange | None) -> bytes:
    """Encodes `image` as a PNG or, if it is huge, as a JPEG, which is compact and decodes at reduced scale."""
    png_info = PngImagePlugin.PngInfo()
    if isinstance(image, Raster):
        if image.is_multi_band:
            raise InvalidImageError("neither grayscale nor RGB")
        orientation = image.orientation
        image, (low, high) = high_bit_depth.rescale_to_image(image.read_pixels(), value_range)
        image = file_metadata.apply_pil_orientation(image, orientation)
        if (low, high) != (0, 255):
            png_info.add_text(RANGE_TEXT_KEY, f"{low:+.6e} {high:+.6e}")
    rgb = to_oriented_rgb(image)
    for key in ("transparency", "icc_profile", "exif", "comment"):  # the encoders would copy these
        rgb.info.pop(key, None)
    buffer = io.BytesIO()
    if not _is_huge_image(rgb):
        rgb.save(buffer, "PNG", compress_level=0, pnginfo=png_info)
    elif max(rgb.size) <= _MAX_JPEG_SIZE:
        rgb.save(buffer, "JPEG", quality=95, subsampling=0)
    else:
        rgb.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _transcode_image(open_file: Callable[[], Any], value_range: ValueRange | None) -> bytes:
    try:
        with open_file() as file:
            encode = functools.partial(_encode_for_tensorflow, value_range=value_range)
            return _decode_and_close(_open_image(file), encode)
    except Exception:  # the caller's decoder then fails, and the file is reported
        return b""


def transcode_bytes(data: bytes, value_range: ValueRange | None) -> bytes:
    """Returns `data` as an opaque 8-bit image that TensorFlow decodes, or as empty bytes if it is corrupt."""
    return _transcode_image(lambda: io.BytesIO(data), value_range)


def transcode_file(path: bytes, value_range: ValueRange | None) -> bytes:
    """Returns `transcode_bytes` of the file at `path`, without holding the file's bytes in memory."""
    return _transcode_image(functools.partial(open, path, "rb"), value_range)


def measure_high_bit_depth[T](data: bytes, measure: Callable[[np.ndarray], T]) -> T | None:
    """Returns `measure` of the image's unscaled float32 color bands, or None if it is 8-bit or corrupt."""
    try:
        image = _open_image(io.BytesIO(data))
        samples = image.read_pixels() if isinstance(image, Raster) and not image.is_multi_band else None
    except Exception:  # training reports the file
        return None
    if samples is None or samples.dtype == np.uint8:
        return None
    return measure(high_bit_depth.split_color_and_alpha(samples)[0])


def measure_value_range(data: bytes) -> ValueRange | None:
    """Returns the range of the image's unscaled values, without hot pixels, or None if it is 8-bit or corrupt."""
    return measure_high_bit_depth(data, intensity.compute_range_with_small_objects)
