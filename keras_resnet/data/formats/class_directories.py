"""Classification datasets with one directory per class, with or without split directories.

Any directory of directories could be read this way, so a candidate needs evidence: the directory names must be
plausible class names, and the layout must not suggest another meaning.
"""

import collections
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from keras_resnet.data import class_matching, split_names
from keras_resnet.data.formats import file_tree
from keras_resnet.data.formats.candidates import DatasetCandidate, ScanContext, make_lazy_reader
from keras_resnet.data.formats.file_tree import DirectoryNode, has_any_word, has_only_words, is_role_name
from keras_resnet.data.manifest import Manifest
from keras_resnet.data.split_names import ALL_SPLIT, find_split_in_name, parse_split_name
from keras_resnet.utils.errors import format_truncated

# A directory with less than this fraction of its siblings' image count is negligible.
_MIN_IMAGE_FRACTION = 0.1
# Subdirectories that divide a class by date or into numbered batches.
_DATE_OR_BATCH_PATTERN = re.compile(
    r"(?<![n\d])(19|20)\d\d|^(batch|day|session|part|set|run|lot|cam|camera)\W?_?\d+$", re.IGNORECASE
)

# The (class name, directory) pairs of one split.
ClassDirectories = list[tuple[str, DirectoryNode]]
# The directory that holds each split's classes, by the name of the split directory.
ClassRoots = dict[str, DirectoryNode]


def _list_classes(directory: DirectoryNode) -> ClassDirectories:
    return [(child.name, child) for child in directory.children]


def _count_images(directories: Iterable[DirectoryNode]) -> int:
    return sum(directory.image_count for directory in directories)


def _read_split(classes: ClassDirectories, unlabeled_images: list[str]) -> Manifest:
    """Returns a manifest of all files regardless of suffix, because validation identifies images by content."""
    names = [name for name, _ in classes]
    file_lists = [directory.list_all_files() for _, directory in classes]
    canonical_names, notes = class_matching.merge_name_variants(names, list(map(len, file_lists)))
    by_class: dict[str, list[str]] = collections.defaultdict(list)
    for name, files in zip(names, file_lists, strict=True):
        by_class[canonical_names[name]] += files
    class_names = sorted(by_class)
    paths = [path for name in class_names for path in by_class[name]]
    labels = np.arange(len(class_names), dtype=np.int32).repeat([len(by_class[name]) for name in class_names])
    skipped = dict.fromkeys(unlabeled_images, "not in a class directory")
    return Manifest(paths, labels, class_names, left_out=skipped, notes=notes)


def _build_candidate(
    root: DirectoryNode, splits: dict[str, ClassDirectories] | None = None, warning: str = ""
) -> DatasetCandidate:
    """Returns the candidate for `splits`. By default, the children of `root` are the classes of a single split."""
    splits = splits or {ALL_SPLIT: _list_classes(root)}
    parents = {split: classes[0][1].parent or root for split, classes in splits.items()}
    all_classes = [pair for classes in splits.values() for pair in classes]
    directories = [directory for _, directory in all_classes]
    class_names = dict.fromkeys(name for name, directory in all_classes if directory.image_count)
    return DatasetCandidate(
        "folders",
        "classification",
        images=[path for directory in directories for path in directory.list_all_images()],
        sources=[root.path, *(parent.path for parent in parents.values() if parent is not root)],
        splits={name: make_lazy_reader(_read_split, splits[name], parents[name].images) for name in splits},
        detail=f"the classes {format_truncated(class_names)}",
        warning=warning or _get_annotation_warning(directories),
        is_fallback=_is_augmented(root),
        dataset_root=root.path,
    )


def _get_annotation_warning(classes: list[DirectoryNode]) -> str:
    """Returns a warning if image-free subdirectories of `classes` hold many files, or else ""."""
    imageless_nodes = [node for directory in classes for node in directory.walk() if not node.image_count]
    file_count = sum(len(node.other_files) for node in imageless_nodes if node not in classes)
    if file_count > 3 and 3 * file_count > _count_images(classes):
        return f"the directories also hold {file_count} files that may be annotations"
    return ""


def _skip_wrappers(directory: DirectoryNode) -> DirectoryNode:
    """Descends through single-child directories, such as those created by extracting an archive."""
    while len(children := directory.children) == 1 and not children[0].images and children[0].children:
        directory = children[0]
    return directory


