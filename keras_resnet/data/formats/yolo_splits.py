"""Resolution of the splits that a YOLO config states, as image directories or image lists, to images in the tree."""

import collections
import os
from dataclasses import dataclass, field

from keras_resnet.data.formats import annotation_io
from keras_resnet.data.formats.candidates import ScanContext
from keras_resnet.data.formats.yolo_config import YoloConfig
from keras_resnet.data.split_names import ALL_SPLIT, infer_path_split
from keras_resnet.utils.errors import InputError, format_truncated

_SPLIT_PRECEDENCE = ("train", "validation", "test")


@dataclass(frozen=True)
class ListedSplits:
    """The splits that a config states.

    Attributes:
        split_by_image: The split of each listed image.
        missing: For each split, the reason for each listed image that does not exist.
        list_files: The image lists that were read.
        notes: Messages to log.
    """

    split_by_image: dict[str, str] = field(default_factory=dict)
    missing: dict[str, dict[str, str]] = field(default_factory=dict)
    list_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _join_path(*paths: str) -> str:
    return os.path.normpath(os.path.join(*(path.replace("\\", "/") for path in paths)))


def _find_location(scan: ScanContext, config: YoloConfig, split_path: str, locations: set[str]) -> str | None:
    """Returns the member of `locations` that `split_path` refers to, or None.

    Ultralytics' rules come first. A path from another machine is then matched by its longest suffix.
    """
    config_directory = os.path.dirname(config.file)
    bases = (config_directory, scan.tree.root.path)
    for base in bases:
        for path in (split_path, split_path.removeprefix("../")):
            if (location := _join_path(base, config.root, path)) in locations:
                return location
    parts = [part for part in _join_path(config.root, split_path).lower().split(os.sep) if part.strip(".")]
    split = infer_path_split(_join_path(split_path).split(os.sep))
    for start in range(len(parts)):
        # The suffix must still name the split, or train/images would also match val/images.
        if split not in (ALL_SPLIT, infer_path_split(parts[start:])):
            break
        suffix = os.sep + os.sep.join(parts[start:])
        matches = sorted(location for location in locations if location.lower().endswith(suffix))
        adjacent = [path for path in matches if path.lower() == config_directory.lower() + suffix]
        # A last component such as "images" does not identify a directory elsewhere in the tree.
        if adjacent or (0 < start == len(parts) - 1 and split == ALL_SPLIT):
            matches = adjacent
        matches = [path for path in matches if path.startswith(config_directory + os.sep)] or matches
        if len(matches) > 1:
            raise InputError(
                f"In {config.file}, {split_path} may be {format_truncated(matches, 3)}. Correct it."
            )
        if matches:
            return matches[0]
    return None


def read_image_list(scan: ScanContext, file: str) -> tuple[list[str], dict[str, str]]:
    """Returns the images that the text file `file` lists, and the reason for each line without an image."""
    names = [line for line in annotation_io.read_lines(file, "table") if not line.startswith("# ")]
    images = set(scan.tree.root.list_all_images())
    exact_paths = {name: _join_path(os.path.dirname(file), name) for name in names}
    other_names = [name for name in names if exact_paths[name] not in images]
    other_paths, ambiguity_error = scan.resolver.resolve_paths(other_names, scan.tree.to_parts(file))
    if ambiguity_error:
        raise InputError(f"In {file}, {ambiguity_error}")
    paths = exact_paths | dict(zip(other_names, other_paths, strict=True))
    missing = {f"{file}: {name}": "the image is missing" for name, path in paths.items() if not path}
    return list(filter(None, paths.values())), missing


def _assign_images(images_by_split: dict[str, set[str]], file: str, splits: ListedSplits) -> None:
    """Fills `splits.split_by_image`. An image in two splits goes to the smaller, so that none is in both."""
    names = sorted(
        images_by_split, key=lambda name: (len(images_by_split[name]), _SPLIT_PRECEDENCE.index(name))
    )
    for split in names:
        owners = (splits.split_by_image.setdefault(image, split) for image in images_by_split[split])
        for owner, count in sorted(collections.Counter(owners).items()):
            if owner != split:
                splits.notes.append(
                    f"{file} lists {count} images for {owner} and {split}. They are used for {owner}."
                )


def resolve_splits(scan: ScanContext, config: YoloConfig) -> ListedSplits:
    """Returns the splits that `config` states.

    Raises:
        InputError: If a path has no images. As in Ultralytics, the test split is optional.
    """
    if not config.split_paths:
        return ListedSplits()
    directories = {node.path: node for node in scan.tree.directories}
    list_files = (file for node in scan.tree.directories for file in node.other_files)
    filenames = {
        os.path.basename(_join_path(path)).lower() for paths in config.split_paths.values() for path in paths
    }
    locations = {*directories, *(file for file in list_files if os.path.basename(file).lower() in filenames)}
    splits, images_by_split = ListedSplits(), collections.defaultdict(set)
    for split, split_paths in config.split_paths.items():
        for split_path in split_paths:
            location, images = _find_location(scan, config, split_path, locations), []
            if location in directories:
                images = directories[location].list_all_images()
            elif location:
                images, missing = read_image_list(scan, location)
                splits.missing.setdefault(split, {}).update(missing)
                splits.list_files.append(location)
            message = f"{config.file} has {split_path} as its {split} split, but no images are there."
            if images:
                images_by_split[split].update(images)
            elif split == "test":
                splits.notes.append(message)
            else:
                raise InputError(
                    f"{message} Correct or remove the path. It must be inside {scan.tree.root.path}."
                )
    _assign_images(images_by_split, config.file, splits)
    return splits
