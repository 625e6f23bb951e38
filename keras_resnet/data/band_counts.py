"""The number of bands that a dataset's image files give a model. Imports no TensorFlow."""

import collections
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_resnet.image import pillow_io
from keras_resnet.image.pillow_io import ImageInfo
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated

if TYPE_CHECKING:
    from keras_resnet.data.manifest import Manifest

# Up to this fraction of a split may have an alpha band that does not look like opacity, such as a soft shadow.
_MAX_IRREGULAR_ALPHA_FRACTION = 0.1
MISMATCH_REMEDY = (
    "Pass images with the model's bands, or train a new model on these; weights= can name the old one."
)


def resolve_alpha_bands(tiff_infos: dict[str, ImageInfo], other_count: int) -> dict[str, ImageInfo]:
    """Returns `tiff_infos`, with the last band read alike in all files: as data, or as transparency.

    Args:
        tiff_infos: The images of a split that store neither 1 nor 3 bands, by path.
        other_count: The number of the split's other images.
    """
    data_count = sum(info.band_count != 3 for info in tiff_infos.values())
    is_data = data_count > max(other_count, _MAX_IRREGULAR_ALPHA_FRACTION * len(tiff_infos))
    if is_data:
        return {path: info._replace(band_count=info.stored_band_count) for path, info in tiff_infos.items()}
    rgb_infos = {
        path: info._replace(band_count=3)
        for path, info in tiff_infos.items()
        if info.band_count == 3 or info.has_alpha_tag
    }
    if rgb_infos:
        console.log_info(
            f"The last band of {len(rgb_infos)} TIFFs is read as transparency or padding, not as data: "
            f"{format_truncated(sorted(rgb_infos), 3)}. If it is data, save them as minisblack, without an alpha tag."
        )
    return tiff_infos | rgb_infos


def _find_incompatible_files(paths: Iterable[str], channel_count: int) -> dict[str, int]:
    """Returns the band count, by path, of each image that a model of `channel_count` channels cannot take."""
    infos = ((path, pillow_io.inspect_image_file(path)) for path in paths)
    return {
        path: info.band_count
        for path, info in infos
        if info.get_band_error(channel_count) or (info.may_be_frames and channel_count == 3)
    }


def check_files(paths: Sequence[str], channel_count: int) -> None:
    """Raises `InputError` unless a model of `channel_count` channels can take a split of another band count.

    That is possible only if the last band of its TIFFs can be read both as data and as transparency.
    """
    if band_counts := _find_incompatible_files(paths, channel_count):
        actual, expected = map(
            pillow_io.describe_band_count, (next(iter(band_counts.values())), channel_count)
        )
        raise InputError(
            f"The model takes {expected}, but {len(band_counts)} of {len(paths)} images have {actual}: "
            f"{format_truncated(band_counts, 3)}. {MISMATCH_REMEDY}"
        )
    console.log_info(
        f"The model takes {pillow_io.describe_band_count(channel_count)}, so the last band of "
        f"{format_truncated(paths, 3)} is read as {'transparency' if channel_count == 3 else 'data'}."
    )


def resolve_channel_count(manifests: Sequence["Manifest"]) -> int:
    """Returns the number of channels that a new model gets from the validated `manifests`: 3 for grayscale too.

    Raises:
        InputError: If the images differ in their number of bands.
    """
    band_counts = np.concatenate([np.zeros(0, np.int32), *(manifest.band_counts for manifest in manifests)])
    if not len(band_counts):
        return 3
    channel_count = int(np.bincount(band_counts).argmax())
    if (band_counts == channel_count).all():
        return channel_count
    paths = [path for manifest in manifests for path in manifest.paths]
    other_paths = [paths[index] for index in np.flatnonzero(band_counts != channel_count)]
    paths_by_count = collections.defaultdict(list)
    for path, band_count in _find_incompatible_files(other_paths, channel_count).items():
        paths_by_count[band_count].append(path)
    if not paths_by_count:
        return channel_count
    paths_by_count[channel_count] = [paths[index] for index in np.flatnonzero(band_counts == channel_count)]
    groups = [
        f"{len(group)} with {pillow_io.describe_band_count(band_count)} ({format_truncated(group, 3)})"
        for band_count, group in sorted(paths_by_count.items())
    ]
    raise InputError(
        f"The images differ in their number of bands: {'; '.join(groups)}. "
        "Save all of them with the same bands, or remove the others."
    )
