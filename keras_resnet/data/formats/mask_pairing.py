"""Pairs images with the masks that have their names, in the same directory or in a parallel one."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_resnet.data.formats import file_tree, mask_sniffing
from keras_resnet.data.formats.file_tree import DirectoryNode, get_stem
from keras_resnet.data.formats.mask_sniffing import LOSSLESS_SUFFIXES, is_mostly_masks, is_possible_mask
from keras_resnet.data.split_names import ALL_SPLIT, get_non_split_words, infer_path_split

_MASK_WORDS_REGEX = "|".join(sorted(file_tree.MASK_WORDS | {"l", "m"}))
_MASK_AFFIX_PATTERN = re.compile(
    rf"^({_MASK_WORDS_REGEX})([-_. ]|$)|[-_. ]({_MASK_WORDS_REGEX})(_\d+)?$|(?<=\d)mask$|^mask(?=\d)"
)
_IMAGE_AFFIX_PATTERN = re.compile(r"^(image|img)([-_. ]?(?=\d)|$)|[-_. ](image|img|sat)$")
_IMAGE_OR_MASK_WORDS = file_tree.MASK_WORDS | file_tree.IMAGE_WORDS | {"class"}
_MAX_PARTNER_COUNT = 8
_MAX_UNNAMED_SIBLING_COUNT = 3
_ANY_NAME = "*"  # The variant of the masks that belong to the only image of a case, whatever their names.

type MasksByImage = dict[str, list[str]]


class MaskPairing(NamedTuple):
    """The masks of one directory that share a `variant` (their affix and file suffix), with their images."""

    mask_directory: DirectoryNode
    image_directory: DirectoryNode
    variant: tuple[str, str]
    masks_by_image: MasksByImage

    @property
    def layout(self) -> tuple[object, ...]:
        """The depth and the words that distinguish the two directories, which all splits and cases share."""
        masks, images = self.mask_directory.parts, self.image_directory.parts
        mask_words, image_words = (set(get_non_split_words("/".join(parts))) for parts in (masks, images))
        return len(masks), frozenset(mask_words - image_words), frozenset(image_words - mask_words)


def _split_mask_affix(stem: str) -> tuple[str, str]:
    """Returns `stem` without its mask affixes, and those affixes without an object's number."""
    affixes = "".join(match[0] for match in _MASK_AFFIX_PATTERN.finditer(stem))
    return _MASK_AFFIX_PATTERN.sub("", stem), re.sub(r"_\d+$", "", affixes)


def _match_names(images: Sequence[str], masks: Sequence[str]) -> dict[tuple[str, str], MasksByImage]:
    """Returns the masks of each image, by variant. A mask belongs to the image with the most similar name."""
    by_stem, by_short_stem = collections.defaultdict(list), collections.defaultdict(list)
    for image in images:
        stem = get_stem(image).lower()
        by_stem[stem].append(image)
        by_short_stem[_IMAGE_AFFIX_PATTERN.sub("", stem)].append(image)
    variants: dict[tuple[str, str], MasksByImage] = collections.defaultdict(dict)
    for mask in masks:
        stem, suffix = os.path.splitext(os.path.basename(mask).lower())
        short_stem, affix = _split_mask_affix(stem)
        is_lossless = suffix in LOSSLESS_SUFFIXES
        # Of the files with one stem in one directory, only a lossless one can be a mask.
        same_name = [path for path in by_stem.get(stem, ()) if path != mask]
        if same_name and (mask not in by_stem[stem] or (is_lossless and not affix)):
            matches, affix = same_name, ""
        elif affix or mask not in by_stem.get(stem, ()):
            matches = by_stem.get(short_stem) or by_short_stem.get(
                _IMAGE_AFFIX_PATTERN.sub("", short_stem), []
            )
        else:
            matches = []
        for image in matches:
            variants[affix, suffix].setdefault(image, []).append(mask)
    return variants


def _count_masks(pairings: Sequence[MaskPairing]) -> int:
    return sum(len(masks) for pairing in pairings for masks in pairing.masks_by_image.values())


def _match_directories(masks: DirectoryNode, images: DirectoryNode) -> list[MaskPairing]:
    variants = _match_names(images.images, masks.images)
    is_case = len(images.images) == 1 and images.parent is masks.parent and _has_standard_names(masks, images)
    if is_case and not variants:
        variants = {(_ANY_NAME, ""): {images.images[0]: masks.images}}
    return [MaskPairing(masks, images, variant, pairs) for variant, pairs in variants.items()]


