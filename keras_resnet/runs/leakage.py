"""Data leakage prevention: excludes a model's training images from its evaluation, by perceptual hash."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_resnet.data import hashing
from keras_resnet.data.split_names import ALL_SPLIT, parse_split_name
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.graph.network import find_networks, get_training_hashes
from keras_resnet.image.perceptual_hash import TrainingHashes, merge_hashes
from keras_resnet.training.learner import Learner
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError

# A larger training split is hashed in the background, during training.
MAX_EAGER_HASH_COUNT = 5000


def select_evaluation_split(
    dataset: DatasetSplits[Any], training_hashes: TrainingHashes, split_name: str | None = None
) -> Any:
    """Returns the split to evaluate on. Leaked images are excluded unless `split_name` selects the split."""
    split = dataset.get_evaluation_split(split_name, training_hashes.data_hashes)
    if split_name is not None and (split_name == ALL_SPLIT or parse_split_name(split_name) == "train"):
        return split
    is_leaked = hashing.find_leaked_examples(split.images, training_hashes.image_hashes)
    if not is_leaked.any():
        return split
    count = f"{is_leaked.sum()} of {len(is_leaked)} images"
    if split_name is not None:
        console.log_info(f"Data leakage: the model was trained on {count}, so the metrics are optimistic.")
        return split
    if is_leaked.all():
        raise InputError(
            f"Data leakage: the model was trained on all {len(is_leaked)} evaluation images of {dataset.name}. "
            "Use other images, or pass --split to evaluate on these anyway."
        )
    console.log_info(f"Data leakage: excluded {count}, which the model was trained on.")
    return split.select_subset(~is_leaked)


def exclude_leaked_images(learner: Learner, image_hashes: np.ndarray, split_name: str = "validation") -> bool:
    """Removes the images that match `image_hashes` from the learner's validation split.

    Returns:
        Whether any image was removed.

    Raises:
        InputError: If every image matches. The message calls the split `split_name`.
    """
    is_leaked = hashing.find_leaked_examples(learner.validation_split.images, image_hashes)
    if is_leaked.all():
        raise InputError(
            f"Data leakage: all {len(is_leaked)} {split_name} images are duplicates of training images. "
            f"Provide a {split_name} split of other images."
        )
    if is_leaked.any():
        count = f"{is_leaked.sum()} of {len(is_leaked)} {split_name} images"
        console.log_info(f"Data leakage: excluded {count}, which are duplicates of training images.")
        learner.set_validation_split(learner.validation_split.select_subset(~is_leaked))
    return bool(is_leaked.any())


@contextlib.contextmanager
def track_training_hashes(learner: Learner, is_chief: bool) -> Iterator[Callable[[], bool]]:
    """Stores the hashes of the training images in the model, and excludes their matches from validation.

    Yields:
        A function to call after training. It returns True if it has removed further validation images, in which
        case the model must be evaluated again.
    """
    is_eager = len(learner.train_split) <= MAX_EAGER_HASH_COUNT
    if not is_eager and not is_chief:
        yield lambda: False
        return
    with hashing.hash_in_background(learner.train_split.images) as wait_for_hashes:

        def store_hashes() -> np.ndarray:
            image_hashes = merge_hashes([get_training_hashes(learner.model).image_hashes, wait_for_hashes()])
            if networks := find_networks(learner.model):
                networks[0].train_image_hashes = image_hashes
            return image_hashes

        def exclude_remaining_leaks() -> bool:
            image_hashes = store_hashes()
            try:
                return exclude_leaked_images(learner, image_hashes)
            except InputError as error:  # the trained model must still be saved
                console.log_info(str(error))
                return False

        if is_eager:
            exclude_leaked_images(learner, store_hashes())
        elif learner.warm_start:  # the source model's training images would bias checkpoint selection
            exclude_leaked_images(learner, get_training_hashes(learner.model).image_hashes)
        yield (lambda: False) if is_eager else exclude_remaining_leaks
