"""Thumbnails of selected examples, for reports."""

import base64
import os
from collections.abc import Sequence

import tensorflow as tf

from keras_resnet.config.preprocessing import InputRange
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, Split
from keras_resnet.data.pipeline import Batch, get_example_name, iter_examples
from keras_resnet.data.tf_options import disable_autograph
from keras_resnet.image.decode import convert_to_rgb, wrap_image_tensor
from keras_resnet.utils.types import Tensor


def render_thumbnails(
    split: Split, names: Sequence[str], value_range: InputRange, longer_side: int = 160
) -> dict[str, str]:
    """Returns a base64 JPEG, by name, for each example of `split` that is in `names` and can be decoded."""
    if not names:
        return {}
    selected_names = tf.constant([os.fsencode(name) for name in names])

    def render_thumbnail(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
        image = wrap_image_tensor(split.read_encoded(content, value_range))
        size = tf.maximum(1, image.size * longer_side // tf.reduce_max(image.size))
        return {"jpeg": tf.io.encode_jpeg(convert_to_rgb(image.resize(size)), quality=85)}

    # Unnamed records are named by position, so they must be named before filtering.
    examples = split.read_examples(SEQUENTIAL_ORDER).enumerate()
    examples = examples.map(disable_autograph(lambda index, row: (get_example_name(row[0], index), *row[1:])))
    examples = examples.filter(disable_autograph(lambda name, *_: tf.reduce_any(name == selected_names)))
    rows = iter_examples(examples, render_thumbnail)
    return {os.fsdecode(row["name"]): base64.b64encode(row["jpeg"]).decode() for row in rows}