def _match_within_directory(directory: DirectoryNode) -> list[MaskPairing]:
    sample = directory.images[:20] + directory.images[-20:]
    has_affix = any(_MASK_AFFIX_PATTERN.search(get_stem(path).lower()) for path in sample)
    if not has_affix and len({os.path.splitext(path)[1] for path in sample}) == 1:
        return []
    pairings = _match_directories(directory, directory)
    return pairings if 4 * _count_masks(pairings) > len(directory.images) else []


def _has_mask_name(directory: DirectoryNode) -> bool:
    return any(file_tree.has_any_word(part, file_tree.MASK_WORDS) for part in directory.parts[-3:])


def _has_standard_names(masks: DirectoryNode, images: DirectoryNode) -> bool:
    has_image_name = file_tree.has_only_words(images.name, file_tree.IMAGE_WORDS)
    return masks is not images and has_image_name and _has_mask_name(masks)


def _can_hold_masks(directory: DirectoryNode) -> bool:
    """Returns whether `directory` has a mask-like name, or has lossless files and few siblings."""
    if _has_mask_name(directory):
        return True
    if not (directory.parent and directory.images[0].lower().endswith(LOSSLESS_SUFFIXES)):
        return False
    siblings = (node for node in directory.parent.children if node.image_count)
    return next(itertools.islice(siblings, _MAX_UNNAMED_SIBLING_COUNT, None), None) is None


def _list_directory_keys(directory: DirectoryNode) -> list[tuple[object, ...]]:
    """Returns keys that parallel directories share: the path without role words, and without each component."""
    parts = directory.parts
    words = [word for word in get_non_split_words("/".join(parts)) if word not in _IMAGE_OR_MASK_WORDS]
    partial_paths = [(parts[:index], parts[index + 1 :]) for index in reversed(range(len(parts)))]
    return [(infer_path_split(parts), *words), *partial_paths]


def _iter_name_pairings(directories: Sequence[DirectoryNode]) -> Iterator[MaskPairing]:
    """Yields the pairings that names suggest. Those of one mask directory are in order of likelihood."""
    directories_by_key = collections.defaultdict(list)
    for directory in directories:
        for key in _list_directory_keys(directory):
            directories_by_key[key].append(directory)
    for directory in directories:
        yield from _match_within_directory(directory)
        if not _can_hold_masks(directory):
            continue
        splits = (infer_path_split(directory.parts), ALL_SPLIT)
        neighbors = (directories_by_key[key][:_MAX_PARTNER_COUNT] for key in _list_directory_keys(directory))
        for other in dict.fromkeys(itertools.chain.from_iterable(neighbors)):
            if other.parts != directory.parts and infer_path_split(other.parts) in splits:
                pairings = _match_directories(directory, other)
                if 2 * _count_masks(pairings) > len(directory.images):
                    yield from pairings
                    if _has_standard_names(directory, other):
                        break


def _is_plausible(pairings: list[MaskPairing]) -> bool:
    """Returns whether a sample of the files confirms `pairings`, which share their layout and variant."""
    first = pairings[0]
    images = [image for pairing in pairings for image in pairing.masks_by_image]
    masks = [mask for pairing in pairings for paths in pairing.masks_by_image.values() for mask in paths]
    if first.variant[0] == _ANY_NAME and len(masks) > len(images):
        # Names that recur in the cases, such as liver.png and kidney.png, are classes or annotators.
        stems = [re.sub(r"[\W\d_]+", "", get_stem(mask)) for mask in masks]
        if len(pairings) == 1 or 1 < len(set(stems)) < len(stems) / 2:
            return False
    if _has_standard_names(first.mask_directory, first.image_directory):
        return is_mostly_masks(masks, is_possible_mask)
    is_named = first.variant[0] or _has_mask_name(first.mask_directory)
    is_mask = is_possible_mask if is_named else mask_sniffing.is_mask_like
    return is_mostly_masks(masks, is_mask) and not is_mostly_masks(images, is_possible_mask)


def find_mask_pairings(directories: Sequence[DirectoryNode]) -> list[MaskPairing]:
    """Returns the pairings among `directories`, which have images. Files are sampled once for each layout."""
    pairings = list(_iter_name_pairings(directories))
    keys = [(pairing.layout, pairing.variant) for pairing in pairings]
    groups = collections.defaultdict(list)
    for key, pairing in zip(keys, pairings, strict=True):
        groups[key].append(pairing)
    is_plausible = functools.cache(lambda key: _is_plausible(groups[key]))
    partners: dict[DirectoryNode, DirectoryNode] = {}
    confirmed = []
    for key, pairing in zip(keys, pairings, strict=True):
        partner = partners.get(pairing.mask_directory, pairing.image_directory)
        if partner is pairing.image_directory and is_plausible(key):
            partners[pairing.mask_directory] = partner
            confirmed.append(pairing)
    return confirmed
