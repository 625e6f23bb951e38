"""Selects and decodes the sample images of a dataset preview. Imports no TensorFlow."""

import collections
import io
import math
import os
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_resnet.config.preprocessing import InputRange, is_per_band
from keras_resnet.image import bands, pillow_io

_BAND_TILE_SIZE, _BAND_TILES_PER_ROW, _MAX_BAND_TILES = 48, 5, 20


class Thumbnail(NamedTuple):
    """An RGB thumbnail and, for a multi-band image, a grayscale grid of its first bands."""

    image: Image.Image
    band_grid: Image.Image | None = None


def select_samples(strata: Iterable[Collection[Hashable]], min_count: int, max_count: int) -> list[int]:
    """Returns the indices of a deterministic sample that covers every stratum, the rarest first.

    Args:
        strata: The groups, such as classes, that each example belongs to. Examples without any are one group.
        min_count: The sample size, if that covers every stratum and there are enough examples.
        max_count: The largest sample size.
    """
    example_strata = [tuple(dict.fromkeys(groups)) or (None,) for groups in strata]
    members = collections.defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(example_strata)).tolist():
        for stratum in example_strata[index]:
            members[stratum].append(index)
    rarest_first = sorted(members, key=lambda stratum: len(members[stratum]))
    selected: list[int] = []
    covered_strata: set[Hashable] = set()
    for stratum in rarest_first:
        if stratum not in covered_strata and len(selected) < max_count:
            selected.append(members[stratum][0])
            covered_strata.update(example_strata[selected[-1]])
    for rank in range(min_count):
        for stratum in rarest_first:
            if len(selected) >= min(min_count, max_count):
                return selected
            selected += [index for index in members[stratum][rank : rank + 1] if index not in selected]
    return selected


def _resize_longer_side(image: Image.Image, length: int) -> Image.Image:
    """Resizes `image`. Enlarging it does not interpolate, so that a low resolution stays apparent."""
    scale = length / max(image.size)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)


def _render_band_grid(pixels: np.ndarray) -> Image.Image:
    """Returns the first bands of uint8 `[height, width, bands]` as tiles in row-major order."""
    planes = np.moveaxis(pixels, 2, 0)[:_MAX_BAND_TILES]
    tiles = [_resize_longer_side(Image.fromarray(plane), _BAND_TILE_SIZE) for plane in planes]
    column_count = min(len(tiles), _BAND_TILES_PER_ROW)
    cell_width, cell_height = tiles[0].width + 2, tiles[0].height + 2
    grid = Image.new(
        "L", (column_count * cell_width, math.ceil(len(tiles) / column_count) * cell_height), 255
    )
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        grid.paste(tile, (column * cell_width + 1, row * cell_height + 1))
    return grid


def load_thumbnail(path: str, value_range: InputRange, longer_side: int) -> Thumbnail:
    """Decodes the image at `path` as the input pipeline does. Raises OSError if it is corrupt."""
    if is_per_band(value_range):
        pixels = bands.decode_bands(path, value_range)
        composite = Image.fromarray(bands.render_bands_as_rgb(pixels))
        return Thumbnail(_resize_longer_side(composite, longer_side), _render_band_grid(pixels))
    with open(path, "rb") as file:
        is_jpeg = file.read(2) == b"\xff\xd8"
    # A JPEG needs no transcoding, and decodes faster at a reduced scale.
    source = path if is_jpeg else io.BytesIO(pillow_io.transcode_file(os.fsencode(path), value_range))
    with Image.open(source) as image:
        image.draft(None, (longer_side, longer_side))
        return Thumbnail(_resize_longer_side(pillow_io.to_oriented_rgb(image), longer_side))
