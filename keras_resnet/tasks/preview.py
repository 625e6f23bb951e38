"""The interface by which a task shows its labels in `inspect --preview`. Must not import Keras."""

import abc
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from keras_resnet.analysis.visualization import compute_label_color
from keras_resnet.data.formats.box_labels import Box
from keras_resnet.data.formats.split_statistics import compute_class_stats
from keras_resnet.data.manifest import Manifest


class CaptionItem(NamedTuple):
    """A class or target in a sample's caption. `class_index` indexes the manifest's `class_names`."""

    class_index: int
    detail: str = ""  # a box count, a pixel fraction or a target value


class BoxOutline(NamedTuple):
    """A box in pixels of the oriented image."""

    class_index: int
    box: Box
    flag: str  # "crowd", "difficult", or "" if the box is scored


@dataclass(frozen=True)
class RenderedLabel:
    """The label of one sample.

    Attributes:
        items: The classes or targets.
        remark: Text that follows `items`, such as the fraction of unscored pixels.
        boxes: The boxes to draw on the thumbnail.
        overlay: A second image, of the thumbnail's size.
    """

    items: Sequence[CaptionItem]
    remark: str = ""
    boxes: Sequence[BoxOutline] = ()
    overlay: Image.Image | None = None


class TaskPreview(abc.ABC):
    """The task-specific content of a dataset preview."""

    task_name: str
    legend_title = "Images per class"
    unscored_label, unscored_css_class = "", ""  # the legend's row for `count_unscored`
    thumbnail_size = 224  # the longer side, in pixels
    column_width, grid_css_class = 160, "square"  # the minimum width of a sample on the page, and its layout
    min_sample_count, max_sample_count = 12, 48  # per split; more than the minimum only to cover the classes

    @abc.abstractmethod
    def iter_strata(self, manifest: Manifest) -> Iterable[Collection[Hashable]]:
        """Yields, for each image, the classes or other groups that it represents. The samples cover all groups."""

    @abc.abstractmethod
    def render_label(
        self, manifest: Manifest, index: int, thumbnail: Image.Image, legend_indices: Sequence[int]
    ) -> RenderedLabel:
        """Returns the label of the image `index`. `legend_indices` has the color index of each manifest class."""

    def get_css_color(self, legend_index: int) -> str:
        """Returns a class's color as "#rrggbb", or "" if the task has no classes."""
        return "#" + bytes(compute_label_color(legend_index)).hex()

    def format_class_stats(self, manifest: Manifest) -> list[str]:
        """Returns the legend's cell for each class of `manifest`."""
        return [f"{count:,}" for count in compute_class_stats(self.task_name, manifest).values()]

    def count_unscored(self, manifest: Manifest) -> int:
        """Returns the number of pixels or boxes that training and evaluation ignore."""
        return 0
