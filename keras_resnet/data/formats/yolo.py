"""YOLO: one text file for each image, with a class index and normalized coordinates on each line."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_resnet.data.formats import annotation_io, sidecars, yolo_config, yolo_labels, yolo_splits
from keras_resnet.data.formats.box_labels import AnnotatedImage
from keras_resnet.data.formats.candidates import (
    DataFlags,
    DatasetCandidate,
    ImageLabelPair,
    ScanContext,
    make_lazy_reader,
)
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem
from keras_resnet.data.formats.sidecars import Sidecar
from keras_resnet.data.formats.yolo_config import YoloConfig
from keras_resnet.data.formats.yolo_splits import ListedSplits
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, infer_path_split, parse_split_name
from keras_resnet.utils.errors import InputError

# A class index, then a fraction and at least three more numbers.
_LABEL_LINE_REGEX = rb"(?m)^\W{0,3}\d+(\.0*)?[ \t]+-?[01]?[.,]\d\S*([ \t]+-?[\d.]\S*){3}"
_LABEL_PREFIX_BYTES = 200


def _has_label_line(file: str) -> bool:
    return annotation_io.has_prefix_match(file, _LABEL_LINE_REGEX, _LABEL_PREFIX_BYTES)


def _list_label_files(scan: ScanContext, directory: DirectoryNode) -> list[str]:
    """Returns the label files in `directory`, or [] if a sample of its text files is not in YOLO format."""
    files = directory.find_files(".txt")
    paired_files = dict.fromkeys(file for file in files if scan.resolver.has_image(get_stem(file)))
    prefixes = (annotation_io.read_file_prefix(file, _LABEL_PREFIX_BYTES) for file in paired_files)
    sample = list(itertools.islice(filter(bytes.strip, prefixes), 10))
    if not paired_files or (sample and not any(re.search(_LABEL_LINE_REGEX, prefix) for prefix in sample)):
        return []
    return [file for file in files if file in paired_files or _has_label_line(file)]


@dataclass(frozen=True, eq=False)
class _LabelReader:
    """Reads the label files of one dataset. An image that `label_files` lacks has no objects."""

    config: YoloConfig
    label_files: dict[str, list[str]]

    @functools.cached_property
    def line_format(self) -> yolo_labels.LineFormat:
        files = [file for files in self.label_files.values() for file in files]
        return yolo_labels.infer_line_format(files, self.config)

    def read_split(self, images: list[str], missing: dict[str, str]) -> Manifest:
        samples = []
        for image in images:
            objects = []
            for file in self.label_files.get(image, []):
                objects += yolo_labels.read_objects(file, self.config, self.line_format)
            samples.append(AnnotatedImage(image, objects, (0, 0), is_normalized=True))
        manifest = self.config.build_manifest(samples, missing)
        return replace(manifest, notes=[*manifest.notes, *self.line_format.notes])

    def build_candidate(
        self, splits: dict[str, list[str]], missing: dict[str, dict[str, str]], sources: list[str]
    ) -> DatasetCandidate:
        """Returns the candidate with the images in `splits`. `missing` has each split's `Manifest.missing`."""
        images, notes = [image for paths in splits.values() for image in paths], []
        if not self.config.file:
            notes.append("No data.yaml or classes.txt names the classes, so their indices are their names.")
        if unlabeled_count := sum(not self.label_files.get(image) for image in images):
            notes.append(f"{unlabeled_count} of {len(images)} images have no label file, and so no objects.")
        readers = {
            split: make_lazy_reader(self.read_split, paths, missing.get(split, {}))
            for split, paths in splits.items()
        }
        label_files = [*self.config.files, *(file for files in self.label_files.values() for file in files)]
        sources = [*sources, *self.config.files[:1]]
        return DatasetCandidate("yolo", "detection", images, sources, readers, label_files, notes=notes)


@dataclass
class _Dataset:
    """The label files of one dataset, their images, the config and the splits."""

    labels: list[Sidecar]
    images: set[str]
    ambiguity_error: str
    config: YoloConfig
    listed: ListedSplits


def _infer_splits(scan: ScanContext, dataset: _Dataset) -> ListedSplits:
    """Returns the splits that train.txt and val.txt list, or else those that the directories name."""
    # In a directory with labeled images, an image without a label file has no objects.
    directory_paths = set(map(os.path.dirname, dataset.images))
    directories = [sidecars.get_directory(scan, path) for path in directory_paths]
    splits = ListedSplits(
        {path: infer_path_split(node.parts) for node in directories for path in node.images}
    )
    ancestors = reversed(list(dataset.labels[0].directory.walk_to_root()))
    text_files = (file for ancestor in ancestors for file in ancestor.find_files(".txt"))
    list_files = {parse_split_name(get_stem(file)): file for file in text_files}
    for split in ("test", "validation", "train"):
        if file := list_files.get(split):
            images, _ = yolo_splits.read_image_list(scan, file)
            splits.split_by_image.update({image: split for image in images if image in splits.split_by_image})
            splits.list_files.append(file)
    return splits


