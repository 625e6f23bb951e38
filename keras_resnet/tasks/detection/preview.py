"""Bounding boxes in `inspect --preview`. This module must import without Keras."""

import collections
from collections.abc import Hashable, Iterator, Sequence

from PIL import Image

from keras_resnet.data.formats.box_labels import GroundTruthBox
from keras_resnet.data.manifest import Manifest
from keras_resnet.tasks.preview import BoxOutline, CaptionItem, RenderedLabel, TaskPreview

_MAX_DRAWN_BOXES = 200


def _get_box_flag(annotation: GroundTruthBox) -> str:
    if annotation.crowd:
        return "crowd"
    return "difficult" if annotation.difficult else ""


class DetectionPreview(TaskPreview):
    """Outlines each box. The samples also cover crowds, difficult boxes and images without objects."""

    task_name = "detection"
    legend_title = "Boxes per class"
    unscored_label, unscored_css_class = "of which crowd or difficult (not scored)", "dashed"
    thumbnail_size = 448
    column_width, grid_css_class = 320, ""
    min_sample_count, max_sample_count = 6, 30

    def iter_strata(self, manifest: Manifest) -> Iterator[list[Hashable]]:
        index_by_name = {name: index for index, name in enumerate(manifest.class_names)}
        for sample in manifest.labels:
            flags = [_get_box_flag(annotation) for annotation in sample.objects if not annotation.is_scored]
            yield [*(index_by_name[annotation.name] for annotation in sample.objects), *flags]

    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        index_by_name = {name: index for index, name in enumerate(manifest.class_names)}
        boxes = [
            BoxOutline(index_by_name[annotation.name], annotation.box, _get_box_flag(annotation))
            for annotation in manifest.labels[index].objects
        ]
        class_counts = collections.Counter(box.class_index for box in boxes)
        items = [
            CaptionItem(class_index, f"\N{MULTIPLICATION SIGN}{count:,}")
            for class_index, count in class_counts.most_common()
        ]
        flag_counts = collections.Counter(box.flag for box in boxes if box.flag)
        remarks = [f"{count:,} {flag}" for flag, count in flag_counts.items()]
        if len(boxes) > _MAX_DRAWN_BOXES:
            remarks.append(f"{_MAX_DRAWN_BOXES} of {len(boxes):,} boxes are drawn")
        return RenderedLabel(items, ", ".join(remarks) if boxes else "no objects", boxes[:_MAX_DRAWN_BOXES])

    def count_unscored(self, manifest: Manifest) -> int:
        return sum(not annotation.is_scored for sample in manifest.labels for annotation in sample.objects)


PREVIEW = DetectionPreview()