def _is_class_directory(directory: DirectoryNode) -> bool:
    name = directory.name
    siblings = directory.parent.image_children if directory.parent else []
    if is_role_name(name):
        return has_only_words(name, file_tree.AMBIGUOUS_ROLE_WORDS) and _is_like_siblings(directory, siblings)
    if has_only_words(name, file_tree.AMBIGUOUS_AUXILIARY_WORDS):
        return all(directory.image_count >= _MIN_IMAGE_FRACTION * node.image_count for node in siblings)
    if has_any_word(name, file_tree.CONTAINER_WORDS):  # "cat_data" may be a class, but "pet_data" is not.
        return bool(directory.images) and len(siblings) > 1
    return bool(directory.images) or not _contains_dataset(directory)


def _is_like_siblings(directory: DirectoryNode, siblings: list[DirectoryNode]) -> bool:
    """Returns whether `directory` directly holds a number of images comparable to a sibling class."""
    role_words = file_tree.MASK_WORDS | file_tree.VARIANT_WORDS
    return not find_split_in_name(directory.name) and any(
        len(directory.images) >= _MIN_IMAGE_FRACTION * len(sibling.images)
        for sibling in siblings
        if sibling.images and not (is_role_name(sibling.name) or has_only_words(sibling.name, role_words))
    )


def _contains_dataset(directory: DirectoryNode) -> bool:
    return bool(_find_split_directories(directory)) or any(
        has_only_words(child.name, file_tree.CONTAINER_WORDS) and len(child.image_children) > 1
        for child in directory.image_children
    )


def _is_augmented(directory: DirectoryNode) -> bool:
    """Returns whether the path indicates augmented copies, which would leak across a train/validation split."""
    return any(has_any_word(part, {"augmented"}) for part in directory.parts)


def _find_class_root(split_directory: DirectoryNode) -> DirectoryNode | None:
    """Returns the directory whose children are the split's classes, or None if the split has no classes."""
    directory = split_directory
    while len(children := directory.image_children) == 1 and not children[0].images:
        child = children[0]
        if len(child.image_children) < 2 and not (is_role_name(child.name) or find_split_in_name(child.name)):
            break
        directory = child
    if len(children) == 1:
        name = children[0].name
        if find_split_in_name(name) == find_split_in_name(split_directory.name) or name.lower() == "unknown":
            return None
    class_count = sum(not is_role_name(child.name) for child in children)
    return directory if 2 * class_count > len(children) else None


def _find_split_directories(directory: DirectoryNode) -> ClassRoots:
    """Returns the class root of each subdirectory that is a split, keyed by the subdirectory's name.

    A "train" that directly holds images is a class, and so is a "steam_train" with no other split beside it.
    """
    children = [child for child in directory.image_children if find_split_in_name(child.name)]
    class_roots = {child.name: root for child in children if (root := _find_class_root(child))}
    if len({find_split_in_name(child.name) for child in children}) > 1:
        return class_roots
    return {name: root for name, root in class_roots.items() if parse_split_name(name) or is_role_name(name)}


def _group_splits(roots: ClassRoots) -> list[dict[str, ClassDirectories]]:
    """Groups class roots, keyed by split directory name, into the splits of one or more datasets."""
    return split_names.group_into_datasets({(name,): _list_classes(root) for name, root in roots.items()})


def _build_split_candidates(directory: DirectoryNode, class_roots: ClassRoots) -> list[DatasetCandidate]:
    others = [child for child in directory.image_children if not find_split_in_name(child.name)]
    classes = [child for child in others if child.images and _is_class_directory(child)]
    if len(class_roots) == 1 and _count_images(classes) > _MIN_IMAGE_FRACTION * directory.image_count:
        [(name, class_root)] = class_roots.items()
        warning = f"{name} may be a split or a class, beside class directories"
        return [_build_candidate(root, warning=warning) for root in (class_root, directory)]
    candidates = [_build_candidate(directory, splits) for splits in _group_splits(class_roots)]
    return candidates + _search_all(others)


def _find_per_class_splits(classes: list[DirectoryNode]) -> dict[str, ClassDirectories]:
    """Returns the splits of a CLASS/SPLIT layout (cats/train, cats/test), or {} unless every class follows it."""
    splits = collections.defaultdict(list)
    for directory in classes:
        for child in directory.image_children:
            if not (split := parse_split_name(child.name)):
                return {}
            splits[split].append((directory.name, child))
    return {} if any(directory.images for directory in classes) else dict(splits)