def _list_missing_images(labels: list[Sidecar], listed: ListedSplits) -> dict[str, dict[str, str]]:
    """Returns each split's `Manifest.missing`. A label file without an image joins the others in its directory."""
    split_by_directory = {
        label.directory: listed.split_by_image.get(label.image) for label in labels if label.image
    }
    missing = {split: dict(reasons) for split, reasons in listed.missing.items()}
    for label in labels:
        if not label.image and (split := split_by_directory.get(label.directory)):
            missing.setdefault(split, {})[label.file] = sidecars.MISSING_IMAGE_MESSAGE
    return missing


def _build_candidate(scan: ScanContext, dataset: _Dataset) -> DatasetCandidate:
    listed, labels = dataset.listed, dataset.labels
    images = sorted(listed.split_by_image, key=lambda path: (os.path.dirname(path).split(os.sep), path))
    splits = sidecars.group_by_split((listed.split_by_image[image], image) for image in images)
    reader = _LabelReader(dataset.config, {label.image: [label.file] for label in labels if label.image})
    sources = list(dict.fromkeys(label.directory.path for label in labels))
    candidate = reader.build_candidate(splits, _list_missing_images(labels, listed), sources)
    class_files = yolo_config.list_class_files(list(dict.fromkeys(label.directory for label in labels)))
    return replace(
        candidate,
        label_files=[
            *class_files,
            *dataset.config.files,
            *listed.list_files,
            *(label.file for label in labels),
        ],
        error=dataset.ambiguity_error,
        notes=[*candidate.notes, *listed.notes],
    )


def _build_invalid_candidate(scan: ScanContext, labels: list[Sidecar], error: InputError) -> DatasetCandidate:
    images = [label.image for label in labels if label.image]
    sources = [*dict.fromkeys(label.directory.path for label in labels), *filter(None, [scan.file])]

    def list_alternatives() -> list[DataFlags]:
        return [
            {"labels": scan.tree.to_relative_path(file)}
            for file in yolo_config.list_yaml_configs(scan.tree.directories)
        ]

    label_files = [label.file for label in labels]
    return DatasetCandidate(
        "yolo", "detection", images, sources, {}, label_files, list_alternatives, error=str(error)
    )


def _add_dataset(scan: ScanContext, dataset: _Dataset, datasets: list[_Dataset]) -> None:
    """Adds `dataset` to `datasets`. A config that states splits joins the directories of different images."""
    config, listed = dataset.config, dataset.listed
    is_below_config = dataset.labels[0].file.startswith(os.path.dirname(config.file) + os.sep)
    is_described = is_below_config or not dataset.images.isdisjoint(listed.split_by_image)
    if not (listed.split_by_image and is_described):
        datasets.append(replace(dataset, listed=_infer_splits(scan, dataset)))
        return
    for other in datasets:
        if other.listed is listed and other.images.isdisjoint(dataset.images):
            other.labels += dataset.labels
            other.images |= dataset.images
            other.ambiguity_error = other.ambiguity_error or dataset.ambiguity_error
            return
    datasets.append(dataset)


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the YOLO datasets in the tree. Each needs at least one non-empty label file."""
    files = {directory: _list_label_files(scan, directory) for directory in scan.tree.directories}
    datasets: list[_Dataset] = []
    invalid_candidates, splits_by_config = [], {}
    config_loader = yolo_config.ConfigLoader(scan)
    for group in sidecars.group_by_dataset(files):
        if not any(os.path.getsize(file) for paths in group.values() for file in paths):
            continue
        labels, ambiguity_error = sidecars.match_images(scan, group)
        try:
            config = config_loader.find_config(list(group))
            if config.file not in splits_by_config:
                splits_by_config[config.file] = yolo_splits.resolve_splits(scan, config)
            images = {label.image for label in labels if label.image}
            dataset = _Dataset(labels, images, ambiguity_error, config, splits_by_config[config.file])
            _add_dataset(scan, dataset, datasets)
        except InputError as error:
            invalid_candidates.append(_build_invalid_candidate(scan, labels, error))
    return [*(_build_candidate(scan, dataset) for dataset in datasets), *invalid_candidates]


def build_paired_candidate(scan: ScanContext, pairs: Sequence[ImageLabelPair]) -> DatasetCandidate:
    """Returns the dataset of `pairs`, whose label files are YOLO's. An image without one has no objects."""
    sources = sidecars.list_label_directories(pairs)
    directories = [sidecars.get_directory(scan, path) for path in sources]
    config = yolo_config.ConfigLoader(scan).find_config(directories or [scan.tree.root])
    reader = _LabelReader(config, {pair.image: list(pair.label_files) for pair in pairs})
    listed = ListedSplits({pair.image: pair.split for pair in pairs})
    if config.split_paths and all(pair.split == ALL_SPLIT for pair in pairs):
        listed = yolo_splits.resolve_splits(scan, config)
    images = (pair.image for pair in pairs if pair.image in listed.split_by_image)
    splits = sidecars.group_by_split((listed.split_by_image[image], image) for image in images)
    candidate = reader.build_candidate(splits, listed.missing, sources)
    return replace(candidate, label_files=[*candidate.label_files, *listed.list_files])
