"""Regression targets in `inspect --preview`. This module must import without Keras."""

from collections.abc import Hashable, Sequence

import numpy as np
from PIL import Image

from keras_resnet.data.formats.split_statistics import compute_class_stats
from keras_resnet.data.manifest import Manifest
from keras_resnet.report.sections import format_quantity
from keras_resnet.tasks.preview import CaptionItem, RenderedLabel, TaskPreview


class RegressionPreview(TaskPreview):
    """Shows the target values. The samples cover each target's extremes and the first target's deciles."""

    task_name = "regression"
    legend_title = "Target ranges"

    def iter_strata(self, manifest: Manifest) -> list[list[Hashable]]:
        ranks = manifest.labels[:, 0].argsort(kind="stable").argsort()
        strata: list[list[Hashable]] = [[decile] for decile in (10 * ranks // len(ranks)).tolist()]
        for target_index, values in enumerate(np.transpose(manifest.labels)):
            strata[values.argmin()].append((target_index, "min"))
            strata[values.argmax()].append((target_index, "max"))
        return strata

    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        values = map(format_quantity, manifest.labels[index].tolist())
        return RenderedLabel([CaptionItem(target_index, value) for target_index, value in enumerate(values)])

    def get_css_color(self, legend_index: int) -> str:
        return ""

    def format_class_stats(self, manifest: Manifest) -> list[str]:
        stats = compute_class_stats(self.task_name, manifest).values()
        return [f"{format_quantity(row['min'])} to {format_quantity(row['max'])}" for row in stats]


PREVIEW = RegressionPreview()