def _is_class_subdivision(name: str) -> bool:
    """Returns whether a subdirectory divides a class by role, split, date, batch or image variant."""
    has_role = is_role_name(name) or has_only_words(name, file_tree.VARIANT_WORDS)
    return has_role or bool(find_split_in_name(name) or _DATE_OR_BATCH_PATTERN.search(name))


def _get_layout_warning(directory: DirectoryNode, classes: list[DirectoryNode]) -> str:
    """Returns a reason why `classes` may not be class directories, or ""."""
    image_count = _count_images(classes)
    split_directories = [child for child in classes if find_split_in_name(child.name)]
    split_count = len({find_split_in_name(child.name) for child in split_directories})
    if split_count > 1 and 2 * _count_images(split_directories) > image_count:
        return "the directories are named like splits"
    nested_names = (node.name for child in classes if not child.images for node in child.image_children)
    counts = collections.Counter(name.casefold() for name in nested_names if not _is_class_subdivision(name))
    repeated = [name for name, count in counts.items() if 2 * count > len(classes)]
    if len(repeated) > 1:
        return f"the directories have the same subdirectories, which may be the classes: {format_truncated(repeated)}"
    ignored = [node for node in directory.children if find_split_in_name(node.name) or _is_augmented(node)]
    if 2 * image_count < directory.image_count - _count_images(ignored):
        return "most of the images are not in the class directories"
    return ""


def _search_directory(directory: DirectoryNode) -> list[DatasetCandidate]:
    """Returns the candidates in `directory` and its descendants."""
    directory = _skip_wrappers(directory)
    if class_roots := _find_split_directories(directory):
        return _build_split_candidates(directory, class_roots)
    children = directory.image_children
    classes = list(filter(_is_class_directory, children))
    if len(classes) < 2 or all(has_only_words(child.name, file_tree.VARIANT_WORDS) for child in classes):
        return _search_all(children)
    warning = _get_layout_warning(directory, classes)
    if warning and all(find_split_in_name(child.name) for child in classes):
        return _search_all(children)

    non_classes = set(children) - set(classes)
    unsplit_classes = [(child.name, child) for child in directory.children if child not in non_classes]
    splits = _find_per_class_splits(classes) or {ALL_SPLIT: unsplit_classes}
    candidate = _build_candidate(directory, splits, warning)
    if non_classes:  # "--labels folders" would treat these as classes too.
        candidate = replace(candidate, cli_flags={"labels": "."})
    # A child whose subdirectories hold nearly all the images may be the dataset root.
    threshold = (1 - _MIN_IMAGE_FRACTION) * len(candidate.images)
    dominant = {child for child in classes if not child.images and child.image_count > threshold}
    nested_roots = [child for child in children if warning or child in non_classes or child in dominant]
    return [candidate, *_search_all(nested_roots)]


def _search_all(directories: list[DirectoryNode]) -> list[DatasetCandidate]:
    return [candidate for directory in directories for candidate in _search_directory(directory)]


def _build_forced_candidates(directory: DirectoryNode) -> list[DatasetCandidate]:
    """Returns candidates that treat every subdirectory as a class or a split, whatever its name."""
    children = directory.children
    class_roots = {node.name: node for node in children if find_split_in_name(node.name) and node.children}
    if len(class_roots) > 1 or (class_roots and not any(child.images for child in children)):
        candidates = [_build_candidate(directory, splits) for splits in _group_splits(class_roots)]
    else:
        candidates = [_build_candidate(directory)] if children else []
    return [replace(candidate, warning="") for candidate in candidates]


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the class-directory datasets in the tree."""
    root = _skip_wrappers(scan.tree.root)
    candidates = _search_directory(root)
    if scan.options.labels == "folders":
        at_root = [item for item in candidates if item.dataset_root == root.path and not item.warning]
        return at_root if at_root and _find_split_directories(root) else _build_forced_candidates(root)
    if not candidates and not root.images and len(root.image_children) == 1:
        [child] = root.image_children  # A single class is enough for evaluation.
        if _is_class_directory(child) and not find_split_in_name(child.name):
            return [replace(_build_candidate(root), is_fallback=True)]
    return candidates
