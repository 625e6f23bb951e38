"""Reads the raw values of segmentation mask files, before they are mapped to classes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_resnet.image import file_metadata, pillow_io, tiff, tiff_bands
from keras_resnet.utils.errors import InputError

PACKED_COLOR_OFFSET = 2**24  # added to 0xRRGGBB, to distinguish a color from a gray level or a class index
_TRANSPARENCY_SHIFT = 25  # A stored value holds 255 - alpha above the bits of its packed color.
_MAX_MASK_VALUE_COUNT = 2**16
_TIFF_SUFFIXES = (".tif", ".tiff")


class RawMask(NamedTuple):
    """A mask's `[height, width]` values. If they are palette indices, `palette` maps them to packed colors.

    In a file with several layers (pages or bands), a value is the number of a layer from 1, or 0 for none.
    """

    values: np.ndarray
    palette: np.ndarray | None
    is_lossy: bool
    layer_count: int = 1
    has_overlap: bool = False

    def apply_palette(self) -> np.ndarray:
        """Returns `values`, with palette indices replaced by their packed colors."""
        return self.values if self.palette is None else self.palette[self.values]


class MaskHistogram(NamedTuple):
    """The size of one mask and the pixel count of each of its values.

    Attributes:
        values: The distinct gray levels or packed colors, with their alpha (see `split_alpha`).
        pixels: The pixel count of each value.
        flat_pixels: How many of those pixels equal their right and lower neighbors.
        indices: The palette index of each value, or None if the file has no palette.
        line_pixels: How many pixels of each value lie between two equal neighbors of another value.
        flat_pixel_count: The total of flat pixels once alpha is thresholded, for the mask's fingerprint.
        layer_count: The number of pages or bands that were merged.
        has_overlap: Whether a pixel is set in several layers.
    """

    height: int
    width: int
    is_lossy: bool
    values: list[int]
    pixels: list[int]
    flat_pixels: list[int]
    indices: list[int] | None
    line_pixels: list[int]
    flat_pixel_count: int
    layer_count: int
    has_overlap: bool


def pack_colors(rgb: np.ndarray) -> np.ndarray:
    """Returns one int32 for each color in `rgb`, `[..., 3]`: a gray's level, or `PACKED_COLOR_OFFSET + 0xRRGGBB`."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    is_gray = (red == green) & (green == blue)
    return np.where(is_gray, red, PACKED_COLOR_OFFSET + (red << 16 | green << 8 | blue))


def unpack_colors(values: np.ndarray) -> np.ndarray:
    """Returns the RGB colors, `[..., 3]`, of `values` from `pack_colors`."""
    rgb = values[..., None] >> np.array([16, 8, 0]) & 255
    return np.where(values[..., None] >= PACKED_COLOR_OFFSET, rgb, values[..., None])


def _pack_rgba(rgba: np.ndarray) -> np.ndarray:
    return pack_colors(rgba) + ((255 - rgba[..., 3].astype(np.int64)) << _TRANSPARENCY_SHIFT)


