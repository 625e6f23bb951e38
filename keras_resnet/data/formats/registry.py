"""The dataset formats that are detected in a directory tree."""

from collections.abc import Callable

from keras_resnet.data.formats import (
    box_list,
    class_directories,
    coco,
    createml,
    imagenet_devkit,
    labelme,
    masks,
    tables,
    tfrecord_shards,
    via,
    voc,
    yolo,
)
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext

# Each format's description and search function, in search order. Among duplicates, the earlier format is preferred.
DATASET_FORMATS: dict[str, tuple[str, Callable[[ScanContext], list[DatasetCandidate]]]] = {
    "masks": ("masks", masks.find_candidates),
    "folders": ("class directories", class_directories.find_candidates),
    "voc": ("VOC boxes", voc.find_candidates),
    "coco": ("COCO boxes", coco.find_candidates),
    "yolo": ("YOLO boxes", yolo.find_candidates),
    "labelme": ("labelme shapes", labelme.find_candidates),
    "via": ("VIA regions", via.find_candidates),
    "createml": ("Create ML boxes", createml.find_candidates),
    "box_list": ("box lists", box_list.find_candidates),
    "table": ("a table", tables.find_candidates),
    "imagenet": ("ImageNet's label file", imagenet_devkit.find_candidates),
    "tfrecords": ("TFRecords", tfrecord_shards.find_candidates),
}
