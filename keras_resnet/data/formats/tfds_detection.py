"""TFDS detection datasets: voc, coco and others with the same "objects" feature."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_resnet.data.detection_dataset import DetectionDataset
from keras_resnet.data.formats import tfds
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.image_dataset import SEQUENTIAL_ORDER, RecordSplit, SamplerConfig
from keras_resnet.data.split_names import TFDS_PREFIX
from keras_resnet.data.splits import DatasetSplits
from keras_resnet.data.tf_options import disable_autograph, with_pipeline_options
from keras_resnet.image.decode import EncodedImage
from keras_resnet.utils import coco, console
from keras_resnet.utils.types import Dataset, Tensor

# The (builder, TFDS split name) pairs that are concatenated into one split.
_Sources = list[tuple[Any, str]]


def has_tfds_boxes(builder: Any) -> bool:
    """Returns whether the dataset has labeled bounding boxes."""
    features = builder.info.features
    return "objects" in features and {"bbox", "label"} <= set(features["objects"].keys())


def _convert_voc_box(box: tuple[float, ...]) -> tuple[float, float, float, float]:
    """Converts (x0, y0, x1, y1) from VOC's 1-based pixels, which TFDS keeps, to 0-based coordinates."""
    x0, y0, x1, y1 = (round(value, 2) for value in box)  # removes the float32 error of normalization
    return max(0.0, x0 - 1), max(0.0, y0 - 1), x1, y1


def _parse_annotations(
    example: dict[str, Any], class_names: list[str], left_out: dict[str, str]
) -> AnnotatedImage:
    """Returns the boxes of `example` as (x0, y0, x1, y1) in pixels, and adds empty ones to `left_out`."""
    objects = example["objects"]
    height, width = example["size"].tolist()
    name = example["tfds_id"].decode()
    annotations = []
    for index, (y0, x0, y1, x1) in enumerate(objects["bbox"].tolist()):
        if x1 <= x0 or y1 <= y0:
            left_out[f"{name}, object {index + 1}"] = "the box has no area"
            continue
        is_difficult = "is_difficult" in objects and bool(objects["is_difficult"][index])
        is_crowd = "is_crowd" in objects and bool(objects["is_crowd"][index])
        area = float(objects["area"][index]) if "area" in objects else None
        box = (x0 * width, y0 * height, x1 * width, y1 * height)
        if name.startswith("voc/"):
            box = _convert_voc_box(box)
        class_name = class_names[objects["label"][index]]
        annotations.append(GroundTruthBox(class_name, box, name, is_difficult, is_crowd, area))
    image_id = int(example["image/id"]) if "image/id" in example else None
    return AnnotatedImage(name, annotations, (height, width), image_id)


def _read_examples(sources: _Sources, order: SamplerConfig) -> Dataset:
    """Returns the concatenated examples, with the dataset name prefixed to "tfds_id" to make it unique."""

    def read_source(builder: Any, split: str) -> Dataset:
        prefix = builder.info.full_name + "/"
        prefix_fn = disable_autograph(lambda example: {**example, "tfds_id": prefix + example["tfds_id"]})
        return tfds.read_tfds_split(builder, split, "image", order).map(prefix_fn)

    return functools.reduce(tf.data.Dataset.concatenate, [read_source(*source) for source in sources])


def _replace_image_with_size(example: dict[str, Tensor]) -> dict[str, Tensor]:
    features = dict(example)
    features["size"] = EncodedImage(features.pop("image")).size
    return features


def _open_split(sources: _Sources) -> DetectionDataset:
    first_builder = sources[0][0]
    class_names = first_builder.info.features["objects"]["label"].names
    split_infos = [builder.info.splits[split] for builder, split in sources]
    examples = _read_examples(sources, SEQUENTIAL_ORDER).map(disable_autograph(_replace_image_with_size))
    iterator = with_pipeline_options(examples.prefetch(64)).as_numpy_iterator()
    example_count = sum(info.num_examples for info in split_infos)
    progress_bar = console.create_progress_bar("Indexing", example_count, iterable=iterator)
    left_out: dict[str, str] = {}
    samples = [_parse_annotations(example, class_names, left_out) for example in progress_bar]
    names = [sample.path for sample in samples]
    initializer = tf.lookup.KeyValueTensorInitializer(names, tf.range(len(names)))
    index_table = tf.lookup.StaticHashTable(initializer, -1)

    def parse_example(example: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return example["tfds_id"], example["image"], index_table.lookup(example["tfds_id"])

    images = RecordSplit(
        class_names=(),
        read_fn=lambda order: _read_examples(sources, order).map(disable_autograph(parse_example)),
        file_count=min(info.num_shards for info in split_infos),
        example_count=len(samples),
        source_id=str([(builder.info.full_name, split) for builder, split in sources]),
        label_map=np.arange(len(samples), dtype=np.int32),
    )
    is_coco = first_builder.name == "coco"
    category_ids = dict(zip(class_names, coco.COCO_CATEGORY_IDS, strict=True)) if is_coco else {}
    return DetectionDataset(images, samples, class_names, category_ids, left_out)


def _find_sources(builders: list[Any], splits: list[str]) -> _Sources:
    return [(builder, split) for builder in builders for split in splits if split in builder.info.splits]


def open_tfds_detection(builders: list[Any]) -> DatasetSplits[DetectionDataset]:
    """Prepares the datasets, and returns splits that train on all of them and validate on the first.

    If the first is VOC 2007, the splits are trainval and test, as in the ResNet paper.
    """
    for builder in builders:
        tfds.prepare_tfds_dataset(builder)
    first = builders[0]
    is_voc2007 = first.info.full_name.startswith("voc/2007")
    train_names, val_name = (["train", "validation"], "test") if is_voc2007 else (["train"], "validation")
    sources = {"train": _find_sources(builders, train_names), val_name: _find_sources([first], [val_name])}
    splits = {name: functools.partial(_open_split, pairs) for name, pairs in sources.items() if pairs}
    dataset_name = TFDS_PREFIX + "+".join(builder.info.full_name for builder in builders)
    return DatasetSplits(dataset_name, splits, "detection", "tfds")
