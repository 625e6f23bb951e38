"""The files that describe a YOLO dataset: Ultralytics' data.yaml, Darknet's obj.data, or only a class list."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from keras_resnet.data.formats import annotation_io, box_labels, class_lists
from keras_resnet.data.formats.box_labels import AnnotatedImage
from keras_resnet.data.formats.candidates import ScanContext
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import parse_split_name
from keras_resnet.utils.errors import InputError

_KEY_REGEX = rb"""(?i)(^|[\n\r{,\xbf\xfe\xff])[ \t]*["']?(%b)["']?\s*:"""
_CLASS_FILENAMES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels", "class_names.txt")
_MAX_CLASS_COUNT = 100_000


@dataclass(frozen=True)
class YoloConfig:
    """The content of a data.yaml, an obj.data or a class list.

    Attributes:
        file: The path of the file, or "" if the dataset has none.
        class_names: The names, sorted by index.
        split_paths: For each split, the paths of image directories or image lists, as written in the file.
        root: The value of `path`, to which `split_paths` are relative.
        keypoint_value_count: The product of `kpt_shape`, or 0 if the labels are not declared as poses.
        has_polygons: Whether `task` declares the labels as polygons.
        names_file: The class list that an obj.data refers to.
    """

    file: str = ""
    class_names: dict[int, str] = field(default_factory=dict)
    split_paths: dict[str, list[str]] = field(default_factory=dict)
    root: str = ""
    keypoint_value_count: int = 0
    has_polygons: bool = False
    names_file: str = ""

    @property
    def files(self) -> list[str]:
        return [file for file in (self.file, self.names_file) if file]

    def get_class_name(self, index: int, location: str) -> str:
        """Returns the name of class `index`. `location` identifies the annotation in the error message."""
        if self.class_names and index not in self.class_names:
            raise InputError(f"{location} has class {index}, which {self.file} does not name.")
        return self.class_names.get(index, str(index))

    def build_manifest(self, samples: Sequence[AnnotatedImage], missing: dict[str, str]) -> Manifest:
        """Returns the manifest of `samples`, with the config's classes or else with the indices in use."""
        used_names = {annotation.name for sample in samples for annotation in sample.objects}
        class_names = list(dict.fromkeys(self.class_names.values())) or sorted(used_names, key=int)
        manifest = box_labels.build_detection_manifest(samples, missing, class_names)
        return replace(manifest, has_declared_classes=bool(self.class_names))


def is_yaml_config(file: str) -> bool:
    """Returns whether `file` has the key `names`, or `nc` and a split. A model definition has only `nc`."""
    prefix = annotation_io.read_file_prefix(file, 2**16)
    has_names, has_count, has_split = (
        re.search(_KEY_REGEX % key, prefix) for key in (b"names", b"nc", b"train|val")
    )
    return bool(has_names or (has_count and has_split))


def _parse_count(value: Any, key: str, file: str) -> int:
    if not re.fullmatch(r"\d{1,9}(\.0*)?", str(value)) or not 0 < float(value) <= _MAX_CLASS_COUNT:
        raise InputError(f"{file} needs an integer from 1 to {_MAX_CLASS_COUNT} in `{key}`, not {value!r}.")
    return int(float(value))


def _parse_class_names(content: dict[str, Any], file: str) -> dict[int, str]:
    """Returns the class names sorted by index, from a list, a mapping with string keys, or only `nc`."""
    if "names" not in content and "nc" in content:
        return {index: str(index) for index in range(_parse_count(content["nc"], "nc", file))}
    names = content.get("names")
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    pairs = names.items() if isinstance(names, dict) else ()
    if not pairs or not all(re.fullmatch(r"\d{1,9}", key) and isinstance(name, str) for key, name in pairs):
        raise InputError(f"{file} needs `names` as a list of class names, or as a map from indices to names.")
    if content.get("nc") and _parse_count(content["nc"], "nc", file) != len(pairs):
        raise InputError(f"{file} has `nc: {content['nc']}`, but {len(pairs)} `names`. Correct one of them.")
    return dict(sorted((int(key), annotation_io.parse_class_name(name)) for key, name in pairs))


def _parse_keypoint_shape(shape: Any, file: str) -> int:
    if not isinstance(shape, list) or len(shape) != 2:
        raise InputError(f"{file} needs `kpt_shape` as [keypoint count, 2 or 3], not {shape!r}.")
    return _parse_count(shape[0], "kpt_shape", file) * _parse_count(shape[1], "kpt_shape", file)


def _parse_split_paths(content: dict[str, Any]) -> dict[str, list[str]]:
    split_paths: dict[str, list[str]] = {}
    for key, value in content.items():
        if split := parse_split_name(key):
            for path in value if isinstance(value, list) else [value]:
                split_paths.setdefault(split, []).append(str(path).strip())
    return {split: paths for split, paths in split_paths.items() if any(paths)}


def _read_yaml_config(file: str) -> YoloConfig:
    content = annotation_io.read_yaml(file)
    if not isinstance(content, dict):
        raise InputError(f"{file} needs the keys train, val and names.")
    null_values = ("", "~", "null", "Null", "NULL", "None")
    content = {key.strip().lower(): value for key, value in content.items() if value not in null_values}
    keypoint_shape = content.get("kpt_shape")
    return YoloConfig(
        file,
        _parse_class_names(content, file),
        _parse_split_paths(content),
        root=str(content.get("path", "")),
        keypoint_value_count=_parse_keypoint_shape(keypoint_shape, file) if keypoint_shape else 0,
        has_polygons=content.get("task") in ("segment", "obb"),
    )


def _read_darknet_config(file: str, directory: DirectoryNode) -> YoloConfig | None:
    """Returns the config in an obj.data, or None if its class list or its training list is not beside it."""
    if not annotation_io.has_prefix_match(file, rb"(?m)^\s*names\s*="):
        return None
    pairs = (line.partition("=") for line in annotation_io.read_lines(file) if not line.startswith("#"))
    values = {key.strip(): value.strip().replace("\\", "/") for key, _, value in pairs}
    siblings = {os.path.basename(path): path for path in directory.other_files}
    names_file, train_file = (
        siblings.get(os.path.basename(values.get(key, ""))) for key in ("names", "train")
    )
    if not (names_file and train_file):
        return None
    split_paths = _parse_split_paths({key: values.get(key, "") for key in ("train", "valid")})
    return YoloConfig(file, class_lists.read_class_list(names_file), split_paths, names_file=names_file)


def _read_class_list_config(file: str) -> YoloConfig:
    lines = annotation_io.read_lines(file)
    if lines[:1] == [class_lists.IGNORE_NAME]:
        raise InputError(
            f"{file} starts with {class_lists.IGNORE_NAME}, which labelme does not number and YOLO tools do. "
            'Remove the lines before class 0, or start each line with its index, as in "1 cat".'
        )
    return YoloConfig(file, class_lists.parse_class_list(lines, file))


def list_yaml_configs(directories: Sequence[DirectoryNode]) -> list[str]:
    """Returns the paths of the YAML configs in `directories`."""
    files = (file for directory in directories for file in directory.find_files(".yaml", ".yml"))
    return list(filter(is_yaml_config, files))


def _read_yaml_configs(scan: ScanContext, directories: Sequence[DirectoryNode]) -> list[YoloConfig]:
    files = list_yaml_configs(directories)
    default_files = [file for file in files if get_stem(file).lower() in ("data", "dataset")]
    return list(map(_read_yaml_config, list(filter(scan.is_requested, files)) or default_files or files))


def _read_darknet_configs(directories: Sequence[DirectoryNode]) -> list[YoloConfig]:
    configs = (_read_darknet_config(file, node) for node in directories for file in node.find_files(".data"))
    return list(filter(None, configs))


def list_class_files(directories: Sequence[DirectoryNode]) -> list[str]:
    """Returns the paths of the class lists in `directories`."""
    files = (file for directory in directories for file in directory.other_files)
    return [
        file
        for file in files
        if file.endswith(".names") or os.path.basename(file).lower() in _CLASS_FILENAMES
    ]


def _read_class_list_configs(directories: Sequence[DirectoryNode]) -> list[YoloConfig]:
    configs = map(_read_class_list_config, list_class_files(directories))
    return [config for config in configs if config.class_names]


def _select_config(configs: list[YoloConfig]) -> YoloConfig:
    """Returns the first of the `configs` of one directory. Raises `InputError` if another contradicts it."""
    first, *others = configs
    for other in others:
        if other.class_names != first.class_names:
            raise InputError(f"{first.file} and {other.file} name different classes. Keep one.")
        if other.split_paths != first.split_paths:
            raise InputError(f"{first.file} and {other.file} state different splits. Keep one.")
    return first


class ConfigLoader:
    """Finds the config of each dataset in a tree, and reads the configs of each directory once."""

    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._read_yaml = functools.cache(lambda node: _read_yaml_configs(scan, [node]))

    def find_yaml_config(self, directory: DirectoryNode) -> YoloConfig | None:
        """Returns the data.yaml that `--data` names, or else the nearest one at or above `directory`, or None."""
        if self._scan.file and is_yaml_config(self._scan.file):
            return _read_yaml_config(self._scan.file)
        configs = next(filter(None, map(self._read_yaml, directory.walk_to_root())), None)
        return _select_config(configs) if configs else None

    @functools.cached_property
    def _distant_config(self) -> YoloConfig:
        """The config of the entire tree, because some repositories keep configs in a separate directory."""
        directories = self._scan.tree.directories
        configs = (
            _read_yaml_configs(self._scan, directories)
            or _read_darknet_configs(directories)
            or _read_class_list_configs(directories)
        )
        if not configs or any(config.class_names != configs[0].class_names for config in configs):
            return YoloConfig()
        return _select_config(configs)

    def find_config(self, label_directories: Sequence[DirectoryNode]) -> YoloConfig:
        """Returns the config for `label_directories`, or an empty one. A data.yaml overrides a nearer class list."""
        if config := self.find_yaml_config(label_directories[0]):
            return config
        for node in label_directories[0].walk_to_root():
            if (file := os.path.join(node.path, "data.yaml")) in node.other_files:
                raise InputError(f"{file} needs the key `names` or `nc`.")
        nearest_first = [*label_directories[0].walk_to_root(), *label_directories[1:]]
        for node in nearest_first:
            if configs := _read_darknet_configs([node]):
                return _select_config(configs)
        for node in nearest_first:
            if configs := self._read_yaml(node) or _read_class_list_configs([node]):
                return _select_config(configs)
        return self._distant_config


def find_yaml_config(scan: ScanContext, directory: DirectoryNode) -> YoloConfig | None:
    """Returns the result of `ConfigLoader.find_yaml_config`, for a single lookup."""
    return ConfigLoader(scan).find_yaml_config(directory)
