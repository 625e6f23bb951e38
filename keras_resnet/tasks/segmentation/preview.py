"""Masks in `inspect --preview`. This module must import without Keras."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from PIL import Image

from keras_resnet.data.formats.mask_encoding import IGNORE_INDEX
from keras_resnet.data.manifest import Manifest
from keras_resnet.tasks.preview import CaptionItem, RenderedLabel, TaskPreview
from keras_resnet.tasks.segmentation import mask_rendering


def _format_fraction(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.001 else "<0.1%"


class SegmentationPreview(TaskPreview):
    """Blends each mask with a copy of its image, and hatches the unscored pixels."""

    task_name = "segmentation"
    legend_title = "Pixels per class"
    unscored_label, unscored_css_class = "not scored", "hatched"
    thumbnail_size = 320
    column_width, grid_css_class = 420, ""
    min_sample_count, max_sample_count = 6, 24

    def iter_strata(self, manifest: Manifest) -> Iterator[list[Hashable]]:
        for mask in manifest.labels:
            unscored = ["unscored"] if mask.count_unscored_pixels() else []
            yield [*np.flatnonzero(mask.count_pixels_by_class()).tolist(), *unscored]

    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        mask = manifest.labels[index].load_class_indices()
        fractions = np.array(Image.fromarray(mask).histogram()) / mask.size
        class_indices = np.flatnonzero(fractions[:IGNORE_INDEX]).tolist()
        class_indices.sort(key=lambda class_index: -fractions[class_index])
        items = [
            CaptionItem(class_index, _format_fraction(fractions[class_index]))
            for class_index in class_indices
        ]
        remark = f"{_format_fraction(fractions[IGNORE_INDEX])} not scored" if fractions[IGNORE_INDEX] else ""
        color_map = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
        color_map[: len(legend_indices)] = np.mod(legend_indices, IGNORE_INDEX)
        mask = color_map[mask_rendering.resize_keeping_rare_classes(mask, thumbnail.size)]
        overlay = mask_rendering.overlay_mask(thumbnail.convert("L").convert("RGB"), mask)
        return RenderedLabel(items, remark, overlay=mask_rendering.draw_ignored_pixels(overlay, mask))

    def get_css_color(self, legend_index: int) -> str:
        return mask_rendering.get_css_color(legend_index % IGNORE_INDEX)

    def count_unscored(self, manifest: Manifest) -> int:
        return sum(mask.count_unscored_pixels() for mask in manifest.labels)


PREVIEW = SegmentationPreview()
