"""Loading of examples and batches. An image that fails to decode is reported and skipped, never fatal."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, SamplerConfig, Split
from keras_resnet.data.tf_options import PARALLEL_CALLS, disable_autograph, with_pipeline_options
from keras_resnet.utils.types import Dataset, Tensor

DECODE_FAILURE_MESSAGE = "damaged: it failed to decode"
# Raised for a corrupt image, and for a file that was deleted after validation.
TF_DECODE_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.NotFoundError)
# The key under which a loader's table holds the last position that reached a batch.
_LAST_POSITION_KEY = -1

Batch = dict[str, Tensor]
# Maps an example's (content, label, random seed) to its tensors.
LoadFn = Callable[[Tensor, Any, Tensor], Batch]


def compute_example_seed(order: SamplerConfig, position: Tensor) -> Tensor:
    """Returns an int64 seed of shape (2,) from the epoch and `position` alone, so resuming reproduces it."""
    global_position = order.skip_count + position * order.worker_count + order.worker_index
    return tf.stack([tf.constant(order.seed or 0, tf.int64), global_position])


def get_example_name(name: Tensor, position: Tensor) -> Tensor:
    """Returns `name`, or "record N" for an unnamed example at position N."""
    return tf.where(name == "", "record " + tf.strings.as_string(position), name)


def _create_pending_table() -> Any:
    with tf.device("CPU"):
        return tf.lookup.experimental.MutableHashTable(
            tf.int64, tf.string, "", experimental_is_anonymous=True
        )


class BatchLoader:
    """Builds batches, and tracks the examples that were dropped because they failed to load.

    tf.data can drop a failing example but cannot report which. Each example is therefore inserted into a
    hash table before it is loaded, and removed once it is in a batch.
    """

    def __init__(self) -> None:
        self._pending = _create_pending_table()

    def build_batches(
        self, examples: Dataset, order: SamplerConfig, load: LoadFn, batch_size: int, padded: bool = False
    ) -> Dataset:
        """Returns batches of the tensors from `load`, plus "name" and "position". Resets the failures.

        Args:
            examples: (name, content, label) tuples, as from `Split.read_examples`.
            order: The order that `examples` were read in. If it is shuffled, a partial batch is dropped.
            load: Decodes one example.
            batch_size: Examples per batch.
            padded: Whether to zero-pad the examples of a batch to a common shape.
        """
        pending = self._pending = _create_pending_table()

        def load_example(position: Tensor, example: tuple[Any, ...]) -> Batch:
            name, content, label = example
            name = get_example_name(name, position)
            with tf.control_dependencies([pending.insert(position, name)]):
                content = tf.identity(content)
            seed = compute_example_seed(order, position)
            return {"name": name, "position": position, **load(content, label, seed)}

        def mark_loaded(batch: Batch) -> Batch:
            pending.remove(batch["position"])
            last_position = tf.strings.as_string(batch["position"][-1])
            pending.insert(tf.constant(_LAST_POSITION_KEY, tf.int64), last_position)
            return batch

        dataset = examples.enumerate()
        dataset = dataset.map(disable_autograph(load_example), PARALLEL_CALLS, deterministic=True)
        dataset = dataset.ignore_errors()
        batch_fn = dataset.padded_batch if padded else dataset.batch
        batches = batch_fn(batch_size, drop_remainder=order.seed is not None)
        return with_pipeline_options(batches.map(disable_autograph(mark_loaded)))

    def get_failures(self, finished: bool = False) -> dict[str, str]:
        """Returns the error of each dropped example, by name.

        Unless iteration has `finished`, examples after the last batch are omitted: they may be in flight.
        """
        positions, names = (column.numpy().tolist() for column in self._pending.export())
        pending = dict(zip(positions, names, strict=True))
        last_position = int(pending.pop(_LAST_POSITION_KEY, -1))
        return {
            os.fsdecode(pending[position]): DECODE_FAILURE_MESSAGE
            for position in sorted(pending)
            if finished or position < last_position
        }


def iter_examples(
    examples: Dataset, load: LoadFn, order: SamplerConfig = SEQUENTIAL_ORDER
) -> Iterator[dict[str, Any]]:
    """Returns an iterator like `BatchLoader.build_batches`, but of unbatched NumPy examples."""
    return BatchLoader().build_batches(examples, order, load, 1).unbatch().as_numpy_iterator()


def sample_examples(split: Split, load: LoadFn, max_count: int) -> Iterator[dict[str, Any]]:
    """Returns `iter_examples` of up to `max_count` examples, drawn without replacement with a fixed seed."""
    order = SamplerConfig(seed=0)
    return iter_examples(split.read_examples(order).take(min(max_count, len(split))), load, order)


def catch_decode_errors[**P, T](
    function: Callable[P, T], error_types: tuple[type[Exception], ...] = TF_DECODE_ERRORS
) -> Callable[P, T | None]:
    """Wraps `function`, which decodes an image outside tf.data, to return None if it raises one of `error_types`."""

    def call_function(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except error_types:
            return None

    return call_function
