"""The dataset that `--image_pattern` and `--label_pattern` describe."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_resnet.data import class_matching
from keras_resnet.data.formats import corner_text, labelme, masks, sidecars, voc, yolo
from keras_resnet.data.formats.candidates import (
    DatasetCandidate,
    ImageLabelPair,
    ScanContext,
    make_lazy_reader,
)
from keras_resnet.data.formats.path_patterns import FieldsByPath, PathPattern, pair_paths, parse_split_field
from keras_resnet.data.formats.table_labels import build_classification_manifest
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import infer_path_split
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError, format_truncated

PATTERN_FORMAT = "pattern"


def _match_or_raise(flag: str, pattern: PathPattern, paths: Mapping[str, str], root: str) -> FieldsByPath:
    if matches := pattern.match_paths(paths):
        return matches
    examples = list(paths)[:: 1 + len(paths) // 3]
    raise InputError(
        f"{flag} {pattern.text!r} matches no file. It must match whole paths relative to {root}, "
        f"such as {format_truncated(examples) or 'cats/1.jpg'}."
    )


def _get_split(path: str, fields: Mapping[str, str]) -> str:
    """Returns the split that the `{split}` field names, or else a directory that is not another field's value."""
    if "split" in fields:
        return parse_split_field(fields["split"])
    return infer_path_split([part for part in path.split("/")[:-1] if part not in fields.values()])


def _read_classes(rows: list[tuple[str, str]], canonical_names: dict[str, str]) -> Manifest:
    return build_classification_manifest({path: canonical_names[name] for path, name in rows})


def _parse_target(path: str, text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"For regression, {{class}} must be a number, but in {path} it is {text!r}.")


def _read_targets(rows: list[tuple[str, str]]) -> Manifest:
    targets = np.array([[_parse_target(path, text)] for path, text in rows])
    return Manifest([path for path, _ in rows], targets, ["target"])


def _build_class_candidate(
    scan: ScanContext, images: FieldsByPath, paths: Mapping[str, str]
) -> DatasetCandidate:
    """Returns the dataset whose labels are the `{class}` fields of `images`."""
    rows = ((_get_split(path, fields), (paths[path], fields["class"])) for path, fields in images.items())
    splits = sidecars.group_by_split(rows)
    names, counts = np.unique([fields["class"] for fields in images.values()], return_counts=True)
    canonical_names, notes = class_matching.merge_name_variants(names.tolist(), counts.tolist())
    if scan.options.task == "regression":
        task, readers = "regression", {name: make_lazy_reader(_read_targets, splits[name]) for name in splits}
    else:
        task = "classification"
        readers = {name: make_lazy_reader(_read_classes, splits[name], canonical_names) for name in splits}
    image_paths = [path for split in splits.values() for path, _ in split]
    return DatasetCandidate(PATTERN_FORMAT, task, image_paths, [scan.tree.root.path], readers, notes=notes)


def _read_pairs(scan: ScanContext, pairs: list[ImageLabelPair]) -> DatasetCandidate:
    """Returns the dataset of `pairs`, in the format that the suffix of their label files indicates."""
    suffixes = {os.path.splitext(file)[1].lower() for pair in pairs for file in pair.label_files}
    if suffixes <= file_listing.IMAGE_SUFFIXES:
        return masks.build_paired_candidate(scan, pairs)
    if suffixes == {".xml"}:
        return voc.build_paired_candidate(scan, pairs)
    if suffixes == {".json"}:
        return labelme.build_paired_candidate(scan, pairs)
    if suffixes == {".txt"}:
        return corner_text.build_paired_candidate(pairs) or yolo.build_paired_candidate(scan, pairs)
    raise InputError(
        f"--label_pattern matches {format_truncated(sorted(suffixes))} files. It must match one kind: "
        "mask images, VOC's .xml, labelme's .json, or .txt with YOLO's boxes or pixel corners."
    )


def _build_paired_candidate(
    scan: ScanContext, image_pattern: PathPattern, label_pattern: PathPattern, image_paths: Mapping[str, str]
) -> DatasetCandidate:
    paths = scan.tree.map_relative_paths(include_other_files=True)
    _match_or_raise("--label_pattern", label_pattern, paths, scan.tree.root.path)
    images, labels, labels_by_image = pair_paths(image_pattern, label_pattern, image_paths, paths)
    paired_labels = {label for image_labels in labels_by_image.values() for label in image_labels}
    if not paired_labels:
        examples = [
            f"{path} has {fields}" for matches in (images, labels) for path, fields in [*matches.items()][:1]
        ]
        raise InputError(
            f"No image pairs with a label file, since their fields differ: {'; '.join(examples)}."
        )

    pairs = []
    for image, image_labels in labels_by_image.items():
        label_fields = {label: images[image] | labels[label] for label in image_labels}
        label_files = {paths[label]: fields.get("class", "") for label, fields in label_fields.items()}
        split = _get_split(image, next(iter(label_fields.values()), images[image]))
        pairs.append(ImageLabelPair(paths[image], label_files, split))
    candidate = _read_pairs(scan, pairs)
    scan.tree.exclude_images({paths[label] for label in labels})
    if orphans := [label for label in labels if label not in paired_labels]:
        note = (
            f"{len(orphans)} files match --label_pattern and have no image: {format_truncated(orphans, 3)}."
        )
        return replace(candidate, notes=[*candidate.notes, note])
    return candidate


def apply_patterns(scan: ScanContext) -> DatasetCandidate | None:
    """Returns the dataset that the patterns describe, or None if they do not say where the labels are.

    An image pattern alone, without `{class}`, only removes the images that it does not match from the tree.
    """
    options = scan.options
    if not options.image_pattern:
        if options.label_pattern:
            raise InputError(
                "--label_pattern needs --image_pattern, which selects the images that it labels."
            )
        return None
    image_pattern, image_paths = PathPattern(options.image_pattern), scan.tree.map_relative_paths()
    images = _match_or_raise("--image_pattern", image_pattern, image_paths, scan.tree.root.path)
    if not options.label_pattern and "class" not in image_pattern.fields:
        scan.tree.exclude_images({image_paths[path] for path in image_paths if path not in images})
        return None
    if scan.file or options.labels or options.label_column or options.image_column:
        raise InputError(
            "The patterns say where the labels are, so --data must be a directory, and --labels, --label_column "
            "and --image_column do not apply."
        )
    if options.label_pattern:
        return _build_paired_candidate(scan, image_pattern, PathPattern(options.label_pattern), image_paths)
    return _build_class_candidate(scan, images, image_paths)
