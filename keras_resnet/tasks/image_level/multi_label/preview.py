"""Label sets in `inspect --preview`. This module must import without Keras."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from keras_resnet.data.manifest import Manifest
from keras_resnet.tasks.preview import CaptionItem, RenderedLabel, TaskPreview


class MultiLabelPreview(TaskPreview):
    """Names the positive classes of each image."""

    task_name = "multi_label"

    def iter_strata(self, manifest: Manifest) -> Iterator[list[int]]:
        return (np.flatnonzero(row).tolist() for row in manifest.labels)

    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        items = list(map(CaptionItem, np.flatnonzero(manifest.labels[index]).tolist()))
        return RenderedLabel(items, "" if items else "no label")


PREVIEW = MultiLabelPreview()
