"""Reads the masks of a dataset whose images are paired with mask files."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from keras_resnet.data import class_matching
from keras_resnet.data.formats import mask_classes, mask_label_maps
from keras_resnet.data.formats.candidates import DataFlags, ImageLabelPair, ScanContext
from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX, MaskEncoding
from keras_resnet.data.formats.mask_label_maps import MaskLabelMap
from keras_resnet.data.formats.mask_labels import MaskFile, MergedMask, SegmentationMask, load_mask_histograms
from keras_resnet.data.formats.mask_statistics import MaskStatistics
from keras_resnet.data.formats.mask_values import BACKGROUND_NAME, FOREGROUND_NAME, parse_mask_values
from keras_resnet.data.manifest import Manifest, to_object_array
from keras_resnet.image.mask_io import MaskHistogram
from keras_resnet.utils.errors import InputError, format_truncated

_BINARY_MASK_VALUES = f"0={BACKGROUND_NAME},*={FOREGROUND_NAME}"


class MaskReader:
    """Lazily determines one encoding from the masks of all splits, since a class may occur in only one.

    Attributes:
        mask_files: The path of each mask.
        label_map_files: The files that name the classes, by directory.
    """

    def __init__(self, scan: ScanContext, pairs: Sequence[ImageLabelPair]) -> None:
        self._scan = scan
        self._path_classes = {name for pair in pairs for name in pair.label_files.values()}
        self.mask_files = list(dict.fromkeys(file for pair in pairs for file in pair.label_files))
        paths = set(map(os.path.dirname, self.mask_files))
        directories = [node for node in scan.tree.directories if node.path in paths] or [scan.tree.root]
        self.label_map_files = mask_label_maps.find_label_map_files(directories)

    @functools.cached_property
    def _histograms(self) -> dict[str, MaskHistogram]:
        return load_mask_histograms(self.mask_files)

    @functools.cached_property
    def _label_map(self) -> MaskLabelMap:
        if self._scan.options.mask_values or any(self._path_classes):
            return MaskLabelMap()
        return mask_label_maps.read_label_map(self._scan, self.label_map_files)

    @functools.cached_property
    def _statistics(self) -> MaskStatistics:
        return MaskStatistics(self._histograms, can_use_palette=not self._label_map.colors)

    @functools.cached_property
    def _encoding(self) -> MaskEncoding:
        mask_values = self._scan.options.mask_values
        value_sets = self._statistics.values_by_file.values()
        if any(self._path_classes) and all(len(values - {0}) <= 1 for values in value_sets):
            mask_values = mask_values or _BINARY_MASK_VALUES
        if mask_values:
            return mask_classes.apply_mask_values(self._statistics, parse_mask_values(mask_values))
        return mask_classes.infer_mask_encoding(self._statistics, self._label_map)

    @functools.cached_property
    def _encoding_by_path_class(self) -> dict[str, MaskEncoding]:
        """The encoding of the files whose paths name each class. Their foreground is that class."""
        encoding = self._encoding
        if not any(self._path_classes):
            return {"": encoding}
        if len(encoding.class_names) != 2:
            raise mask_classes.AmbiguousMaskError(
                "The masks' paths name their classes, so they must have only a background and a foreground, but "
                f"have {format_truncated(encoding.class_names)}. Remove {{class}}, or pass --mask_values.",
                [_BINARY_MASK_VALUES],
            )
        names = {text: class_matching.normalize_name(text) or FOREGROUND_NAME for text in self._path_classes}
        class_names = [BACKGROUND_NAME, *sorted(set(names.values()) - {BACKGROUND_NAME})]
        if len(class_names) > IGNORE_INDEX:
            raise InputError(
                f"The masks' paths name {len(class_names):,} classes; the limit is {IGNORE_INDEX}."
            )
        encodings = {}
        for text, name in names.items():
            indices = {0: 0, 1: class_names.index(name), IGNORE_INDEX: IGNORE_INDEX}
            value_to_class = {value: indices[index] for value, index in encoding.value_to_class.items()}
            encodings[text] = replace(encoding, class_names=class_names, value_to_class=value_to_class)
        return encodings

    def _build_mask(self, pair: ImageLabelPair) -> SegmentationMask:
        parts = [
            MaskFile(file, self._histograms[file], self._encoding_by_path_class[name])
            for file, name in pair.label_files.items()
        ]
        return parts[0] if len(parts) == 1 else MergedMask(parts)

    def _describe_merging(self, pairs: Sequence[ImageLabelPair]) -> list[str]:
        notes = []
        if images := [pair.image for pair in pairs if len(pair.label_files) > 1]:
            notes.append(
                f"{len(images):,} images, such as {images[0]}, have several masks, which are merged."
            )
        if files := [
            file for pair in pairs for file in pair.label_files if self._histograms[file].has_overlap
        ]:
            notes.append(
                f"Pages or bands overlap in {len(files):,} masks, such as {files[0]}. "
                "A pixel in several gets the class of the smallest region."
            )
        return notes

    def read_split(self, pairs: Sequence[ImageLabelPair]) -> Manifest:
        """Returns the manifest of one split's `pairs`. Images without a mask are left out."""
        labeled_pairs = [pair for pair in pairs if pair.label_files]
        encoding = next(iter(self._encoding_by_path_class.values()))
        uses_label_map = not set(self._label_map.names.values()).isdisjoint(encoding.class_names)
        return Manifest(
            [pair.image for pair in labeled_pairs],
            to_object_array(map(self._build_mask, labeled_pairs)),
            encoding.class_names,
            left_out={pair.image: "it has no mask" for pair in pairs if not pair.label_files},
            notes=[*encoding.notes, *self._describe_merging(labeled_pairs)],
            has_declared_classes=bool(self._scan.options.mask_values) or uses_label_map,
        )

    def list_alternatives(self) -> list[DataFlags]:
        """Returns the `mask_values` that fit the masks, likeliest first, unless the user has passed some."""
        if self._scan.options.mask_values:
            return []
        readings = mask_classes.list_default_readings(self._statistics, self._label_map)
        try:
            self.read_split([])
        except mask_classes.AmbiguousMaskError as error:
            readings = [*error.readings, *readings]
        return [{"mask_values": reading} for reading in dict.fromkeys(readings)]
