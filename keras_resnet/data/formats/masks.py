"""Segmentation datasets whose labels are mask files."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from keras_resnet.data.formats import sidecars, yolo_config, yolo_splits
from keras_resnet.data.formats.candidates import (
    DatasetCandidate,
    ImageLabelPair,
    ScanContext,
    make_lazy_reader,
)
from keras_resnet.data.formats.file_tree import DirectoryNode
from keras_resnet.data.formats.mask_pairing import MaskPairing, find_mask_pairings
from keras_resnet.data.formats.mask_reader import MaskReader
from keras_resnet.data.split_names import ALL_SPLIT, infer_path_split
from keras_resnet.utils.errors import InputError

# This many directories with one layout are the cases of a dataset. Fewer may be versions or separate datasets.
_MIN_CASE_COUNT = 10


def build_paired_candidate(scan: ScanContext, pairs: Sequence[ImageLabelPair]) -> DatasetCandidate:
    """Returns the dataset of `pairs`, of which at least one must have a mask. No mask is read yet.

    An image's masks are merged. If a mask's path names a class, its foreground is that class.
    """
    splits = sidecars.group_by_split((pair.split, pair) for pair in pairs)
    splits = {name: items for name, items in splits.items() if any(pair.label_files for pair in items)}
    used_pairs = [pair for items in splits.values() for pair in items]
    reader = MaskReader(scan, used_pairs)
    mask_files = [file for pair in pairs for file in pair.label_files]
    return DatasetCandidate(
        "masks",
        "segmentation",
        images=[pair.image for pair in used_pairs if pair.label_files],
        sources=sidecars.list_label_directories(pairs),
        splits={name: make_lazy_reader(reader.read_split, items) for name, items in splits.items()},
        label_files=mask_files + [file for files in reader.label_map_files.values() for file in files],
        list_alternatives=reader.list_alternatives,
    )


def _group_by_dataset(pairings: list[MaskPairing]) -> list[list[MaskPairing]]:
    pairings_by_directory = collections.defaultdict(list)
    for pairing in pairings:
        pairings_by_directory[pairing.mask_directory].append(pairing)
    datasets, groups_by_layout = [], collections.defaultdict(list)
    for directories in sidecars.group_by_dataset(pairings_by_directory):
        group = [pairing for items in directories.values() for pairing in items]
        if infer_path_split(group[0].mask_directory.parts) == ALL_SPLIT:
            groups_by_layout[group[0].layout].append(group)
        else:
            datasets.append(group)
    for groups in groups_by_layout.values():
        datasets += (
            groups if len(groups) < _MIN_CASE_COUNT else [[item for group in groups for item in group]]
        )
    return datasets


def _split_mask_sets(pairings: list[MaskPairing]) -> list[list[MaskPairing]]:
    """Returns `[pairings]`, or one list for each set of masks if several sets label the same images."""
    images = [image for pairing in pairings for image in pairing.masks_by_image]
    if len(images) == len(set(images)):
        return [pairings]
    mask_sets = collections.defaultdict(list)
    for pairing in pairings:
        mask_sets[pairing.layout, pairing.variant].append(pairing)
    return list(mask_sets.values())


def _list_pairs(scan: ScanContext, pairings: list[MaskPairing]) -> list[ImageLabelPair]:
    """Returns the pairs, sorted within each directory. The split is that of the mask's path, or else the image's."""
    rows_by_directory: dict[DirectoryNode, list[tuple[str, list[str]]]] = collections.defaultdict(list)
    for pairing in pairings:
        rows_by_directory[pairing.mask_directory] += pairing.masks_by_image.items()
    return [
        ImageLabelPair(image, dict.fromkeys(masks, ""), scan.tree.infer_file_split(masks[0], image))
        for rows in rows_by_directory.values()
        for image, masks in sorted(rows)
    ]


def _build_candidate(scan: ScanContext, pairings: list[MaskPairing]) -> DatasetCandidate:
    """Returns the dataset of `pairings`, with the splits that a data.yaml states."""
    pairs, directory = _list_pairs(scan, pairings), pairings[0].mask_directory
    try:
        config = yolo_config.find_yaml_config(scan, directory)
        listed = yolo_splits.resolve_splits(scan, config) if config else yolo_splits.ListedSplits()
    except InputError as error:
        return replace(build_paired_candidate(scan, pairs), error=str(error))
    splits = listed.split_by_image
    listed_pairs = [pair._replace(split=splits[pair.image]) for pair in pairs if pair.image in splits]
    candidate = build_paired_candidate(scan, listed_pairs or pairs)
    siblings = (directory.parent or directory).children
    instance_masks = [path for node in siblings if _has_voc_instances(node) for path in node.images]
    masks = [file for pair in pairs for file in pair.label_files]
    return replace(
        candidate,
        sources=[*candidate.sources, *([config.file] if config and listed_pairs else [])],
        label_files=list(
            dict.fromkeys([*candidate.label_files, *masks, *instance_masks, *listed.list_files])
        ),
        notes=listed.notes,
        warning="VOC's boxes label the same images"
        if any(node.find_files(".xml") for node in siblings)
        else "",
    )


def _has_voc_instances(directory: DirectoryNode) -> bool:
    """Returns whether `directory` holds VOC's instance masks, which encode no classes."""
    return directory.name.lower() == "segmentationobject"


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the mask datasets in the tree. Must run before other formats: it removes the masks from the tree."""
    directories = [node for node in scan.tree.directories if node.images and not _has_voc_instances(node)]
    datasets = _group_by_dataset(find_mask_pairings(directories))
    candidates = [
        _build_candidate(scan, masks) for pairings in datasets for masks in _split_mask_sets(pairings)
    ]
    if candidates:
        scan.tree.exclude_images({file for candidate in candidates for file in candidate.label_files})
    return candidates
