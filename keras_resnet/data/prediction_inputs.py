"""The inputs of `predict` and `embed`: files, directories, bytes, arrays and PIL images."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.config.preprocessing import InputRange, get_band_count, is_per_band
from keras_resnet.data.pipeline import DECODE_FAILURE_MESSAGE, TF_DECODE_ERRORS, catch_decode_errors
from keras_resnet.data.tf_options import PARALLEL_CALLS
from keras_resnet.image import file_listing, in_memory, pillow_io
from keras_resnet.image.decode import load_image_bytes, load_image_file
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError, format_truncated
from keras_resnet.utils.types import Tensor

_DECODE_ERRORS = (*TF_DECODE_ERRORS, OSError, SyntaxError)  # Pillow decodes a PIL image lazily
_PREFETCH_IMAGE_COUNT = 32 + PARALLEL_CALLS  # decoded while the model runs on the previous batch
# One pool for all calls, since TensorFlow retains some memory for every thread that has ever called it.
_DECODE_POOL = ThreadPoolExecutor(os.cpu_count(), "images")
_SINGLE_INPUT_TYPES = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image)
_CONTAINER_TYPES = (list, tuple, set, frozenset, collections.deque, collections.abc.MappingView)


@dataclass(frozen=True, eq=False)
class InputImage:
    """The input for the result row `index`: either the path `file`, or in-memory `content`."""

    index: int
    file: str | None
    content: Any = None
    frame_count: int = 1  # only the first frame is decoded
    has_irregular_alpha: bool = (
        False  # a band that is tagged as alpha is composited, although it resembles data
    )

    def load_tensor(self, value_range: InputRange) -> Tensor:
        """Returns the encoded image as a scalar string, or its uint8 pixels of shape (height, width, bands)."""
        if self.file is not None:
            return load_image_file(tf.constant(os.fsencode(self.file)), value_range)
        if isinstance(self.content, bytes):
            return load_image_bytes(tf.constant(self.content), value_range)
        if is_per_band(value_range):
            return tf.constant(in_memory.to_band_array(self.content, value_range))
        return tf.constant(in_memory.to_rgb_array(self.content, value_range))


class InputImageGroup:
    """Inputs that are validated and processed together.

    Attributes:
        band_count: The number of bands that the model takes, which is 3 for grayscale too.
        start_index: The index of the first image.
        end_index: One past the index of the last image.
        valid_images: The images that passed validation.
        failures: The (path, error) of each unusable image, by index. `map_images` adds decoding failures.
        directories: The input directories.
    """

    def __init__(self, images: Any, start_index: int = 0, band_count: int = 3) -> None:
        self.band_count = band_count
        self.start_index = self.end_index = start_index
        self.valid_images: list[InputImage] = []
        self.failures: dict[int, tuple[str | None, str]] = {}
        self.directories: list[str] = []
        self._add_inputs(images)

    def _add_image(self, path: str | None, content: Any, error: str, **fields: Any) -> None:
        if error:
            self.failures[self.end_index] = (path, error)
        else:
            self.valid_images.append(InputImage(self.end_index, path, content, **fields))
        self.end_index += 1

    def _add_encoded_image(self, path: str | None, content: Any, info: pillow_io.ImageInfo) -> None:
        error = info.problem or info.get_band_error(self.band_count)
        if error or self.band_count != 3:
            self._add_image(path, content, error, frame_count=info.frame_count)
        else:
            frame_count = pillow_io.count_frames(path or content)
            has_irregular_alpha = info.has_alpha_tag and info.band_count != 3
            self._add_image(
                path, content, "", frame_count=frame_count, has_irregular_alpha=has_irregular_alpha
            )

    def _add_pil_image(self, image: Image.Image) -> None:
        error = pillow_io.get_size_error(image.height, image.width)
        if self.band_count != 3:
            error = (
                f"a PIL image, which is read as 1 or 3 bands, but the model takes {self.band_count} bands; "
                "pass the TIFF's path or an array"
            )
        self._add_image(None, image, error)

    def _add_inputs(self, inputs: Any, is_nested: bool = False) -> None:
        if isinstance(inputs, str | os.PathLike):
            self._add_path(os.fsdecode(inputs))
        elif isinstance(inputs, bytes | bytearray | memoryview):
            self._add_encoded_image(None, bytes(inputs), pillow_io.inspect_image_bytes(bytes(inputs)))
        elif isinstance(inputs, Image.Image):
            self._add_pil_image(inputs)
        elif hasattr(inputs, "read"):
            self._add_inputs(inputs.read())
        elif hasattr(inputs, "__array__") and (array := np.asarray(inputs)).dtype.kind not in "OSU":
            for image in in_memory.split_image_array(array, self.band_count):
                self._add_image(None, image, pillow_io.get_size_error(*image.shape[:2]))
        elif isinstance(inputs, Iterable) and not is_nested:
            for item in inputs:
                self._add_inputs(item, is_nested=True)
        else:
            raise InputError(
                f"An image must be a path, bytes, an array or a PIL image, not a {type(inputs).__name__}."
            )

    def _add_path(self, path: str) -> None:
        if os.path.isdir(path):
            self._add_directory(path)
        elif os.path.isfile(path):
            self._add_encoded_image(path, None, pillow_io.inspect_image_file(path, thorough=True))
        else:
            error = file_listing.NOT_A_FILE_MESSAGE if os.path.exists(path) else "no such file or directory"
            self._add_image(path, None, error)

    def _add_directory(self, directory: str) -> None:
        self.directories.append(directory)
        paths = [entry.path for entry in file_listing.walk_files(directory)]
        for path in console.create_progress_bar("Indexing", len(paths), iterable=paths):
            info = pillow_io.inspect_image_file(path, thorough=True)
            if info.problem != pillow_io.NOT_AN_IMAGE_MESSAGE:
                self._add_encoded_image(path, None, info)

    def map_images[T](
        self, function: Callable[[Tensor], T], value_range: InputRange, use_threads: bool = False
    ) -> Iterator[tuple[InputImage, T]]:
        """Yields each image that decodes, in order, with the result of `function` on its `load_tensor`."""
        process = catch_decode_errors(lambda image: function(image.load_tensor(value_range)), _DECODE_ERRORS)
        images = self.valid_images
        results: Iterable[T | None] = map(process, images)
        # For a single image, as in a caller's loop, threads and a progress bar would only add latency.
        if len(images) != 1:
            if use_threads:
                results = _DECODE_POOL.map(process, images, buffersize=_PREFETCH_IMAGE_COUNT)
            results = console.create_progress_bar("Predicting", len(images), iterable=results)
        for image, result in zip(images, results, strict=True):
            if result is None:
                self.failures[image.index] = (image.file, DECODE_FAILURE_MESSAGE)
            else:
                yield image, result


def is_image_stream(images: Any) -> bool:
    """Returns whether `images` produces items on demand, like a generator, a video reader or a dataset."""
    if isinstance(images, _SINGLE_INPUT_TYPES + _CONTAINER_TYPES):
        return False
    return isinstance(images, Iterable) and not hasattr(images, "read") and not hasattr(images, "__array__")


def iter_input_groups(images: Any, value_range: InputRange) -> Iterator[InputImageGroup]:
    """Yields `images` in non-empty groups, each of which the caller must finish before it requests the next.

    Each item of a stream is a separate group, since the next item may block, or overwrite this one's buffer
    or file. Any other input is one group, and so is processed in batches. `value_range` is the model's.
    """
    end_index = 0
    empty_directories: list[str] = []
    group_inputs = ([item] for item in images) if is_image_stream(images) else [images]
    for inputs in group_inputs:
        group = InputImageGroup(inputs, end_index, get_band_count(value_range))
        if group.end_index > end_index:
            end_index = group.end_index
            _log_multi_frame_files(group)
            _log_irregular_alpha(group)
            yield group
        elif end_index == 0:
            empty_directories += group.directories
    if end_index == 0 and empty_directories:
        raise InputError(f"There are no images in {', '.join(empty_directories)}.")


def _log_multi_frame_files(group: InputImageGroup) -> None:
    descriptions = [
        f"{image.file or f'image {image.index}'} ({image.frame_count:,} frames)"
        for image in group.valid_images
        if image.frame_count > 1
    ]
    if descriptions:
        frames = "PIL.ImageSequence.Iterator(PIL.Image.open(path))" if group.band_count == 3 else "an array"
        console.log_info(
            f"Only the first frame is read from {format_truncated(descriptions)}. For a result for each "
            f"frame, split the file, or pass {frames} in Python."
        )


def _log_irregular_alpha(group: InputImageGroup) -> None:
    names = [
        image.file or f"image {image.index}" for image in group.valid_images if image.has_irregular_alpha
    ]
    if names:
        console.log_info(
            f"The last band of {format_truncated(names)} is tagged as alpha, so it is used as transparency, although "
            "it resembles data. The model takes 1 or 3 bands. If that band is data, remove it or train on all bands."
        )