def split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the packed colors and the alphas of stored `values`."""
    return values & (2**_TRANSPARENCY_SHIFT - 1), 255 - (values >> _TRANSPARENCY_SHIFT)


def _extract_mask_values(image: Image.Image) -> np.ndarray:
    if image.mode in ("RGBA", "LA"):
        return _pack_rgba(np.asarray(image.convert("RGBA")))
    if image.mode == "1":
        return np.asarray(image.convert("L"))
    if len(image.getbands()) > 1:
        return pack_colors(np.asarray(image.convert("RGB")))
    return _to_integer_values(np.asarray(image))


def _to_integer_values(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if not (0 <= values.min() <= values.max() < 2**16 and np.all(values % 1 == 0)):
        raise ValueError("its values are not integers from 0 to 65,535")
    return values.astype(np.int32)


def _read_tiff_layers(path: str) -> list[np.ndarray]:
    """Returns the pages or bands of a TIFF, or [] if it is one grayscale or color image."""
    with open(path, "rb") as file:
        if file.read(2) not in (b"II", b"MM"):
            return []
        bands = tiff_bands.open_tiff_bands(file)
        if bands.count_frames() > 1:
            pages = (page.aspage() for page in bands.page.parent.pages)
            layers = [page.asarray() for page in pages if not (page.is_reduced or page.is_mask)]
            if any(layer.shape != bands.shape[:2] for layer in layers):
                raise ValueError("its pages are not all grayscale and of one size")
            return layers
        is_color = bands.page.photometric > tiff.BLACK_IS_ZERO or (
            bands.has_alpha_tag and bands.shape[2] == 2
        )
        if bands.shape[2] == 1 or (is_color and bands.shape[2] <= 4):
            return []
        return list(np.moveaxis(np.nan_to_num(bands.read_bands()), 2, 0))


def _merge_layers(layers: list[np.ndarray]) -> RawMask:
    """Returns the mask that numbers binary `layers`. Where they overlap, the smaller region takes precedence."""
    if layers[0].any() and all(np.array_equal(layer, layers[0]) for layer in layers[1:]):
        return RawMask(_to_integer_values(layers[0]), None, False)
    values = np.zeros(layers[0].shape, np.int32)
    areas = [np.count_nonzero(layer) for layer in layers]
    for index in np.argsort(areas, stable=True)[::-1]:
        is_set = layers[index] != 0
        if is_set.any() and np.any(layers[index][is_set] != layers[index].max()):
            raise ValueError(f"it has {len(layers)} pages or bands, and number {index + 1} is not binary")
        values[is_set] = index + 1
    return RawMask(values, None, False, len(layers), bool(sum(areas) > np.count_nonzero(values)))


def _read_palette(image: Image.Image, has_alpha: bool) -> np.ndarray:
    """Returns the stored value of each of the 256 palette indices."""
    swatch = image.crop((0, 0, 256, 1))
    swatch.putdata(range(256))
    rgba = np.asarray(swatch.convert("RGBA"))[0]
    return _pack_rgba(rgba) if has_alpha else pack_colors(rgba)


def read_raw_mask(path: str) -> RawMask:
    """Returns the mask at `path`, with its EXIF orientation applied. Raises an InputError if it is unreadable."""
    try:
        if path.lower().endswith(_TIFF_SUFFIXES) and (layers := _read_tiff_layers(path)):
            return _merge_layers(layers)
        with Image.open(path, formats=pillow_io.PILLOW_FORMATS) as image_file:
            is_lossy = image_file.format in pillow_io.JPEG_FORMATS
            if image_file.format in ("GIF", "PNG", "WEBP") and getattr(image_file, "is_animated", False):
                raise ValueError("it is an animation, not one image")
            image = file_metadata.load_oriented_image(image_file)
            if image.mode != "P":
                return RawMask(_extract_mask_values(image), None, is_lossy)
            return RawMask(np.asarray(image), _read_palette(image, image_file.format == "PNG"), is_lossy)
    except Exception as error:  # Pillow's decoders raise many exception types
        raise InputError(f"The mask {path} cannot be read: {error}. Repair or remove it.") from error


def index_unique_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `np.unique(values, return_inverse=True)`, faster for masks: it sorts only the start of each run."""
    flat_values = values.ravel()
    run_starts = np.flatnonzero(np.concatenate([[True], flat_values[1:] != flat_values[:-1]]))
    unique_values, indices = np.unique(flat_values[run_starts], return_inverse=True)
    indices = indices.astype(np.min_scalar_type(len(unique_values)))
    run_lengths = np.diff(run_starts, append=len(flat_values))
    return unique_values, np.repeat(indices, run_lengths).reshape(values.shape)


def _find_edges(values: np.ndarray) -> np.ndarray:
    """Returns which of `values[:-1, :-1]` differ from their right or lower neighbor."""
    return (values[:-1, :-1] != values[1:, :-1]) | (values[:-1, :-1] != values[:-1, 1:])


def _count_line_pixels(indices: np.ndarray, value_count: int) -> np.ndarray:
    center = indices[1:-1, 1:-1]
    is_vertical = (indices[1:-1, :-2] == indices[1:-1, 2:]) & (center != indices[1:-1, 2:])
    is_horizontal = (indices[:-2, 1:-1] == indices[2:, 1:-1]) & (center != indices[2:, 1:-1])
    return np.bincount(center[is_vertical | is_horizontal], minlength=value_count)


def compute_mask_histogram(path: str) -> MaskHistogram:
    """Returns the histogram of the mask at `path`. Raises an InputError if it has too many values to be a mask."""
    mask = read_raw_mask(path)
    values, indices = index_unique_values(mask.values)
    if len(values) > _MAX_MASK_VALUE_COUNT:
        raise InputError(f"{path} has {len(values):,} colors, too many for a mask. Remove it from the masks.")
    counts = np.bincount(indices.ravel())
    is_edge = _find_edges(indices)
    flat_counts = counts - np.bincount(indices[:-1, :-1][is_edge], minlength=len(values))
    colors, alphas = split_alpha(values.astype(np.int64))
    if alphas.min() < 255 and np.ptp(colors):
        is_edge = _find_edges(np.where(alphas >= 128, colors, 0)[indices])
    return MaskHistogram(
        height=indices.shape[0],
        width=indices.shape[1],
        is_lossy=mask.is_lossy,
        values=(values if mask.palette is None else mask.palette[values]).tolist(),
        pixels=counts.tolist(),
        flat_pixels=flat_counts.tolist(),
        indices=None if mask.palette is None else values.tolist(),
        line_pixels=_count_line_pixels(indices, len(values)).tolist(),
        flat_pixel_count=indices.size - int(np.count_nonzero(is_edge)),
        layer_count=mask.layer_count,
        has_overlap=mask.has_overlap,
    )
