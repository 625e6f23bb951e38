"""Center crops of a split. If they fit in memory, they are decoded once and held as one array."""

from dataclasses import asdict

import numpy as np
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing, get_band_count
from keras_resnet.data import file_index
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig, Split
from keras_resnet.data.pipeline import Batch, BatchLoader
from keras_resnet.data.tf_options import disable_autograph, with_pipeline_options
from keras_resnet.image.decode import decode_center_crop
from keras_resnet.utils import console
from keras_resnet.utils.types import Dataset, Tensor

MAX_SMALL_CROP_SIZE = 96
MAX_SMALL_CROP_BYTES = 2**31 - 1  # the memory limit for crops of up to MAX_SMALL_CROP_SIZE
MAX_LARGE_CROP_BYTES = 2**28  # the memory limit for larger crops
MIN_CACHED_CROP_COUNT = 10_000  # fewer images decode too quickly to need the disk cache
_ARRAY_KEYS = ("image", "label", "name")


class CenterCropLoader:
    """Loads a split with test-time preprocessing: from memory if it fits, or else by decoding on demand."""

    def __init__(self, split: Split, preprocessing: Preprocessing, keep_in_memory: bool = True) -> None:
        self.split = split
        self.preprocessing = preprocessing
        self._loader = BatchLoader()
        self._failures: dict[str, str] = {}
        self._arrays: Batch | None = None
        crop_size = preprocessing.crop
        max_bytes = MAX_SMALL_CROP_BYTES if crop_size <= MAX_SMALL_CROP_SIZE else MAX_LARGE_CROP_BYTES
        crop_bytes = crop_size**2 * get_band_count(preprocessing.value_range)
        if keep_in_memory and len(split) * crop_bytes <= max_bytes:
            with tf.device("CPU"):
                self._arrays = {key: tf.constant(array) for key, array in self._load_or_decode().items()}

    def _load_or_decode(self) -> dict[str, np.ndarray]:
        if len(self.split) < MIN_CACHED_CROP_COUNT:
            return self._decode_all()
        return file_index.load_or_compute_arrays(
            f"{self.split.get_cache_name()}:{asdict(self.preprocessing)}",
            self.split.compute_cache_key(),
            compute_fn=lambda: self._decode_all(),
            is_cacheable=lambda arrays: not self._failures,
        )

    def _decode_all(self) -> dict[str, np.ndarray]:
        batches = []
        with console.create_progress_bar("Decoding", len(self.split)) as progress_bar:
            for batch in self.build_batches(SEQUENTIAL_ORDER, 1024).as_numpy_iterator():
                batches.append(batch)
                progress_bar.update(len(batch["label"]))
        self._failures = self._loader.get_failures(finished=True)
        file_index.check_failure_rate(self._failures, len(self.split) - len(self._failures))
        arrays = {key: np.concatenate([batch[key] for batch in batches]) for key in _ARRAY_KEYS}
        arrays["name"] = arrays["name"].astype(bytes)
        return arrays

    def _decode_example(self, content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        data = self.split.read_encoded(content, self.preprocessing.value_range)
        return {"image": decode_center_crop(data, self.preprocessing), "label": label}

    def build_batches(self, order: SamplerConfig, batch_size: int) -> Dataset:
        """Returns batches of "image" (uint8, (batch, crop, crop, bands)), "label", "name" and "position"."""
        arrays = self._arrays
        if arrays is None:
            examples = self.split.read_examples(order)
            return self._loader.build_batches(examples, order, self._decode_example, batch_size)

        def gather_batch(batch_index: Tensor, indices: Tensor) -> Batch:
            position = batch_index * batch_size + tf.range(tf.size(indices, tf.int64))
            return {"position": position, **{key: tf.gather(array, indices) for key, array in arrays.items()}}

        indices = order.build_indices(len(arrays["label"]))
        index_batches = indices.batch(batch_size, drop_remainder=order.seed is not None)
        return with_pipeline_options(index_batches.enumerate().map(disable_autograph(gather_batch)))

    def get_failures(self, finished: bool = False) -> dict[str, str]:
        """Returns the error of each undecodable image by name, as `BatchLoader.get_failures` does."""
        return self._loader.get_failures(finished) if self._arrays is None else self._failures
