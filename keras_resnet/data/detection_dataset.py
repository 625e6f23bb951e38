"""A split of images with bounding boxes, independent of the annotation format."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from keras_resnet.data import class_matching
from keras_resnet.data.formats.box_labels import AnnotatedImage
from keras_resnet.data.image_dataset import Split, hash_values
from keras_resnet.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class DetectionDataset:
    """A `LabeledSplit` with boxes. The label of each of `images` is its index in `samples`."""

    images: Split
    samples: Sequence[AnnotatedImage]
    class_names: Sequence[str]
    category_ids: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.samples)

    def compute_fingerprint(self) -> str:
        boxes = [[(box.name, box.box, box.crowd) for box in sample.objects] for sample in self.samples]
        return hash_values(self.images.compute_fingerprint(), repr(boxes))

    def compute_content_digest(self) -> str:
        return f"{self.compute_fingerprint()}:{self.images.compute_content_digest()}"

    def remap_labels(self, class_names: Sequence[str]) -> Self:
        used_names = sorted({box.name for sample in self.samples for box in sample.objects})
        indices = class_matching.match_class_names(used_names, class_names)
        name_map = {name: class_names[index] for name, index in zip(used_names, indices, strict=True)}
        samples = [
            replace(sample, objects=[box._replace(name=name_map[box.name]) for box in sample.objects])
            for sample in self.samples
        ]
        category_ids = {name_map.get(name, name): value for name, value in self.category_ids.items()}
        return replace(self, samples=samples, class_names=class_names, category_ids=category_ids)

    def split_train_val(self, key: str, fraction: float) -> tuple[Self, Self]:
        """Raises `InputError`. Only records reach this, since files are split as a `Manifest`."""
        raise InputError(f"{key} needs a validation or test split.")

    def select_subset(self, mask: np.ndarray) -> Self:
        index_map = np.maximum(np.cumsum(mask, dtype=np.int32) - 1, 0)
        images = self.images.select_subset(mask).map_label_indices(index_map, self.images.class_names)
        return replace(self, images=images, samples=list(itertools.compress(self.samples, mask)))
