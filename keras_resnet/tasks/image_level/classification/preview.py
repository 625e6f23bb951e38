"""Class labels in `inspect --preview`. This module must import without Keras."""

from collections.abc import Iterator, Sequence

from PIL import Image

from keras_resnet.data.manifest import Manifest
from keras_resnet.tasks.preview import CaptionItem, RenderedLabel, TaskPreview


class ClassificationPreview(TaskPreview):
    """Names the class of each image."""

    task_name = "classification"

    def iter_strata(self, manifest: Manifest) -> Iterator[list[int]]:
        return ([class_index] for class_index in manifest.labels.tolist())

    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        return RenderedLabel([CaptionItem(int(manifest.labels[index]))])


PREVIEW = ClassificationPreview()
